"""The cards that each system's pods have, by their limits and that system's annotations."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.foreign import koordinator, volcano
from gpuslice.cluster.foreign.hami import ALLOCATED, ALLOCATED_AT_FIRST, Allocated, allocated_cards
from gpuslice.cluster.foreign.nodes import DeviceId, aliyun_unit
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Request, Role
from gpuslice.dialects import aliyun, hami, kai, nvidia, tencent
from gpuslice.dialects.fields import number
from gpuslice.dialects.opt_in import koordinator as koordinator_dialect
from gpuslice.dialects.opt_in import volcano as volcano_dialect
from gpuslice.dialects.pods import dialects_in
from gpuslice.kube.objects import Container, Pod

_TENCENT_CARDS = "tencent.com/predicate-gpu-idx-"
_ALIYUN_CARD = aliyun.VARIABLE_PREFIX + "IDX"
_ALIYUN_CARD_SIZE = aliyun.VARIABLE_PREFIX + "DEV"
_VOLCANO_PARTS = (volcano_dialect.PERCENT, volcano_dialect.CORES)
_MOST_CLAIMED = 1024

_Asked = list[tuple[Container, Request | None]]


class Claim(Struct, frozen=True):
    """One container's part of one card."""

    request: Request
    card: str | int | None = None  # a card's or MIG device's UUID, or the N of /dev/nvidiaN
    index: int | None = None  # NVML's, where the record has that in the place of `card`
    group: str | None = None  # KAI's name for a card
    device: DeviceId | None = None  # from a ResourceClaim's allocation


def _each_card(request: Request, cards: Sequence[str | int]) -> Iterator[Claim]:
    """A claim for each card asked for. Those beyond the recorded `cards` are on unknown ones."""
    one = replace(request, cards=1)
    yield from (Claim(one, card) for card in cards)
    yield from [Claim(one)] * (request.cards - len(cards))


def _hami(pod: Pod) -> Iterator[Claim]:
    annotations = pod.metadata.annotations
    recorded = allocated_cards(annotations.get(ALLOCATED, annotations.get(ALLOCATED_AT_FIRST, "")))
    asked = [(container, _hami_request(container, role)) for container, role in pod.containers()]
    return _as_hami_records(pod, asked, recorded)


def _as_hami_records(pod: Pod, asked: _Asked, recorded: list[list[Allocated]]) -> Iterator[Claim]:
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
    cards = number(limits, nvidia.GPU, 0, _MOST_CLAIMED)
    return _share(container, role, cards, memory, percent, number(limits, hami.CORES))


def _share(container: Container, role: Role, *sizes: int | None) -> Request | None:
    cards, memory, percent, cores = sizes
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
            given = kai_cards(pod, container.name)
            for group, card in zip_longest(sorted(groups), given):
                yield Claim(one, card, group=group or card)
            yield from [Claim(one)] * (request.cards - max(len(groups), len(given)))


def kai_cards(pod: Pod, container: str) -> list[str]:
    """The UUIDs that KAI has recorded since 0.18. With CDI, each follows its kind and `=`."""
    text = pod.metadata.annotations.get(kai.GIVEN_CARDS.format(container), "")
    return sorted({each.rpartition("=")[2].strip() for each in text.split(",")} - {""})


def _volcano(pod: Pod) -> Iterator[Claim]:
    """Sizes are in Volcano's units, which only the node shows."""
    asked: _Asked = []
    indexes = _numbers(pod, volcano.OLD_ALLOCATED)
    for container, role in pod.containers():
        limits = container.resources.limits
        percent, cores = (number(limits, key) for key in _VOLCANO_PARTS)
        memory = None if percent else number(limits, volcano_dialect.MEMORY)
        cards = number(limits, volcano_dialect.NUMBER, 0, _MOST_CLAIMED)
        asked.append((container, _share(container, role, cards, memory, percent, cores)))
        if request := _share(
            container, role, None, number(limits, volcano_dialect.OLD_MEMORY), 0, 0
        ):
            yield Claim(request, index=next(iter(indexes), None))
    counts = [
        (
            number(each.resources.limits, volcano_dialect.OLD_NUMBER, 0, _MOST_CLAIMED) or 0,
            each,
            role,
        )
        for each, role in pod.containers()
    ]
    if any(count for count, _, _ in counts):
        # The record is of the whole pod.
        apps = sum(count for count, _, role in counts if role is not Role.INIT)
        most, first, _ = max(counts, key=lambda each: each[0])
        for _, index in zip_longest(range(max(apps, most)), indexes):
            yield Claim(Request(container=first.name), index=index)
    try:
        recorded = allocated_cards(pod.metadata.annotations.get(volcano.ALLOCATED, ""))
    except InputError as error:
        raise InputError(f"{volcano.ALLOCATED} is not a list of UUID,type,MiB,cores") from error
    yield from _as_hami_records(pod, asked, recorded)


def _koordinator(pod: Pod) -> Iterator[Claim]:
    asking = [each for each, _ in pod.containers() if dialects_in(each.resources.limits)]
    if recorded := koordinator.allocated_cards(pod, asking[0].name if asking else ""):
        yield from (Claim(request, minor) for minor, request in recorded)
        return
    yield from _nvidia(pod)
    for container, role in pod.containers():
        if request := koordinator_dialect.DIALECT.request(pod, container, role):
            yield from _each_card(request, [])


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


READERS = {
    "hami": _hami,
    "kai": _kai,
    "tencent": _tencent,
    "aliyun": _aliyun,
    "volcano": _volcano,
    "koordinator": _koordinator,
    "nvidia": _nvidia,
}
