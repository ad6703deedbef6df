"""Parked pods in order, beside their sizes, so that new room is offered only to those it may fit.

The sizes are a quick test that may let a pod through which does not fit, and never keeps one out.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from gpuslice.core.index.room_index import spare
from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.queueing.waiters import Order

T = TypeVar("T")

# MiB, percent of its memory and compute on one card, then unused cards, CPU and host memory.
Sizes = tuple[float, ...]
ANY_SIZE: Sizes = (math.inf,) * 6
NO_SIZE: Sizes = (0,) * 6
_NO_ROOM: Sizes = (-1,) * 6
_FIRST_BATCH = 128


def sizes_wanted(pod: PodRequest) -> Sizes:
    plain = [each for each in pod.requests if not each.mig]
    shares = [each for each in plain if not each.exclusive]  # those fit a card of unknown size too
    return (
        max((each.memory_mib or 0 for each in shares if not each.up_to_total), default=0),
        max((float(each.memory_percent or 0) for each in shares), default=0),
        max((each.compute for each in plain), default=0),
        max((each.cards for each in plain if each.whole or each.exclusive), default=0),
        pod.cpu_milli,
        pod.host_memory_mib,
    )


def sizes_offered(nodes: Iterable[NodeState]) -> Sizes:
    """The most of each size that any of the nodes has."""
    return tuple(map(max, zip(_NO_ROOM, *map(_offered, nodes), strict=True)))


def _offered(node: NodeState) -> Sizes:
    mib = percent = compute = unused = 0.0
    for state in node.cards:
        taken = state.taken
        if not taken.whole:
            room = state.room_mib
            mib, compute = max(mib, room), max(compute, FULL_COMPUTE - taken.compute)
            if taken.tenants:
                percent = max(percent, 100 * (room + 1) / (state.card.usable_mib or 1))
            else:
                percent, unused = 100, unused + 1
    return (
        mib,
        percent,
        compute,
        unused,
        spare(node.free_cpu_milli),
        spare(node.free_host_memory_mib),
    )


class Parked(Generic[T]):
    def __init__(self) -> None:
        self.items: list[T] = []
        self._orders: list[Order] = []
        # Rounding both sides of a comparison may let a pod through, and never keeps one out.
        self._sizes = np.zeros((len(ANY_SIZE), 16), np.float32)

    def add(self, order: Order, item: T, sizes: Sizes) -> None:
        at, end = bisect_left(self._orders, order), len(self.items)
        if end == self._sizes.shape[1]:
            self._sizes = np.pad(self._sizes, ((0, 0), (0, end)))
        if at < end:
            self._sizes[:, at + 1 : end + 1] = self._sizes[:, at:end]
        self._sizes[:, at] = sizes
        self._orders.insert(at, order)
        self.items.insert(at, item)

    def remove(self, order: Order) -> None:
        at, end = bisect_left(self._orders, order), len(self.items)
        self._sizes[:, at : end - 1] = self._sizes[:, at + 1 : end]
        del self._orders[at], self.items[at]

    def first(self, after: Order | None, offered: Sizes) -> T | None:
        start, end = 0 if after is None else bisect_right(self._orders, after), len(self.items)
        most = np.array(offered, np.float32)[:, None]
        for stop in (min(start + _FIRST_BATCH, end), end):
            if start < stop:
                fits = np.logical_and.reduce(self._sizes[:, start:stop] <= most)
                if fits[at := int(fits.argmax())]:
                    return self.items[start + at]
            start = stop
        return None
