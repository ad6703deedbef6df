"""Policies choose among the places that fit. They cannot make anything fit."""

from collections.abc import Iterable
from typing import Protocol

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import TYPICAL_CARD_MIB
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.grants import Grant, Grants, charge, instances_of, peaks
from gpuslice.core.model.mig import prospects, slices_of


class Policy(Protocol):
    """Prices a card and a node for a pod. Lower costs win, and ties go to the earlier one."""

    def card_cost(self, state: CardState, grant: Grant) -> int: ...

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]: ...


def _prospects_lost(state: CardState, grants: Iterable[Grant]) -> int:
    """What a card could be asked for now, and no longer once it has made these instances."""
    card, before = state.card, state.blocked_slices
    after = before | slices_of(instances_of(grants))
    return prospects(card.profiles, before) - prospects(card.profiles, after)


def _left_mib(state: CardState, taken_mib: int) -> int:
    if state.card.total_mib is None and taken_mib:
        return max(0, TYPICAL_CARD_MIB - taken_mib)
    return state.room_mib - taken_mib


class BestFit:
    """Leaves the least memory on the chosen cards, then takes the fullest node.

    With MIG it rules out the fewest future instances, in the place of leaving the least memory.
    """

    def card_cost(self, state: CardState, grant: Grant) -> int:
        if grant.mig is not None:
            return 0  # which leaves it to the search's own order
        return _left_mib(state, grant.memory_mib or 0)

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        loads = peaks(grants)
        on_cards = sum(
            _prospects_lost(state, (grant for grant in grants if grant.uuid == state.card.uuid))
            if state.card.mig
            else _left_mib(state, loads[state.card.uuid].memory_mib)
            for state in node.cards
            if state.card.uuid in loads
        )
        return on_cards, sum(state.room_mib for state in node.cards)


class Spread:
    """Takes cards with no tenant first, then the emptiest node, and its cards with most room."""

    def card_cost(self, state: CardState, grant: Grant) -> int:
        return (bool(state.taken.tenants) << 40) - state.room_mib

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        room = sum(state.room_mib for state in node.cards)
        bookable = sum(state.card.bookable_mib or 0 for state in node.cards)
        chosen = {grant.uuid for grant in grants}
        shares = any(state.taken.tenants for state in node.cards if state.card.uuid in chosen)
        return shares, -(room * 1000 // max(1, bookable)), -room


class FirstFit:
    """Takes the first node with room, and its first such card."""

    def card_cost(self, state: CardState, grant: Grant) -> int:
        return 0

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        return ()


class LeastWaste(BestFit):
    """Best fit, until a `Placer` puts what it has learned in its place: see core/least_waste."""


class LeastCharge:
    """Takes the place that costs a quota least. It serves to explain a refusal."""

    def card_cost(self, state: CardState, grant: Grant) -> int:
        if grant.memory_mib is None:
            return 1 << 62
        # The same memory is a smaller part of a larger card.
        return (grant.memory_mib << 32) - (state.card.usable_mib or 0)

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        cost = charge(grants, (state.card for state in node.cards))
        return cost.unsized_cards, cost.memory_mib, cost.card_parts, cost.memory_parts


BEST_FIT = "best-fit"
SPREAD = "spread"
DEFAULT_POLICY = "least-waste"
POLICIES: dict[str, Policy] = {
    BEST_FIT: BestFit(),
    "first-fit": FirstFit(),
    DEFAULT_POLICY: LeastWaste(),
    SPREAD: Spread(),
}


def policy_named(name: str) -> Policy:
    if name not in POLICIES:
        raise InvalidRequest(f"there is no policy {name!r}; choose from {', '.join(POLICIES)}")
    return POLICIES[name]
