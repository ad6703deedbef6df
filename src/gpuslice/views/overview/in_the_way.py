"""The pods that must end before a waiting pod has room, with those ahead of it served first."""

import math
from collections.abc import Sequence
from itertools import groupby

from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.waiting import listed
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.model.units import counted
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.core.preemption.on_node import spare
from gpuslice.core.queueing.gangs import Attempt, still_needed
from gpuslice.core.queueing.waiters import Order, Scope, Waiter
from gpuslice.core.refusals.told import Told, naming
from gpuslice.offline.forecast import Forecast

_NODES_TO_CLEAR = 8
_MOST_ROUNDS = 8


def those_ahead(forecast: Forecast, queued: QueuedPod) -> list[tuple[Waiter, int]]:
    """The pods that are offered room before this one, in order, each with the number of its line.

    A gang comes at the place of its first member, and not at all while it lacks members.
    """
    queue, teams = forecast.cycle.queue, forecast.cycle.teams
    teams.catch_up(forecast.now)

    def rank(waiter: Waiter, order: Order) -> tuple[object, ...]:
        if not queue.is_by_team:
            return order
        # As the cycle's turns, though a snapshot does not show what teams have lately borrowed.
        team = waiter.team
        is_owed = forecast.cycle.seating.is_owed(waiter)
        filled = teams.used[team] / teams.guarantee(team) if is_owed else 1
        return filled, order[0], teams.appetite(team), order

    own = queued.order if queue.get(queued.key) else (-queued.priority, math.inf, 0, 0, 0)
    own_rank, ahead = rank(queued, own), []
    for number, line in enumerate(queue.lines()):
        first = line[0]
        is_gang = first.gang is not None and first.gang != queued.gang
        if is_gang and len(line) < still_needed(forecast.ledger, line, forecast.now):
            continue
        for each in line:
            leader = first if is_gang else each
            its_rank = rank(leader, leader.order)
            if leader.order < own if each.team == queued.team else its_rank < own_rank:
                ahead.append((its_rank, each, number))
    return [(each, number) for _, each, number in sorted(ahead, key=lambda each: each[0])]


class InTheWay:
    def __init__(self, forecast: Forecast, queued: QueuedPod, request: PodRequest) -> None:
        self._ledger = forecast.ledger
        self._promises = forecast.cycle.promises
        self._queued = queued
        self._request = request
        self._ahead: list[tuple[Waiter, int, Scope]] = []  # each with the number of its line
        self._gangs: dict[int, Attempt] = {}  # by line: how far each gets with the free room
        scopes: dict[int, Scope | None] = {}
        for waiter, line in those_ahead(forecast, queued):
            gang = waiter.gang if waiter.gang != queued.gang else None
            if gang and line not in self._gangs:
                with forecast.cycle.seating.attempting(gang.name, forecast.now) as attempt:
                    self._gangs[line] = attempt
            if gang or line not in scopes:
                scopes[line] = waiter.scope()
            if scope := scopes[line]:
                self._ahead.append((waiter, line, scope))
        self._is_far_back = False

    def advice(self, names: Sequence[str]) -> Told | None:
        """To wait for the fewest pods that would make room on one of the emptiest nodes."""
        options: list[list[Booking]] = []
        states = map(self._ledger.state, names)
        for node in sorted(states, key=lambda node: -sum(s.room_mib for s in node.cards)):
            if len(options) == _NODES_TO_CLEAR:
                break
            if place([node.emptied()], self._request, FirstFit()):
                options.append(self._on(node.name))
        if found := min(filter(None, options), key=len, default=None):
            owners, name = listed([each.owner for each in found]), found[0].node
            return naming(f"Wait for {owners} to end ({name}).", name)
        if self._is_far_back:
            ahead = counted(len(self._ahead), "pod")
            return Told(f"Wait for its turn, after {ahead} ahead of it in the queue.")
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
        for line, entries in groupby(self._ahead, key=lambda each: each[1]):
            gang, came = self._gangs.get(line), []
            seats = gang.seated if gang else {}
            elsewhere = {key for key, each in seats.items() if each.placement.node != name}
            for waiter, _, scope in entries:
                if line in full or waiter.key in served or waiter.key in elsewhere:
                    continue
                may_come = (scope.among is None or name in scope.among) and scope.admits(name)
                if may_come and (found := _place(ledger, name, scope.request, waiter)):
                    ledger.book(waiter.key, waiter.booked(found))
                    came.append(waiter.key)
                elif gang is None:
                    full.add(line)
            if gang is None or len(came) + len(elsewhere) >= gang.needed:
                served.update(came)
            else:  # a gang takes nothing until all of it has room
                for key in came:
                    ledger.release(key)


def _place(ledger: Ledger, name: str, request: PodRequest, waiter: Waiter) -> Placement | None:
    is_short = ledger.shortfalls(name, waiter.booking.others)
    return None if is_short else place([ledger.state(name)], request, FirstFit())


def _size(booking: Booking) -> int:
    return sum(grant.memory_mib or 0 for grant in booking.grants)
