"""Whose turn it is: a pod that is new, or a parked one that new room may serve."""

from collections.abc import Callable, Mapping, Set

from gpuslice.core.ledger.states import NodeState
from gpuslice.core.queueing.order import Lane, Queue
from gpuslice.core.queueing.parked import ANY_SIZE, Sizes, sizes_offered
from gpuslice.core.queueing.room import Room
from gpuslice.core.queueing.waiters import Order, Promise, Waiter

_FEW_NODES = 64  # beyond this, the placer's index finds new room faster than a look at each node


class Turns:
    def __init__(
        self,
        queue: Queue,
        room: Room,
        promises: Mapping[str, Promise],
        is_owed: Callable[[Waiter], bool],
    ) -> None:
        self._is_owed = is_owed
        self._queue, self._room, self._promises = queue, room, promises
        self._ledger = room.ledger
        # Nodes with room that parked pods have not been offered, and how far that has got by lane.
        self._roomier: set[str] = set()
        self._offered_up_to: dict[str, Order] = {}
        self._offers: dict[int, Sizes] = {}

    def note_room(self, node: str) -> None:
        self._roomier.add(node)
        self._offered_up_to.clear()
        self._offers.clear()

    def note_taken(self) -> None:
        self._offers.clear()

    def note_added(self, waiter: Waiter) -> None:
        """It may now lead a line that the offer has yet to reach."""
        lane = self._queue.lane_of(waiter)
        if lane in self._offered_up_to and waiter.order < self._offered_up_to[lane]:
            del self._offered_up_to[lane]

    def next(self) -> tuple[Waiter | None, Set[str] | None]:
        """The next pod, and the only nodes that it need be tried on, if that is not all."""
        heads: list[tuple[Waiter, Lane | None]] = []
        is_offering = False
        for lane in self._queue.lanes.values():
            due, parked = lane.first_due(), None
            if self._roomier:
                parked = lane.first_parked(self._offered_up_to.get(lane.team), self._offer)
                is_offering |= parked is not None
            if parked is not None and (due is None or parked.order < due.order):
                heads.append((parked, lane))
            elif due is not None:
                heads.append((due, None))
        if self._roomier and not is_offering:
            self._roomier, self._offered_up_to = set(), {}
        if not heads:
            return None, None
        waiter, offered_in = heads[0] if len(heads) == 1 else min(heads, key=self._rank)
        if offered_in is None:
            return waiter, None
        self._offered_up_to[offered_in.team] = waiter.order
        is_local = len(self._roomier) <= _FEW_NODES and waiter.key not in self._promises
        return waiter, (self._ledger.names() & self._roomier if is_local else None)

    def _rank(self, head: tuple[Waiter, object]) -> tuple[float, int, float, Order]:
        """Between teams: guarantees first, then priority, and then the weights."""
        waiter, teams = head[0], self._room.teams
        team = waiter.team
        filled = teams.used[team] / teams.guarantee(team) if self._is_owed(waiter) else 1
        return filled, -waiter.priority, teams.appetite(team), waiter.order

    def _offer(self, priority: int) -> Sizes:
        if len(self._roomier) > _FEW_NODES:
            return ANY_SIZE
        if priority not in self._offers:
            names = self._ledger.names() & self._roomier
            self._offers[priority] = sizes_offered(self._open_to(priority, n) for n in names)
        return self._offers[priority]

    def _open_to(self, priority: int, name: str) -> NodeState:
        """The node without all that a pod of this priority might have ended."""
        if not self._room.outranks_any(priority):
            return self._ledger.state(name)
        trial = self._ledger.trial(name)
        trial.remove(
            key
            for key, booking in self._ledger.bookings_on(name).items()
            if booking.standing.priority < priority or booking.standing.leaves_at is not None
        )
        return trial.state()
