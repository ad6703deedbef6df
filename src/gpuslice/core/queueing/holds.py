"""Holding room for a pod that smaller ones keep passing, until those in its way have finished."""

from collections.abc import Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking, NodeState
from gpuslice.core.model.grants import charge
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.core.preemption.on_node import spare
from gpuslice.core.preemption.victims import Preemption
from gpuslice.core.queueing.waiters import Order, Promise, Scope, Waiter

_ESTIMATED = 32
_TRIED = 8
_COMPARED = 2


@dataclass(frozen=True, kw_only=True)
class HoldRules:
    after_seconds: float = 300  # the wait that earns a hold
    renew_seconds: float = 900  # then the place is chosen again
    most_share: float = 0.1  # of all cards. One hold is always allowed.
    fresh_seconds: float = 1800  # what even a pod that has just started is expected to run on
    old_seconds: float = 14_400  # beyond this, age says no more about the time that is left


class Starving:
    """Tells the pods that are being passed over from those whose turn is merely slow to come."""

    def __init__(self) -> None:
        self._furthest: Order | None = None  # of the pods that have been placed
        # For each kind of one-card pod: when one last got its turn after a long wait, and which.
        self._served: dict[tuple[int, bool], tuple[float, Order]] = {}

    def note_placed(self, waiter: Waiter, rules: HoldRules | None, now: float) -> None:
        self._furthest = max(waiter.order, self._furthest or waiter.order)
        if rules and now - waiter.arrival >= rules.after_seconds and _cards(waiter) == 1:
            self._served[_kind(waiter)] = now, waiter.order

    def among(
        self, parked: Iterable[Waiter], most_cards: float, rules: HoldRules, now: float
    ) -> Iterator[Waiter]:
        for waiter in parked:
            if self._furthest is None or waiter.order > self._furthest or most_cards < 1:
                return
            is_due = now - waiter.arrival >= rules.after_seconds and now >= waiter.hold_at
            if is_due and waiter.gang:
                yield waiter
            elif is_due and 0 < (cards := _cards(waiter)) <= most_cards:
                then, ahead = self._served.get(_kind(waiter), (0, waiter.order))
                if cards > 1 or ahead >= waiter.order or now - then >= rules.after_seconds:
                    yield waiter


def _cards(waiter: Waiter) -> int:
    return max((each.cards for each in waiter.request.requests), default=0)


def _kind(waiter: Waiter) -> tuple[int, bool]:
    return waiter.priority, waiter.request.requests[0].whole


def cards_held(together: Iterable[Promise]) -> int:
    return max(1, len({grant.uuid for each in together for grant in each.placement.grants}))


def hold_for(
    ledger: Ledger, waiter: Waiter, busy: Container[str], rules: HoldRules, now: float
) -> Preemption | None:
    """The place whose pods should finish first. The longer one has run, the longer it will.

    On a `busy` node a preemptor is waiting, and might seem to have the hold's room against it.
    """
    if (scope := waiter.scope()) is None:
        return None

    found = []
    for name in _soonest_first(ledger, waiter, scope, busy, rules, now, _ESTIMATED)[:_TRIED]:
        if (held := _hold_on(ledger, name, waiter, scope, rules, now)) is not None:
            awaited = list(filter(None, map(ledger.booking, held.leaving)))
            if _needs_holding(held.placement, awaited):
                found.append((sum(_expected(each, rules, now) for each in awaited), held))
                if len(found) == _COMPARED:
                    break
    return min(found, key=lambda each: each[0])[1] if found else None


def holds_for(
    ledger: Ledger, alike: Sequence[Waiter], busy: Container[str], rules: HoldRules, now: float
) -> Iterator[tuple[Waiter, Preemption]]:
    """Holds for a gang's members, node by node. Book each before taking the next."""
    scope, most = alike[0].scope(), _ESTIMATED + len(alike)
    names = _soonest_first(ledger, alike[0], scope, busy, rules, now, most) if scope else []
    names.reverse()
    for waiter in alike:
        while names:
            held, scope = None, waiter.scope({name := names[-1]})
            if scope is not None and scope.admits(name):
                held = _hold_on(ledger, name, waiter, scope, rules, now)
            if held is not None:
                yield waiter, held
                break
            names.pop()


def _hold_on(
    ledger: Ledger, name: str, waiter: Waiter, scope: Scope, rules: HoldRules, now: float
) -> Preemption | None:
    # Pods without cards are not ours to keep away, so others would take their place.
    here = sorted(ledger.bookings_on(name).items(), key=lambda e: -_expected(e[1], rules, now))
    gang = waiter.gang and waiter.gang.name
    ending = [
        k
        for k, e in here
        if e.grants and not (e.standing.promised or e.standing.gang == gang or scope.needs(e))
    ]
    trial = ledger.trial(name)
    trial.remove(ending)
    placement = spare(trial, ending, scope.request, waiter.booking.others)
    return Preemption(placement, leaving=tuple(trial.removed)) if placement else None


def _expected(booking: Booking, rules: HoldRules, now: float) -> float:
    standing = booking.standing
    if standing.leaves_at is not None:
        return 0
    return min(max(0, now - standing.started), rules.old_seconds) + rules.fresh_seconds


def _soonest_first(
    ledger: Ledger,
    waiter: Waiter,
    scope: Scope,
    busy: Container[str],
    rules: HoldRules,
    now: float,
    most: int,
) -> list[str]:
    def estimate(name: str) -> float:
        """For as many of the node's cards as the pod wants, whatever their size."""
        by_card = {state.card.uuid: 0.0 for state in ledger.state(name).cards}
        for booking in ledger.bookings_on(name).values():
            for grant in booking.grants:
                by_card[grant.uuid] = by_card.get(grant.uuid, 0) + _expected(booking, rules, now)
        return sum(sorted(by_card.values())[: None if waiter.gang else _cards(waiter)])

    names = (name for name in _emptiest_first(ledger, scope) if name not in busy)
    return sorted(islice(names, most), key=estimate)


def _emptiest_first(ledger: Ledger, scope: Scope) -> Iterator[str]:
    """The nodes that could take the pod if they were idle."""
    names = ledger.names() if scope.among is None else ledger.names() & set(scope.among)
    states = sorted(map(ledger.state, sorted(names)), key=_minus_room)
    fits: dict[Hashable, bool] = {}  # by how a node is built
    by_traits = bool(scope.request.filter.selectors)
    for state in states:
        cards = tuple(
            (
                s.card.traits if by_traits else s.card.model,
                s.card.bookable_mib,
                s.card.mig,
                s.card.fault,
                s.card.cordoned,
            )
            for s in state.cards
        )
        node = ledger.node(state.name)
        assert node is not None
        build = cards, node.cpu_milli, node.host_memory_mib
        key = state.name if scope.request.filter.names_cards else build
        if key not in fits:
            fits[key] = place([state.emptied()], scope.request, FirstFit()) is not None
        if fits[key] and scope.admits(state.name):
            yield state.name


def _minus_room(node: NodeState) -> int:
    return -sum(state.room_mib for state in node.cards)


def _needs_holding(placement: Placement, awaited: Collection[Booking]) -> bool:
    """Not if it all comes free at once: the queue's order then gives it to the right pod."""
    if len(awaited) != 1:
        return bool(awaited)
    (only,) = awaited
    return charge(only.grants).memory_mib < charge(placement.grants).memory_mib
