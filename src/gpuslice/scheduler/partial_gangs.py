"""Ending the gangs that have run in part for too long, so that they can start again as a whole."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from gpuslice.cluster.finished_members import has_succeeded
from gpuslice.cluster.pod_groups import UnreadableGang
from gpuslice.dialects.gangs import link_of
from gpuslice.kube.annotations import GANG_BOUND
from gpuslice.kube.api import ApiError
from gpuslice.kube.events import Event
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.decisions import Decisions
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.writer import Writer, is_gone

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


@dataclass
class _Running:
    sample: Pod  # any member
    members: dict[str, str] = field(default_factory=dict)  # their names, by UID
    has_lost_one: bool = False
    short_since: float | None = None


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
        if pod.finished or metadata.deletion_timestamp:
            self.forget(uid, is_lost=not has_succeeded(pod))
        elif GANG_BOUND in metadata.annotations and pod.spec.node_name and (link := link_of(pod)):
            name = self._gang_of.setdefault(uid, link.name)
            self._gangs.setdefault(name, _Running(pod)).members[uid] = pod.full_name

    def forget(self, uid: str, is_lost: bool = True) -> None:
        if (name := self._gang_of.pop(uid, None)) is not None:
            running = self._gangs[name]
            running.has_lost_one |= is_lost
            del running.members[uid]
            if not running.members:
                del self._gangs[name]

    def keep_only(self, uids: Set[str]) -> None:
        for uid in self._gang_of.keys() - uids:
            self.forget(uid)

    def overdue(self) -> Iterator[tuple[dict[str, str], str]]:
        """The members of each gang whose time is up, and what to tell them."""
        now = self._queue.reservations.clock()
        for name, running in list(self._gangs.items()):
            is_suspect = running.has_lost_one or name in self._queue.linked
            if not is_suspect or (short := self._shortage(name, running)) is None:
                running.has_lost_one, running.short_since = False, None
                continue
            size, timeout = short
            if running.short_since is None:
                running.short_since = now
            if now - running.short_since >= timeout - 2 * _TICK_SECONDS:
                said = (
                    f"Its gang {name} needs {size} members, and has run with "
                    f"{len(running.members)} for {timeout:g} s"
                )
                yield dict(running.members), said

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

    def _shortage(self, name: str, running: _Running) -> tuple[int, float] | None:
        """Its size and its time-out, if it is short of members."""
        reservations, gang = self._queue.reservations, None
        cluster, holders = reservations.cluster, reservations.ledger.members.of(name)
        with suppress(UnreadableGang):
            gang = cluster.groups.gang_of(running.sample)
        bound = [each.standing.started for key, each in holders.items() if cluster.is_bound(key)]
        if gang is None or not bound:
            return None
        finished = cluster.finished_members.count(name, running.sample.controller, min(bound))
        timeout = gang.timeout_seconds or self._queue.cycle.rules.gang_timeout_seconds
        return (gang.size, timeout) if len(bound) + finished < gang.size else None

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
