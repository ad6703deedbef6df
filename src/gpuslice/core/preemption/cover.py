"""The cheapest victims for one container's request on one node.

Once its cards are chosen, what the pod lacks is a list of amounts, and each victim gives back some
of each. That is a covering problem, which a short branch-and-bound search solves in plain numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import Grant, by_card, instances_of, peak, possible_grants
from gpuslice.core.model.mig import overlap, slices_of
from gpuslice.core.model.requests import Numa, PodRequest
from gpuslice.core.placing.fit import misfit
from gpuslice.core.preemption.victims import PRIORITY_OFFSET, Cost, Victim, cost_of

_MOST_STEPS = 60  # for each choice of cards, once there is an answer
_MOST_CHOICES = 10  # of several cards
_MOST_COMBINATIONS = 500

# How much is missing of one thing, and what each victim has of it, by the victim's number.
Shortfall = tuple[int, dict[int, int]]


class Cover:
    def __init__(self, victims: Sequence[Victim], allowed: Mapping[str, int]) -> None:
        self._victims = victims
        self._allowed = allowed
        self._on_card: dict[str, dict[int, list[Grant]]] = {}
        for at, victim in enumerate(victims):
            for uuid, grants in by_card(victim.booking.grants).items():
                self._on_card.setdefault(uuid, {})[at] = grants
        self._cheapness = [
            (any(allowed.get(name, 0) < 1 for name in each.budgets), each.priority)
            for each in victims
        ]
        self._work = [(not each.idle, -each.started) for each in victims]  # that would be lost
        self._lowest = min((victim.priority for victim in victims), default=0)
        self._best: tuple[Cost, list[int]] | None = None
        self._steps = 0

    def cheapest(
        self, node: NodeState, pod: PodRequest, others: Mapping[str, int]
    ) -> list[Victim] | None:
        """`others` are the node's shortfalls. None if no choice of cards that was tried serves."""
        on_host = list(self._on_host(node, pod, others))
        for on_cards in self._choices(node, pod):
            shortfalls = [*on_cards, *on_host]
            if all(sum(has.values()) >= short for short, has in shortfalls):
                self._steps = _MOST_STEPS
                self._branch(shortfalls, [], frozenset())
        return None if self._best is None else [self._victims[at] for at in self._best[1]]

    def _branch(self, shortfalls: list[Shortfall], chosen: list[int], out: frozenset[int]) -> None:
        """Tries each victim for the first shortfall, and leaves it `out` of the later branches."""
        self._steps -= 1
        cost = cost_of([self._victims[at] for at in chosen], self._allowed)
        if not shortfalls:
            if self._best is None or cost < self._best[0]:
                self._best = cost, chosen
            return
        short, has = shortfalls[0]
        left = [at for at in has if at not in out]
        supply = sum([has[at] for at in left])
        if supply < short:
            return
        if self._best is not None:
            more = -(-short // max([has[at] for at in left]))
            least_sum = cost.priority_sum + more * (self._lowest + PRIORITY_OFFSET)
            least_top = max(cost.top_priority, min([self._victims[at].priority for at in left]))
            if (cost.budgets_broken, least_top, least_sum) > self._best[0][:3]:
                return
        left.sort(key=lambda at: (self._cheapness[at], -min(has[at], short), self._work[at]))
        for at in left:
            out |= {at}
            rest = [(still, of) for was, of in shortfalls if (still := was - of.get(at, 0)) > 0]
            self._branch(rest, [*chosen, at], out)
            supply -= has[at]
            if supply < short or self._steps <= 0:
                return

    def _choices(self, node: NodeState, pod: PodRequest) -> Iterator[list[Shortfall]]:
        """What is missing on each set of cards or instances that is worth a search."""
        if not pod.requests:
            yield []
            return
        (request,) = pod.requests
        options = [
            (state, grant, shortfalls)
            for state in node.cards
            for grant in possible_grants(request, state.card)
            if misfit(CardState(state.card), [grant], pod.filter) is None
            for shortfalls in [list(self._on_one_card(state, [grant], pod))]
            if all(sum(has.values()) >= short for short, has in shortfalls)
        ]
        options.sort(key=lambda option: self._rough_cost(option[2]))
        if request.cards == 1:
            yield from (shortfalls for _, _, shortfalls in options)
            return
        sets = (
            chosen
            for chosen in islice(combinations(options, request.cards), _MOST_COMBINATIONS)
            if pod.numa is not Numa.STRICT or len({each[0].card.numa for each in chosen}) == 1
            if pod.filter.agree((request.container, each[0].card) for each in chosen)
            if not any(
                overlap(instances_of(grants))
                for grants in by_card(each[1] for each in chosen).values()
            )
        )
        for chosen in islice(sets, _MOST_CHOICES):
            yield [shortfall for _, _, shortfalls in chosen for shortfall in shortfalls]

    def _rough_cost(self, shortfalls: list[Shortfall]) -> tuple[object, ...]:
        """A card's cost if all its tenants went, where one with several cards counts in part."""
        tenants = {at for _, has in shortfalls for at in has}
        if not tenants:
            return ()
        victims = [self._victims[at] for at in tenants]
        return (
            max(self._cheapness[at] for at in tenants),
            sum(1 / len(victim.booking.grants) for victim in victims),
            max(self._work[at] for at in tenants),
        )

    def _on_one_card(
        self, state: CardState, grants: list[Grant], pod: PodRequest
    ) -> Iterator[Shortfall]:
        card, taken, wanted = state.card, state.taken, peak(grants)
        tenants = self._on_card.get(card.uuid, {})
        loads = {at: peak(theirs) for at, theirs in tenants.items()}
        seats = 1 if wanted.whole or pod.filter.only_unused else card.max_tenants
        if (short := taken.tenants + 1 - seats) > 0:
            yield short, {at: load.tenants for at, load in loads.items()}
        if card.mig:
            slices = slices_of(instances_of(grants))
            if short := (slices & state.taken_slices).bit_count():
                held = {at: slices & slices_of(instances_of(g)) for at, g in tenants.items()}
                yield short, {at: bits.bit_count() for at, bits in held.items() if bits}
            return
        if taken.whole:
            yield taken.whole, {at: load.whole for at, load in loads.items() if load.whole}
        if (short := wanted.memory_mib - state.room_mib) > 0 and card.total_mib is not None:
            yield short, {at: load.memory_mib for at, load in loads.items() if load.memory_mib}
        if (short := taken.compute + wanted.compute - FULL_COMPUTE) > 0:
            yield short, {at: load.compute for at, load in loads.items() if load.compute}

    def _on_host(
        self, node: NodeState, pod: PodRequest, others: Mapping[str, int]
    ) -> Iterator[Shortfall]:
        bookings = list(enumerate(victim.booking for victim in self._victims))
        if short := _short(pod.cpu_milli, node.free_cpu_milli):
            yield short, {at: each.cpu_milli for at, each in bookings if each.cpu_milli}
        if short := _short(pod.host_memory_mib, node.free_host_memory_mib):
            yield short, {at: each.host_memory_mib for at, each in bookings if each.host_memory_mib}
        for wanted, short in others.items():
            yield short, {at: n for at, e in bookings for name, n in e.others if name == wanted}


def _short(wanted: int, free: int | None) -> int:
    return 0 if free is None or not wanted else max(0, wanted - free)
