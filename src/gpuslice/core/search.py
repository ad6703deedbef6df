"""Choosing among the cards of one node."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from heapq import merge
from itertools import combinations

from msgspec.structs import replace

from gpuslice.core import links
from gpuslice.core.fit import misfit
from gpuslice.core.grants import Grant, Grants, charge, instances_of, peak, possible_grants
from gpuslice.core.ledger import CardState, NodeState
from gpuslice.core.policies import Policy, prospects_lost
from gpuslice.core.requests import Numa, PodRequest, Request, Role

# Fitting several containers on a node is bin packing, so the search gives up at some point.
_MOST_TRIES = 500

_Candidate = tuple[int, Grant]  # with its card's position on the node


class Search:
    """Depth first, in the policy's order, so the first answer is the greedy one if it works."""

    def __init__(self, node: NodeState, pod: PodRequest, policy: Policy) -> None:
        self._node = node
        self._pod = pod
        self._policy = policy
        self._position = {request.container: at for at, request in enumerate(pod.requests)}
        self._together = {request.container for request in pod.requests if request.together}
        self._tries = 0

    def run(self) -> Grants | None:
        return self._extend([], sorted(self._pod.requests, key=_hardest_first))

    def _extend(self, chosen: list[Grant], requests: Sequence[Request]) -> Grants | None:
        if not requests:
            return tuple(self._in_start_order(chosen))
        for grants in self._sets(requests[0], chosen):
            self._tries += 1
            if self._tries > _MOST_TRIES:
                break
            more = [*chosen, *grants]
            if requests[0].mig and not self._fit_together(more):
                continue
            if self._allowed(more) and (found := self._extend(more, requests[1:])) is not None:
                return found
        return None

    def _allowed(self, grants: list[Grant]) -> bool:
        """Part of the search, since what a percentage or a whole card costs depends on the card."""
        if not self._pod.allowances:
            return True
        cost = charge(tuple(self._in_start_order(grants)))
        return all(allowance.admits(cost) for allowance in self._pod.allowances)

    def _fit_together(self, grants: list[Grant]) -> bool:
        """For instances, of which one container may have several on a card."""
        return not any(
            misfit(state, on_card, self._pod.filter)
            for state in self._node.cards
            if (on_card := self._on_card(state, grants))
        )

    def _sets(self, request: Request, chosen: list[Grant]) -> Iterator[Grants]:
        candidates = self._candidates(request, chosen)
        if request.cards == 1:
            yield from ((grant,) for _, grant in candidates)
            return
        if self._pod.numa is not Numa.NONE:
            by_numa: dict[int | None, list[_Candidate]] = defaultdict(list)
            for at, grant in candidates:
                by_numa[self._node.cards[at].card.numa].append((at, grant))
            yield from self._sets_within(list(by_numa.values()), request, chosen)
            if self._pod.numa is Numa.STRICT or len(by_numa) == 1:
                return
        yield from self._sets_within([candidates], request, chosen)

    def _sets_within(
        self, groups: list[list[_Candidate]], request: Request, chosen: list[Grant]
    ) -> Iterator[Grants]:
        groups = [group for group in groups if len(group) >= request.cards]
        if groups and not request.mig and (matrix := self._closeness):
            grants = {at: grant for group in groups for at, grant in group}
            ranked = (links.best_sets(matrix, [at for at, _ in g], request.cards) for g in groups)
            for best in merge(*ranked, key=lambda each: -links.score(matrix, each)):
                yield tuple(grants[at] for at in best)
            return
        for group in groups:
            if request.mig and (instances := self._one_by_one(request, chosen, group)):
                yield instances
            yield from combinations([grant for _, grant in group], request.cards)

    def _one_by_one(self, request: Request, chosen: list[Grant], group: list[_Candidate]) -> Grants:
        """The best place for an instance depends on where the last one went."""
        left, taken = set(group), list[Grant]()
        for _ in range(request.cards):
            best = next((c for c in self._candidates(request, chosen + taken) if c in left), None)
            if best is None:
                return ()
            left.remove(best)
            taken.append(best[1])
        return tuple(taken)

    def _candidates(self, request: Request, chosen: list[Grant]) -> list[_Candidate]:
        ranked: list[tuple[tuple[int, ...], int, Grant]] = []
        tied_to = {old.uuid for old in chosen if old.container in self._together}
        for at, state in enumerate(self._node.cards):
            if request.together and tied_to and state.card.uuid not in tied_to:
                continue
            siblings = self._on_card(state, chosen)
            for grant in possible_grants(request, state.card):
                together = self._in_start_order([*siblings, grant]) if siblings else [grant]
                if not misfit(state, together, self._pod.filter):
                    ranked.append((self._rank(state, siblings, together, grant), at, grant))
        if len(ranked) > 1 and not request.mig:
            self._spare_good_sets(ranked, chosen)
        return [(at, grant) for _, at, grant in sorted(ranked, key=lambda entry: entry[0])]

    def _rank(
        self, state: CardState, siblings: list[Grant], together: list[Grant], grant: Grant
    ) -> tuple[int, ...]:
        reused = 0
        if siblings:
            # An init container goes where it reuses most of the room its pod has anyway.
            before = peak(siblings)
            reused = before.memory_mib + (grant.memory_mib or 0) - peak(together).memory_mib
            held = (*state.held, *instances_of(siblings))
            state = replace(state, booked=state.booked + before, held=held)
        cost = self._policy.card_cost(state, grant)
        if grant.mig is None:
            return -reused, cost
        size = (grant.mig.memory_mib, grant.mig.compute)
        return not reused, *size, cost, prospects_lost(state, [grant])

    def _spare_good_sets(
        self, ranked: list[tuple[tuple[int, ...], int, Grant]], chosen: list[Grant]
    ) -> None:
        """Of unused cards of one size, puts first those least connected to the other unused."""
        cards, ours = self._node.cards, {grant.uuid for grant in chosen}
        unused = {
            at
            for at, state in enumerate(cards)
            if not (state.booked.tenants or state.queued.tenants or state.card.uuid in ours)
            and not (state.card.mig or state.card.fault or state.card.cordoned)
        }
        if len(unused) < 3 or not (matrix := self._closeness):
            return
        best_of_size: dict[int | None, tuple[int, ...]] = {}
        for rank, at, _ in sorted(ranked, key=lambda entry: entry[0]):
            if at in unused:
                best_of_size.setdefault(cards[at].card.total_mib, rank)
        for entry, (rank, at, grant) in enumerate(ranked):
            if at in unused:
                pull = sum(map(matrix[at].__getitem__, unused))
                ranked[entry] = (*best_of_size[cards[at].card.total_mib], pull, *rank), at, grant

    @cached_property
    def _closeness(self) -> links.Matrix | None:
        cards = [state.card for state in self._node.cards]
        return links.closeness(cards, by_numa=self._pod.numa is not Numa.NONE)

    def _on_card(self, state: CardState, grants: list[Grant]) -> list[Grant]:
        return grants and self._in_start_order(g for g in grants if g.uuid == state.card.uuid)

    def _in_start_order(self, grants: Iterable[Grant]) -> list[Grant]:
        return sorted(grants, key=lambda grant: (self._position[grant.container], grant.index))


def _hardest_first(request: Request) -> tuple[int | Fraction, ...]:
    compute_slices = int(request.profile.partition("g")[0]) if request.profile else 0
    return (
        request.role is Role.INIT,
        -compute_slices,
        not request.whole,
        -request.cards,
        -(request.memory_percent or 0),
        -(request.memory_mib or 0),
    )
