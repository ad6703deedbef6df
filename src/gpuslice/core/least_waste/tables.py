"""From the recent requests and the room that is left, the tables that least-waste places by."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from gpuslice.core.index.card_types import Floats, size_of
from gpuslice.core.index.room_index import STEPS, RoomIndex
from gpuslice.core.index.table import CPU, LAYOUT, MEMORY, WHOLES
from gpuslice.core.least_waste import room_value
from gpuslice.core.least_waste.recent_requests import Mix
from gpuslice.core.least_waste.whole_nodes import WholeNodes, reserves
from gpuslice.core.ledger.turnover import Turnover
from gpuslice.core.model.requests import PodRequest


@dataclass(frozen=True)
class Weights:
    waste: float
    scarce_holes: float
    scarce_kinds: float
    cpu: float
    host_memory: float
    compute: float
    large_share: float
    large_need: float
    fuller_card: float
    fuller_node: float


STAYING = Weights(
    waste=1,
    scarce_holes=0.8,
    scarce_kinds=0.4,
    cpu=0.75,
    host_memory=0.35,
    compute=1,
    large_share=0,
    large_need=0.047,
    fuller_card=0.03,
    fuller_node=0.00004,
)
# A hole beside pods that leave grows again. Keeping room together then counts for more than what
# fits in it now.
LEAVING = replace(
    STAYING,
    waste=0,
    scarce_holes=2,
    cpu=0.2,
    host_memory=0.1,
    large_share=0.3,
    fuller_card=0.15,
    fuller_node=0.05,
)

_CARDS_PER_LESSON = 16  # the tables are made again after one event for so many cards
_LEAST_LESSON = 48
_FADING = 0.8  # of the counts of arrivals and departures, each time


@dataclass(frozen=True, kw_only=True)
class Tables:
    weights: Weights
    layouts: int
    useful: Floats  # by hole
    useful_list: list[float]
    card_penalty: Floats  # by hole
    cpu: room_value.Stranding
    host_memory: room_value.Stranding
    compute: room_value.Stranding | None
    reserves: WholeNodes | None

    def node_penalties(
        self, layouts: Floats, cpu: Floats, memory: Floats, wholes: Floats, useful: Floats
    ) -> Floats:
        stranded = self.cpu.of(cpu, useful) + self.host_memory.of(memory, useful)
        penalties = useful * stranded
        if self.reserves is not None and len(at := (wholes > 1).nonzero()[0]):
            penalties[at] -= self.reserves.of(layouts[at], wholes[at], cpu[at], memory[at])
        return penalties

    def appraise(
        self, layout: int, cpu: float, memory: float, wholes: int, holes: Sequence[int]
    ) -> tuple[float, float]:
        """One node's useful room and its penalty, in plain Python, which beats numpy for one."""
        if layout >= self.layouts:
            return 0, 0  # a new layout has the tables made again before they are used
        useful = sum(map(self.useful_list.__getitem__, holes))
        penalty = useful * (self.cpu.of_one(cpu, useful) + self.host_memory.of_one(memory, useful))
        if wholes > 1 and self.reserves is not None:
            penalty -= self.reserves.of_one(layout, wholes, cpu, memory)
        return useful, penalty


class Learner:
    def __init__(self, index: RoomIndex, turnover: Turnover) -> None:
        self._turnover = turnover
        self._index = index
        self._mix = Mix()
        self._tables: Tables | None = None
        self._learned = self._due = 0
        self._builds = 0
        self._counted: tuple[int, int] | None = None
        self._arrivals = self._departures = self._leaving = 0.0

    def learn(self, pod: PodRequest) -> None:
        self._learned += 1
        self._mix.add(pod)

    def tables(self) -> Tables | None:
        """The tables, remade if due, or None with no usable request. Needs a current index."""
        buckets = self._index
        events = self._learned + self._turnover.departures
        if self._mix and (events >= self._due or self._builds != len(buckets.layouts)):
            self._builds = len(buckets.layouts)
            cards = self._make_tables()
            pods = max(cards // _CARDS_PER_LESSON, _LEAST_LESSON)
            self._due = events + min(events, int(pods * self._stretch()))
        return self._tables

    def _stretch(self) -> float:
        """How much longer tables last: where pods leave as others come, little changes."""
        return 1 + 3 * self._leaving

    def _weights(self) -> Weights:
        """Blends STAYING and LEAVING by the turnover since the first call, not a restart's list."""
        counts = (self._turnover.arrivals, self._turnover.departures)
        before, self._counted = self._counted or counts, counts
        fading = _FADING ** self._stretch()
        self._arrivals = fading * self._arrivals + counts[0] - before[0]
        self._departures = fading * self._departures + counts[1] - before[1]
        leaving = self._leaving = min(1.0, 2 * max(self._departures, 0) / max(self._arrivals, 1))
        pairs = zip(astuple(STAYING), astuple(LEAVING), strict=True)
        return Weights(*(stay + leaving * (leave - stay) for stay, leave in pairs))

    def _make_tables(self) -> int:
        """Makes the tables again, revalues the index by them, and returns the number of cards."""
        buckets, weights = self._index, self._weights()
        stock = buckets.stock()
        demand = self._mix.demand(buckets.kinds.cards, stock.cards_of_kind, stock.largest)
        if demand is None:
            self._tables = None
            return int(stock.cards_of_kind.sum())

        sizes = np.array([size_of(card) for card in buckets.kinds.cards], float)
        room = sizes[:, None] * np.arange(STEPS + 1) / STEPS
        steps = room_value.sizes_in_steps(demand, sizes)
        useful = room_value.fillable(demand, steps, sizes, stock.cards_of_kind, stock.holes)
        useful_mib = float((useful * stock.holes).sum())
        premium = room_value.scarcity(demand, steps, sizes, stock.holes, useful_mib)
        prices = room_value.kind_prices(demand, (useful * stock.holes).sum(axis=1), sizes.mean())
        penalty = weights.waste * (room - useful) - weights.scarce_holes * premium
        penalty -= weights.scarce_kinds * prices[:, None] * room
        mig = np.array([card.mig for card in buckets.kinds.cards])
        useful[mig], penalty[mig] = room[mig], 0

        large = (weights.large_share, weights.large_need)
        tables = self._tables = Tables(
            weights=weights,
            layouts=len(buckets.layouts),
            useful=useful.ravel(),
            useful_list=useful.ravel().tolist(),
            card_penalty=penalty.ravel(),
            cpu=room_value.stranding(demand, demand.cpu_milli, weights.cpu),
            host_memory=room_value.stranding(demand, demand.host_memory_mib, weights.host_memory),
            compute=room_value.stranding(demand, demand.compute, weights.compute)
            if demand.compute.any()
            else None,
            reserves=reserves(
                demand, stock.has_kind, stock.nodes, stock.members, useful_mib, large
            ),
        )
        nodes, of_group = stock.nodes, stock.sum_by_group(tables.useful)
        penalties = tables.node_penalties(
            nodes[LAYOUT], nodes[CPU], nodes[MEMORY], nodes[WHOLES], of_group
        )
        buckets.revalue(stock, of_group, penalties, tables.appraise)
        return int(stock.cards_of_kind.sum())
