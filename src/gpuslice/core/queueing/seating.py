"""Finding room for a pod or for a whole gang. The ledger is left as it was."""

import math
from collections.abc import Container, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import NamedTuple

from gpuslice.core.ledger.teams import card_memory
from gpuslice.core.preemption.victims import Preemption
from gpuslice.core.queueing.gangs import (
    LEADER_SECONDS,
    Attempt,
    is_stand_in,
    lineup,
    missing,
    still_needed,
)
from gpuslice.core.queueing.holds import HoldRules, hold_for
from gpuslice.core.queueing.order import Queue
from gpuslice.core.queueing.promises import Promises
from gpuslice.core.queueing.room import Claim, Room
from gpuslice.core.queueing.waiters import Promise, Waiter, promise_key

# A large gang that nearly fits is costly to try, so it rests for a while between two tries.
_LARGE_GANG = 32
_REST_SECONDS_A_MEMBER = 0.005

Seats = Sequence[tuple[Waiter, Preemption]]


class Found(NamedTuple):
    seats: Seats = ()
    claim: Claim | None = None  # unless the room is free
    again_at: float = math.inf  # without seats: when to try again even if nothing changes


class Seating:
    def __init__(self, room: Room, queue: Queue, kept: Promises) -> None:
        self._room, self._ledger, self._queue, self._kept = room, room.ledger, queue, kept
        self._resting: dict[str, float] = {}  # gangs, and until when

    def find(self, waiter: Waiter, within: Set[str] | None, now: float) -> Found:
        if waiter.gang:
            return self._for_gang(waiter, waiter.gang.name, now)
        if (kept := self._kept.by_key.get(waiter.key)) is None:
            return self._for_pod(waiter, None, within, now)
        with self._ledger.tentatively():
            self._ledger.release(kept.key)
            return self._for_pod(waiter, kept, within, now)

    def hold(
        self, waiter: Waiter, most_cards: float, busy: Container[str], rules: HoldRules, now: float
    ) -> Seats:
        """Room that will come free as pods finish. A gang gets no more than `most_cards`."""
        if waiter.gang is None:
            with self._ledger.tentatively():
                self._ledger.release(promise_key(waiter.key))
                found = hold_for(self._ledger, waiter, busy, rules, now)
            return [(waiter, found)] if found else ()
        with self.attempting(waiter.gang.name, now) as attempt:
            if len(attempt.members) < attempt.needed or attempt.is_enough:
                return ()
            attempt.hold_room(busy, rules)
        cards = {grant.uuid for each in attempt.seated.values() for grant in each.placement.grants}
        return _seats(attempt) if 0 < len(cards) <= most_cards else ()

    def is_owed(self, waiter: Waiter) -> bool:
        """Whether the pod, or enough of its gang, may fit within its team's guarantee."""
        teams, team = self._room.teams, waiter.team
        if not teams.guarantee(team):
            return False
        members = self._queue.members(waiter.gang.name) if waiter.gang else [waiter]
        needed = max(1, missing(self._ledger, waiter)) if waiter.gang else 1
        asked = sum(sorted(teams.least_mib(each.request) for each in members)[:needed])
        kept = (self._ledger.booking(promise_key(each.key)) for each in members)
        own = sum(card_memory(each) for each in kept if each and not each.standing.held)
        fits = teams.taken(team) - own + max(1, asked) <= teams.guarantee(team)
        return fits and any(each.request.requests for each in members)

    @contextmanager
    def attempting(self, gang: str, now: float) -> Iterator[Attempt]:
        """Within this, as many of the gang's waiting members are booked as free room can take."""
        members, needed = lineup(self._ledger, self._queue.members(gang), now)
        first: Sequence[Waiter] = ()
        while True:
            attempt = Attempt(self._room, members, needed, now, first)
            with self._ledger.tentatively():
                if len(members) >= needed:
                    attempt.take_free_room(self._kept.of_gang(gang))
                # A member that could go anywhere may have taken the only place of another.
                if first or not (first := attempt.crowded_out()):
                    yield attempt
                    return

    def _for_pod(
        self, waiter: Waiter, kept: Promise | None, within: Set[str] | None, now: float
    ) -> Found:
        if (scope := waiter.scope(within)) is None:
            return Found()
        if placement := self._room.free_place(waiter, scope):
            return Found([(waiter, Preemption(placement))])
        for claim in self._claims(waiter, kept, now):
            if found := self._room.made_for(waiter, scope, claim, now):
                return Found([(waiter, found)], claim)
        return Found()

    def _for_gang(self, first: Waiter, gang: str, now: float) -> Found:
        members, promises = self._queue.members(gang), self._kept.of_gang(gang).values()
        kept = next(iter(promises), None)
        if kept and not kept.is_hold and self._kept.is_under_way(promises, now):
            return Found()
        if len(members) < still_needed(self._ledger, members, now):
            alone_at = first.arrival + LEADER_SECONDS
            is_leader = first.gang and first.gang.leader_first and now < alone_at
            return Found(again_at=alone_at if is_leader else math.inf)
        if now < self._resting.get(gang, now):
            return Found(again_at=self._resting[gang])
        with self.attempting(gang, now) as free:
            if free.is_enough:
                return Found(_seats(free))
        with self._ledger.tentatively():
            for promise in promises:
                self._ledger.release(promise.key)
            for claim in self._claims(first, kept, now):
                with self._ledger.tentatively():
                    attempt = Attempt(self._room, free.members, free.needed, now)
                    if attempt.make_room(free.seated, claim):
                        return Found(_seats(attempt), claim)
        if len(free.seated) >= _LARGE_GANG:
            self._resting = {name: until for name, until in self._resting.items() if until > now}
            self._resting[gang] = now + len(free.seated) * _REST_SECONDS_A_MEMBER
        return Found()

    def _claims(self, waiter: Waiter, kept: Promise | None, now: float) -> Iterator[Claim]:
        """None for a pod that is evicting others, and none that it has room held by already."""
        if kept is None or kept.is_hold:
            self._room.teams.catch_up(now)
            for claim in self._room.claims(waiter, self.is_owed(waiter)):
                if not (claim is Claim.GUARANTEE_SOON and kept and kept.until < math.inf):
                    yield claim


def _seats(attempt: Attempt) -> Seats:
    seated = attempt.seated if attempt.is_enough else {}
    members = (each for each in attempt.members if not is_stand_in(each))
    return [(each, seated[each.key]) for each in members if each.key in seated]
