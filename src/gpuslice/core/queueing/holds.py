"""Holding room for a pod that smaller ones keep passing, until those in its way have finished."""

import heapq
from dataclasses import dataclass

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.preemption.on_node import spare
from gpuslice.core.queueing.waiters import Promise, Scope, Waiter

_COMPARED = 16


@dataclass(frozen=True, kw_only=True)
class HoldRules:
    after_seconds: float = 300  # the wait that earns a hold
    renew_seconds: float = 1800  # then the place is chosen again
    most_share: float = 0.1  # of all cards. One hold is always allowed.
    fresh_seconds: float = 600  # what even a pod that has just started is expected to run on


def cards_held(promise: Promise) -> int:
    return max(1, len({grant.uuid for grant in promise.placement.grants}))


def hold_for(
    ledger: Ledger, waiter: Waiter, scope: Scope, rules: HoldRules, now: float
) -> Promise | None:
    """The place whose pods should finish first. The longer one has run, the longer it will."""

    def expected(key: str) -> float:
        booking = ledger.booking(key)
        assert booking is not None
        standing = booking.standing
        if standing.leaves_at is not None:
            return 0
        return max(0, now - standing.started) + rules.fresh_seconds

    names = ledger.names() if scope.among is None else scope.among
    emptiest = [
        (-sum(card.room_mib for card in ledger.state(name).cards), name)
        for name in names
        if name in ledger.names()
    ]
    heapq.heapify(emptiest)
    found: list[tuple[float, Promise]] = []
    while emptiest and len(found) < _COMPARED:
        if not scope.admits(name := heapq.heappop(emptiest)[1]):
            continue
        # Pods without cards are not ours to keep away, so others would take their place.
        ending = [
            key
            for key, each in ledger.bookings_on(name).items()
            if each.grants and not each.standing.promised
        ]
        trial = ledger.trial(name)
        trial.remove(ending)
        ending.sort(key=expected, reverse=True)
        placement = spare(trial, ending, scope.request, waiter.booking.others)
        if placement is not None and trial.removed:
            promise = Promise(waiter, placement, tuple(trial.removed), now, is_hold=True)
            found.append((sum(map(expected, trial.removed)), promise))
    return min(found, key=lambda each: each[0])[1] if found else None
