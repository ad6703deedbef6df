"""Room that is kept for a waiter, so that smaller jobs cannot starve it."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import Grant, Grants, grant_for, peaks
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.fit import misfit
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.local.store.records import Run


class Hold(Struct, frozen=True):
    run: Run
    grants: Grants
    due: float  # when time limits will have cleared its room; infinite if they will not

    def admits(self, ends: float) -> bool:
        """Whether a job that is gone by then may use the room."""
        return ends <= self.due < math.inf


class Leaver(Struct, frozen=True):
    """A job with a time limit."""

    ends: float
    grants: Grants


def with_grants(node: NodeState, grants: Grants, held: bool = False) -> NodeState:
    loads = peaks(grants)

    def changed(state: CardState) -> CardState:
        if (load := loads.get(state.card.uuid)) is None:
            return state
        if held:
            return replace(state, queued=state.queued + load)
        return replace(state, booked=state.booked + load)

    return replace(node, cards=tuple(map(changed, node.cards)))


def with_holds(node: NodeState, holds: Iterable[Hold]) -> NodeState:
    for hold in holds:
        node = with_grants(node, hold.grants, held=True)
    return node


def hold_for(
    run: Run, pod: PodRequest, node: NodeState, earlier: Sequence[Hold], leavers: Sequence[Leaver]
) -> Hold | None:
    """Room on as many cards as the waiter needs: those that are nearest to having it.

    None if it would not fit beside the earlier holds once every job has ended. It is then behind
    those, or waits for unmanaged memory, which may never go.
    """
    (request,) = pod.requests
    emptied = with_holds(node.emptied(), earlier)
    ranked = []
    for state, empty in zip(with_holds(node, earlier).cards, emptied.cards, strict=True):
        grant = grant_for(request, state.card)
        if not misfit(empty, [grant], pod.filter):
            short_mib = max(0, (grant.memory_mib or 0) - state.room_mib)
            nearness = _free_at(state, grant, pod, leavers), short_mib, state.booked.tenants
            ranked.append((nearness, empty))
    ranked.sort(key=lambda each: each[0])
    for count in range(request.cards, len(ranked) + 1):
        nearest = replace(emptied, cards=tuple(state for _, state in ranked[:count]))
        if placement := place([nearest], pod, FirstFit()):
            return Hold(run, placement.grants, ranked[count - 1][0][0])
    return None


def _free_at(state: CardState, grant: Grant, pod: PodRequest, leavers: Sequence[Leaver]) -> float:
    if not misfit(state, [grant], pod.filter):
        return 0
    for leaver in sorted(leavers, key=lambda each: each.ends):
        if load := peaks(leaver.grants).get(grant.uuid):
            state = replace(state, booked=state.booked + -load)
            if not misfit(state, [grant], pod.filter):
                return leaver.ends
    return math.inf
