"""Keeping nodes able to take the pods that want several whole cards."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuslice.core.index.card_types import Floats, Ints
from gpuslice.core.index.table import CPU, LAYOUT, MEMORY, WHOLES
from gpuslice.core.least_waste.recent_requests import Demand
from gpuslice.core.model.requests import MOST_CARDS

_MOST_RESERVES = 16
_MOST_WEIGHED = 256
_EASING = 0.85  # a rare pod may come more often than it has so far


class _Covers:
    """Which of some amounts a free amount is enough for, as a bit for each."""

    def __init__(self, amounts: Floats) -> None:
        order = np.argsort(amounts)
        self._amounts, self._bits = amounts[order], np.append(0, (1 << order).cumsum())
        self._lists = self._amounts.tolist(), self._bits.tolist()

    def of(self, free: Floats) -> Ints:
        return self._bits.take(self._amounts.searchsorted(free, "right"))

    def of_one(self, free: float) -> int:
        return self._lists[1][bisect_right(self._lists[0], free)]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class WholeNodes:
    """What a node is worth, in MiB, for the pods of several whole cards that it could take."""

    cpu: _Covers
    host_memory: _Covers
    cards: Ints  # bits like those, by layout and whole cards
    prices: Floats  # added up for each set of bits

    def of(self, layouts: Floats, wholes: Floats, cpu: Floats, memory: Floats) -> Floats:
        at = layouts * (MOST_CARDS + 1) + np.minimum(wholes, MOST_CARDS)
        fits = self.cards.take(at.astype(np.intp)) & self.cpu.of(cpu) & self.host_memory.of(memory)
        return self.prices.take(fits)

    def of_one(self, layout: int, wholes: int, cpu: float, memory: float) -> float:
        fits = self.cards.item(layout, min(wholes, MOST_CARDS))
        return self.prices.item(fits & self.cpu.of_one(cpu) & self.host_memory.of_one(memory))


def reserves(
    demand: Demand,
    has_kind: NDArray[np.bool],
    nodes: Floats,
    members: Floats,
    useful_mib: float,
    weights: tuple[float, float],
) -> WholeNodes | None:
    """Prices the recent requests for several whole cards, or gives None if there are none.

    `nodes` has the fields of a bucket of each group, and `has_kind` a row for each layout. The
    `weights` are of a pod's share of the demand, and of the part of the nodes that could take it
    which its like would need before the cluster is full.
    """
    (large,) = (demand.whole & (demand.cards > 1)).nonzero()
    if not len(large):
        return None
    large = large[np.argsort(-demand.share[large])[:_MOST_WEIGHED]]
    share, mib, cards = demand.share[large], demand.mib[large], demand.cards[large]
    cpu, memory = demand.cpu_milli[large], demand.host_memory_mib[large]
    suits = has_kind @ np.isfinite(demand.need_mib[large]).T

    roomy = nodes[WHOLES] > 1
    nodes = nodes[:, roomy, None]
    fits = (nodes[WHOLES] >= cards) & (nodes[CPU] >= cpu) & (nodes[MEMORY] >= memory)
    supply = members[roomy] @ (fits & suits[nodes[LAYOUT, :, 0].astype(np.intp)]) + 1
    needed = np.minimum(share * useful_mib / mib / supply, 1)
    price = mib * (weights[0] * share + weights[1] * needed**_EASING)

    kept = np.argsort(-price)[:_MOST_RESERVES]
    enough = np.arange(MOST_CARDS + 1)[:, None] >= cards[kept]
    bits = (suits[:, None, kept] & enough) @ (1 << np.arange(len(kept)))
    sums = np.zeros(1)
    for each in price[kept]:
        sums = np.concatenate((sums, sums + each))
    return WholeNodes(_Covers(cpu[kept]), _Covers(memory[kept]), bits, sums)
