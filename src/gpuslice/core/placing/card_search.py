"""Choosing among the cards of one node."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from heapq import merge
from itertools import combinations
from operator import itemgetter

from msgspec.structs import replace

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import TYPICAL_CARD_MIB
from gpuslice.core.model.grants import (
    Grant,
    Grants,
    charge,
    grant_for,
    instance_grant,
    instances_of,
    peak,
)
from gpuslice.core.model.mig import named_mib, prospects, slices_of
from gpuslice.core.model.mig_candidates import instances_for
from gpuslice.core.model.requests import Numa, PodRequest, Request, Role
from gpuslice.core.placing import links
from gpuslice.core.placing.fit import misfit
from gpuslice.core.placing.policies import Policy

# Fitting several containers on a node is bin packing, so the search gives up at some point.
_MOST_TRIES = 500

_Candidate = tuple[int, Grant]  # with its card's position on the node
_Ranked = tuple[tuple[int, ...], int, Grant]
_by_rank = itemgetter(0)


class Search:
    """Searches one node for a pod's grants, depth first, with the policy's greedy choice first."""

    def __init__(self, node: NodeState, pod: PodRequest, policy: Policy) -> None:
        self._node = node
        self._pod = pod
        self._policy = policy
        self._position = {request.container: at for at, request in enumerate(pod.requests)}
        self._together = {request.container for request in pod.requests if request.together}
        self._tries = 0

    def run(self) -> Grants | None:
        return self._extend([], sorted(self._pod.requests, key=hardest_first))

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
        """Whether the quotas admit these grants, whose cost can depend on the cards chosen."""
        if not self._pod.allowances:
            return True
        cost = charge(
            tuple(self._in_start_order(grants)), (state.card for state in self._node.cards)
        )
        return all(allowance.admits(cost) for allowance in self._pod.allowances)

    def _fit_together(self, grants: list[Grant]) -> bool:
        """Whether the grants fit all at once, as one container may have several MIG instances."""
        return not any(
            misfit(state, on_card, self._pod.filter)
            for state in self._node.cards
            if (on_card := self._on_card(state, grants))
        )

    def _sets(self, request: Request, chosen: list[Grant]) -> Iterator[Grants]:
        candidates = self._candidates(request, chosen)
        parts = self._alike(request, chosen, candidates) if self._pod.filter.alike else [candidates]
        for part in parts:
            yield from self._sets_among(part, request, chosen)

    def _alike(
        self, request: Request, chosen: list[Grant], candidates: list[_Candidate]
    ) -> list[list[_Candidate]]:
        """Parts the candidates, so that those of a part agree with each other and the chosen."""
        accepted = self._pod.filter
        cards = {state.card.uuid: state.card for state in self._node.cards}
        given = [(grant.container, cards[grant.uuid]) for grant in chosen]
        own = [each for each in accepted.alike if request.container in each.containers]
        parts: dict[Hashable, list[_Candidate]] = defaultdict(list)
        for at, grant in candidates:
            if accepted.agree([*given, (request.container, card := cards[grant.uuid])]):
                parts[tuple(each.value(card) for each in own)].append((at, grant))
        return list(parts.values())

    def _sets_among(
        self, candidates: list[_Candidate], request: Request, chosen: list[Grant]
    ) -> Iterator[Grants]:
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
        """Picks MIG instances greedily, since each one's best place depends on the last one's."""
        ranked = {at: self._ranked_on(at, request, chosen) for at in sorted(dict(group))}
        taken: list[Grant] = []
        for _ in range(request.cards):
            left = (entry for on_card in ranked.values() for entry in on_card)
            if (best := min(left, key=_by_rank, default=None)) is None:
                return ()
            _, at, grant = best
            taken.append(grant)
            again = self._ranked_on(at, request, chosen + taken)
            ranked[at] = [entry for entry in again if entry[2] not in taken]
        return tuple(taken)

    def _candidates(self, request: Request, chosen: list[Grant]) -> list[_Candidate]:
        ranked: list[_Ranked] = []
        tied_to = {old.uuid for old in chosen if old.container in self._together}
        for at, state in enumerate(self._node.cards):
            if not (request.together and tied_to) or state.card.uuid in tied_to:
                ranked += self._ranked_on(at, request, chosen)
        if len(ranked) > 1 and not request.mig:
            self._spare_good_sets(ranked, chosen)
        return [(at, grant) for _, at, grant in sorted(ranked, key=_by_rank)]

    def _ranked_on(self, at: int, request: Request, chosen: list[Grant]) -> list[_Ranked]:
        state = self._node.cards[at]
        siblings = self._on_card(state, chosen)
        if request.mig:
            return self._ranked_instances(at, request, siblings)
        grant = grant_for(request, state.card)
        together = self._in_start_order([*siblings, grant]) if siblings else [grant]
        if misfit(state, together, self._pod.filter):
            return []
        reused = 0
        if siblings:
            # An init container goes where it reuses most of the room its pod has anyway.
            before = peak(siblings)
            reused = before.memory_mib + (grant.memory_mib or 0) - peak(together).memory_mib
            state = replace(state, booked=state.booked + before)
        return [((-reused, self._policy.card_cost(state, grant)), at, grant)]

    def _ranked_instances(self, at: int, request: Request, siblings: list[Grant]) -> list[_Ranked]:
        """Ranks a card's instances: the pod's own, then the smallest, then the least blocking."""
        state, own = self._node.cards[at], instances_of(siblings)
        card, taken = state.card, state.taken_slices | slices_of(own)
        blocked = taken | state.blocked_slices
        before = prospects(card.profiles, blocked)
        with_siblings = replace(state, booked=state.booked + peak(siblings)) if own else state
        ranked: list[_Ranked] = []
        can_make: set[str] = set()
        for instance in instances_for(request, card, own):
            is_new = instance not in own
            to_make = is_new and instance.to_be_made
            if is_new and instance.slices & (blocked if to_make else taken):
                continue
            grant = instance_grant(request, card, instance)
            # What holds for one open place of a profile holds for the others.
            if not (to_make and instance.profile in can_make):
                if misfit(state, self._in_start_order([*siblings, grant]), self._pod.filter):
                    continue
                if to_make:
                    can_make.add(instance.profile)
            lost = before - prospects(card.profiles, blocked | instance.slices)
            cost = self._policy.card_cost(with_siblings, grant)
            ranked.append(((is_new, instance.memory_mib, instance.compute, cost, lost), at, grant))
        return ranked

    def _spare_good_sets(self, ranked: list[_Ranked], chosen: list[Grant]) -> None:
        """Of unused cards of one size, puts first those least connected to the other unused."""
        cards, ours = self._node.cards, {grant.uuid for grant in chosen}
        unused = {at for at, s in enumerate(cards) if _is_unused(s) and s.card.uuid not in ours}
        if len(unused) < 3 or not (matrix := self._closeness):
            return
        best_of_size: dict[int | None, tuple[int, ...]] = {}
        for rank, at, _ in sorted(ranked, key=_by_rank):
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


def _is_unused(state: CardState) -> bool:
    """Whether it could still be given whole."""
    card = state.card
    if state.booked.tenants or state.queued.tenants or card.unmanaged_mib > card.tolerated_mib:
        return False
    return card.max_tenants > 0 and not (card.mig or card.fault or card.cordoned)


def hardest_first(request: Request) -> tuple[int | Fraction, ...]:
    if request.mig:
        # An instance is kept for the pod's life, so the largest is the one that others borrow.
        percent = 100 if request.whole and not request.profile else request.memory_percent or 0
        memory = named_mib(request.profile) if request.profile else request.memory_mib or 0
        slices = int(request.profile[0]) if request.profile else 0
        size = max(memory, TYPICAL_CARD_MIB * max(int(percent), request.compute) // 100)
        return 2, -size, -slices, request.role is Role.INIT  # after all requests for cards
    return (
        request.role is Role.INIT,
        not request.whole,
        -request.cards,
        -(request.memory_percent or 0),
        -(request.memory_mib or 0),
    )
