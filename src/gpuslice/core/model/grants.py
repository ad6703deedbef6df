"""What containers get, and the load that puts on each card."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.mig import Instance
from gpuslice.core.model.mig_candidates import EIGHTHS, eighths, instances_for, same_profile
from gpuslice.core.model.quotas import ONE_CARD, ONE_PERCENT, Charge
from gpuslice.core.model.requests import Request, Role
from gpuslice.core.model.units import Count


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One container's part of one card. The field names are part of the stored formats."""

    container: str
    role: Role = Role.APP
    uuid: str
    index: Count
    memory_mib: Count | None  # None only for a whole card of unknown size
    compute: Count = 0
    whole: bool = False
    mig: Instance | None = None

    def describe(self) -> str:
        instance = "" if self.mig is None else f" in {self.mig.profile} at slice {self.mig.start}"
        return f"{self.memory_mib} MiB{instance} on card {self.index}"


Grants = tuple[Grant, ...]


class Load(Struct, frozen=True):
    memory_mib: int = 0
    compute: int = 0
    tenants: int = 0
    whole: int = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.memory_mib + other.memory_mib,
            self.compute + other.compute,
            self.tenants + other.tenants,
            self.whole + other.whole,
        )

    def __neg__(self) -> "Load":
        return Load(-self.memory_mib, -self.compute, -self.tenants, -self.whole)


NO_LOAD = Load()


def grant_for(request: Request, card: Card) -> Grant:
    """What `request` would get on `card`, whether or not there is room."""
    memory = request.memory_mib
    undisturbed = card.unmanaged_mib <= card.tolerated_mib
    whole = request.whole or (undisturbed and _means_all(request, card))
    if whole or (undisturbed and request.memory_percent == 100):
        memory = card.bookable_mib
    elif request.memory_percent is not None and card.usable_mib is not None:
        memory = max(1, card.usable_mib * request.memory_percent // 100)
    return Grant(
        container=request.container,
        role=request.role,
        uuid=card.uuid,
        index=card.index,
        memory_mib=memory,
        compute=request.compute,
        whole=whole or request.exclusive,
    )


def instance_grant(request: Request, card: Card, instance: Instance) -> Grant:
    return Grant(
        container=request.container,
        role=request.role,
        uuid=card.uuid,
        index=card.index,
        memory_mib=instance.memory_mib,
        compute=instance.compute,
        mig=instance,
    )


def possible_grants(request: Request, card: Card, own: Sequence[Instance] = ()) -> list[Grant]:
    """Each grant that could serve `request` on `card`, where its pod has the instances `own`."""
    if request.mig:
        return [instance_grant(request, card, each) for each in instances_for(request, card, own)]
    return [grant_for(request, card)]


def instances_of(grants: Iterable[Grant]) -> list[Instance]:
    """The distinct instances in a pod's grants on one card. An init container may borrow one."""
    return list(dict.fromkeys(grant.mig for grant in grants if grant.mig is not None))


def _means_all(request: Request, card: Card) -> bool:
    if not request.up_to_total or request.memory_mib is None or card.total_mib is None:
        return False
    return (card.bookable_mib or 0) < request.memory_mib <= card.total_mib


def _load(grant: Grant) -> Load:
    tenants = 0 if grant.role is Role.GROWTH else 1
    return Load(grant.memory_mib or 0, grant.compute, tenants, int(grant.whole))


def stages(grants: Iterable[Grant]) -> Iterator[Load]:
    """The load at each stage of a pod's life, given its grants on one card in start order."""
    running = NO_LOAD
    for grant in grants:
        load = _load(grant)
        if grant.role is Role.INIT:
            yield running + load
        else:
            running += load
    yield running


def peak(grants: Sequence[Grant]) -> Load:
    if len(grants) == 1 and (only := grants[0]).mig is None:
        return _load(only)
    loads = list(stages(grants))
    if grants and grants[0].mig is not None:
        # A pod keeps its instances for as long as it lives.
        held = instances_of(grants)
        memory, compute = sum(e.memory_mib for e in held), sum(e.compute for e in held)
        return Load(memory, compute, max(load.tenants for load in loads))
    if len(loads) == 1:
        return loads[0]
    return Load(
        max(load.memory_mib for load in loads),
        max(load.compute for load in loads),
        max(load.tenants for load in loads),
        max(load.whole for load in loads),
    )


class Share(Struct, frozen=True):
    """One container on one card. The shares of a pod add up to its booking there."""

    role: Role
    limit_mib: int | None
    compute_limit: int
    booked_mib: int
    booked_compute: int
    whole: bool
    profiles: tuple[str, ...]


def shares(grants: Sequence[Grant]) -> dict[str, Share]:
    """Divides a pod's booking on one card by container. Init containers get only what they add."""
    total = peak(grants)
    memory, compute = total.memory_mib, total.compute
    grouped: dict[str, list[Grant]] = {}
    for grant in sorted(grants, key=lambda g: (g.role is Role.INIT, -(g.memory_mib or 0))):
        grouped.setdefault(grant.container, []).append(grant)
    found = {}
    for name, own in grouped.items():
        sized = all(grant.memory_mib is not None for grant in own)
        limit, cap = sum(g.memory_mib or 0 for g in own), sum(g.compute for g in own)
        share = found[name] = Share(
            role=own[0].role,
            limit_mib=limit if sized else None,
            compute_limit=cap,
            booked_mib=min(limit, memory),
            booked_compute=min(cap, compute),
            whole=any(grant.whole for grant in own),
            profiles=tuple(grant.mig.profile for grant in own if grant.mig),
        )
        memory, compute = memory - share.booked_mib, compute - share.booked_compute
    return {name: found[name] for name in dict.fromkeys(grant.container for grant in grants)}


def by_card(grants: Iterable[Grant]) -> dict[str, list[Grant]]:
    grouped: dict[str, list[Grant]] = defaultdict(list)
    for grant in grants:
        grouped[grant.uuid].append(grant)
    return grouped


def peaks(grants: Sequence[Grant]) -> dict[str, Load]:
    """A pod's booking on each card, by UUID."""
    if len(grants) == 1:
        return {grants[0].uuid: peak(grants)}
    return {uuid: peak(on_card) for uuid, on_card in by_card(grants).items()}


def charge(grants: Grants, cards: Iterable[Card] = ()) -> Charge:
    """What a pod counts against quotas: its peak on each card, and all a whole card's compute.

    Its part of a card is the larger of its parts of the memory and of the compute. Any part of a
    card that is not among `cards` counts as all of it.
    """
    known = {card.uuid: card for card in cards}
    memory = compute = card_parts = memory_parts = 0
    for uuid, on_card in by_card(grants).items():
        load, card = peak(on_card), known.get(uuid)
        cores = FULL_COMPUTE if load.whole else load.compute
        if card is not None and (instances := instances_of(on_card)):
            part = of_memory = sum(eighths(card, each) for each in instances) * ONE_CARD // EIGHTHS
        else:
            size = card and card.usable_mib
            of_memory = min(ONE_CARD, load.memory_mib * ONE_CARD // size) if size else ONE_CARD
            part = max(of_memory, cores * ONE_PERCENT)
        memory, compute = memory + load.memory_mib, compute + cores
        card_parts, memory_parts = card_parts + part, memory_parts + of_memory
    unsized = sum(grant.memory_mib is None for grant in grants)
    return Charge(memory, compute, unsized, card_parts, memory_parts, _slots(grants))


def _slots(grants: Grants) -> int:
    """The most grants in use at once, given them in start order. Kubernetes counts slots so."""
    running = 0
    of_init: dict[str, int] = {}
    for grant in grants:
        if grant.role is Role.INIT:
            of_init[grant.container] = of_init.get(grant.container, running) + 1
        elif grant.role is not Role.GROWTH:
            running += 1
    return max([running, *of_init.values()])


def answers(grants: Sequence[Grant], requests: Sequence[Request]) -> bool:
    """Whether `grants` could be the result of placing `requests`."""
    wanted = [request for request in requests for _ in range(request.cards)]
    if len(wanted) != len(grants):
        return False
    if len({(grant.container, grant.uuid, grant.mig) for grant in grants}) != len(grants):
        return False
    pairs = list(zip(grants, wanted, strict=True))
    if len({grant.uuid for grant, request in pairs if request.together}) > 1:
        return False
    return all(_could_answer(grant, request) for grant, request in pairs)


def _could_answer(grant: Grant, request: Request) -> bool:
    if (grant.container, grant.role) != (request.container, request.role):
        return False
    if request.mig or grant.mig is not None:
        return request.mig and _could_be_its_instance(grant, request)
    if grant.compute != request.compute:
        return False
    if grant.whole and request.up_to_total and request.memory_mib is not None:
        return grant.memory_mib is not None and grant.memory_mib <= request.memory_mib
    return (
        grant.whole == (request.whole or request.exclusive)
        and request.memory_mib in (None, grant.memory_mib)
        and (grant.whole or grant.memory_mib is not None)
    )


def _could_be_its_instance(grant: Grant, request: Request) -> bool:
    instance = grant.mig
    if instance is None or grant.whole:
        return False
    if (grant.memory_mib, grant.compute) != (instance.memory_mib, instance.compute):
        return False
    if request.profile is not None:
        return same_profile(instance.profile, request.profile)
    enough = request.up_to_total or instance.memory_mib >= (request.memory_mib or 0)
    return enough and instance.compute >= request.compute
