"""One node's bookings added up, and trial copies of those sums."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuslice.core.ledger.states import Amounts, Booking, CardState, NodeState
from gpuslice.core.model.cards import Alignment, Card, Node, TopologyPolicy
from gpuslice.core.model.grants import NO_LOAD, Load, by_card, instances_of, peaks
from gpuslice.core.model.mig import Instance


@dataclass(slots=True)
class Totals:
    """One node's bookings, and their sums."""

    bookings: dict[str, Booking] = field(default_factory=dict)
    cpu_milli: int = 0
    host_memory_mib: int = 0
    others: dict[str, int] = field(default_factory=dict)
    booked: dict[str, Load] = field(default_factory=dict)
    queued: dict[str, Load] = field(default_factory=dict)
    unknown_owners: dict[str, str] = field(default_factory=dict)
    # Those that hold more than can be added up: MIG instances, or CPUs of a NUMA node.
    particular: dict[str, Booking] = field(default_factory=dict)

    def count(self, key: str, booking: Booking, sign: int) -> None:
        self.cpu_milli += sign * booking.cpu_milli
        self.host_memory_mib += sign * booking.host_memory_mib
        for name, amount in booking.others:
            self.others[name] = self.others.get(name, 0) + sign * amount
        loads = self.queued if booking.waiting else self.booked
        for uuid, load in peaks(booking.grants).items():
            loads[uuid] = loads.get(uuid, NO_LOAD) + (load if sign > 0 else -load)
        if sign < 0:
            del self.bookings[key]
            self.unknown_owners.pop(key, None)
            self.particular.pop(key, None)
            return
        self.bookings[key] = booking
        if booking.cards_unknown:
            self.unknown_owners[key] = booking.owner
        has_instances = booking.instances_unknown or any(grant.mig for grant in booking.grants)
        if booking.exclusive_cpus or has_instances:
            self.particular[key] = booking

    def copy(self) -> "Totals":
        return Totals(
            self.bookings.copy(),
            self.cpu_milli,
            self.host_memory_mib,
            self.others.copy(),
            self.booked.copy(),
            self.queued.copy(),
            self.unknown_owners.copy(),
            self.particular.copy(),
        )

    def shortfalls(self, node: Node, wanted: Amounts) -> dict[str, int]:
        if node.others is None:
            return {}
        return {
            name: short
            for name, amount in wanted
            if (short := self.others.get(name, 0) + amount - node.others.get(name, 0)) > 0
        }


class Trial:
    """A copy of one node's bookings, to see what it would offer if some of them ended."""

    def __init__(self, node: Node, totals: Totals) -> None:
        self._node = node
        self._totals = totals.copy()
        self.removed: dict[str, Booking] = {}

    def remove(self, keys: Iterable[str]) -> None:
        for key in keys:
            booking = self.removed[key] = self._totals.bookings[key]
            self._totals.count(key, booking, -1)

    def restore(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._totals.count(key, self.removed.pop(key), 1)

    def state(self) -> NodeState:
        node = self._node
        if node.alignment is not None:
            node = replace(node, alignment=_with_cpus_of(node.alignment, node.cards, self.removed))
        return state_of(node, self._totals)

    def shortfalls(self, wanted: Amounts) -> dict[str, int]:
        return self._totals.shortfalls(self._node, wanted)


def state_of(node: Node, totals: Totals) -> NodeState:
    booked, queued = totals.booked.get, totals.queued.get
    cards = tuple(
        [CardState(c, booked(c.uuid, NO_LOAD), queued(c.uuid, NO_LOAD)) for c in node.cards]
    )
    if totals.particular:
        cards = tuple(
            _with_instances(s, totals.particular.values()) if s.card.mig else s for s in cards
        )
    return NodeState(
        node.name,
        cards,
        None if node.cpu_milli is None else node.cpu_milli - totals.cpu_milli,
        None if node.host_memory_mib is None else node.host_memory_mib - totals.host_memory_mib,
        tuple(totals.unknown_owners.values()),
        node.alignment and _less_booked_cpus(node.alignment, node.cards, totals.particular),
    )


def _with_instances(state: CardState, bookings: Collection[Booking]) -> CardState:
    held: list[Instance] = []
    awaited: list[Instance] = []
    for booking in bookings:
        on_card = by_card(booking.grants).get(state.card.uuid, ())
        (awaited if booking.waiting else held).extend(instances_of(on_card))
    unknown = next((booking.owner for booking in bookings if booking.instances_unknown), None)
    return replace(state, held=tuple(held), awaited=tuple(awaited), unknown_owner=unknown)


def _less_booked_cpus(
    alignment: Alignment, cards: Iterable[Card], bookings: Mapping[str, Booking]
) -> Alignment:
    """Subtracts the CPUs that kubelet has yet to give, on each NUMA node where they may come."""
    numa_of = {card.uuid: card.numa for card in cards}
    free = dict(alignment.free_cpus)
    for key, booking in bookings.items():
        if key not in alignment.counted:
            near = {numa_of.get(grant.uuid) for grant in booking.grants}
            for numa in [numa for numa in free if numa in near] or list(free):
                free[numa] -= booking.exclusive_cpus
    return replace(alignment, free_cpus=free)


def _with_cpus_of(
    alignment: Alignment, cards: Iterable[Card], ended: Mapping[str, Booking]
) -> Alignment:
    """Gives back the CPUs of ended bookings, where it is sure which NUMA node they are on."""
    if alignment.policy is not TopologyPolicy.SINGLE_NUMA_NODE:
        return alignment
    numa_of = {card.uuid: card.numa for card in cards}
    free = dict(alignment.free_cpus)
    for key in ended.keys() & alignment.counted:
        near = {numa_of.get(grant.uuid) for grant in ended[key].grants}
        if len(near) == 1 and (numa := near.pop()) in free:
            free[numa] += ended[key].exclusive_cpus
    return replace(alignment, free_cpus=free)
