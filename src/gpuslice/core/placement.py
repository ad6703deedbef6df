"""Finding cards for a pod. Nothing here changes the ledger: callers book the result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations

from msgspec import Struct

from gpuslice.core.fit import misfit, node_is_open
from gpuslice.core.grants import Grant, Grants, answers, by_card, charge, grant_for, peak
from gpuslice.core.ledger import CardState, NodeState
from gpuslice.core.policies import Policy, policy_named
from gpuslice.core.requests import Numa, PodRequest, Request, Role

# Fitting several containers on a node is bin packing, so the search gives up at some point.
_MOST_TRIES = 500


class Placement(Struct, frozen=True):
    node: str
    grants: Grants
    cost: tuple[int, ...]


def place(nodes: Iterable[NodeState], pod: PodRequest, policy: Policy) -> Placement | None:
    return min(placements(nodes, pod, policy), key=lambda found: found.cost, default=None)


def placements(nodes: Iterable[NodeState], pod: PodRequest, policy: Policy) -> Iterator[Placement]:
    """The best placement on each node that has one."""
    if pod.policy is not None:
        policy = policy_named(pod.policy)
    for_cards = policy if pod.card_policy is None else policy_named(pod.card_policy)
    for node in nodes:
        if node_is_open(node, pod) and (grants := _Search(node, pod, for_cards).run()) is not None:
            yield Placement(node.name, grants, policy.node_cost(node, grants))


def regrant(node: NodeState, pod: PodRequest, proposed: Grants) -> Grants | None:
    """The pod's grants on the proposed cards, if they fit.

    Only the choice of cards is taken from `proposed`. The amounts come from the request.
    """
    states = {state.card.uuid: state for state in node.cards}
    if not (node_is_open(node, pod) and answers(proposed, pod.requests)):
        return None
    if any(grant.uuid not in states for grant in proposed):
        return None
    requests = {request.container: request for request in pod.requests}
    grants = tuple(grant_for(requests[old.container], states[old.uuid].card) for old in proposed)
    if any(misfit(states[uuid], on_card, pod.filter) for uuid, on_card in by_card(grants).items()):
        return None
    return grants


class _Search:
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
        for grants in self._card_sets(requests[0], self._candidates(requests[0], chosen)):
            self._tries += 1
            if self._tries > _MOST_TRIES:
                break
            more = [*chosen, *grants]
            if self._allowed(more) and (found := self._extend(more, requests[1:])) is not None:
                return found
        return None

    def _allowed(self, grants: list[Grant]) -> bool:
        """Part of the search, since what a percentage or a whole card costs depends on the card."""
        if not self._pod.allowances:
            return True
        cost = charge(tuple(self._in_start_order(grants)))
        return all(allowance.admits(cost) for allowance in self._pod.allowances)

    def _candidates(self, request: Request, chosen: list[Grant]) -> list[tuple[CardState, Grant]]:
        ranked = []
        tied_to = {old.uuid for old in chosen if old.container in self._together}
        for state in self._node.cards:
            if request.together and tied_to and state.card.uuid not in tied_to:
                continue
            grant = grant_for(request, state.card)
            siblings = self._in_start_order(old for old in chosen if old.uuid == grant.uuid)
            together = self._in_start_order([*siblings, grant])
            if misfit(state, together, self._pod.filter):
                continue
            before, after = peak(siblings), peak(together)
            # An init container goes where it reuses most of the room its pod has anyway.
            reused = before.memory_mib + (grant.memory_mib or 0) - after.memory_mib
            with_siblings = CardState(state.card, state.booked + before, state.queued)
            ranked.append(((-reused, self._policy.card_cost(with_siblings, grant)), state, grant))
        return [(state, grant) for _, state, grant in sorted(ranked, key=lambda entry: entry[0])]

    def _card_sets(
        self, request: Request, candidates: list[tuple[CardState, Grant]]
    ) -> Iterator[Grants]:
        if request.cards > 1 and self._pod.numa is not Numa.NONE:
            by_numa: dict[int | None, list[Grant]] = defaultdict(list)
            for state, grant in candidates:
                by_numa[state.card.numa].append(grant)
            for neighbours in by_numa.values():
                yield from combinations(neighbours, request.cards)
            if self._pod.numa is Numa.STRICT or len(by_numa) == 1:
                return
        yield from combinations([grant for _, grant in candidates], request.cards)

    def _in_start_order(self, grants: Iterable[Grant]) -> list[Grant]:
        return sorted(grants, key=lambda grant: (self._position[grant.container], grant.index))


def _hardest_first(request: Request) -> tuple[int | Fraction, ...]:
    return (
        request.role is Role.INIT,
        not request.whole,
        -request.cards,
        -(request.memory_percent or 0),
        -(request.memory_mib or 0),
    )
