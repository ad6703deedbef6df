"""The latest usage of this node's cards and containers, for the Lease and the metrics."""

import logging
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.usage.idle_pods import idle_pods, is_up
from gpuslice.agent.usage.meter import Usage
from gpuslice.core.model.idleness import IDLE_AFTER_SECONDS
from gpuslice.core.model.usage import CardUsage, History, NodeUsage, Sample, TenantUsage
from gpuslice.files import stored
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.kube.annotations import read_node_usage
from gpuslice.kube.objects import Lease

log = logging.getLogger(__name__)

_STALE_SECONDS = 15  # NVML has hung, and the last figures must not pass for today's


class LatestUsage:
    def __init__(
        self, guard: Guard, clock: Callable[[], float], idle_after_seconds: int = IDLE_AFTER_SECONDS
    ) -> None:
        self._idle_after = idle_after_seconds
        self._guard = guard
        self._clock = clock
        self._history = History(None, idle_after_seconds)
        self._tenants: dict[str, list[TenantUsage]] = {}
        self._readings: dict[str, Reading] = {}
        self._measured_at = self._read_at = clock()

    def recover(self, lease: Lease) -> None:
        """Takes up the peaks of the agent before this one."""
        try:
            self._history = History(read_node_usage(lease), self._idle_after)
        except stored.UnreadableRecord as error:
            log.warning("%s; earlier peaks are not known", error)
        self.see([])

    def see_cards(self, readings: Sequence[Reading]) -> None:
        self._readings = {each.card.uuid: each for each in readings}
        self._read_at = self._clock()

    def see(self, usages: Iterable[Usage]) -> None:
        self._measured_at = self._clock()
        samples = (self._unless_waiting(usage.sample) for usage in usages if usage.sample)
        self._tenants = self._history.see(samples, self._guard.records, self._measured_at)

    def idle_pods(self) -> dict[str, int]:
        if self._clock() - self._measured_at > _STALE_SECONDS:
            self.see([])
        return idle_pods(self._guard.tenants, self._tenants)

    def current(self) -> NodeUsage:
        idle, now = self.idle_pods(), self._clock()
        readings = self._readings if now - self._read_at <= _STALE_SECONDS else {}
        cards = []
        for card in self._guard.cards:
            on_card = self._tenants.get(card.uuid, ())
            tenants = tuple(self._shared(e) for e in on_card if e.uid in self._guard.records)
            reading = readings.get(card.uuid)
            cards.append(
                reading.usage(tenants) if reading else CardUsage(uuid=card.uuid, tenants=tenants)
            )
        return NodeUsage(cards=tuple(cards), idle_pods=idle)

    def _unless_waiting(self, sample: Sample) -> Sample:
        """A pod that cannot work yet is not idle."""
        record = self._guard.records.get(sample.uid)
        pods = self._guard.tenants.pods_of(record) if record else []
        return sample if pods and all(map(is_up, pods)) else replace(sample, signs=None)

    def _shared(self, used: TenantUsage) -> TenantUsage:
        """With the pods to which the cluster's booking may have passed."""
        sharers = self._guard.tenants.sharers_of(self._guard.records[used.uid], used.container)
        return replace(used, sharers=sharers) if sharers else used
