"""Who holds what on each card.

The ledger records and never refuses: it is derived from pods or processes that exist whether or
not they fit. Placement does the refusing. Bookings may arrive before their node or outlive it.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.standing import FIXED, Replicas, Standing
from gpuslice.core.ledger.turnover import Turnover
from gpuslice.core.model.cards import FULL_COMPUTE, Alignment, Card, Node, TopologyPolicy
from gpuslice.core.model.grants import NO_LOAD, Grants, Load, by_card, charge, instances_of, peaks
from gpuslice.core.model.mig import Instance, overlap, places, slices_of
from gpuslice.core.model.quotas import NO_CHARGE, Charge

Amounts = tuple[tuple[str, int], ...]  # of a node's other resources, by name


class Booking(Struct, frozen=True, kw_only=True):
    owner: str
    node: str
    grants: Grants = ()
    cpu_milli: int = 0
    host_memory_mib: int = 0
    exclusive_cpus: int = 0
    others: Amounts = ()
    standing: Standing = FIXED
    # The owner is held until its cards have room. Nothing is booked, but newcomers keep clear.
    waiting: bool = False
    # The owner may be using any card of the node, so the node takes no more.
    cards_unknown: bool = False
    # The same, for its cards in MIG mode alone.
    instances_unknown: bool = False
    # Whose quotas it counts against, and the traits by which a quota may leave it out.
    namespace: str = ""
    traits: frozenset[str] = frozenset()


class CardState(Struct, frozen=True):
    card: Card
    booked: Load = NO_LOAD
    queued: Load = NO_LOAD
    # The MIG instances among those.
    held: tuple[Instance, ...] = ()
    awaited: tuple[Instance, ...] = ()
    unknown_owner: str | None = None  # who may have any of its instances

    @property
    def taken(self) -> Load:
        return self.booked if self.queued is NO_LOAD else self.booked + self.queued

    @property
    def booked_mib(self) -> int | None:
        """The memory booked, or None where tenants have all or part of a card of unknown size."""
        booked = self.booked
        unsized = booked.whole or (booked.tenants and not booked.memory_mib)
        return None if unsized and self.card.total_mib is None else booked.memory_mib

    @property
    def free_mib(self) -> int | None:
        """Bookable less booked memory: negative if oversold, and None if the size is unknown."""
        bookable = self.card.bookable_mib
        return None if bookable is None else bookable - self.booked.memory_mib

    @property
    def oversold(self) -> bool:
        return (self.free_mib or 0) < 0 or self.booked.compute > FULL_COMPUTE or overlap(self.held)

    @property
    def taken_slices(self) -> int:
        return slices_of((*self.held, *self.awaited))

    @property
    def blocked_slices(self) -> int:
        """The slices where no instance can be made: taken ones, and those of existing instances."""
        return self.taken_slices | slices_of(self.card.instances)

    @property
    def offered(self) -> list[Instance]:
        """The MIG instances that are free, and every place where one could be made."""
        card, taken, blocked = self.card, self.taken_slices, self.blocked_slices
        fixed = [each for each in card.instances if not (each.unusable or each.slices & taken)]
        return fixed + [e for each in card.profiles for e in places(each) if not e.slices & blocked]

    @property
    def room_mib(self) -> int:
        """The memory that a newcomer could have: what is free, less what held pods wait for."""
        return (self.free_mib or 0) - self.queued.memory_mib


class NodeState(Struct, frozen=True):
    name: str
    cards: tuple[CardState, ...]
    free_cpu_milli: int | None = None
    free_host_memory_mib: int | None = None
    unknown_owners: tuple[str, ...] = ()
    alignment: Alignment | None = None

    def emptied(self) -> "NodeState":
        """The same cards once every booking has ended."""
        return NodeState(self.name, tuple(CardState(state.card) for state in self.cards))

    def idle(self) -> "NodeState":
        """The node with no booking, stranger, fault or cordon, to tell "not now" from "never"."""
        cards = (
            replace(
                state.card,
                unmanaged_mib=0,
                fault=None,
                cordoned=False,
                instances=()
                if state.card.profiles
                else tuple(replace(e, unusable=not e.devices) for e in state.card.instances),
            )
            for state in self.cards
        )
        return NodeState(self.name, tuple(map(CardState, cards)))


@dataclass(slots=True)
class _Totals:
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

    def copy(self) -> "_Totals":
        return _Totals(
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


_NOTHING = _Totals()


class Trial:
    """A copy of one node's bookings, to see what it would offer if some of them ended."""

    def __init__(self, node: Node, totals: _Totals) -> None:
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
        return _state(node, self._totals)

    def shortfalls(self, wanted: Amounts) -> dict[str, int]:
        return self._totals.shortfalls(self._node, wanted)


class Ledger:
    def __init__(
        self, nodes: Iterable[Node] = (), bookings: Mapping[str, Booking] | None = None
    ) -> None:
        self.turnover = Turnover()
        self.holders = 0  # bookings with cards
        self.priorities = Counter[int]()  # of the bookings that could be evicted
        self.replicas: dict[str, Replicas] = {}  # by workload
        self._nodes = {node.name: node for node in nodes}
        self.cards = sum(len(node.cards) for node in self._nodes.values())
        self._promised: dict[str, Booking] = {}
        self._bookings: dict[str, Booking] = {}
        self._totals: dict[str, _Totals] = {}
        self._states: dict[str, NodeState] = {}
        self._charges: dict[str, dict[frozenset[str], Charge]] = {}
        self._followers: list[dict[str, None]] = []
        for key, booking in (bookings or {}).items():
            self.book(key, booking)

    def set_node(self, node: Node) -> None:
        self.cards += len(node.cards) - len(self._nodes.get(node.name, Node("")).cards)
        self._nodes[node.name] = node
        self._touch(node.name)

    def remove_node(self, name: str) -> None:
        if (node := self._nodes.pop(name, None)) is not None:
            self.cards -= len(node.cards)
            self._touch(name)

    def follow(self) -> dict[str, None]:
        """A feed of changed nodes' names, at first all. The caller clears it as it reads."""
        changed = dict.fromkeys(self._nodes)
        self._followers.append(changed)
        return changed

    def node(self, name: str) -> Node | None:
        return self._nodes.get(name)

    def booking(self, key: str) -> Booking | None:
        return self._bookings.get(key)

    def names(self) -> Set[str]:
        return self._nodes.keys()

    def bookings_on(self, node: str) -> Mapping[str, Booking]:
        return self._totals.get(node, _NOTHING).bookings

    def promised_below(self, priority: int) -> Iterable[str]:
        """The nodes where room is kept for pods of a lower priority."""
        kept = self._promised.values()
        return dict.fromkeys(each.node for each in kept if each.standing.priority < priority)

    def shortfalls(self, node: str, wanted: Amounts) -> dict[str, int]:
        """How much the node lacks of each of these resources, if any."""
        return self._totals.get(node, _NOTHING).shortfalls(self._nodes[node], wanted)

    def trial(self, node: str) -> Trial:
        return Trial(self._nodes[node], self._totals.get(node, _NOTHING))

    def book(self, key: str, booking: Booking) -> None:
        """Records a booking in the place of what `key` held, so a repeated event counts once."""
        self.release(key)
        self._bookings[key] = booking
        self._count(key, booking, 1)
        if booking.grants and not booking.standing.promised:
            self.turnover.came(key)

    def release(self, key: str) -> None:
        if (booking := self._bookings.pop(key, None)) is not None:
            self._count(key, booking, -1)
            if booking.grants and not booking.standing.promised:
                self.turnover.went(key)

    def state(self, name: str) -> NodeState:
        if name not in self._states:
            self._states[name] = _state(self._nodes[name], self._totals.get(name, _NOTHING))
        return self._states[name]

    def states(self) -> list[NodeState]:
        return [self.state(name) for name in self._nodes]

    def charges(self, namespace: str) -> Mapping[frozenset[str], Charge]:
        """What the namespace's bookings count against quotas, added up for each set of traits."""
        return self._charges.get(namespace, {})

    def _touch(self, name: str) -> None:
        self._states.pop(name, None)
        for changed in self._followers:
            changed[name] = None

    def _charge(self, booking: Booking, sign: int) -> None:
        charges = self._charges.setdefault(booking.namespace, {})
        total = charges.pop(booking.traits, NO_CHARGE).plus(charge(booking.grants), sign)
        if total != NO_CHARGE:
            charges[booking.traits] = total
        elif not charges:
            del self._charges[booking.namespace]

    def _count_standing(self, key: str, booking: Booking, sign: int) -> None:
        standing = booking.standing
        if standing.promised and sign > 0:
            self._promised[key] = booking
        elif standing.promised:
            del self._promised[key]
        if standing.evictable:
            self.priorities[standing.priority] += sign
            if not self.priorities[standing.priority]:
                del self.priorities[standing.priority]
        if standing.workload and standing.leaves_at is None and not standing.promised:
            if (replicas := self.replicas.get(standing.workload)) is None:
                replicas = self.replicas[standing.workload] = Replicas()
            replicas.count(booking.node, {grant.uuid for grant in booking.grants}, sign)
            if not replicas.total:
                del self.replicas[standing.workload]

    def _count(self, key: str, booking: Booking, sign: int) -> None:
        self.holders += sign if booking.grants else 0
        if booking.namespace and booking.grants:
            self._charge(booking, sign)
        self._count_standing(key, booking, sign)
        if (totals := self._totals.get(booking.node)) is None:
            totals = self._totals[booking.node] = _Totals()
        totals.count(key, booking, sign)
        if not totals.bookings:
            del self._totals[booking.node]
        if booking.node in self._nodes:
            self._touch(booking.node)


def _state(node: Node, totals: _Totals) -> NodeState:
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
