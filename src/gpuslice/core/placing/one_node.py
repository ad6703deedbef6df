"""Finding a node and cards for a pod. Nothing here changes the ledger: callers book the result."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.cards import Alignment, TopologyPolicy
from gpuslice.core.model.grants import (
    Grant,
    Grants,
    answers,
    by_card,
    instances_of,
    possible_grants,
)
from gpuslice.core.model.mig import Instance
from gpuslice.core.model.requests import Numa, PodRequest
from gpuslice.core.placing.alignment import gets_cpus, must_align, numa_parts, pinning
from gpuslice.core.placing.card_search import Search
from gpuslice.core.placing.fit import misfit, node_is_open
from gpuslice.core.placing.links import connection
from gpuslice.core.placing.policies import Policy, policy_named


class Placement(Struct, frozen=True):
    node: str
    grants: Grants
    # For comparing placements of one pod. Topology counts before the policy does.
    topology: tuple[int, ...] = ()
    by_policy: tuple[int, ...] = ()

    @property
    def cost(self) -> tuple[int, ...]:
        return self.topology + self.by_policy


def has_shape(pod: PodRequest) -> bool:
    """Whether it matters how the pod's cards are connected, or cut into MIG instances."""
    return any(request.cards > 1 or request.mig for request in pod.requests)


def place(nodes: Iterable[NodeState], pod: PodRequest, policy: Policy) -> Placement | None:
    return min(placements(nodes, pod, policy), key=lambda found: found.cost, default=None)


def placements(nodes: Iterable[NodeState], pod: PodRequest, policy: Policy) -> Iterator[Placement]:
    """The best placement on each node that has one."""
    if pod.policy is not None:
        policy = policy_named(pod.policy)
    for_cards = policy if pod.card_policy is None else policy_named(pod.card_policy)
    shaped = has_shape(pod)

    def priced(node: NodeState, grants: Grants, apart: bool, by: Policy) -> Placement:
        shape = _shape_cost(node, pod, grants) if shaped else ()
        return Placement(node.name, grants, (apart, *shape), by.node_cost(node, grants))

    for node in nodes:
        if not node_is_open(node, pod):
            continue
        alignment = pinning(node, pod)
        if alignment and pod.numa is not Numa.NONE:
            found = [
                priced(part, grants, False, for_cards)
                for part in numa_parts(node, alignment, pod)
                if (grants := Search(part, pod, for_cards).run())
            ]
            if found:
                yield priced(node, min(found, key=lambda each: each.cost).grants, False, policy)
                continue
        if alignment and not _may_go_apart(node, alignment, pod, for_cards):
            continue
        if (grants := Search(node, pod, for_cards).run()) is not None:
            yield priced(node, grants, bool(alignment) and pod.numa is not Numa.NONE, policy)


def _may_go_apart(node: NodeState, alignment: Alignment, pod: PodRequest, policy: Policy) -> bool:
    """Whether kubelet may choose its CPUs with no regard to its cards."""
    if must_align(alignment, pod) or not gets_cpus(alignment, pod.cpu_wishes, None):
        return False
    if alignment.policy is TopologyPolicy.RESTRICTED and pod.numa is not Numa.NONE:
        parts = numa_parts(node.idle(), replace(alignment, free_cpus=alignment.cpus), pod)
        return not any(Search(part, pod, policy).run() for part in parts)
    return True


def _shape_cost(node: NodeState, pod: PodRequest, grants: Grants) -> tuple[int, int, int]:
    cards = {state.card.uuid: state.card for state in node.cards}
    splits = connected = 0
    for request in pod.requests:
        own = [cards[grant.uuid] for grant in grants if grant.container == request.container]
        splits += 0 if pod.numa is Numa.NONE else len({card.numa for card in own}) - 1
        connected += 0 if request.mig else connection(own)  # instances cannot use NVLink
    return (
        splits,
        -connected,
        sum(i.memory_mib for _, i in {(g.uuid, g.mig) for g in grants if g.mig}),
    )


def regrant(node: NodeState, pod: PodRequest, proposed: Grants) -> Grants | None:
    """The pod's grants on the proposed cards, if they fit.

    Only the choice of cards and instances is taken from `proposed`. The amounts come from the
    request.
    """
    states = {state.card.uuid: state for state in node.cards}
    if not (node_is_open(node, pod) and answers(proposed, pod.requests)):
        return None
    requests = {request.container: request for request in pod.requests}
    if any(old.uuid not in states for old in proposed):
        return None

    def as_asked(old: Grant, own: Sequence[Instance]) -> list[Grant]:
        possible = possible_grants(requests[old.container], states[old.uuid].card, own)
        return [grant for grant in possible if grant.mig == old.mig]

    needed = by_card(grant for old in proposed for grant in as_asked(old, ()))
    grants = [new for old in proposed for new in as_asked(old, instances_of(needed[old.uuid]))]
    if len(grants) != len(proposed):
        return None
    if any(misfit(states[uuid], on_card, pod.filter) for uuid, on_card in by_card(grants).items()):
        return None
    return tuple(grants)
