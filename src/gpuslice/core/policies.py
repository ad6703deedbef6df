"""Policies choose among the places that fit. They cannot make anything fit."""

from typing import Protocol

from gpuslice.core.errors import InvalidRequest
from gpuslice.core.grants import Grant, Grants, peaks
from gpuslice.core.ledger import CardState, NodeState


class Policy(Protocol):
    """Lower costs win, and ties go to the earlier card or node."""

    def card_cost(self, state: CardState, grant: Grant) -> int: ...

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]: ...


class BestFit:
    """Leaves the least memory on the chosen cards, then takes the fullest node."""

    def card_cost(self, state: CardState, grant: Grant) -> int:
        return state.room_mib - (grant.memory_mib or 0)

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        loads = peaks(grants)
        left_on_cards = sum(
            state.room_mib - loads[state.card.uuid].memory_mib
            for state in node.cards
            if state.card.uuid in loads
        )
        return left_on_cards, sum(state.room_mib for state in node.cards)


class Spread:
    """Takes the emptiest node, and its cards with most room."""

    def card_cost(self, state: CardState, grant: Grant) -> int:
        return -state.room_mib

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        room = sum(state.room_mib for state in node.cards)
        bookable = sum(state.card.bookable_mib or 0 for state in node.cards)
        return -(room * 1000 // max(1, bookable)), -room


BEST_FIT = "best-fit"
SPREAD = "spread"
DEFAULT_POLICY = BEST_FIT
_POLICIES: dict[str, Policy] = {BEST_FIT: BestFit(), SPREAD: Spread()}


def policy_named(name: str) -> Policy:
    if name not in _POLICIES:
        raise InvalidRequest(f"there is no policy {name!r}; choose from {', '.join(_POLICIES)}")
    return _POLICIES[name]
