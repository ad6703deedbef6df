"""The backstop: what happens to a container that the limiter has not held to its limit."""

import asyncio
import enum
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from gpuslice.agent.checks.findings import few
from gpuslice.agent.grants.claims import granted_as
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.usage.intrusion import SPARED_BYTES, intruders
from gpuslice.agent.usage.meter import Measurement, Meter, Tenant, Usage
from gpuslice.core.model.grants import peaks
from gpuslice.core.model.units import MIB, mib_up
from gpuslice.files import stored
from gpuslice.kube.annotations import EVICT, USAGE_SOURCE, UsageSources, may_replace
from gpuslice.kube.api import Api, ApiError, pod_path
from gpuslice.kube.events import Event, evict_and_tell, post_on_pod
from gpuslice.kube.objects import Pod
from gpuslice.kube.service import woken
from gpuslice.limiter.usage import Source

log = logging.getLogger(__name__)

OVER_LIMIT = "GpuMemoryOverLimit"
NO_LIMITER = "GpuLimiterMissing"

_REPEAT_EVENT_SECONDS = 600.0
_RETRY_SECONDS = 10.0
# A container decides what its source is said to be, and must not make us write at its own pace.
_ANNOTATE_SECONDS = 10.0

_Key = tuple[str, str, str]  # a pod's UID, a container's name and a card's UUID


class Eviction(enum.Enum):
    """Which of the pods that stay over their limit are evicted."""

    NONE = enum.auto()
    INTRUDERS = enum.auto()  # those that take room which a neighbour has booked
    ALL = enum.auto()


@dataclass
class _Breach:
    """A container's unbroken stretch of doing on a card what it should not."""

    usage: Usage
    since: float
    seen_at: float
    warn_at: float
    evict_at: float = math.inf
    taken_bytes: int = 0  # of what its neighbours have booked


@dataclass
class Backstop:
    api: Api
    guard: Guard
    grace_seconds: float
    evict: Eviction
    by_mark: bool = False  # it only marks a pod, and the scheduler evicts it

    def __post_init__(self) -> None:
        self._usages: list[Usage] = []
        self._measured = asyncio.Event()
        self._excesses: dict[_Key, _Breach] = {}
        self._unlimited: dict[_Key, _Breach] = {}
        self._annotate_at: dict[str, float] = {}

    async def keep_measuring(self, meter: Meter, report: Callable[[list[Usage]], None]) -> NoReturn:
        """Measures forever, apart from `keep_acting`, so readings go on while the API is down."""
        found: Measurement | None = None
        while True:
            try:
                if found is not None:
                    # Reported again, or idle seconds would count for half in the mean compute.
                    await meter.until_due(partial(report, found.usages))
                found = await asyncio.to_thread(
                    meter.measure, self._tenants(), self.guard.cards, self.guard.known()
                )
            except Exception:  # whatever it is, kubelet must go on getting its answers
                log.exception("cannot measure the containers")
                found = Measurement()
                await asyncio.sleep(_RETRY_SECONDS)
            self.see(found, time.monotonic())
            report(found.usages)

    async def keep_acting(self) -> NoReturn:
        while True:
            await woken(self._measured, _RETRY_SECONDS)
            await self.act(time.monotonic())

    def see(self, found: Measurement, now: float) -> None:
        over = [usage for usage in found.usages if _beyond(usage, usage.used_bytes) > 0]
        self._excesses = self._continued(self._excesses, over, now)
        unlimited = [usage for usage in found.usages if usage.unlimited]
        self._unlimited = self._continued(self._unlimited, unlimited, now)
        taken = self._intrusions(over, found.listed)
        for key, excess in self._excesses.items():
            excess.taken_bytes = taken.get(key, 0)
            if not self._is_evictable(excess):
                excess.evict_at = math.inf
            elif excess.evict_at == math.inf:
                excess.evict_at = now + self.grace_seconds
        self._usages = found.usages
        self._measured.set()

    async def act(self, now: float) -> None:
        tenants = self.guard.tenants
        for breach in list(self._unlimited.values()):
            if (pod := tenants.answering_for(breach.usage.pod)) is not None:
                await self._warn(pod, breach, Event(NO_LIMITER, _without_limiter(breach.usage)))
        for excess in list(self._excesses.values()):
            if (pod := tenants.answering_for(excess.usage.pod)) is not None:
                await self._answer(pod, excess)
        evictable = {e.usage.pod for e in self._excesses.values() if e.evict_at != math.inf}
        by_pod = tenants.by_pod()
        for uid, pod in (self.guard.claim_pods.by_uid | self.guard.pods).items():
            is_due = not evictable.isdisjoint(by_pod.get(uid, ()))
            is_spared = not (is_due or pod.metadata.deletion_timestamp)
            if is_spared and EVICT in pod.metadata.annotations:
                await self._mark(pod, None)
        self._annotate_at = {uid: at for uid, at in self._annotate_at.items() if at > now}
        for uid, sources in _worst_sources(self._usages).items():
            if (pod := self.guard.pods.get(uid)) and uid not in self._annotate_at:
                await self._show_sources(pod, sources, now)

    def _tenants(self) -> dict[str, Tenant]:
        found = {}
        for uid, record in self.guard.records.items():
            if not record.waiting:
                names: dict[str, str] = {}
                for pod in self.guard.tenants.pods_of(record):
                    names |= granted_as(record, pod) if record.claims else pod.container_names()
                found[uid] = Tenant(record, names)
        return found

    def _continued(
        self, before: Mapping[_Key, _Breach], usages: list[Usage], now: float
    ) -> dict[_Key, _Breach]:
        breaches = {}
        for usage in usages:
            breach = before.get(_key(usage)) or _Breach(usage, now, now, now + self.grace_seconds)
            breach.usage, breach.seen_at = usage, now
            breaches[_key(usage)] = breach
        return breaches

    def _intrusions(
        self, over: list[Usage], listed: Mapping[str, Mapping[str | None, int]]
    ) -> dict[_Key, int]:
        """The bytes that containers take of others' bookings, by NVML and never by their word."""
        suspects = [usage for usage in over if _beyond(usage, usage.listed_bytes) > SPARED_BYTES]
        if not suspects:
            return {}
        guard = self.guard
        found: dict[_Key, int] = {}
        leaving = {
            uid
            for uid, record in guard.records.items()
            if all(pod.metadata.deletion_timestamp for pod in guard.tenants.pods_of(record))
        }
        loads = {uid: peaks(booking.grants) for uid, booking in guard.bookings().items()}
        for uuid, card in {usage.card.uuid: usage.card for usage in suspects}.items():
            here = [usage for usage in suspects if usage.card.uuid == uuid]
            booked = {uid: on[uuid].memory_mib * MIB for uid, on in loads.items() if uuid in on}
            pods = {usage.pod for usage in here}
            taken = intruders(card, booked, listed[uuid], pods, leaving)
            found |= {_key(usage): taken[usage.pod] for usage in here if usage.pod in taken}
        return found

    def _is_evictable(self, excess: _Breach) -> bool:
        if self.evict is Eviction.ALL:
            return _beyond(excess.usage, excess.usage.used_bytes) > SPARED_BYTES
        return self.evict is Eviction.INTRUDERS and excess.taken_bytes > 0

    async def _warn(self, pod: Pod, breach: _Breach, event: Event) -> None:
        """Posts the event if the last measurement makes it due, so a hung NVML condemns nobody."""
        if breach.seen_at >= breach.warn_at:
            log.warning("pod %s: %s", pod.full_name, event.message)
            posted = await post_on_pod(self.api, self.guard.node, pod, event)
            breach.warn_at = breach.seen_at + (_REPEAT_EVENT_SECONDS if posted else _RETRY_SECONDS)

    async def _answer(self, pod: Pod, excess: _Breach) -> None:
        now, facts = excess.seen_at, _over_limit(excess)
        await self._warn(pod, excess, Event(OVER_LIMIT, facts))
        if now >= excess.evict_at and not pod.metadata.deletion_timestamp:
            excess.evict_at = now + _RETRY_SECONDS
            if not self.by_mark:
                await evict_and_tell(self.api, self.guard.node, pod, facts)
            elif EVICT not in pod.metadata.annotations:
                await self._mark(pod, facts)

    async def _mark(self, pod: Pod, facts: str | None) -> None:
        try:
            path = pod_path(pod.namespace, pod.name)
            await self.api.annotate(path, pod.metadata.uid, {EVICT: facts})
        except ApiError as error:
            log.warning("cannot change the eviction mark of pod %s: %s", pod.full_name, error)

    async def _show_sources(self, pod: Pod, sources: Mapping[str, Source], now: float) -> None:
        text = stored.encode(UsageSources(containers=dict(sorted(sources.items()))))
        is_shown = pod.metadata.annotations.get(USAGE_SOURCE) == text
        if is_shown or not may_replace(pod.metadata, USAGE_SOURCE, UsageSources):
            return
        self._annotate_at[pod.metadata.uid] = now + _ANNOTATE_SECONDS
        if Source.ESTIMATE in sources.values():
            log.warning("pod %s can only estimate its usage; do we have host pids?", pod.full_name)
        try:
            path = pod_path(pod.namespace, pod.name)
            await self.api.annotate(path, pod.metadata.uid, {USAGE_SOURCE: text})
        except ApiError as error:
            log.debug("cannot show the usage source of pod %s: %s", pod.full_name, error)


def _key(usage: Usage) -> _Key:
    return usage.pod, usage.container, usage.card.uuid


def _beyond(usage: Usage, held_bytes: int) -> int:
    return 0 if usage.limit_bytes is None else held_bytes - usage.limit_bytes


def _over_limit(excess: _Breach) -> str:
    usage = excess.usage
    facts = (
        f"container {usage.container} holds {mib_up(usage.used_bytes)} MiB on card "
        f"{usage.card.index}, and has been over its limit of {(usage.limit_bytes or 0) // MIB} "
        f"MiB for {excess.seen_at - excess.since:.0f} s"
    )
    if excess.taken_bytes:
        facts += f"; it takes {mib_up(excess.taken_bytes)} MiB that its neighbours have booked"
    return facts


def _without_limiter(usage: Usage) -> str:
    return (
        f"container {usage.container} uses card {usage.card.index} without the limiter, so its "
        f"limits do not hold for {few(usage.unlimited)}"
    )


def _worst_sources(usages: list[Usage]) -> dict[str, dict[str, Source]]:
    """Each container's least exact usage source over its cards, by pod and container."""
    worst: dict[str, dict[str, Source]] = {}
    for source in Source:
        for usage in usages:
            if usage.source is source:
                worst.setdefault(usage.pod, {})[usage.container] = source
    return worst
