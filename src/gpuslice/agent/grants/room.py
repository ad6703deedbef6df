"""Whether proposed cards have room, and which others to take if not."""

from msgspec.structs import replace

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import Grant, Grants, by_card
from gpuslice.core.model.requests import CardFilter, PodRequest
from gpuslice.core.placing.fit import misfit
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import Policy


def no_room(node: NodeState, grants: Grants) -> str | None:
    if node.unknown_owners:
        return f"the cards of {node.unknown_owners[0]} are not known"
    states = {state.card.uuid: state for state in node.cards}
    for uuid, on_card in by_card(grants).items():
        if uuid not in states:
            return f"card {on_card[0].index} is missing"
        if why := misfit(states[uuid], on_card, CardFilter()):
            return f"card {on_card[0].index} is {why.value}"
    return None


def elsewhere(node: NodeState, request: PodRequest, policy: Policy) -> tuple[Grants, bool] | None:
    """The grants, and whether the pod must wait for them."""
    if placement := place([node], request, policy):
        return placement.grants, False
    any_policy = replace(request, policy=None, card_policy=None)
    for later in (node.emptied(), node.idle()):
        if placement := place([later], any_policy, _Emptiest(node)):
            return placement.grants, True
    return None


def with_no_larger_cards(node: NodeState, pod: PodRequest, proposed: Grants) -> NodeState:
    """Leaves out cards larger than those proposed, where a percentage would outgrow its quota."""
    sizes = {state.card.uuid: state.card.total_mib or 0 for state in node.cards}
    known = proposed and all(grant.uuid in sizes for grant in proposed)
    if not known or all(request.memory_mib is not None for request in pod.requests):
        return node
    most = max(sizes[grant.uuid] for grant in proposed)
    return replace(node, cards=tuple(s for s in node.cards if sizes[s.card.uuid] <= most))


class _Emptiest:
    """Picks the cards to wait for: those that are closest to having room."""

    def __init__(self, node: NodeState) -> None:
        self._room = {state.card.uuid: state.room_mib for state in node.cards}

    def card_cost(self, state: CardState, grant: Grant) -> int:
        return -self._room[state.card.uuid]

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        return ()
