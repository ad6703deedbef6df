"""Policies choose among the places that fit. They cannot make anything fit."""

from collections.abc import Iterable
from typing import Protocol

from gpuslice.core.errors import InvalidRequest
from gpuslice.core.grants import Grant, Grants, instances_of, peaks
from gpuslice.core.ledger import CardState, NodeState
from gpuslice.core.mig import prospects, slices_of


class Policy(Protocol):
    """Lower costs win, and ties go to the earlier card or node."""

    def card_cost(self, state: CardState, grant: Grant) -> int: ...

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]: ...


def _prospects_lost(state: CardState, grants: Iterable[Grant]) -> int:
    """What a card could be asked for now, and no longer once it has made these instances."""
    card, before = state.card, state.blocked_slices
    after = before | slices_of(instances_of(grants))
    return prospects(card.profiles, before) - prospects(card.profiles, after)


class BestFit:
    """Leaves the least memory on the chosen cards, then takes the fullest node.

    With MIG it rules out the fewest future instances, in the place of leaving the least memory.
    """

    def card_cost(self, state: CardState, grant: Grant) -> int:
        if grant.mig is not None:
            return 0  # which leaves it to the search's own order
        return state.room_mib - (grant.memory_mib or 0)

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        loads = peaks(grants)
        on_cards = sum(
            _prospects_lost(state, (grant for grant in grants if grant.uuid == state.card.uuid))
            if state.card.mig
            else state.room_mib - loads[state.card.uuid].memory_mib
            for state in node.cards
            if state.card.uuid in loads
        )
        return on_cards, sum(state.room_mib for state in node.cards)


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
