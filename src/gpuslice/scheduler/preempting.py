"""Carrying out the cycle's promises: noting each on its pod, and evicting its victims."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from gpuslice.cluster.kept_room import note_of
from gpuslice.cluster.waiting import where
from gpuslice.core.queueing.waiters import Promise
from gpuslice.kube.annotations import KEPT_ROOM
from gpuslice.kube.api import ApiError
from gpuslice.kube.events import Event
from gpuslice.scheduler.decisions import Decisions
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.unbound import Unbound
from gpuslice.scheduler.writer import Writer, is_gone

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Preempting:
    def __init__(
        self, queue: PodQueue, writer: Writer, decisions: Decisions, leads: Callable[[], bool]
    ) -> None:
        self._queue = queue
        self._writer = writer
        self._decisions = decisions
        self._leads = leads

    async def run(self) -> NoReturn:
        todo = self._queue.work.promise
        while True:
            uid = await todo.next()
            try:
                if self._leads():
                    await self.act(uid)
                elif unbound := self._queue.pods.get(uid):
                    self._queue.pardon(unbound)
            except ApiError as error:
                log.warning("cannot keep room for the pod with UID %s: %s", uid, error)
                todo.add(uid)
                await asyncio.sleep(_RETRY_SECONDS)

    async def act(self, uid: str) -> None:
        """Raises ApiError, and is then due again."""
        queue = self._queue
        if (unbound := queue.pods.get(uid)) is None:
            return
        promise = self._current(unbound)
        # The note goes first: it fails if the pod is gone, and a new leader finds the room by it.
        note = note_of(promise) if promise else None
        if note != unbound.pod.metadata.annotations.get(KEPT_ROOM) or note != unbound.noted:
            try:
                await self._writer.annotate(unbound.pod, KEPT_ROOM, note)
            except ApiError as error:
                if not is_gone(error):
                    raise
                queue.forget(uid)
                return
            unbound.noted = note
        if promise is not None and self._current(unbound) is promise and unbound.to_evict:
            victims, unbound.to_evict = unbound.to_evict, []
            done = await asyncio.gather(*(self._evict(key, promise) for key in victims))
            self._decisions.preemptions += all(done)
            if left := [key for key, is_done in zip(victims, done, strict=True) if not is_done]:
                unbound.to_evict += left
                if queue.pods.get(uid) is not unbound or self._current(unbound) is not promise:
                    queue.pardon(unbound)
                raise ApiError("some of its victims are not evicted yet")

    def _current(self, unbound: Unbound) -> Promise | None:
        promise = self._queue.cycle.promises.get(unbound.uid)
        return promise if promise is unbound.confirmed else None

    async def _evict(self, uid: str, promise: Promise) -> bool:
        if (victim := self._queue.reservations.ledger.booking(uid)) is None:
            return True
        preemptor = promise.waiter
        grounds = "its team's guarantee" if promise.reclaims else f"priority {preemptor.priority}"
        said = (
            f"Preempted by pod {preemptor.booking.owner} ({grounds}) on node "
            f"{where(promise.placement)}"
        )
        try:
            await self._writer.preempt(victim.owner, uid, said)
        except ApiError as error:
            if is_gone(error):
                return True
            log.warning("cannot evict pod %s: %s", victim.owner, error)
            return False
        log.info("evicted pod %s for pod %s", victim.owner, preemptor.booking.owner)
        self._decisions.victims += 1
        self._writer.tell(victim.owner, uid, Event("Preempted", said, "Normal"))
        return True
