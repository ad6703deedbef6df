"""The policies' costs for many buckets at once, and the buckets in that order."""

from collections.abc import Callable, Container, Iterator, Sequence
from heapq import merge
from itertools import pairwise

import numpy as np

from gpuslice.core.index.card_types import Floats, Ints
from gpuslice.core.index.room_index import UNLIMITED, Group, RoomIndex
from gpuslice.core.index.table import FIRST, FRESH, KIND, NODE_ROOM, NODE_SIZE, USED, Ask
from gpuslice.core.placing.policies import BestFit, FirstFit, LeastCharge, Spread

# From the fields of some buckets and the room that each card would have left. Lower costs win, and
# a later array breaks the ties of an earlier.
Ranking = Callable[[Floats, Floats, Ask], Sequence[Floats]]
# A node's position, the place of one of its cards, the bucket's column, and its group.
Candidate = tuple[int, int, int, Group]


def _best_fit(buckets: Floats, left: Floats, ask: Ask) -> Sequence[Floats]:
    return (left, buckets[NODE_ROOM]) if ask.cards else (buckets[NODE_ROOM],)


def _spread(buckets: Floats, left: Floats, ask: Ask) -> Sequence[Floats]:
    room = buckets[NODE_ROOM]
    of_node = -(room * 1000 // np.maximum(buckets[NODE_SIZE], 1)), -room
    return ((buckets[FRESH] == USED).astype(float), *of_node) if ask.cards else of_node


def _least_charge(buckets: Floats, left: Floats, ask: Ask) -> Sequence[Floats]:
    if ask.needs is None:
        return ()
    kinds = buckets[KIND].astype(np.intp)
    return np.minimum(ask.needs.taken_mib.take(kinds), UNLIMITED), -ask.needs.card_mib.take(kinds)


RANKINGS: dict[type, Ranking] = {
    BestFit: _best_fit,
    FirstFit: lambda buckets, left, ask: (),
    LeastCharge: _least_charge,
    Spread: _spread,
}


def in_order(
    index: RoomIndex, found: Ints, buckets: Floats, costs: Sequence[Floats], done: Container[Group]
) -> Iterator[Candidate]:
    """Yields each node of each bucket from the lowest cost up, but for groups that become `done`.
    The best comes twice: it is nearly always taken, so the rest is sorted only on demand."""

    def members(column: int) -> Iterator[Candidate]:
        group, card = index.owners[found.item(column)]
        for position in group.members:
            if group in done:
                return
            yield position, card, column, group

    best = _least((*costs, buckets[FIRST]))
    yield next(members(best[0])) if len(best) == 1 else min(next(members(each)) for each in best)

    order = np.lexsort(costs[::-1]) if costs else np.arange(len(found))
    differs = np.zeros(len(order) - 1, bool)
    for cost in costs:
        differs |= np.diff(cost[order]) != 0
    columns = order.tolist()
    for start, end in pairwise([0, *(differs.nonzero()[0] + 1).tolist(), len(columns)]):
        yield from merge(*map(members, columns[start:end]))


def _least(costs: Sequence[Floats]) -> list[int]:
    first, *others = costs
    tied = (first == first[first.argmin()]).nonzero()[0]
    for cost in others:
        if len(tied) > 1:
            values = cost[tied]
            tied = tied[values == values[values.argmin()]]
    return tied.tolist()  # type: ignore[no-any-return]
