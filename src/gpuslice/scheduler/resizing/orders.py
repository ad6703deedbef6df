"""Writing each pod's order, and telling its owner what came of a wish."""

import logging
from collections.abc import Callable
from typing import NoReturn

from cachetools import TTLCache
from msgspec.structs import replace

from gpuslice.cluster.resizing.growth import growth_key
from gpuslice.cluster.resizing.progress import progress
from gpuslice.cluster.resizing.rights import misspelt_wish
from gpuslice.core.model.resizes import Stage as Reached
from gpuslice.files import stored
from gpuslice.kube.annotations import KEPT_ROOM, RESIZE, ResizeOrder, read_order
from gpuslice.kube.api import ApiError
from gpuslice.kube.events import Event
from gpuslice.kube.service import woken
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.reservations import Stage
from gpuslice.scheduler.resizing.wishes import Wish, Wishes
from gpuslice.scheduler.writer import Writer

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_REWORD_SECONDS = 5.0  # a reason has figures in it, which may change all the time
_MOST_REMEMBERED = 100_000
_EVENTS = {
    Reached.DONE: ("Resized", "Normal"),
    Reached.SHRINKING: ("ResizeShrinking", "Normal"),
    Reached.WAITING: ("ResizeWaiting", "Warning"),
    Reached.REFUSED: ("ResizeRefused", "Warning"),
}


class Orders:
    def __init__(
        self, wishes: Wishes, queue: PodQueue, writer: Writer, leads: Callable[[], bool]
    ) -> None:
        self._wishes = wishes
        self._queue = queue
        self._reservations = queue.reservations
        self._writer = writer
        self._leads = leads
        self._worded = TTLCache[str, None](
            _MOST_REMEMBERED, _REWORD_SECONDS, self._reservations.clock
        )
        self._failed: set[str] = set()

    async def run(self) -> NoReturn:
        todo, clock = self._queue.work.resize, self._reservations.clock
        review_at = 0.0
        while True:
            await woken(todo.news, _TICK_SECONDS)
            if not self._leads():
                todo.uids = {uid: None for uid in todo.uids if uid in self._wishes.by_uid}
                continue
            if clock() >= review_at:
                review_at = clock() + _TICK_SECONDS
                self.review_unfinished()
            while self._leads() and (uid := todo.take()):
                await self.act(uid)

    async def act(self, uid: str) -> None:
        if (wish := self._wishes.by_uid.get(uid)) is None or wish.written_on is not None:
            return
        self._tell(wish)
        pod, key, cycle = wish.pod, growth_key(uid), self._queue.cycle
        changes: dict[str, str | None] = {}
        order = self._wishes.due_order(uid)
        if order is not None and self._is_worth_writing(order, read_order(pod)):
            changes[RESIZE] = stored.encode(order)
        if pod.metadata.annotations.get(KEPT_ROOM) and key not in cycle.promises:
            changes[KEPT_ROOM] = None
        if not changes:
            return
        was_sent = (before := self._reservations.reservation_of(key)) is not None and before.sent
        self._reservations.advance(key, Stage.BINDING)
        wish.written_on = pod.metadata.resource_version
        try:
            await self._writer.annotate_as_seen(pod, changes)
        except ApiError as error:
            if error.status in (404, 409) or wish.written_on is None:
                return  # the watch has shown why, or is about to
            log.warning("cannot resize pod %s: %s", pod.full_name, error)
            if before is not None:
                is_void = error.refused and not was_sent
                self._reservations.advance(key, Stage.CHOSEN if is_void else Stage.UNSURE)
            self._failed.add(uid)
        else:
            self._worded[uid] = None

    def review_unfinished(self) -> None:
        for uid, wish in list(self._wishes.by_uid.items()):
            if uid in self._failed:
                wish.written_on = None  # a second write on the same version can do no harm
                self._queue.work.resize.add(uid)
            elif self._wishes.growth_of(uid):
                self._wishes.review(uid)
        self._failed.clear()

    def _is_worth_writing(self, order: ResizeOrder, last: ResizeOrder | None) -> bool:
        if last is None or order.serial == last.serial:
            key, queue = growth_key(order.uid), self._queue.cycle.queue
            if queue.get(key) is not None and not queue.is_parked(key):
                return False  # it has yet to have its turn
        if last is None:
            return bool(order.serial or order.wanted)
        is_reworded = replace(order, why=last.why) == last and bool(last.why)
        return order != last and not (is_reworded and order.uid in self._worded)

    def _tell(self, wish: Wish) -> None:
        found, pod = progress(wish.pod), wish.pod
        known, wish.misspelt = wish.misspelt, misspelt_wish(pod)
        if wish.misspelt and wish.misspelt != known:
            event = Event("ResizeRefused", f"pod {pod.full_name}: {wish.misspelt}")
            self._writer.tell(pod.full_name, pod.metadata.uid, event)
        before, wish.told = wish.told, found and (found.stage, found.wanted)
        # A new leader does not announce what was finished before its time.
        if found is None or wish.told == before or (before is None and found.stage is Reached.DONE):
            return
        if found.stage in _EVENTS:
            reason, kind = _EVENTS[found.stage]
            said = f"pod {pod.full_name} {found.message}"
            self._writer.tell(pod.full_name, pod.metadata.uid, Event(reason, said, kind))
