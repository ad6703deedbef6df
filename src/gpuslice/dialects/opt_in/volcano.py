"""Volcano: the `vgpu-` limits, and the older `gpu-memory` and `gpu-number`.

The webhook writes a memory factor other than 1 on the pod, so a later change cannot resize it.
"""

import re

from msgspec.structs import replace

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, PodRequest, Request, Role
from gpuslice.dialects import hami
from gpuslice.dialects.fields import Dialect, Given, Limits, names, number, plain_size_mib
from gpuslice.dialects.native import VOLCANO_FACTOR
from gpuslice.kube.objects import Container, Pod

NUMBER = "volcano.sh/vgpu-number"
MEMORY = "volcano.sh/vgpu-memory"
PERCENT = "volcano.sh/vgpu-memory-percentage"
CORES = "volcano.sh/vgpu-cores"
OLD_NUMBER = "volcano.sh/gpu-number"
OLD_MEMORY = "volcano.sh/gpu-memory"
MOST_FACTOR = 1024

MODE = "volcano.sh/vgpu-mode"
_UUIDS = "volcano.sh/vgpu-use-gpuuuid"
_EXCLUDE_UUIDS = "volcano.sh/vgpu-nouse-gpuuuid"
_GROUP_POLICY = "volcano.sh/vgpu-podgroup-policy"

_VGPU = (NUMBER, MEMORY, PERCENT, CORES)
_LIMITS = (*_VGPU, OLD_NUMBER, OLD_MEMORY)


def _request(pod: Pod, container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    if limits.keys().isdisjoint(_LIMITS):
        return None
    given = [key for key in _LIMITS if number(limits, key)]
    if not given:
        return None
    request = Request(container=container.name, role=role)
    if given[-1] in _VGPU:
        return _vgpu(pod, limits, request, given[0])
    if given[1:]:
        raise InputError(f"give {given[0]} or {given[-1]}, not both")
    if given == [OLD_NUMBER]:
        return replace(request, cards=number(limits, OLD_NUMBER, 0, MOST_CARDS))
    return replace(
        request, memory_mib=_mib(pod, limits, OLD_MEMORY), up_to_total=True, together=True
    )


def _vgpu(pod: Pod, limits: Limits, request: Request, asking: str) -> Request:
    cards = number(limits, NUMBER, 0, MOST_CARDS)
    if cards == 0:
        raise InputError(f"{NUMBER} is 0, yet {asking} asks for a card; remove one of them")
    if cards is None and MEMORY not in limits:
        raise InputError(f"{asking} needs {NUMBER} beside it")
    percent = number(limits, PERCENT, 0, 100)
    cores = number(limits, CORES, 0, FULL_COMPUTE) or 0
    # Unlike in HAMi, the percentage wins.
    memory = 0 if percent else _mib(pod, limits, MEMORY)
    return hami.share(request, cards or 1, memory, percent or 0, cores)


def _factor(pod: Pod) -> int:
    return number(pod.metadata.annotations, VOLCANO_FACTOR, 1, MOST_FACTOR) or 1


def _mib(pod: Pod, limits: Limits, key: str) -> int:
    factor = _factor(pod)
    return plain_size_mib(limits, key, factor, "MiB" if factor == 1 else f"{factor} MiB blocks")


def wants_mig(pod: Pod, container: Container) -> bool | None:
    """Whether Volcano's mode annotation asks for MIG. It concerns only the `vgpu-` limits."""
    if container.resources.limits.keys().isdisjoint(_VGPU):
        return None
    return hami.wants_mig(pod.metadata.annotations, MODE)


def _with_options(request: PodRequest, pod: Pod) -> PodRequest:
    annotations = pod.metadata.annotations
    if annotations.get(_GROUP_POLICY) == "spread":
        raise InputError(
            f"{_GROUP_POLICY}: spread is not supported; remove it. gpuslice.io/policy: spread "
            "prefers emptier cards, and pod anti-affinity keeps pods on different nodes"
        )
    accepted = replace(
        request.filter,
        uuids=hami.on_both_lists(request.filter.uuids, annotations, _UUIDS),
        exclude_uuids=request.filter.exclude_uuids + names(annotations, _EXCLUDE_UUIDS),
    )
    return replace(request, filter=accepted)


def _environment(pod: Pod, container: Container, given: Given) -> dict[str, str]:
    limits = container.resources.limits
    if cards := number(limits, OLD_NUMBER):
        return {"VOLCANO_GPU_ALLOCATED": str(cards)}
    if not (memory := number(limits, OLD_MEMORY)):
        return hami.DIALECT.environment(pod, container, given)
    total = given[0][1].total_mib
    of_card = {"VOLCANO_GPU_MEMORY_TOTAL": str(total // _factor(pod))} if total else {}
    return {"VOLCANO_GPU_ALLOCATED": str(memory), **of_card}


DIALECT = Dialect(
    name="volcano",
    is_opt_in=True,
    prefixes=("volcano.sh/vgpu-", "volcano.sh/gpu-"),
    limits=_LIMITS,
    option_annotations=(MODE, _UUIDS, _EXCLUDE_UUIDS, _GROUP_POLICY),
    records=re.compile(
        r"volcano\.sh/(vgpu-(ids-new|node|time)|devices-to-allocate|bind-(time|phase)|"
        r"gpu-(index|assigned)|predicate-time)"
    ),
    scheduler="volcano",
    request=_request,
    with_options=_with_options,
    environment=_environment,
)
