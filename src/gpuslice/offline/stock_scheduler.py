"""Where an unconfigured kube-scheduler would put a pod. Cards have no part in its scores."""

import random
from collections.abc import Collection, Sequence

import numpy as np

from gpuslice.core.index.room_index import spare
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.cards import Node
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Admits, Placer
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.placing.policies import BestFit


class StockScheduler:
    """A model of kube-scheduler. It goes round the nodes until enough fit, and adds two scores of
    up to 100 each: least allocated, and balanced allocation. Ties are broken at random."""

    def __init__(self, nodes: Sequence[Node], ledger: Ledger, seed: int) -> None:
        self._names = [node.name for node in nodes]
        self._places = {name: at for at, name in enumerate(self._names)}
        sizes = [(node.cpu_milli, node.host_memory_mib) for node in nodes]
        self._sizes = np.array([[spare(n) for n in s] for s in sizes], float)
        self._free = self._sizes.copy()
        self._ledger, self._changed = ledger, ledger.follow()
        self._random = random.Random(seed)
        self._start = 0
        self._enough = max(100, len(nodes) * max(5, 50 - len(nodes) // 125) // 100)

    def place(self, pod: PodRequest, among: Collection[str] | None = None) -> Placement | None:
        """A node for the pod's CPU and host memory."""
        for name in self._changed:
            state = self._ledger.state(name)
            free = (state.free_cpu_milli, state.free_host_memory_mib)
            self._free[self._places[name]] = [spare(n) for n in free]
        self._changed.clear()

        left = self._free - (pod.cpu_milli, pod.host_memory_mib)
        (fitting,) = (left >= 0).all(axis=1).nonzero()
        if among is not None:
            fitting = np.intersect1d(fitting, np.array([self._places[n] for n in among], np.intp))
        if not len(fitting):
            return None
        sample = np.roll(fitting, -np.searchsorted(fitting, self._start))[: self._enough]
        self._start = (sample[-1] + 1) % len(self._names)
        cpu, memory = (left[sample] / np.maximum(self._sizes[sample], 1)).T
        least_allocated = (np.floor(100 * cpu) + np.floor(100 * memory)) // 2
        scores = least_allocated + np.floor(100 * (1 - abs(cpu - memory) / 2))
        return Placement(self._names[self._random.choice(sample[scores == scores.max()])], ())


class StockPlacer(Placer):
    """Takes kube-scheduler's choice among the nodes that have the cards."""

    def __init__(self, nodes: Sequence[Node], ledger: Ledger, seed: int) -> None:
        super().__init__(ledger, BestFit())
        self._stock = StockScheduler(nodes, ledger, seed)

    def place(
        self, pod: PodRequest, among: Collection[str] | None = None, admits: Admits | None = None
    ) -> Placement | None:
        fitting = self.fitting(pod, among, admits)
        chosen = self._stock.place(pod, fitting) if fitting else None
        return chosen and super().place(pod, [chosen.node])
