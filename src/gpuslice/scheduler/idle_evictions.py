"""Evicting the pods that stay idle, in the namespaces where the operator asks for that.

The times come from the agents' Leases, which tenants cannot write. A pod goes only once its agent
has counted further since the warning, so a report that has gone stale evicts nobody.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from gpuslice.cluster.liveness import Liveness
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.units import lasting
from gpuslice.files.stored import UnreadableRecord
from gpuslice.kube.annotations import read_node_usage
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.events import Event, post_as_scheduler
from gpuslice.kube.objects import Lease, Metadata, Pod
from gpuslice.scheduler.decisions import Decisions
from gpuslice.scheduler.reservations import Reservations

log = logging.getLogger(__name__)

IDLE = "GpuIdle"
IDLE_EVICTED = "GpuIdleEvicted"
EVERY_NAMESPACE = "*"

_TICK_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_LONGEST_NOTICE_SECONDS = 600

# By namespace, the seconds for which a pod may be idle. None is for ever.
IdleLimits = Mapping[str, int | None]
_Unit = dict[str, Booking]  # pods that go together, by UID


@dataclass
class _Warned:
    seconds: int  # as it was last reported
    due_seconds: int
    retry_at: float = 0


@dataclass
class IdleEvictions:
    api: Api
    reservations: Reservations
    liveness: Liveness
    waiting_gangs: Container[str]  # some of their members are not bound
    decisions: Decisions
    leads: Callable[[], bool]
    limits: IdleLimits = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._cluster, self._ledger = self.reservations.cluster, self.reservations.ledger
        self._clock = self.reservations.clock
        self._unread: dict[str, Lease] = {}
        self._reports: dict[str, Mapping[str, int]] = {}  # by node
        self._warned: dict[str, _Warned] = {}
        self._warn_again_at: dict[str, float] = {}  # for pods whose event was refused

    def see_lease(self, lease: Lease) -> None:
        """Only a node whose inventory names an idle pod is worth decoding."""
        node = lease.metadata.name
        self._reports.pop(node, None)
        if self.limits and node in self._cluster.idle:
            self._unread[node] = lease
        else:
            self._unread.pop(node, None)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.act()

    async def act(self) -> None:
        self._reports = {n: each for n, each in self._reports.items() if n in self._cluster.idle}
        seen: set[str] = set()
        in_notice: set[str] = set()
        for uid in [uid for uids in self._cluster.idle.values() for uid in uids]:
            booking = self._ledger.booking(uid)
            limit = booking and self.limits.get(booking.namespace, self.limits.get(EVERY_NAMESPACE))
            if booking and limit and uid not in seen and self.leads():
                seen.update(unit := self._unit_of(uid, booking))
                seconds = self._idle_seconds(unit)
                if seconds is not None and seconds >= limit - _notice(limit):
                    in_notice.update(unit)
                    await self._answer(unit, seconds, limit)
        self._warned = {uid: each for uid, each in self._warned.items() if uid in in_notice}
        now = self._clock()
        self._warn_again_at = {uid: at for uid, at in self._warn_again_at.items() if now < at}

    def _unit_of(self, uid: str, booking: Booking) -> _Unit:
        """The pod with its whole gang, and with those that share their claims."""
        unit, members = {uid: booking}, self._ledger.members
        left, gangs = [booking], {""}
        while left:
            each = left.pop()
            groups = [members.sharing(each.node, claim) for claim in each.standing.shares]
            if each.standing.gang not in gangs:
                gangs.add(each.standing.gang)
                groups.append(members.of(each.standing.gang))
            found = {key: e for group in groups for key, e in group.items() if key not in unit}
            unit |= found
            left += found.values()
        return {key: each for key, each in unit.items() if each.standing.leaves_at is None}

    def _idle_seconds(self, unit: _Unit) -> int | None:
        """None unless all of it is known to be idle. A member without cards has no say."""
        found = []
        for uid, each in unit.items():
            if not (each.standing.evictable and self._cluster.is_bound(uid)):
                return None
            if each.standing.gang in self.waiting_gangs:
                return None
            if each.grants or each.standing.shares:
                if (seconds := self._report_of(each.node).get(uid)) is None:
                    return None
                found.append(seconds)
        return min(found, default=None)

    def _report_of(self, node: str) -> Mapping[str, int]:
        if (lease := self._unread.pop(node, None)) is not None:
            with suppress(UnreadableRecord):
                if usage := read_node_usage(lease):
                    self._reports[node] = usage.idle_pods
        return self._reports.get(node, {}) if self.liveness.is_renewed(node) else {}

    async def _answer(self, unit: _Unit, seconds: int, limit: int) -> None:
        warned = [self._warned[uid] for uid in unit if uid in self._warned]
        has_worked = any(seconds < each.seconds for each in warned)
        if has_worked or len(warned) < len(unit):
            await self._warn(unit, seconds, limit)
            return
        for each in warned:
            each.seconds = seconds
        if all(seconds >= e.due_seconds and self._clock() >= e.retry_at for e in warned):
            for each in warned:
                each.retry_at = self._clock() + _RETRY_SECONDS
            # Or a part would go, and the gang's timeout would then end the rest past the budget.
            if len(unit) == 1 or self._budgets_allow(unit.values()):
                await self._evict(unit, _facts(unit, seconds, limit))

    async def _warn(self, unit: _Unit, seconds: int, limit: int) -> None:
        due = max(limit, seconds + _notice(limit))
        message = f"{_facts(unit, seconds, limit)}; it is evicted in {lasting(due - seconds)}"
        event = Event(IDLE, f"{message} unless it uses a card")
        for uid, each in unit.items():
            known = self._warned.pop(uid, None)
            if known is not None and known.seconds <= seconds:
                self._warned[uid] = known
            elif self._clock() < self._warn_again_at.get(uid, 0):
                continue
            elif await post_as_scheduler(self.api, each.owner, uid, event):
                self._warned[uid] = _Warned(seconds, due)
            else:
                self._warn_again_at[uid] = self._clock() + _RETRY_SECONDS

    def _budgets_allow(self, pods: Iterable[Booking]) -> bool:
        budgets = self._cluster.budgets
        needed = Counter(name for each in pods for name in budgets.covering(each))
        return all(count <= budgets.allowed[name] for name, count in needed.items())

    async def _evict(self, unit: _Unit, facts: str) -> None:
        for uid, each in unit.items():
            namespace, _, name = each.owner.partition("/")
            self._cluster.budgets.spend(each)  # before the watch can show that
            try:
                await self.api.evict(Pod(Metadata(name=name, namespace=namespace, uid=uid)))
            except ApiError as error:
                self._cluster.budgets.spend(each, -1)
                log.warning("cannot evict the idle pod %s: %s", each.owner, error)
                return
            self.decisions.idle_evictions += 1
            log.info("evicted pod %s, because %s", each.owner, facts)
            event = Event(IDLE_EVICTED, f"evicted, because {facts}")
            await post_as_scheduler(self.api, each.owner, uid, event)


def _notice(limit: int) -> int:
    return max(1, min(limit // 4, _LONGEST_NOTICE_SECONDS))


def _facts(unit: _Unit, seconds: int, limit: int) -> str:
    who = (
        "its cards have"
        if len(unit) == 1
        else f"the cards of all {len(unit)} pods of its group have"
    )
    namespace = next(iter(unit.values())).namespace
    return (
        f"{who} been idle for {lasting(seconds)}, and the namespace {namespace} allows "
        f"{lasting(limit)}"
    )
