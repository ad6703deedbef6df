"""Keeping nodes able to take the pods that want several whole cards."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpuslice.core.kinds import Floats
from gpuslice.core.mix import Demand
from gpuslice.core.requests import MOST_CARDS
from gpuslice.core.spot_table import CPU, LAYOUT, MEMORY, WHOLES

_MOST_RESERVES = 16
_MOST_WEIGHED = 256
_EASING = 0.85  # a rare pod may come more often than it has so far


@dataclass(frozen=True)
class Reserves:
    """A price in MiB for each such pod, which a node is worth for as long as it could take one."""

    cpu_milli: Floats
    host_memory_mib: Floats
    prices: Floats  # by layout, whole cards and pod

    def of(self, layouts: Floats, wholes: Floats, cpu: Floats, memory: Floats) -> Floats:
        prices = self.prices[
            layouts.astype(np.intp), np.minimum(wholes, MOST_CARDS).astype(np.intp)
        ]
        fits = (cpu[:, None] >= self.cpu_milli) & (memory[:, None] >= self.host_memory_mib)
        return np.vecdot(prices, fits)  # type: ignore[no-any-return]

    def of_one(self, layout: int, wholes: int, cpu: float, memory: float) -> float:
        fits = (self.cpu_milli <= cpu) & (self.host_memory_mib <= memory)
        return float(self.prices[layout, min(wholes, MOST_CARDS)].dot(fits))


def reserves(
    demand: Demand,
    has_kind: NDArray[np.bool],
    nodes: Floats,
    members: Floats,
    useful_mib: float,
    weights: tuple[float, float],
) -> Reserves | None:
    """`nodes` has the fields of a spot of each group, and `has_kind` a row for each layout.

    The `weights` are of a pod's share of the demand, and of the part of the nodes that could take
    it which its like would need before the cluster is full.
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
    return Reserves(cpu[kept], memory[kept], (suits * price)[:, None, kept] * enough)
