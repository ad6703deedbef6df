"""The backstop: what happens to a container that the limiter has not held to its limit."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from gpuslice.agent.guard import Guard
from gpuslice.agent.meter import Meter, Tenant, Usage
from gpuslice.core.units import MIB, mib_up
from gpuslice.files import stored
from gpuslice.kube.annotations import EVICT, USAGE_SOURCE, UsageSources, may_replace
from gpuslice.kube.api import Api, ApiError, pod_path
from gpuslice.kube.events import Event, evict_and_tell, post_on_pod
from gpuslice.kube.objects import Pod
from gpuslice.kube.service import woken
from gpuslice.limiter.usage import Source

log = logging.getLogger(__name__)

OVER_LIMIT = "GpuMemoryOverLimit"

# The limiter lets a full container load a kernel, and that is no reason to end it.
_SPARED_BYTES = 64 * MIB
_REPEAT_EVENT_SECONDS = 600.0
_RETRY_SECONDS = 10.0
# A container decides what its source is said to be, and must not make us write at its own pace.
_ANNOTATE_SECONDS = 10.0


@dataclass
class _Excess:
    usage: Usage
    since: float
    seen_at: float
    warn_at: float
    evict_at: float


class Backstop:
    def __init__(
        self, api: Api, guard: Guard, grace_seconds: float, evict: bool, by_mark: bool = False
    ) -> None:
        """`by_mark` leaves the eviction itself to the scheduler."""
        self._by_mark = by_mark
        self._api = api
        self._guard = guard
        self._grace = grace_seconds
        self._evict = evict
        self._usages: list[Usage] = []
        self._measured = asyncio.Event()
        self._excesses: dict[tuple[str, str, str], _Excess] = {}
        self._annotate_at: dict[str, float] = {}

    async def keep_measuring(self, meter: Meter, report: Callable[[list[Usage]], None]) -> NoReturn:
        """Apart from `keep_acting`, so that limiters get their readings while the API is down."""
        usages: list[Usage] | None = None
        while True:
            try:
                if usages is not None:
                    # Reported again, or idle seconds would count for half in the mean compute.
                    await meter.until_due(partial(report, usages))
                usages = await asyncio.to_thread(meter.measure, self._tenants(), self._guard.cards)
            except Exception:  # whatever it is, kubelet must go on getting its answers
                log.exception("cannot measure the containers")
                usages = []
                await asyncio.sleep(_RETRY_SECONDS)
            self.see(usages, time.monotonic())
            report(usages)

    async def keep_acting(self) -> NoReturn:
        while True:
            await woken(self._measured, _RETRY_SECONDS)
            await self.act(time.monotonic())

    def see(self, usages: list[Usage], now: float) -> None:
        before, self._excesses = self._excesses, {}
        for usage in usages:
            if usage.limit_bytes is not None and usage.used_bytes > usage.limit_bytes:
                key = (usage.pod, usage.container, usage.card.uuid)
                due = now + self._grace
                excess = self._excesses[key] = before.get(key) or _Excess(usage, now, now, due, due)
                excess.usage, excess.seen_at = usage, now
                if usage.used_bytes <= usage.limit_bytes + _SPARED_BYTES:
                    excess.evict_at = math.inf
                elif excess.evict_at == math.inf:
                    excess.evict_at = due
        self._usages = usages
        self._measured.set()

    async def act(self, now: float) -> None:
        for excess in list(self._excesses.values()):
            if (pod := self._guard.pods.get(excess.usage.pod)) is not None:
                await self._answer(pod, excess)
        far_over = {e.usage.pod for e in self._excesses.values() if e.evict_at != math.inf}
        for uid, pod in list(self._guard.pods.items()):
            is_spared = not ((self._evict and uid in far_over) or pod.metadata.deletion_timestamp)
            if is_spared and EVICT in pod.metadata.annotations:
                await self._mark(pod, None)
        self._annotate_at = {uid: at for uid, at in self._annotate_at.items() if at > now}
        for uid, sources in _worst_sources(self._usages).items():
            if (pod := self._guard.pods.get(uid)) and uid not in self._annotate_at:
                await self._show_sources(pod, sources, now)

    def _tenants(self) -> dict[str, Tenant]:
        pods = self._guard.pods
        return {
            uid: Tenant(record, pods[uid].container_names() if uid in pods else {})
            for uid, record in self._guard.records.items()
            if not record.waiting
        }

    async def _answer(self, pod: Pod, excess: _Excess) -> None:
        """By the time of the last measurement, so that a hung NVML condemns nobody."""
        now, usage = excess.seen_at, excess.usage
        facts = (
            f"container {usage.container} holds {mib_up(usage.used_bytes)} MiB on card "
            f"{usage.card.index}, and has been over its limit of {(usage.limit_bytes or 0) // MIB} "
            f"MiB for {now - excess.since:.0f} s"
        )
        if now >= excess.warn_at:
            log.warning("pod %s: %s", pod.full_name, facts)
            posted = await self._post_event(pod, OVER_LIMIT, facts)
            excess.warn_at = now + (_REPEAT_EVENT_SECONDS if posted else _RETRY_SECONDS)
        if self._evict and now >= excess.evict_at and not pod.metadata.deletion_timestamp:
            excess.evict_at = now + _RETRY_SECONDS
            if not self._by_mark:
                await evict_and_tell(self._api, self._guard.node, pod, facts)
            elif EVICT not in pod.metadata.annotations:
                await self._mark(pod, facts)

    async def _mark(self, pod: Pod, facts: str | None) -> None:
        try:
            path = pod_path(pod.namespace, pod.name)
            await self._api.annotate(path, pod.metadata.uid, {EVICT: facts})
        except ApiError as error:
            log.warning("cannot change the eviction mark of pod %s: %s", pod.full_name, error)

    async def _post_event(self, pod: Pod, reason: str, message: str) -> bool:
        return await post_on_pod(self._api, self._guard.node, pod, Event(reason, message))

    async def _show_sources(self, pod: Pod, sources: Mapping[str, Source], now: float) -> None:
        text = stored.encode(UsageSources(containers=dict(sorted(sources.items()))))
        is_shown = pod.metadata.annotations.get(USAGE_SOURCE) == text
        if is_shown or not may_replace(pod.metadata, USAGE_SOURCE):
            return
        self._annotate_at[pod.metadata.uid] = now + _ANNOTATE_SECONDS
        if Source.ESTIMATE in sources.values():
            log.warning("pod %s can only estimate its usage; do we have host pids?", pod.full_name)
        try:
            path = pod_path(pod.namespace, pod.name)
            await self._api.annotate(path, pod.metadata.uid, {USAGE_SOURCE: text})
        except ApiError as error:
            log.debug("cannot show the usage source of pod %s: %s", pod.full_name, error)


def _worst_sources(usages: list[Usage]) -> dict[str, dict[str, Source]]:
    """By pod and container."""
    worst: dict[str, dict[str, Source]] = {}
    for source in Source:
        for usage in usages:
            if usage.source is source:
                worst.setdefault(usage.pod, {})[usage.container] = source
    return worst
