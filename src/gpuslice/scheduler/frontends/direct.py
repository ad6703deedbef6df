"""Ordinary pods, which we bind by ourselves in one write, and the loop that drives the cycle."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from gpuslice.kube.api import ApiError
from gpuslice.kube.events import Event
from gpuslice.kube.service import woken
from gpuslice.scheduler.binder import Binder
from gpuslice.scheduler.decisions import Decisions, Verb
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.refusals import Refused
from gpuslice.scheduler.unbound import Unbound

log = logging.getLogger(__name__)

# Few enough that a pod which arrives in the middle of a burst still goes ahead by its priority.
_AT_ONCE = 24
_SLICE_SECONDS = 0.01
_TICK_SECONDS = 0.25
_MOST_PAUSE_SECONDS = 10.0

Tell = Callable[[str, str, Event], None]  # posts an event, given a pod's full name and UID


class DirectBinder:
    def __init__(
        self,
        queue: PodQueue,
        binder: Binder,
        decisions: Decisions,
        tell: Tell,
        leads: Callable[[], bool],
    ) -> None:
        self._queue = queue
        self._binder = binder
        self._decisions = decisions
        self._tell = tell
        self._leads = leads
        self._under_way: set[str] = set()
        self.is_busy = False  # pods are waiting for their turn to be decided or bound

    async def run(self) -> NoReturn:
        queue = self._queue
        async with asyncio.TaskGroup() as tasks:
            while True:
                has_more = self._leads() and self._decide()
                while self._leads() and self._has_capacity() and (uid := queue.work.bind.take()):
                    unbound = queue.pods[uid]
                    self._under_way |= {uid} if self._is_quick(uid) else set()
                    tasks.create_task(self._bind(unbound))
                self.is_busy = has_more or not self._has_capacity()
                if has_more and self._has_capacity():
                    await asyncio.sleep(0)
                else:
                    await woken(queue.has_news, _TICK_SECONDS)

    def _has_capacity(self) -> bool:
        return len(self._under_way) < _AT_ONCE

    def _is_quick(self, uid: str) -> bool:
        """Not if an agent may have to steer for it first, which must not hold other nodes up."""
        reservations = self._queue.reservations
        booking = reservations.ledger.booking(uid)
        node = booking and reservations.ledger.node(booking.node)
        return not node or node.alignment is None

    def _decide(self) -> bool:
        """Runs the cycle for a moment, and returns whether it has more to decide."""
        queue, start = self._queue, time.perf_counter()
        end = start + _SLICE_SECONDS
        while start < end and len(self._under_way) + len(queue.work.bind.uids) < _AT_ONCE:
            if not queue.step():
                return False
            now = time.perf_counter()
            self._decisions.took(Verb.PLACE, now - start)
            start = now
        return True

    async def _bind(self, unbound: Unbound) -> None:
        try:
            has_failed = not await self._try(unbound)
        finally:
            self._under_way.discard(unbound.uid)
            self._queue.has_news.set()
        if has_failed:
            await self._try_later(unbound)

    async def _try(self, unbound: Unbound) -> bool:
        pod, uid = unbound.pod, unbound.uid
        reservation = self._queue.reservations.reservation_of(uid)
        if reservation is None or unbound.queued is None or uid in self._queue.gatherings:
            return True  # it has lost its room to a more important pod, and is back in line
        try:
            with self._decisions.binding():
                await self._binder.bind(unbound.queued, reservation)
        except (ApiError, Refused) as error:
            if self._queue.pods.get(uid) is unbound:
                log.warning("cannot bind pod %s: %s", pod.full_name, error)
                self._tell(pod.full_name, uid, Event("FailedScheduling", f"not bound: {error}"))
            return False
        # kube-scheduler's own words, which tools look for.
        said = f"Successfully assigned {pod.full_name} to {reservation.booking.node}"
        self._tell(pod.full_name, uid, Event("Scheduled", said, "Normal"))
        return True

    async def _try_later(self, unbound: Unbound) -> None:
        queue, uid = self._queue, unbound.uid
        unbound.failures += 1
        queue.pause(unbound, True)
        await asyncio.sleep(min(_MOST_PAUSE_SECONDS, 0.25 * 2 ** min(unbound.failures, 8)))
        queue.pause(unbound, False)
        if queue.pods.get(uid) is unbound and queue.reservations.reservation_of(uid):
            queue.work.bind.add(uid)  # the same Binding, which may have taken effect
