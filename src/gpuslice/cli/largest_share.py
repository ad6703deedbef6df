"""The most memory that one more container could have on a card, by the ledger's own checks."""

from gpuslice.core.ledger.ledger import CardState
from gpuslice.core.model.grants import possible_grants
from gpuslice.core.model.requests import CardFilter, Request
from gpuslice.core.placing.fit import Misfit, misfit

_ANY_CARD = CardFilter()


def largest_share(state: CardState) -> tuple[int | None, Misfit | None]:
    """The card's largest free share or MIG instance in MiB, and if there is none, why."""
    card = state.card
    sizes = {each.memory_mib for each in state.offered} if card.mig else {state.room_mib}
    why = Misfit.INSTANCES_TAKEN if card.mig else Misfit.MEMORY
    for size in sorted(sizes, reverse=True):
        request = Request(container="", memory_mib=max(size, 1), mig=card.mig)
        for grant in possible_grants(request, card):
            if (found := misfit(state, [grant], _ANY_CARD)) is None:
                return size, None
            why = found
    return (None if why is Misfit.UNKNOWN_SIZE else 0), why
