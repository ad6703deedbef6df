"""Why a running share cannot grow on its own cards."""

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import Grant, Grants
from gpuslice.core.model.requests import CardFilter
from gpuslice.core.placing.fit import Misfit, misfit


def why_no_growth(node: NodeState, more: Grants) -> str | None:
    cards = {each.card.uuid: each for each in node.cards}
    for grant in more:
        if lacks := _lack(cards[grant.uuid], grant) if grant.uuid in cards else "is missing":
            return f"card {grant.index} of {node.name} {lacks}."
    return None


def _lack(state: CardState, more: Grant) -> str | None:
    match why := misfit(state, [more], CardFilter()):
        case Misfit.MEMORY:
            return f"has {max(0, state.room_mib)} MiB free, and it wants {more.memory_mib} more"
        case Misfit.COMPUTE:
            free = max(0, FULL_COMPUTE - state.taken.compute)
            return f"has {free}% compute free, and it wants {more.compute} more"
    return why and f"is {why.value}"
