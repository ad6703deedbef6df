"""Koordinator: hundredths of a card or bytes, each written as the sum over a container's cards."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuslice.core.model import units
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Numa, PodRequest, Request, Role
from gpuslice.dialects import gangs, native
from gpuslice.dialects.fields import Dialect, Given, Limits, number
from gpuslice.kube.objects import Container, Pod

GPU = "koordinator.sh/gpu"
CORE = "koordinator.sh/gpu-core"
MEMORY = "koordinator.sh/gpu-memory"
RATIO = "koordinator.sh/gpu-memory-ratio"
SHARED = "koordinator.sh/gpu.shared"
_LIMITS = (GPU, CORE, MEMORY, RATIO, SHARED)
# No device plugin serves these. Only koord-scheduler chooses the devices.
_OTHER_DEVICES = ("koordinator.sh/rdma", "koordinator.sh/fpga")

ALLOCATED = "scheduling.koordinator.sh/device-allocated"
_MINORS = "scheduling.koordinator.sh/gpu-minors"  # the same cards again, for device plugins
_HINT = "scheduling.koordinator.sh/device-allocate-hint"
_JOINT = "scheduling.koordinator.sh/device-joint-allocate"
_PARTITION = "scheduling.koordinator.sh/gpu-partition-spec"
_NUMA = "scheduling.koordinator.sh/numa-topology-spec"
_ISOLATION_LABEL = "koordinator.sh/gpu-isolation-provider"

_GANG = "gang.scheduling.koordinator.sh/"
_GANG_LABEL = "pod-group.scheduling.sigs.k8s.io/"
_DURATION = re.compile(r"(?:([0-9]{1,6})h)?(?:([0-9]{1,6})m)?(?:([0-9]{1,9})s)?")


def _request(_: Pod, container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    if limits.keys().isdisjoint(_LIMITS):
        return None
    memory = number(limits, MEMORY, parse=units.requested_mib)
    core, ratio = _hundredths(limits, CORE), _hundredths(limits, RATIO)
    if both := _hundredths(limits, GPU):
        if memory or {core, ratio} - {0, both}:
            raise InputError(f"{GPU} sets both memory and compute; remove it, or the other limits")
        core = ratio = both
    if memory and ratio:
        raise InputError(f"give {MEMORY} or {RATIO}, not both")
    cards = number(limits, SHARED, 0, MOST_CARDS)
    if not (memory or ratio):
        if core or cards:
            raise InputError(f"{CORE if core else SHARED} needs {MEMORY} or {RATIO} beside it")
        return None
    cards = cards or max(1, (ratio or core) // 100)
    percent = _on_each(cards, GPU if both else RATIO, ratio)
    compute = _on_each(cards, CORE, core)
    request = Request(container=container.name, role=role, cards=cards)
    if percent == 100 and compute in (0, FULL_COMPUTE):
        return request
    return replace(
        request,
        memory_mib=-(-memory // cards) if memory else None,
        memory_percent=percent or None,
        compute=compute,
        up_to_total=True,
    )


def _hundredths(limits: Limits, key: str) -> int:
    value = number(limits, key, 0, MOST_CARDS * 100) or 0
    if value > 100 and value % 100 and not number(limits, SHARED):
        raise InputError(
            f"{key} is {value}; above 100 it must be a multiple of 100, unless {SHARED} says how "
            "many cards to split it over"
        )
    return value


def _on_each(cards: int, key: str, total: int) -> int:
    each, rest = divmod(total, cards)
    if rest or each > 100:
        raise InputError(
            f"{key} is {total}, which is split over {units.counted(cards, 'card')}; that must "
            "give each a whole number up to 100"
        )
    return each


def _with_options(request: PodRequest, pod: Pod) -> PodRequest:
    for container, _ in pod.containers():
        for key in _OTHER_DEVICES:
            if number(container.resources.limits, key):
                raise InputError(
                    f"only koord-scheduler can give out {key}; ask a device plugin for that device"
                )
    if _decoded(pod, _JOINT, dict[str, Any], {}).get("deviceTypes") not in (None, [], ["gpu"]):
        raise InputError(f"{_JOINT} is not supported: gpuslice chooses only cards. Remove it")
    hint = _decoded(pod, _HINT, dict[str, dict[str, Any]], {}).get("gpu", {})
    _only(_HINT, hint, "requiredTopologyScope", ("Node", "NUMANode"))
    _only(
        _PARTITION, _decoded(pod, _PARTITION, dict[str, Any], {}), "allocatePolicy", ("BestEffort",)
    )
    policy = _decoded(pod, _NUMA, dict[str, Any], {}).get("numaTopologyPolicy")
    is_hinted = hint.get("requiredTopologyScope") == "NUMANode"
    if not (is_hinted or policy in ("SingleNUMANode", "Restricted")):
        return request
    if native.NUMA in pod.metadata.annotations and request.numa is not Numa.STRICT:
        key = _HINT if is_hinted else _NUMA
        raise InputError(f"{key} and {native.NUMA} disagree; remove one of them")
    return replace(request, numa=Numa.STRICT)


def _decoded(pod: Pod, key: str, shape: Any, default: Any) -> Any:
    if not (text := pod.metadata.annotations.get(key)):
        return default
    try:
        return msgspec.json.decode(text, type=shape)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{key} is not the JSON that Koordinator reads: {error}") from error


def _only(key: str, wishes: dict[str, Any], honoured: str, values: tuple[str, ...]) -> None:
    for name, value in wishes.items():
        if value and not (name == honoured and value in values):
            raise InputError(
                f"{key}: {name[:40]} {value!r:.40} is not supported; remove it. Only {honoured} "
                f"{' or '.join(values)} is"
            )


def has_gang(pod: Pod) -> bool:
    return _GANG + "name" in pod.metadata.annotations or _GANG_LABEL + "name" in pod.metadata.labels


def gang_annotations(pod: Pod) -> dict[str, str]:
    """Our annotations for a gang that is described on its pods. Raises UnreadableGang."""
    annotations, labels = pod.metadata.annotations, pod.metadata.labels
    if not has_gang(pod) or gangs.link_of(pod):
        return {}
    name = labels.get(_GANG_LABEL + "name") or annotations.get(_GANG + "name", "")
    key = next((k for k in [_GANG_LABEL + "min-available"] if k in labels), _GANG + "min-available")
    size = gangs.size_in(labels.get(key) or annotations.get(key, ""), key)
    try:
        group = _decoded(pod, _GANG + "groups", list[str], [])
    except InputError as error:
        raise gangs.UnreadableGang(str(error)) from error
    if set(group) - {f"{pod.namespace}/{name}"}:
        raise gangs.UnreadableGang(
            f"{_GANG}groups is not supported; give all the pods one gang name, and the sum of the "
            "sizes"
        )
    found = {native.GANG: name, native.GANG_SIZE: str(size)}
    if text := annotations.get(_GANG + "waiting-time"):
        found[native.GANG_TIMEOUT] = f"{_seconds(text)}s"
    return found


def _seconds(text: str) -> int:
    parts = found.groups("0") if (found := _DURATION.fullmatch(text.strip())) else ()
    seconds = sum(int(part) * unit for part, unit in zip(parts, (3600, 60, 1), strict=False))
    if not 0 < seconds <= gangs.MOST_TIMEOUT_SECONDS:
        raise gangs.UnreadableGang(
            f"{_GANG}waiting-time is {text[:40]!r}; it must be from 1s to 24h, like 90s or 1m30s"
        )
    return seconds


def _environment(pod: Pod, _: Container, given: Given) -> dict[str, str]:
    grant = given[0][0]
    if grant.whole or pod.metadata.labels.get(_ISOLATION_LABEL) != "HAMi-core":
        return {}
    values = {"MEMORY": (grant.memory_mib or 0) * units.MIB, "SM": grant.compute}
    return {f"CUDA_DEVICE_{name}_LIMIT": str(value) for name, value in values.items() if value}


DIALECT = Dialect(
    name="koordinator",
    is_opt_in=True,
    prefixes=(GPU,),
    limits=_LIMITS,
    option_annotations=(_HINT, _JOINT, _PARTITION, _NUMA),
    records=re.compile("|".join(map(re.escape, (ALLOCATED, _MINORS, _ISOLATION_LABEL)))),
    scheduler="koord-scheduler",
    request=_request,
    with_options=_with_options,
    environment=_environment,
)
