"""The pods that must end before a waiting pod has room, with those ahead of it served first."""

from collections.abc import Sequence

from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.waiting import listed
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.model.units import counted
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.core.preemption.on_node import spare
from gpuslice.core.queueing.waiters import Scope, Waiter
from gpuslice.offline.forecast import Forecast

_NODES_TO_CLEAR = 8
_MOST_ROUNDS = 8


class InTheWay:
    def __init__(self, forecast: Forecast, queued: QueuedPod, request: PodRequest) -> None:
        self._ledger = forecast.ledger
        self._promises = forecast.cycle.promises
        self._queued = queued
        self._request = request
        queue = forecast.cycle.queue
        is_queued = queue.get(queued.key) is not None
        self._ahead: list[tuple[Waiter, int, Scope]] = []  # each with the number of its line
        for number, line in enumerate(queue.lines()):
            if is_queued:
                ahead = [each for each in line if each.order < queued.order]
            else:
                ahead = [each for each in line if each.priority >= queued.priority]
            if ahead and (scope := ahead[0].scope()):
                self._ahead += [(each, number, scope) for each in ahead]
        self._ahead.sort(key=lambda each: each[0].order)
        self._is_far_back = False

    def advice(self, names: Sequence[str]) -> str | None:
        """To wait for the fewest pods that would make room on one of the emptiest nodes."""
        options: list[list[Booking]] = []
        states = map(self._ledger.state, names)
        for node in sorted(states, key=lambda node: -sum(s.room_mib for s in node.cards)):
            if len(options) == _NODES_TO_CLEAR:
                break
            if place([node.emptied()], self._request, FirstFit()):
                options.append(self._on(node.name))
        if found := min(filter(None, options), key=len, default=None):
            return f"Wait for {listed([each.owner for each in found])} to end ({found[0].node})."
        if self._is_far_back:
            ahead = counted(len(self._ahead), "pod")
            return f"Wait for its turn, after {ahead} ahead of it in the queue."
        return None

    def _on(self, name: str) -> list[Booking]:
        """Ends pods on a copy of the node and lets those ahead move in, until this one has room."""
        node = self._ledger.node(name)
        assert node is not None
        ledger = Ledger([node], self._ledger.bookings_on(name))
        ended: list[Booking] = []
        # One that has room kept here is in the ledger already.
        served = {key for key, each in self._promises.items() if each.placement.node == name}
        for _ in range(_MOST_ROUNDS):
            here, trial = ledger.bookings_on(name), ledger.trial(name)
            holders = sorted((k for k in here if here[k].grants), key=lambda k: (_size(here[k]), k))
            trial.remove(holders)
            if spare(trial, holders, self._request, self._queued.booking.others) is None:
                return []
            for key, booking in reversed(trial.removed.items()):
                ledger.release(key)
                ended.append(booking)
            self._serve_those_ahead(ledger, name, served)
            if _place(ledger, name, self._request, self._queued):
                return ended
        self._is_far_back = True
        return []

    def _serve_those_ahead(self, ledger: Ledger, name: str, served: set[str]) -> None:
        full: set[int] = set()  # the lines of which a pod has found no room
        for waiter, line, scope in self._ahead:
            if line in full or waiter.key in served:
                continue
            may_come = (scope.among is None or name in scope.among) and scope.admits(name)
            if may_come and (found := _place(ledger, name, scope.request, waiter)):
                ledger.book(waiter.key, waiter.booked(found))
                served.add(waiter.key)
            else:
                full.add(line)


def _place(ledger: Ledger, name: str, request: PodRequest, waiter: Waiter) -> Placement | None:
    is_short = ledger.shortfalls(name, waiter.booking.others)
    return None if is_short else place([ledger.state(name)], request, FirstFit())


def _size(booking: Booking) -> int:
    return sum(grant.memory_mib or 0 for grant in booking.grants)
