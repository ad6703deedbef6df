"""The scheduling cycle. The scheduler, `plan`, `explain` and `replay` all run this one.

It books what it decides in the ledger. Its callers carry the decisions out, and tell it when room
appears.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking, NodeState
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.preemption.search import VictimSearch
from gpuslice.core.preemption.victims import Budgets, Preemption, Preemptor, is_leaving
from gpuslice.core.queueing.holds import HoldRules, Starving, cards_held, hold_for
from gpuslice.core.queueing.order import Queue
from gpuslice.core.queueing.parked import ANY_SIZE, Sizes, sizes_offered
from gpuslice.core.queueing.spreading import place_spread
from gpuslice.core.queueing.waiters import Order, Promise, Scope, Waiter, promised_to

# An agent needs a moment to report what a victim has given back, such as its exclusive CPUs.
SETTLE_SECONDS = 10.0
_REVIEW_SECONDS = 1.0
_HOLD_REVIEW_SECONDS = 30.0
_MOST_HOLD_TRIES = 8
_FEW_NODES = 64  # beyond this, the placer's index finds new room faster than a look at each node


@dataclass(kw_only=True)
class Rules:
    preempts: bool = True
    spreads_replicas: bool = True
    holds: HoldRules | None = field(default_factory=HoldRules)


class Placed(NamedTuple):
    waiter: Waiter
    booking: Booking


class Waits(NamedTuple):
    waiter: Waiter


Decision = Placed | Promise | Waits


class Cycle:
    def __init__(
        self,
        ledger: Ledger,
        placer: Placer,
        rules: Rules | None = None,
        budgets: Budgets | None = None,
        on_lapse: Callable[[Promise], None] = lambda _: None,
    ) -> None:
        """`on_lapse` hears of each promise that ends while its pod still waits."""
        self.queue = Queue()
        self.promises: dict[str, Promise] = {}  # by the waiter's key
        self.rules = rules or Rules()
        self.victim_search = VictimSearch(ledger, budgets or Budgets())
        self._ledger = ledger
        self._placer = placer
        self._on_lapse = on_lapse
        self._promised_on: dict[str, dict[str, Promise]] = {}
        # Nodes with room that parked pods have not been offered, and how far the offer has got.
        self._roomier: set[str] = set()
        self._offered_up_to: Order | None = None
        self._offers: dict[int, Sizes] = {}
        self._starving = Starving()
        self._review_at = self._hold_review_at = float("-inf")

    def step(self, now: float) -> Decision | None:
        """Decides about one pod. None means that nothing more can be done for now."""
        # 1. Give up the promises that have come to nothing, and hold room for a pod that has been
        #    passed over for long.
        self._review(now)
        if hold := self._hold(now):
            return hold

        # 2. Take the first pod that is new, or that new room may serve.
        if self._ledger.lifted:
            self._ledger.lifted.clear()
            self.wake()
        waiter, within = self._next()
        if waiter is None:
            return None

        # 3. Place it in free room, which includes what is kept for it.
        if kept := self.promises.get(waiter.key):
            self._ledger.release(kept.key)
        scope = waiter.scope(within)
        if scope and (placement := self.free_place(waiter, scope)):
            return self._admit(waiter, placement, now)

        # 4. Or make room at the cost of less important pods, unless that is under way already.
        found = self._make_room(waiter, scope, now) if scope and not _preempting(kept) else None
        if found is not None:
            for key in found.displaced:
                self.lapse(promised_to(key))
            if not self._are_leaving(found.leaving, now):  # they were spared with those promises
                if kept:
                    self._ledger.book(kept.key, kept.booking)
                return self.step(now)
            if not (awaited := found.victims + found.leaving):
                return self._admit(waiter, found.placement, now)
            return self.keep(Promise(waiter, found.placement, awaited, now, found.victims))

        # 5. Or it waits, and so do all that ask alike.
        if kept:
            self._ledger.book(kept.key, kept.booking)
        self.queue.park(waiter.key)
        return Waits(waiter)

    def run(self, now: float) -> Iterator[Decision]:
        """Every decision until the cycle is at rest. Carry each out before taking the next."""
        return iter(lambda: self.step(now), None)

    def add(self, waiter: Waiter) -> None:
        """Queues a pod, or notes that it has changed. It keeps its place and its promise."""
        if kept := self.promises.get(waiter.key):
            kept.waiter = waiter
        self.queue.add(waiter, alone=kept is not None)
        if self._offered_up_to is not None and waiter.order < self._offered_up_to:
            self._offered_up_to = None  # it may now lead a line that the offer has yet to reach

    def remove(self, key: str) -> None:
        self._end_promise(key)
        self.queue.remove(key)

    def note_room(self, node: str) -> None:
        """Has the parked pods, in order, offered what has come free on the node."""
        self._roomier.add(node)
        self._offered_up_to = None
        self._offers.clear()
        for key in self._promised_on.get(node, ()):
            self.queue.wake(key)

    def wake(self, chosen: Callable[[Waiter], bool] = lambda _: True) -> None:
        """Tries parked pods again on every node, as when their quota has risen."""
        for waiter in list(filter(chosen, self.queue.parked())):
            self.queue.wake(waiter.key)

    def wake_one(self, key: str) -> None:
        if self.queue.get(key):
            self.queue.wake(key)

    def keep(self, promise: Promise) -> Promise:
        """Keeps room for a queued pod, in the place of any that it had."""
        key = promise.waiter.key
        self._end_promise(key)
        self.promises[key] = promise
        self._promised_on.setdefault(promise.placement.node, {})[key] = promise
        self._ledger.book(promise.key, promise.booking)
        self._offers.clear()
        self.queue.add(promise.waiter, alone=True)
        self.queue.park(key)
        return promise

    def lapse(self, key: str) -> None:
        """Takes back the room that is kept for a pod, if any, and has the pod tried again."""
        if promise := self._end_promise(key):
            self.queue.add(promise.waiter)
            self.queue.wake(key)
            self._on_lapse(promise)

    def spare(self, victim: str, node: str) -> None:
        """A pod that was to be evicted stays after all, so nobody may count on its room."""
        for key, promise in list(self._promised_on.get(node, {}).items()):
            if victim in promise.awaited and not promise.is_hold:
                self.lapse(key)

    def free_place(self, waiter: Waiter, scope: Scope) -> Placement | None:
        """The best place that is free now. It books nothing."""
        ledger, others = self._ledger, waiter.booking.others

        def admits(name: str) -> bool:
            return scope.admits(name) and not ledger.shortfalls(name, others)

        workload = waiter.booking.standing.workload if self.rules.spreads_replicas else ""
        return place_spread(self._placer, scope, admits, ledger.replicas.get(workload))

    def _next(self) -> tuple[Waiter | None, Set[str] | None]:
        """The next pod, and the only nodes that it need be tried on, if that is not all."""
        due = self.queue.first_due()
        if not self._roomier:
            return due, None
        parked = self.queue.first_parked(self._offered_up_to, self._offer)
        if parked is None:
            self._roomier, self._offered_up_to = set(), None
        elif due is None or parked.order < due.order:
            self._offered_up_to = parked.order
            is_local = len(self._roomier) <= _FEW_NODES and parked.key not in self.promises
            return parked, (self._ledger.names() & self._roomier if is_local else None)
        return due, None

    def _offer(self, priority: int) -> Sizes:
        if len(self._roomier) > _FEW_NODES:
            return ANY_SIZE
        if priority not in self._offers:
            names = self._ledger.names() & self._roomier
            self._offers[priority] = sizes_offered(self._open_to(priority, n) for n in names)
        return self._offers[priority]

    def _open_to(self, priority: int, name: str) -> NodeState:
        """The node without all that a pod of this priority might have ended."""
        if not self._outranks_any(priority):
            return self._ledger.state(name)
        trial = self._ledger.trial(name)
        trial.remove(
            key
            for key, booking in self._ledger.bookings_on(name).items()
            if booking.standing.priority < priority or booking.standing.leaves_at is not None
        )
        return trial.state()

    def _are_leaving(self, keys: Iterable[str], now: float) -> bool:
        bookings = filter(None, map(self._ledger.booking, keys))
        return all(is_leaving(each.standing, now) for each in bookings)

    def _outranks_any(self, priority: int) -> bool:
        return priority > min(self._ledger.priorities, default=priority)

    def _admit(self, waiter: Waiter, placement: Placement, now: float) -> Placed:
        self._end_promise(waiter.key)
        self.queue.wake(waiter.key)  # the next of its line may fit too
        self.queue.remove(waiter.key)
        self._ledger.book(waiter.key, booking := waiter.booked(placement))
        self._offers.clear()
        self._starving.note_placed(waiter, self.rules.holds, now)
        return Placed(waiter, booking)

    def _make_room(self, waiter: Waiter, scope: Scope, now: float) -> Preemption | None:
        if not self._outranks_any(waiter.priority):
            return None
        pod = Preemptor(
            request=scope.request,
            others=waiter.booking.others,
            priority=waiter.priority,
            now=now,
            evicts=waiter.preempts and self.rules.preempts,
            needs=scope.needs,
        )
        names = self._ledger.names()
        among = names if scope.among is None else scope.among

        def admits(name: str) -> bool:
            if scope.spares is not None and scope.spares(name):
                return False
            return name in names and name in among and scope.admits(name)

        # Room that is only kept for a less important pod, or for another scheduler's, is cheapest.
        kept_on = [name for name in self._ledger.promised_below(waiter.priority) if admits(name)]
        found = self.victim_search.on_nodes(pod, kept_on)
        if not pod.evicts or (found and not found.victims):
            return found
        evicting = self.victim_search.cheapest(pod, scope.among, admits)
        return min(filter(None, (found, evicting)), key=lambda each: each.rank, default=None)

    def _end_promise(self, key: str) -> Promise | None:
        if (promise := self.promises.pop(key, None)) is not None:
            node = promise.placement.node
            del self._promised_on[node][key]
            if not self._promised_on[node]:
                del self._promised_on[node]
            self._ledger.release(promise.key)
            self.note_room(node)
            if promise.is_hold:  # the next large pod may want what has been drained so far
                self._hold_review_at = float("-inf")
            if (namespace := promise.waiter.booking.namespace) and promise.waiter.has_quota():
                self.wake(lambda waiter: waiter.booking.namespace == namespace)
        return promise

    def _review(self, now: float) -> None:
        if not self.promises or now < self._review_at:
            return
        self._review_at = now + _REVIEW_SECONDS
        for key, promise in list(self.promises.items()):
            if self._has_run_out(promise, now):
                self.lapse(key)

    def _has_run_out(self, promise: Promise, now: float) -> bool:
        if promise.is_hold and self.rules.holds is None:
            return True
        left = [each.standing for key in promise.awaited if (each := self._ledger.booking(key))]
        is_under_way = promise.is_hold or any(is_leaving(standing, now) for standing in left)
        if is_under_way and self._is_usable(promise):
            promise.idle_since = None
            return False
        if promise.idle_since is None:
            promise.idle_since = now
        return now - promise.idle_since >= SETTLE_SECONDS

    def _is_usable(self, promise: Promise) -> bool:
        """Whether the pod could still start there, as far as its node and its quotas go."""
        node, ledger = promise.placement.node, self._ledger
        if node not in ledger.names() or (scope := promise.waiter.scope({node})) is None:
            return False
        is_within_quota = all(each.granted <= each.limit for each in scope.request.allowances)
        return is_within_quota and scope.admits(node)

    def _hold(self, now: float) -> Promise | None:
        rules, starving = self.rules.holds, self._starving
        if rules is None or now < self._hold_review_at:
            return None
        holds = [each for each in self.promises.values() if each.is_hold]
        busy = {each.placement.node for each in self.promises.values() if not each.is_hold}
        for old in holds:
            if now - old.since >= rules.renew_seconds:
                self._ledger.release(old.key)
                if renewed := hold_for(self._ledger, old.waiter, busy, rules, now):
                    return self.keep(renewed)
                self.lapse(old.waiter.key)
        allowed = rules.most_share * self._ledger.cards - sum(map(cards_held, holds))
        parked = (each for each in self.queue.parked() if each.key not in self.promises)
        due = starving.among(parked, allowed if holds else math.inf, rules, now)
        for waiter in list(islice(due, _MOST_HOLD_TRIES)):
            if promise := hold_for(self._ledger, waiter, busy, rules, now):
                return self.keep(promise)
            waiter.hold_at = now + rules.after_seconds  # or it would use up every round's tries
        self._hold_review_at = now + _HOLD_REVIEW_SECONDS
        return None


def _preempting(promise: Promise | None) -> bool:
    return promise is not None and not promise.is_hold
