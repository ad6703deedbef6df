"""Reads a pod into one `PodRequest`, whichever dialects it is written in."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from gpuslice.core.model import units
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError, InvalidRequest
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import ANY_SIZE_MIB, PodRequest, Request, Role
from gpuslice.core.model.units import Quantity, is_zero
from gpuslice.dialects import aliyun, hami, kai, native, nvidia, tencent
from gpuslice.dialects.dra.selectors import with_selectors
from gpuslice.dialects.fields import Dialect, Limits, hint, number
from gpuslice.dialects.opt_in import koordinator, volcano
from gpuslice.kube import resources
from gpuslice.kube.annotations import Asked, read_claimed
from gpuslice.kube.objects import Container, Pod

# HAMi comes before NVIDIA, because its limits start with the same letters.
FOREIGN = tuple(each.DIALECT for each in (hami, nvidia, kai, tencent, aliyun, volcano, koordinator))
_ALL = (native.DIALECT, *FOREIGN)
_LIMITS = {key for dialect in _ALL for key in dialect.limits}
_HONOURED = _LIMITS - {hami.PRIORITY, native.CLAIMED_GPU}
_ANNOTATIONS = {key for d in _ALL for key in (*d.asking_annotations, *d.option_annotations)}
_PATTERNS = [each for d in _ALL for each in (d.container_annotations, d.records) if each]
FOREIGN_PREFIXES = tuple(prefix for dialect in FOREIGN for prefix in dialect.prefixes)
_OPT_IN_PREFIXES = tuple(prefix for d in FOREIGN if d.is_opt_in for prefix in d.prefixes)

_MOST_GPU_CONTAINERS = 64


def pod_request(pod: Pod) -> PodRequest:
    annotations = pod.metadata.annotations
    try:
        for key in annotations:
            if key in _LIMITS or nvidia.profile_in(key):
                raise InputError(
                    f"{key} is written as an annotation; move it to the container's "
                    "resources.limits"
                )
        request = replace(native.options(annotations), requests=container_requests(pod))
        if not request.requests:
            return request
        if claimed := read_claimed(pod):
            request = replace(request, filter=with_selectors(request.filter, claimed))
        with_cards = [each.container for each in request.requests]
        request = replace(request, cpu_wishes=resources.cpu_wishes(pod, with_cards))
        request = hami.with_options(request, annotations)
        for dialect in opt_in_dialects(pod):
            request = dialect.with_options(request, pod)
        return request
    except InputError as error:
        raise InvalidRequest(str(error)) from error


def container_requests(pod: Pod) -> tuple[Request, ...]:
    """Each container's request, from fields that cannot change: limits and guarded annotations."""
    requests = []
    place = ""
    try:
        kai.check(pod)
        for container, role in pod.containers():
            place = f"container {container.name}: "
            _check_resources(container)
            if request := _agreed(pod, container, _readings(pod, container, role)):
                requests.append(_isolated(request, pod, container))
        place = ""
        if claimed := read_claimed(pod):
            if claimed.flaw:
                raise InputError(claimed.flaw)
            if requests:
                raise InputError("it asks for cards with limits and with a claim; keep one way")
            requests = [_of_claim(each) for each in claimed.requests]
    except InputError as error:
        raise InvalidRequest(f"{place}{error}") from error
    if len(requests) > _MOST_GPU_CONTAINERS:
        raise InvalidRequest(
            f"{len(requests)} containers ask for cards; the most is {_MOST_GPU_CONTAINERS}"
        )
    if len({request.container for request in requests}) < len(requests):
        raise InvalidRequest("two containers have the same name")
    return tuple(requests)


def asks_with_limits(pod: Pod) -> bool:
    """Or with a dialect's annotations, which are no claims either. Raises InputError."""
    return any(_readings(pod, container, role) for container, role in pod.containers())


def environment(pod: Pod, name: str, grants: Grants, cards: Sequence[Card]) -> dict[str, str]:
    """The variables that a program written for another system expects beside its `grants`."""
    by_uuid = {card.uuid: card for card in cards}
    given = [
        (g, by_uuid.get(g.uuid) or Card(index=g.index, uuid=g.uuid, model="", total_mib=None))
        for g in grants
    ]
    variables: dict[str, str] = {}
    for container, role in pod.containers():
        if container.name == name:
            for dialect, _ in _readings(pod, container, role):
                variables |= dialect.environment(pod, container, given)
    return variables


def is_known(key: str) -> bool:
    """Whether some dialect reads this limit or annotation, or knows that it asks for nothing."""
    return (
        key in _LIMITS
        or key in _ANNOTATIONS
        or nvidia.profile_in(key) is not None
        or any(pattern.fullmatch(key) for pattern in _PATTERNS)
    )


@lru_cache(maxsize=1024)
def dialect_of(limit: str) -> Dialect | None:
    return next((dialect for dialect in _ALL if limit.startswith(dialect.prefixes)), None)


def dialects_in(limits: Limits) -> list[Dialect]:
    """The other systems' dialects in which these limits ask for something."""
    asking = [key for key, value in limits.items() if not is_zero(value)]
    return [each for each in FOREIGN if any(key.startswith(each.prefixes) for key in asking)]


def opt_in_dialects(pod: Pod) -> list[Dialect]:
    """Those in whose limits the pod asks for something."""
    for container, _ in pod.containers():
        for key in container.resources.limits:
            if key.startswith(_OPT_IN_PREFIXES):
                return [each for each in dialects_in(foreign_limits(pod)) if each.is_opt_in]
    return []


def foreign_limits(pod: Pod) -> dict[str, Quantity]:
    """The pod's limits in other systems' names, each nonzero if it is so in any container."""
    found: dict[str, Quantity] = {}
    for container, _ in pod.containers():
        for asked in (container.resources.requests, container.resources.limits):
            for key in filter(_is_foreign, asked):
                if key not in found or is_zero(found[key]):
                    found[key] = asked[key]
    return found


@lru_cache(maxsize=1024)
def _is_foreign(limit: str) -> bool:
    return limit.startswith(FOREIGN_PREFIXES)


def _of_claim(asked: Asked) -> Request:
    any_profile = asked.mig and asked.profile is None
    return Request(
        container=asked.containers[0],
        cards=asked.cards,
        memory_mib=asked.memory_mib or (ANY_SIZE_MIB if any_profile else None),
        compute=asked.compute,
        mig=asked.mig,
        profile=asked.profile,
        any_profile=any_profile,
    )


def _readings(pod: Pod, container: Container, role: Role) -> list[tuple[Dialect, Request]]:
    readings = [(each, request) for each in _ALL if (request := each.request(pod, container, role))]
    if any(dialect is hami.DIALECT for dialect, _ in readings):
        # There, NVIDIA's limit counts HAMi's cards and is no request of its own.
        return [each for each in readings if each[0] is not nvidia.DIALECT or each[1].mig]
    return readings


def _isolated(request: Request, pod: Pod, container: Container) -> Request:
    annotations = pod.metadata.annotations
    if annotations.keys().isdisjoint((native.ISOLATION, hami.MODE, volcano.MODE)):
        return request
    wishes = {
        native.ISOLATION: native.wants_mig(annotations),
        hami.MODE: hami.wants_mig(annotations),
        volcano.MODE: volcano.wants_mig(pod, container),
    }
    if request.profile is not None:
        wishes[nvidia.MIG_PREFIX + request.profile] = True
    stated = {wish: key for key, wish in wishes.items() if wish is not None}
    if len(stated) > 1:
        raise InputError(
            f"{stated[True]} asks for MIG, and {stated[False]} for the limiter; remove one"
        )
    if True in stated and request.together:
        key = aliyun.MEMORY if aliyun.MEMORY in container.resources.limits else volcano.OLD_MEMORY
        raise InputError(
            f"{stated[True]} cannot be used with {key}; ask with {native.MEMORY} instead"
        )
    return replace(request, mig=True in stated)


def _agreed(
    pod: Pod, container: Container, readings: list[tuple[Dialect, Request]]
) -> Request | None:
    theirs = [reading for reading in readings if reading[0] is not native.DIALECT]
    if not theirs:
        return readings[0][1] if readings else None
    dialect, request = theirs[0]
    slots = number(container.resources.limits, native.count_key(container.resources.limits))
    if slots not in (None, request.cards):
        raise InputError(
            f"{native.GPU} is {slots}, but {_field(dialect, pod, container)} asks for "
            f"{request.describe()}; remove one of them"
        )
    for other, reading in readings:
        # Beside another dialect, our count alone is the slots that the webhook adds.
        if not (other is native.DIALECT and reading.whole) and _share(reading) != _share(request):
            raise InputError(
                f"{_field(dialect, pod, container)} asks for {request.describe()}, but "
                f"{_field(other, pod, container)} for {reading.describe()}; remove one of them"
            )
    return replace(request, together=any(reading.together for _, reading in readings))


def _share(request: Request) -> tuple[object, ...]:
    return (
        request.cards,
        request.memory_mib,
        request.memory_percent,
        request.compute,
        request.profile,
    )


def _field(dialect: Dialect, pod: Pod, container: Container) -> str:
    limits = container.resources.limits
    given = [key for key in dialect.limits if key in limits]
    given += [key for key in limits if dialect is nvidia.DIALECT and nvidia.profile_in(key)]
    return " with ".join(given) or dialect.asking_in(pod.metadata.annotations)[0]


def _check_resources(container: Container) -> None:
    limits, requests = container.resources.limits, container.resources.requests
    for key, value in (*limits.items(), *requests.items()):
        if key in _ANNOTATIONS or key.startswith(kai.PREFIXES):
            raise InputError(f"{key} is an annotation; move it to the pod's metadata.annotations")
        dialect = None if key in _LIMITS else dialect_of(key)
        if key.startswith(nvidia.MIG_PREFIX) and not is_zero(value):
            nvidia.check_mig_name(key)
        elif dialect is native.DIALECT or (dialect is not None and not is_zero(value)):
            known = sorted(each for each in _HONOURED if each.split("/")[0] == key.split("/")[0])
            raise InputError(f"{key} is not a limit that gpuslice knows{hint(key, known)}")
    for key in sorted(key for key in requests if key in _LIMITS or nvidia.profile_in(key)):
        if key not in limits:
            raise InputError(f"{key} is under resources.requests only; put it under limits")
        if not _same(requests[key], limits[key]):
            raise InputError(
                f"{key} has the request {requests[key]} but the limit {limits[key]}; remove the "
                "request"
            )


def _same(first: Quantity, second: Quantity) -> bool:
    return first == second or units.parse_quantity(first) == units.parse_quantity(second)
