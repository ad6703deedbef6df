"""Ending the gangs that have run in part for too long, so that they can start again as a whole."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from gpuslice.cluster.finished_members import has_succeeded
from gpuslice.cluster.pod_groups import UnreadableGang
from gpuslice.dialects.gangs import link_of, size_in
from gpuslice.kube.annotations import GANG_BOUND
from gpuslice.kube.api import ApiError
from gpuslice.kube.events import Event
from gpuslice.kube.objects import Pod, epoch_seconds
from gpuslice.scheduler.decisions import Decisions
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.writer import Writer, is_gone

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


class _Member(NamedTuple):
    name: str
    size: int  # of its gang, when it was bound
    leaves_at: float  # it is at work until its grace period ends


@dataclass
class _Running:
    sample: Pod  # the member that changed last
    members: dict[str, _Member] = field(default_factory=dict)  # by UID
    has_lost_one: bool = False
    short_since: float | None = None


class _Count(NamedTuple):
    size: int
    present: int
    coming: int  # they have room, and their Bindings are due
    timeout: float

    @property
    def is_short(self) -> bool:
        return self.present < self.size

    @property
    def is_being_completed(self) -> bool:
        return self.present + self.coming >= self.size


class PartialGangs:
    """It ends only pods that we bound as members, and only on a sign that one is missing.

    The count alone is no sign: members that have succeeded may have been deleted since.
    """

    def __init__(self, queue: PodQueue) -> None:
        self._queue = queue
        self._gangs: dict[str, _Running] = {}
        self._gang_of: dict[str, str] = {}

    def see(self, pod: Pod) -> None:
        uid, metadata = pod.metadata.uid, pod.metadata
        if pod.finished:
            self.forget(uid, is_lost=not has_succeeded(pod))
        elif GANG_BOUND in metadata.annotations and pod.spec.node_name and (link := link_of(pod)):
            with suppress(UnreadableGang):
                size = size_in(metadata.annotations[GANG_BOUND], GANG_BOUND)
                name = self._gang_of.setdefault(uid, link.name)
                running = self._gangs.setdefault(name, _Running(pod))
                leaves_at = epoch_seconds(metadata.deletion_timestamp) or math.inf
                running.members[uid] = _Member(pod.full_name, size, leaves_at)
                running.has_lost_one |= leaves_at < math.inf
                running.sample = pod

    def forget(self, uid: str, is_lost: bool = True) -> None:
        if (name := self._gang_of.pop(uid, None)) is not None:
            running = self._gangs[name]
            running.has_lost_one |= is_lost
            del running.members[uid]
            if not running.members:
                del self._gangs[name]

    def keep_only(self, uids: Set[str]) -> None:
        for uid in self._gang_of.keys() - uids:
            self.forget(uid, is_lost=False)  # it may have succeeded while nobody was watching

    def overdue(self) -> Iterator[tuple[dict[str, str], str]]:
        """The members of each gang whose time is up, and what to tell them."""
        now = self._queue.reservations.clock()
        for name, running in list(self._gangs.items()):
            is_suspect = running.has_lost_one or name in self._queue.linked
            if (
                not is_suspect
                or (count := self._count(name, running)) is None
                or not count.is_short
            ):
                running.short_since = None
                running.has_lost_one = any(e.leaves_at < math.inf for e in running.members.values())
                continue
            if running.short_since is None:
                running.short_since = now
            is_up = now - running.short_since >= count.timeout - _TICK_SECONDS
            staying = {u: e.name for u, e in running.members.items() if e.leaves_at == math.inf}
            if is_up and staying and not count.is_being_completed:
                said = (
                    f"Its gang {name} needs {count.size} members, and has run with "
                    f"{count.present} for {count.timeout:g} s"
                )
                yield staying, said

    async def run(
        self, writer: Writer, decisions: Decisions, leads: Callable[[], bool]
    ) -> NoReturn:
        """A replica that does not lead keeps the time too, so that a failover adds none."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for members, said in self.overdue():
                if leads():
                    ended = (self._end(writer, uid, name, said) for uid, name in members.items())
                    decisions.gangs_timed_out += all(await asyncio.gather(*ended))

    def _count(self, name: str, running: _Running) -> _Count | None:
        reservations, gang = self._queue.reservations, None
        cluster, holders = reservations.cluster, reservations.ledger.members.of(name)
        with suppress(UnreadableGang):
            gang = cluster.groups.gang_of(running.sample)
        bound = [each.standing.started for key, each in holders.items() if cluster.is_bound(key)]
        if gang is None or not bound:
            return None
        members, now = running.members.values(), reservations.time_of_day()
        leaving = sum(now < each.leaves_at < math.inf for each in members)
        finished = cluster.finished_members.count(name, running.sample.controller, min(bound))
        return _Count(
            # A gang that is told to grow may go on at the size with which it started.
            size=min(gang.size, *(each.size for each in members)),
            present=len(bound) + leaving + finished,
            coming=len(holders) - len(bound),
            timeout=gang.timeout_seconds or self._queue.cycle.rules.gang_timeout_seconds,
        )

    async def _end(self, writer: Writer, uid: str, name: str, said: str) -> bool:
        try:
            await writer.preempt(name, uid, said)
        except ApiError as error:
            if not is_gone(error):
                log.warning("cannot evict pod %s: %s", name, error)
                return False
        else:
            log.info("evicted pod %s: %s", name, said)
            writer.tell(name, uid, Event("GangIncomplete", said))
        self.forget(uid)
        return True
