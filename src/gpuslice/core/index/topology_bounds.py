"""The best topology that each bucket could give a pod, found without searching its node.

It depends on few things, such as a node's layout and which of its cards have room. So each
different case is searched once, and remembered.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from gpuslice.core.index.card_types import Floats, Ints
from gpuslice.core.index.room_index import RoomIndex
from gpuslice.core.index.table import FIRST, LAYOUT, MASK, MASK_BITS, WHICH
from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import Card
from gpuslice.core.model.requests import Numa, PodRequest, Request
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import BestFit

Topology = tuple[int, ...]

_UNKNOWN: Topology = (2,)  # worse than any other


@dataclass(frozen=True)
class Bounds:
    """The best topology that each bucket could give. The arrays have an entry per kept bucket."""

    kept: Ints
    topologies: list[Topology]  # from the best
    ranks: Ints
    prospects_lost: Floats  # to one MIG instance


class BoundFinder:
    def __init__(self, index: RoomIndex) -> None:
        self._index = index
        self._of_cards = lru_cache(1 << 16)(self._search_cards)
        self._of_mig_card = lru_cache(1 << 14)(self._search_mig_card)
        self._of_layout = lru_cache(1 << 12)(self._search_layout)

    def find(self, pod: PodRequest, fields: Floats) -> Bounds:
        """The bounds of those matching buckets (`fields`) that could serve the pod's shape."""
        request, *others = pod.requests
        cases = fields[LAYOUT].astype(np.int64)
        found: list[tuple[Topology, int] | None]
        if others or (request.mig and request.cards > 1):
            distinct, case_of = np.unique(cases, return_inverse=True)
            found = [self._of_layout(each, pod.requests, pod.numa) for each in distinct.tolist()]
        elif request.mig:
            distinct, case_of = np.unique(fields[WHICH].astype(np.intp), return_inverse=True)
            request = replace(request, container="")
            found = [self._of_mig_card(each, request) for each in distinct.tolist()]
        else:
            groups = fields[FIRST].astype(np.intp)
            groups -= groups.min()
            cases = cases << MASK_BITS | np.bincount(groups, fields[WHICH]).astype(np.int64)[groups]
            distinct, case_of = np.unique(cases, return_inverse=True)
            found = [self._of_cards(each, request.cards, pod.numa) for each in distinct.tolist()]

        topologies = sorted({each[0] for each in found if each})
        rank_of = {topology: rank for rank, topology in enumerate(topologies)}
        ranks = np.array([rank_of[each[0]] if each else -1 for each in found])[case_of]
        lost = np.array([each[1] if each else 0 for each in found], float)[case_of]
        kept = (ranks >= 0).nonzero()[0]
        return Bounds(kept, topologies, ranks[kept], lost[kept])

    def _search_cards(self, case: int, count: int, numa: Numa) -> tuple[Topology, int] | None:
        idle, mask = self._index.layouts[case >> MASK_BITS], case & MASK
        # Cards beyond the mask are taken to have room.
        chosen = [s.card for at, s in enumerate(idle.cards) if at >= MASK_BITS or mask >> at & 1]
        if len(chosen) < count:
            return None
        cards = tuple(
            CardState(
                Card(
                    index=c.index, uuid=c.uuid, model="", total_mib=None, numa=c.numa, links=c.links
                )
            )
            for c in chosen
        )
        pod = PodRequest(requests=(Request(container="", cards=count),), numa=numa)
        found = place([replace(idle, cards=cards)], pod, BestFit())
        return (found.topology, 0) if found else None

    def _search_mig_card(self, sort: int, request: Request) -> tuple[Topology, int] | None:
        node = NodeState("", (self._index.mig_cards[sort],))
        found = place([node], PodRequest(requests=(request,)), BestFit())
        return (found.topology, found.by_policy[0]) if found else None

    def _search_layout(
        self, layout: int, requests: tuple[Request, ...], numa: Numa
    ) -> tuple[Topology, int]:
        pod = PodRequest(requests=requests, numa=numa)
        found = place([self._index.layouts[layout]], pod, BestFit())
        return found.topology if found else _UNKNOWN, 0
