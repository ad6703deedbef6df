"""Who holds what on each card.

The ledger records and never refuses: it is derived from pods or processes that exist whether or
not they fit. Placement does the refusing. Bookings may arrive before their node or outlive it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager

from gpuslice.core.ledger.charges import Charges
from gpuslice.core.ledger.members import Members
from gpuslice.core.ledger.standing import Replicas
from gpuslice.core.ledger.states import Amounts, Booking, NodeState
from gpuslice.core.ledger.totals import Totals, Trial, state_of
from gpuslice.core.ledger.turnover import Turnover
from gpuslice.core.model.cards import Node
from gpuslice.core.model.quotas import Charge

_NOTHING = Totals()


class Ledger:
    def __init__(
        self, nodes: Iterable[Node] = (), bookings: Mapping[str, Booking] | None = None
    ) -> None:
        self.turnover = Turnover()
        self.holders = 0  # bookings with cards
        self.priorities = Counter[int]()  # of the bookings that could be evicted
        self.replicas: dict[str, Replicas] = {}  # by workload
        self.members = Members()
        self.promised: dict[str, Booking] = {}
        self.repelling: dict[Hashable, dict[str, Booking]] = {}  # by each of their terms
        self.lifted: set[tuple[Hashable, str]] = set()  # terms that left a node. Readers clear it.
        self._nodes = {node.name: node for node in nodes}
        self.cards = sum(len(node.cards) for node in self._nodes.values())
        self._bookings: dict[str, Booking] = {}
        self._totals: dict[str, Totals] = {}
        self._states: dict[str, NodeState] = {}
        self._charges = Charges(self._nodes)
        self._undo: dict[str, Booking | None] | None = None
        self._followers: list[dict[str, None]] = []
        for key, booking in (bookings or {}).items():
            self.book(key, booking)

    def set_node(self, node: Node) -> set[str]:
        """Returns the namespaces whose charges may have changed with its cards."""
        before = self._nodes.get(node.name, Node(""))
        self.cards += len(node.cards) - len(before.cards)
        self._nodes[node.name] = node
        self._touch(node.name)
        if node.name not in self._totals or _sizes(node) == _sizes(before):
            return set()
        return self._charges.reprice(self.bookings_on(node.name))

    def remove_node(self, name: str) -> None:
        if (node := self._nodes.pop(name, None)) is not None:
            self.cards -= len(node.cards)
            self._touch(name)
            self._charges.reprice(self.bookings_on(name))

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
        kept = self.promised.values()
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
        if booking.grants and not booking.standing.promised and self._undo is None:
            self.turnover.came(key)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Takes back, at its end, all that was booked and released within it."""
        outer, lifted = self._undo, self.lifted
        undo = self._undo = {}
        self.lifted = set()
        try:
            yield
        finally:
            for key, booking in undo.items():
                self.book(key, booking) if booking else self.release(key)
            self._undo, self.lifted = outer, lifted

    def release(self, key: str) -> None:
        if self._undo is not None:
            self._undo.setdefault(key, self._bookings.get(key))
        if (booking := self._bookings.pop(key, None)) is not None:
            self._count(key, booking, -1)
            if booking.grants and not booking.standing.promised and self._undo is None:
                self.turnover.went(key)

    def state(self, name: str) -> NodeState:
        if name not in self._states:
            self._states[name] = state_of(self._nodes[name], self._totals.get(name, _NOTHING))
        return self._states[name]

    def states(self) -> list[NodeState]:
        return [self.state(name) for name in self._nodes]

    def charges(
        self, namespace: str, priority: int | None = None
    ) -> Mapping[frozenset[str], Charge]:
        """What the namespace's bookings count against quotas, added up for each set of traits.

        For a pod of this `priority`, room that is only promised to less important pods is left out.
        """
        return self._charges.of(namespace, priority)

    def _touch(self, name: str) -> None:
        self._states.pop(name, None)
        for changed in self._followers:
            changed[name] = None

    def _count_standing(self, key: str, booking: Booking, sign: int) -> None:
        standing = booking.standing
        if standing.promised and sign > 0:
            self.promised[key] = booking
        elif standing.promised:
            del self.promised[key]
        if standing.gang:
            self.members.count(key, booking, sign)
        if standing.shares:
            self.members.count_sharer(key, booking, sign)
        for term in standing.repels:
            if sign > 0:
                self.repelling.setdefault(term, {})[key] = booking
                self.lifted.discard((term, booking.node))
                continue
            self.lifted.add((term, booking.node))
            del self.repelling[term][key]
            if not self.repelling[term]:
                del self.repelling[term]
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
            self._charges.count(key, booking, sign)
        self._count_standing(key, booking, sign)
        if (totals := self._totals.get(booking.node)) is None:
            totals = self._totals[booking.node] = Totals()
        totals.count(key, booking, sign)
        if not totals.bookings:
            del self._totals[booking.node]
        if booking.node in self._nodes:
            self._touch(booking.node)


def _sizes(node: Node) -> list[tuple[str, int | None, int | None]]:
    return [(card.uuid, card.total_mib, card.usable_mib) for card in node.cards]
