"""The `gpuslice.io/*` limits and annotations."""

import difflib
from collections.abc import Callable, Iterable, Mapping

from gpuslice.core import units
from gpuslice.core.errors import InputError, InvalidRequest
from gpuslice.core.policies import policy_named
from gpuslice.core.requests import (
    MOST_CARDS,
    CardFilter,
    Numa,
    PodRequest,
    Request,
    Role,
    model_words,
)
from gpuslice.core.units import Quantity
from gpuslice.kube.annotations import ASSIGNMENT, RETRY
from gpuslice.kube.objects import Container, Pod

PREFIX = "gpuslice.io/"
GPU = PREFIX + "gpu"
MEMORY = PREFIX + "memory"
PERCENT = PREFIX + "memory-percent"
COMPUTE = PREFIX + "compute"
LIMITS = (GPU, MEMORY, PERCENT, COMPUTE)

MODELS = PREFIX + "models"
EXCLUDE_MODELS = PREFIX + "exclude-models"
CARDS = PREFIX + "cards"
EXCLUDE_CARDS = PREFIX + "exclude-cards"
NUMA = PREFIX + "numa"
ISOLATION = PREFIX + "isolation"
POLICY = PREFIX + "policy"
ANNOTATIONS = (MODELS, EXCLUDE_MODELS, CARDS, EXCLUDE_CARDS, NUMA, ISOLATION, POLICY)

_MOST_GPU_CONTAINERS = 64


def pod_request(pod: Pod) -> PodRequest:
    annotations = pod.metadata.annotations
    _check_annotations(annotations)
    return PodRequest(
        requests=container_requests(pod),
        filter=CardFilter(
            models=_names(annotations, MODELS),
            exclude_models=_names(annotations, EXCLUDE_MODELS),
            uuids=_names(annotations, CARDS),
            exclude_uuids=_names(annotations, EXCLUDE_CARDS),
        ),
        numa=_numa(annotations),
        policy=_policy(annotations),
    )


def container_requests(pod: Pod) -> tuple[Request, ...]:
    """From the limits alone, which unlike annotations cannot change after creation."""
    requests = []
    for container, role in pod.containers():
        try:
            request = _container_request(container, role)
        except InputError as error:
            raise InvalidRequest(f"container {container.name}: {error}") from error
        if request is not None:
            requests.append(request)
    if len(requests) > _MOST_GPU_CONTAINERS:
        raise InvalidRequest(
            f"{len(requests)} containers ask for cards; the most is {_MOST_GPU_CONTAINERS}"
        )
    if len({request.container for request in requests}) < len(requests):
        raise InvalidRequest("two containers have the same name")
    return tuple(requests)


def _container_request(container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    _check_resources(limits, container.resources.requests)
    cards = _limit(limits, GPU, units.whole_number, 0, MOST_CARDS)
    memory = _limit(limits, MEMORY, units.requested_mib, 1, None)
    percent = _limit(limits, PERCENT, units.whole_number, 1, 100)
    compute = _limit(limits, COMPUTE, units.whole_number, 0, 100)

    is_share = memory is not None or percent is not None
    if memory is not None and percent is not None:
        raise InputError(f"give {MEMORY} or {PERCENT}, not both")
    if compute and not is_share:
        raise InputError(f"{COMPUTE} needs {MEMORY} or {PERCENT} beside it")
    if cards == 0 and is_share:
        raise InputError(f"{GPU} is 0, yet a memory limit asks for a card; remove one of them")
    if not cards and not is_share:
        return None
    return Request(
        container=container.name,
        role=role,
        cards=cards or 1,
        memory_mib=memory,
        memory_percent=percent,
        compute=compute or 0,
    )


def _limit(
    limits: Mapping[str, Quantity],
    key: str,
    parse: Callable[[Quantity], int],
    least: int,
    most: int | None,
) -> int | None:
    if key not in limits:
        return None
    try:
        value = parse(limits[key])
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if value < least or (most is not None and value > most):
        allowed = "more than 0" if most is None else f"from {least} to {most}"
        raise InputError(f"{key} is {limits[key]}; it must be {allowed}")
    return value


def _check_resources(limits: Mapping[str, Quantity], requests: Mapping[str, Quantity]) -> None:
    for key in (*limits, *requests):
        if key in ANNOTATIONS:
            raise InputError(f"{key} is an annotation; move it to the pod's metadata.annotations")
        if key.startswith(PREFIX) and key not in LIMITS:
            raise InputError(f"{key} is not a limit that gpuslice knows{_hint(key, LIMITS)}")
    for key in LIMITS:
        if key in requests and key not in limits:
            raise InputError(f"{key} is under resources.requests only; put it under limits")
        if key in requests and not _same(requests[key], limits[key]):
            raise InputError(f"{key} has the request {requests[key]} but the limit {limits[key]}")


def _same(first: Quantity, second: Quantity) -> bool:
    return first == second or units.parse_quantity(first) == units.parse_quantity(second)


def _check_annotations(annotations: Mapping[str, str]) -> None:
    for key in annotations:
        if key in LIMITS:
            raise InvalidRequest(
                f"{key} is written as an annotation; move it to the container's resources.limits"
            )
        if key.startswith(PREFIX) and key not in (*ANNOTATIONS, ASSIGNMENT, RETRY):
            raise InvalidRequest(
                f"{key} is not an annotation that gpuslice knows{_hint(key, ANNOTATIONS)}"
            )
    isolation = annotations.get(ISOLATION, "limiter").strip().lower()
    if isolation == "mig":
        raise InvalidRequest(f"{ISOLATION}: mig is not supported yet; remove it to use the limiter")
    if isolation != "limiter":
        raise InvalidRequest(f"{ISOLATION} is {isolation!r}; it must be limiter or mig")


def _hint(key: str, known: Iterable[str]) -> str:
    names = [name.removeprefix(PREFIX) for name in known]
    close = difflib.get_close_matches(key.removeprefix(PREFIX), names, n=1)
    return f"; did you mean {PREFIX}{close[0]}?" if close else f"; it knows {', '.join(names)}"


def _names(annotations: Mapping[str, str], key: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in annotations.get(key, "").split(",") if name.strip())
    for name in names:
        if not model_words(name):
            raise InvalidRequest(f"{key}: {name!r} is not a name")
    return names


def _numa(annotations: Mapping[str, str]) -> Numa:
    text = annotations.get(NUMA, Numa.PREFER.value)
    try:
        return Numa(text.strip().lower())
    except ValueError:
        raise InvalidRequest(f"{NUMA} is {text!r}; it must be prefer, strict or none") from None


def _policy(annotations: Mapping[str, str]) -> str | None:
    name = annotations.get(POLICY)
    if name is not None:
        try:
            policy_named(name)
        except InvalidRequest as error:
            raise InvalidRequest(f"{POLICY}: {error}") from error
    return name
