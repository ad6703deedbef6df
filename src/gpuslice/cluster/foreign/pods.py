"""What a pod that another system placed claims, by its limits and that system's record."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.foreign.hami import ALLOCATED, ALLOCATED_AT_FIRST, Allocated, allocated_cards
from gpuslice.cluster.foreign.nodes import DeviceId, aliyun_unit
from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.quotas import traits
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Request, Role
from gpuslice.core.model.units import is_zero
from gpuslice.dialects import aliyun, hami, kai, nvidia, tencent
from gpuslice.dialects.fields import number
from gpuslice.dialects.pods import dialect_of, foreign_limits
from gpuslice.kube.objects import Container, Metadata, Pod

_RESERVED_CARD = "run.ai/reserve_for_gpu_index"
_TENCENT_CARDS = "tencent.com/predicate-gpu-idx-"
_ALIYUN_CARD = aliyun.VARIABLE_PREFIX + "IDX"
_ALIYUN_CARD_SIZE = aliyun.VARIABLE_PREFIX + "DEV"
_MOST_CLAIMED = 1024
# These place a pod without a card unless its limits ask for one, whatever its annotations say.
_PLAIN_SCHEDULERS = ("default-scheduler", "gpuslice")


class Claim(Struct, frozen=True):
    """One container's part of one card."""

    request: Request
    card: str | int | None = None  # a card's or MIG device's UUID, or the N of /dev/nvidiaN
    group: str | None = None  # KAI's name for a card
    device: DeviceId | None = None  # from a ResourceClaim's allocation


class ForeignPod(Struct, frozen=True, kw_only=True):
    owner: str
    namespace: str
    traits: frozenset[str]
    system: str
    resources: frozenset[str]
    claims: tuple[Claim, ...] = ()
    # KAI's reservation pod claims nothing, and says which card a group is.
    reserves: tuple[str, str] | None = None
    unreadable: str | None = None
    carried_by: str | None = None  # the pod on which a ResourceClaim that it shares is booked


def foreign_pod(pod: Pod) -> ForeignPod | None:
    """The claims of a pod that another system placed. None if it is ours, unbound or cardless."""
    if not pod.spec.node_name or pod.finished or takes_slots(pod):
        return None
    resources = frozenset(key for key, value in foreign_limits(pod).items() if not is_zero(value))
    system = _system(pod, resources)
    if system is None:
        return None
    found = ForeignPod(
        owner=pod.full_name,
        namespace=pod.namespace,
        traits=traits(pod),
        system=system,
        resources=resources,
    )
    if _reserves(pod, system):
        group = pod.metadata.labels.get(kai.GROUP_LABEL, "")
        card = pod.metadata.annotations.get(_RESERVED_CARD, "")
        return replace(found, system="kai", reserves=(group, card))
    try:
        claims = list(_READERS[system](pod))
    except InputError as error:
        return replace(found, unreadable=str(error), claims=_by_limits_alone(pod, system))
    if not claims:
        return replace(found, unreadable="nothing says how much of a card it has")
    return replace(found, claims=tuple(_without_idle_init_containers(pod, system, claims)))


def _reserves(pod: Pod, system: str) -> bool:
    """Whether it is KAI's reservation pod: by name too, since their namespace can be changed."""
    named = pod.name.startswith("gpu-reservation-") and kai.GROUP_LABEL in pod.metadata.labels
    return system == "nvidia" and (named or kai.is_reservation(pod))


def _by_limits_alone(pod: Pod, system: str) -> tuple[Claim, ...]:
    """The pod's claims without its garbled record, so that it still counts against a quota."""
    try:
        return tuple(_READERS[system](replace(pod, metadata=Metadata())))
    except InputError:
        return ()


def _without_idle_init_containers(pod: Pod, system: str, claims: list[Claim]) -> Iterator[Claim]:
    """Drops init containers' claims on unknown cards once the pod runs, or if they can borrow one:
    NVIDIA's plugin gives an init container the app containers' cards first."""
    lent = sum(claim.request.role is Role.APP for claim in claims) if system == "nvidia" else 0
    seen: Counter[str] = Counter()
    for claim in claims:
        if claim.request.role is Role.INIT and claim.card is None:
            seen[claim.request.container] += 1
            if seen[claim.request.container] <= lent or pod.status.phase == "Running":
                continue
        yield claim


def _system(pod: Pod, resources: frozenset[str]) -> str | None:
    annotated = bool(resources) or pod.spec.scheduler_name not in _PLAIN_SCHEDULERS
    if annotated and ALLOCATED in pod.metadata.annotations:
        return "hami"
    if resources and ALLOCATED_AT_FIRST in pod.metadata.annotations:
        return "hami"
    if annotated and kai.asks_for_share(pod):
        return "kai"
    spoken = {dialect.name for dialect in map(dialect_of, resources - {hami.PRIORITY}) if dialect}
    return next((name for name in _READERS if name in spoken), None)


def _each_card(request: Request, cards: list[str] | list[int]) -> Iterator[Claim]:
    """A claim for each card asked for. Those beyond the recorded `cards` are on unknown ones."""
    one = replace(request, cards=1)
    yield from (Claim(one, card) for card in cards)
    yield from [Claim(one)] * (request.cards - len(cards))


def _hami(pod: Pod) -> Iterator[Claim]:
    annotations = pod.metadata.annotations
    recorded = allocated_cards(annotations.get(ALLOCATED, annotations.get(ALLOCATED_AT_FIRST, "")))
    asked = [(container, _hami_request(container, role)) for container, role in pod.containers()]
    owners = _hami_owners(pod, asked, recorded)
    for (container, request), devices in zip(owners, recorded, strict=True):
        for device in devices:
            yield _hami_claim(container, request, device)
    # The record says where. How many cards, the limits say, and unlike it they cannot be edited.
    left = sum(map(len, recorded))
    for _, request in sorted(asked, key=lambda each: bool(each[1] and each[1].role is Role.INIT)):
        if request is not None:
            yield from _each_card(replace(request, cards=max(0, request.cards - left)), [])
            left = max(0, left - request.cards)


_Asked = list[tuple[Container, Request | None]]


def _hami_owners(pod: Pod, asked: _Asked, recorded: list[list[Allocated]]) -> _Asked:
    """Matches the record's entries to containers. Releases differ in which containers have one."""
    apps = asked[len(pod.spec.init_containers) :]
    for owners in (asked, apps, [each for each in apps if each[1]]):
        if len(owners) == len(recorded) and all(
            request or not devices for (_, request), devices in zip(owners, recorded, strict=True)
        ):
            return owners
    names = [each[0] for each in apps] if len(apps) == len(recorded) else []
    return [(container, None) for container in names or [Container("")] * len(recorded)]


def _hami_request(container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    memory, percent = number(limits, hami.MEMORY), number(limits, hami.PERCENT)
    cores = number(limits, hami.CORES)
    cards = number(limits, nvidia.GPU, 0, _MOST_CLAIMED)
    if cards == 0 or not (cards or memory or percent or cores):
        return None
    return Request(
        container=container.name,
        role=role,
        cards=cards or 1,
        memory_mib=memory or None,
        memory_percent=None if memory else min(percent or 100, 100),
        compute=min(cores or 0, FULL_COMPUTE),
        up_to_total=True,
    )


def _hami_claim(container: Container, asked: Request | None, device: Allocated) -> Claim:
    memory = max(device.memory_mib, (asked and asked.memory_mib) or 0)
    request = Request(
        container=container.name,
        role=asked.role if asked else Role.APP,
        memory_mib=memory or None,
        compute=device.cores,
        exclusive=device.cores == FULL_COMPUTE,
        up_to_total=True,
    )
    return Claim(request, device.uuid)


def _kai(pod: Pod) -> Iterator[Claim]:
    groups = {
        group
        for key, group in pod.metadata.labels.items()
        if key == kai.GROUP_LABEL or key.startswith(f"{kai.GROUP_LABEL}/")
    }
    for container, role in pod.containers():
        if request := kai.DIALECT.request(pod, container, role):
            # KAI keeps the share for as long as the pod lives, even for an init container.
            one = replace(request, cards=1, role=Role.APP)
            yield from (Claim(one, group=group) for group in sorted(groups))
            yield from [Claim(one)] * (request.cards - len(groups))


def _tencent(pod: Pod) -> Iterator[Claim]:
    for at, (container, role) in enumerate(pod.containers(), -len(pod.spec.init_containers)):
        limits = container.resources.limits
        core = number(limits, tencent.CORE, 0, _MOST_CLAIMED * FULL_COMPUTE) or 0
        memory = (number(limits, tencent.MEMORY) or 0) * tencent.BLOCK_MIB
        request = Request(container=container.name, role=role, cards=core // FULL_COMPUTE)
        if core < FULL_COMPUTE:
            request = replace(request, cards=1, memory_mib=memory, compute=core, up_to_total=True)
        if core or memory:
            yield from _each_card(request, _numbers(pod, f"{_TENCENT_CARDS}{at}"))


def _aliyun(pod: Pod) -> Iterator[Claim]:
    sizes = [number(each.resources.limits, aliyun.MEMORY) or 0 for each, _ in pod.containers()]
    unit = aliyun.UNITS_MIB[aliyun_unit(max([*sizes, *_numbers(pod, _ALIYUN_CARD_SIZE)]))]
    for (container, role), size in zip(pod.containers(), sizes, strict=True):
        if size:
            request = Request(
                container=container.name, role=role, memory_mib=size * unit, up_to_total=True
            )
            yield from _each_card(request, _numbers(pod, _ALIYUN_CARD)[:1])


def _nvidia(pod: Pod) -> Iterator[Claim]:
    for container, role in pod.containers():
        limits = container.resources.limits
        cards = sum(number(limits, key, 0, _MOST_CLAIMED) or 0 for key in nvidia.WHOLE_CARD_LIMITS)
        request = Request(container=container.name, role=role, cards=cards)
        yield from _each_card(request, [])
        for profile, count in nvidia.mig_limits(limits, _MOST_CLAIMED).items():
            yield from _each_card(replace(request, cards=count, mig=True, profile=profile), [])


def _numbers(pod: Pod, key: str) -> list[int]:
    text = pod.metadata.annotations.get(key, "")
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not all(part.isascii() and part.isdigit() and len(part) < 10 for part in parts):
        raise InputError(f"{key} is {text[:40]!r}, which is not a list of numbers")
    return list(dict.fromkeys(map(int, parts)))


_READERS = {"hami": _hami, "kai": _kai, "tencent": _tencent, "aliyun": _aliyun, "nvidia": _nvidia}
