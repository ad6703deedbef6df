"""KAI Scheduler: a share for one container, written in the pod's annotations."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction

from gpuslice.core.model import units
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Request, Role
from gpuslice.dialects import nvidia
from gpuslice.dialects.fields import MOST_MIB, Dialect, Given, hint, number
from gpuslice.kube.objects import Container, Pod

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
DEVICES = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
GROUP_LABEL = "runai-gpu-group"

# Since 0.18. Each takes a container's name.
_REQUEST = "nvidia.com/container.{}.gpu-memory.request"
_LIMIT = "nvidia.com/container.{}.gpu-memory.limit"
_PORTION = "kai.scheduler/container.{}.gpu-memory.portion.limit"
_COMPUTE = "nvidia.com/container.{}.gpu-compute.request"
_MODE = "nvidia.com/container.{}.gpu-compute.mode"
GIVEN_CARDS = "nvidia.com/container.{}.gpus.devices"

PREFIXES = ("nvidia.com/container.", "kai.scheduler/container.")
_SIZE = re.compile(r"nvidia\.com/container\.[^.]+\.gpu-memory\.(request|limit)")
_ASKING = re.compile(
    r"nvidia\.com/container\.([^.]+)\.gpu-(?:memory\.(?:request|limit)|compute\.(?:request|mode))|"
    r"kai\.scheduler/container\.([^.]+)\.gpu-memory\.portion\.limit"
)
RECORDS = re.compile(
    r"nvidia\.com/container\.[^.]+\.(gpus\.devices|gpu-compute\.portion)|"
    r"runai/shared-gpu-configmap|run\.ai/reserve_for_gpu_index"
)
_PLAIN_MIB = "MiB with no suffix, like 8192"
_RESERVATION_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_DECIMAL = re.compile(r"\+?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][+-]?\d{1,2})?", re.ASCII)


def asks_for_share(pod: Pod) -> bool:
    return asks_for_pod(pod) or any(map(_SIZE.fullmatch, _per_container(pod.metadata.annotations)))


def asks_for_pod(pod: Pod) -> bool:
    """Whether it asks in the annotations that name no container."""
    return FRACTION in pod.metadata.annotations or MEMORY in pod.metadata.annotations


def is_reservation(pod: Pod) -> bool:
    """Whether it is KAI's own pod, which takes a card from NVIDIA's plugin for a group of shares.

    It is known by its namespace, since any tenant can write the label.
    """
    return pod.namespace in _RESERVATION_NAMESPACES and not asks_for_share(pod)


def sharing_container(pod: Pod) -> str:
    annotations = pod.metadata.annotations
    first = pod.spec.containers[0].name if pod.spec.containers else ""
    return annotations.get(CONTAINER) or min(_named(annotations).values(), default=first)


def _per_container(annotations: Mapping[str, str]) -> list[str]:
    return [key for key in annotations if "/container." in key and key.startswith(PREFIXES)]


def _named(annotations: Mapping[str, str]) -> dict[str, str]:
    """The keys that ask for one container, each with its name."""
    found = filter(None, map(_ASKING.fullmatch, annotations))
    return {each[0]: each[1] or each[2] for each in found}


def check(pod: Pod) -> None:
    """Raises InputError for mistakes in KAI's annotations that concern the whole pod."""
    annotations = pod.metadata.annotations
    keys = _per_container(annotations)
    if not keys and annotations.keys().isdisjoint(DIALECT.asking_annotations):
        return
    for key in keys:
        if not (_ASKING.fullmatch(key) or RECORDS.fullmatch(key)):
            name = key.partition(".")[2].split(".")[1]
            known = [each.format(name) for each in (_REQUEST, _LIMIT, _PORTION, _COMPUTE, _MODE)]
            raise InputError(f"{key} is not an annotation that gpuslice knows{hint(key, known)}")
    asking = DIALECT.asking_in(annotations)
    if not asking:
        return
    if not asks_for_share(pod):
        raise InputError(f"{asking[0]} needs {FRACTION} or {MEMORY} beside it")
    if FRACTION in annotations and MEMORY in annotations:
        raise InputError(f"give {FRACTION} or {MEMORY}, not both")
    containers = {container.name: container for container, _ in pod.containers()}
    if any(number(each.resources.limits, nvidia.GPU) for each in containers.values()):
        raise InputError(f"{asking[0]} cannot go with a {nvidia.GPU} limit; remove one of them")
    name, named = sharing_container(pod), _named(annotations)
    if name not in containers:
        said = (
            f"{CONTAINER} is" if annotations.get(CONTAINER) or not named else f"{min(named)} names"
        )
        raise InputError(
            f"{said} {name!r}; it must be one of the pod's containers: {', '.join(containers)}"
        )
    if other := next((key for key in named if named[key] != name), None):
        raise InputError(
            f"{other} is for another container than {name}, and KAI gives only one a share; "
            "for more, use gpuslice.io/memory limits"
        )
    if named:
        _check_container(annotations, name)


def _check_container(annotations: Mapping[str, str], name: str) -> None:
    request, limit, portion = (each.format(name) for each in (_REQUEST, _LIMIT, _PORTION))
    least, most = _mib(annotations, request), _mib(annotations, limit)
    if least and most and least > most:
        raise InputError(f"{request} is above {limit}; lower it")
    if least and _count(annotations, MEMORY, MOST_MIB, _PLAIN_MIB) not in (None, least):
        raise InputError(f"{request} and {MEMORY} disagree; remove one of them")
    if portion in annotations and not (
        FRACTION in annotations
        and _fraction(annotations, FRACTION) <= _fraction(annotations, portion)
    ):
        raise InputError(f"{portion} needs a {FRACTION} beside it that is no larger")
    if (
        most
        and not least
        and (key := next((k for k in (FRACTION, MEMORY) if k in annotations), ""))
    ):
        raise InputError(f"{limit} cannot go with {key}; write {request} in its place")
    if (mode := annotations.get(_MODE.format(name), "time-slicing")) != "time-slicing":
        raise InputError(
            f"{_MODE.format(name)} is {mode[:40]!r}, and only time-slicing is supported; remove it"
        )


def _request(pod: Pod, container: Container, role: Role) -> Request | None:
    """The most that the container may use: KAI books the request, and lets it grow to the limit."""
    annotations, name = pod.metadata.annotations, container.name
    if not asks_for_share(pod):
        return None
    memory, percent = _mib(annotations, _LIMIT.format(name)), None
    if not memory and (portion := _PORTION.format(name)) in annotations:
        percent = _fraction(annotations, portion) * 100
    elif not (memory := memory or _mib(annotations, _REQUEST.format(name))):
        if not asks_for_pod(pod) or name != sharing_container(pod):
            return None
        memory = _count(annotations, MEMORY, MOST_MIB, _PLAIN_MIB)
        percent = _fraction(annotations, FRACTION) * 100 if FRACTION in annotations else None
    return Request(
        container=name,
        role=role,
        cards=_count(annotations, DEVICES, MOST_CARDS, "cards, like 2") or 1,
        memory_mib=memory,
        memory_percent=percent,
        compute=_compute(annotations, _COMPUTE.format(name)),
        up_to_total=True,
    )


def _mib(annotations: Mapping[str, str], key: str) -> int | None:
    return number(annotations, key, 1, parse=units.requested_mib)


def _compute(annotations: Mapping[str, str], key: str) -> int:
    if (text := annotations.get(key)) is None:
        return 0
    if not (_DECIMAL.fullmatch(text.strip()) and 0 < Fraction(text) <= 1):
        raise InputError(f"{key} is {text[:40]!r}; it must be above 0 and at most 1, like 0.5")
    return math.ceil(Fraction(text) * FULL_COMPUTE)


def _count(annotations: Mapping[str, str], key: str, most: int, of_what: str) -> int | None:
    text = annotations.get(key)
    if text is None:
        return None
    if not (re.fullmatch(r"[0-9]{1,9}", text.strip()) and 0 < int(text) <= most):
        raise InputError(f"{key} is {text[:40]!r}; it must be from 1 to {most} {of_what}")
    return int(text)


def _fraction(annotations: Mapping[str, str], key: str) -> Fraction:
    text = annotations[key]
    if not (_DECIMAL.fullmatch(text.strip()) and 0 < Fraction(text) < 1):
        raise InputError(
            f"{key} is {text[:40]!r}; it must be above 0 and below 1, like 0.5. For whole "
            f"cards use the limit {nvidia.GPU}"
        )
    return Fraction(text)


def _environment(pod: Pod, container: Container, given: Given) -> dict[str, str]:
    grant, card = given[0]
    request = _request(pod, container, grant.role)
    if request and request.memory_percent:
        portion = Fraction(request.memory_percent) / 100
    elif card.total_mib and grant.memory_mib:
        portion = Fraction(grant.memory_mib, card.total_mib)
    else:
        return {}
    return {"GPU_PORTION": f"{max(1, portion * 100 // 1) / 100:.2f}"}


DIALECT = Dialect(
    name="kai",
    asking_annotations=(FRACTION, MEMORY, DEVICES, CONTAINER),
    container_annotations=_ASKING,
    records=RECORDS,
    scheduler="kai-scheduler",
    request=_request,
    environment=_environment,
)
