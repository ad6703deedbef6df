"""The default policy: take the place that destroys least of what future pods could use.

Every cost is in MiB. A card and a node each have a penalty, and a placement costs what it adds.
"""

from collections.abc import Sequence

import numpy as np

from gpuslice.core.index.card_types import Floats
from gpuslice.core.index.room_index import STEPS, Opening, RoomIndex, hole_at, opening_of, spare
from gpuslice.core.index.table import (
    COMPUTE,
    CPU,
    FRESH,
    HOLE,
    KIND,
    LAYOUT,
    MEMORY,
    PENALTY,
    ROOM,
    SIZE,
    USED,
    USEFUL,
    WHOLE,
    WHOLES,
    Ask,
)
from gpuslice.core.least_waste.tables import Tables
from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import Grant, Grants, Load, peak, peaks
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.policies import BestFit


class Learned:
    """Least-waste for one pod. `ranking` scores many buckets, and the rest serves `Search`."""

    def __init__(self, tables: Tables, index: RoomIndex, pod: PodRequest) -> None:
        self._tables = tables
        self._index = index
        self._pod = pod

    def ranking(self, buckets: Floats, left: Floats, ask: Ask) -> Sequence[Floats]:
        tables = self._tables
        weights, useful, wholes = tables.weights, buckets[USEFUL], buckets[WHOLES]
        cost = weights.fuller_node * useful - buckets[PENALTY]
        if ask.cards:
            before = buckets[HOLE].astype(np.intp)
            on_card = -tables.card_penalty.take(before)
            lost = tables.useful.take(before)
            if tables.compute is not None:
                on_card -= lost * tables.compute.of(buckets[COMPUTE], buckets[ROOM])
            if ask.fresh == WHOLE:
                wholes = wholes - ask.cards
            else:
                after = (left * STEPS / buckets[SIZE] + buckets[KIND] * (STEPS + 1)).astype(np.intp)
                still = tables.useful.take(after)
                lost -= still
                on_card += tables.card_penalty.take(after) + weights.fuller_card * left
                if tables.compute is not None:
                    short = tables.compute.of(buckets[COMPUTE] - ask.compute, left)
                    on_card += still * short
                wholes = wholes - (buckets[FRESH] == WHOLE)
            if ask.cards > 1:
                on_card, lost = ask.cards * on_card, ask.cards * lost
            cost += on_card
            useful = np.maximum(useful - lost, 0)
        cpu, memory = buckets[CPU] - ask.cpu_milli, buckets[MEMORY] - ask.host_memory_mib
        return (cost + tables.node_penalties(buckets[LAYOUT], cpu, memory, wholes, useful),)

    def card_cost(self, state: CardState, grant: Grant) -> int:
        if grant.mig is not None:
            return 0  # which leaves it to the search's own order
        before = self._opening(state)
        return round(self._card_change(before, _less(before, peak([grant]))))

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        if any(grant.mig for grant in grants):
            return BestFit().node_cost(node, grants)
        loads = peaks(grants)
        before = [self._opening(state) for state in node.cards]
        after = [
            _less(opening, loads[state.card.uuid]) if state.card.uuid in loads else opening
            for state, opening in zip(node.cards, before, strict=True)
        ]
        on_cards = sum(
            self._card_change(*p) for p in zip(before, after, strict=True) if p[0] != p[1]
        )
        useful, was = self._appraise_cards(node, before, 0, 0)
        _, becomes = self._appraise_cards(
            node, after, self._pod.cpu_milli, self._pod.host_memory_mib
        )
        return (round(on_cards + becomes - was + self._tables.weights.fuller_node * useful),)

    def _opening(self, state: CardState) -> Opening | None:
        return opening_of(state, self._index.kinds.number(state.card))

    def _card_change(self, before: Opening | None, after: Opening | None) -> float:
        tables, change = self._tables, 0.0
        for sign, opening in ((-1, before), (1, after)):
            if opening is not None:
                change += sign * tables.card_penalty.item(opening.hole)
            if opening is not None and tables.compute is not None:
                short = tables.compute.of_one(opening.compute, opening.room_mib)
                change += sign * tables.useful_list[opening.hole] * short
        return change + tables.weights.fuller_card * (after.room_mib if after else 0)

    def _appraise_cards(
        self, node: NodeState, openings: Sequence[Opening | None], cpu_milli: int, memory_mib: int
    ) -> tuple[float, float]:
        cpu = spare(node.free_cpu_milli, cpu_milli)
        memory = spare(node.free_host_memory_mib, memory_mib)
        wholes = sum(each.fresh == WHOLE for each in openings if each)
        holes = [each.hole for each in openings if each]
        return self._tables.appraise(
            self._index.entries[node.name].layout, cpu, memory, wholes, holes
        )


def _less(opening: Opening | None, load: Load) -> Opening | None:
    if opening is None or load.whole:
        return None
    room, compute = (
        max(0, opening.room_mib - load.memory_mib),
        max(0, opening.compute - load.compute),
    )
    hole = hole_at(opening.kind, room, opening.size_mib)
    return opening._replace(room_mib=room, compute=compute, fresh=USED, hole=hole)
