"""Which agents are answering. A pod bound to a node whose agent is down fails for good.

An agent answers if it renews its Lease and kubelet offers its slots. kube-scheduler could check the
slots, but a pod that it turns down by itself is not retried when we wake it.
"""

import heapq
from collections.abc import Callable, Iterable, Set
from datetime import datetime

from gpuslice.core.model.units import is_zero
from gpuslice.dialects import native
from gpuslice.kube.objects import KubeNode, Lease


def offers_slots(node: KubeNode) -> bool:
    return not is_zero(node.status.allocatable.get(native.GPU, 0))


class Liveness:
    def __init__(
        self, clock: Callable[[], float] = float, on_return: Callable[[str], None] = lambda _: None
    ) -> None:
        """`on_return` hears of agents that come back. The default clock is frozen, for one look."""
        self._clock = clock
        self._on_return = on_return
        self._last: dict[str, tuple[str | None, float]] = {}
        self._with_slots: set[str] = set()
        self._live: set[str] = set()
        self._expiries: list[tuple[float, str]] = []

    def live(self) -> Set[str]:
        now = self._clock()
        while self._expiries and self._expiries[0][0] <= now:
            self._judge(heapq.heappop(self._expiries)[1])
        return self._live

    def is_live(self, node: str) -> bool:
        return node in self.live()

    def is_renewed(self, name: str) -> bool:
        return name in self._last and self._clock() < self._last[name][1]

    def see_node(self, node: KubeNode) -> None:
        name = node.metadata.name
        if not offers_slots(node):
            self._with_slots.discard(name)
        elif name not in self._with_slots:
            self._with_slots.add(name)
            self._on_return(name)
        self._judge(name)

    def forget_node(self, name: str) -> None:
        self._with_slots.discard(name)
        self._judge(name)

    def list_leases(self, leases: Iterable[Lease], now: datetime) -> None:
        gone = set(self._last)
        for lease in leases:
            gone.discard(lease.metadata.name)
            self.see(lease, lease.age_seconds(now))
        for node in gone:
            del self._last[node]
            self._judge(node)

    def see(self, lease: Lease, age_seconds: float = 0) -> None:
        """Notes a Lease's renewal. It is timed by our own clock, since the node's may be wrong."""
        node, spec = lease.metadata.name, lease.spec
        if not spec.holder_identity:
            self._last.pop(node, None)
        elif node not in self._last or self._last[node][0] != spec.renew_time:
            was_live = self.is_live(node)
            expiry = self._clock() + spec.lease_duration_seconds - age_seconds
            self._last[node] = (spec.renew_time, expiry)
            heapq.heappush(self._expiries, (expiry, node))
            if not was_live:
                self._on_return(node)
        self._judge(node)

    def doubt(self, node: str) -> None:
        """Counts the agent as down until it renews, or pod after pod would fail after its crash."""
        if node in self._last:
            self._last[node] = (self._last[node][0], self._clock())
            self._judge(node)

    def forget(self, lease: Lease) -> None:
        self._last.pop(lease.metadata.name, None)
        self._judge(lease.metadata.name)

    def _judge(self, node: str) -> None:
        is_live = self.is_renewed(node) and node in self._with_slots
        (self._live.add if is_live else self._live.discard)(node)
