"""Carrying out the scheduler's orders to resize running pods. The agent has the last word.

Growth is recorded here and on the pod before the container sees it. A cut reaches the container
first, and stays booked until the container is below it.
"""

import asyncio
import logging
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.agent import processes
from gpuslice.agent.grants.records import Record
from gpuslice.agent.provision import Provision
from gpuslice.cluster.holdings import unanswered_order
from gpuslice.cluster.resizing.rights import is_kueues
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.sizes import Size, growth, size_of, sized
from gpuslice.core.model.units import MIB
from gpuslice.hardware.driver.activity import CardActivity
from gpuslice.kube.annotations import RESIZE, Resized, ResizeOrder
from gpuslice.kube.api import ApiError
from gpuslice.kube.service import woken
from gpuslice.limiter.usage import most_held

log = logging.getLogger(__name__)

_FIRST_LOOK_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 1.0
_REST_SECONDS = 60.0


@dataclass
class Resizer:
    provision: Provision
    on_change: Callable[[], None]  # a record has changed, so held pods may have room

    def __post_init__(self) -> None:
        self._guard = self.provision.guard
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> NoReturn:
        pause = _FIRST_LOOK_SECONDS
        while True:
            has_more = await self.step()
            is_news = await woken(self._woken, pause if has_more else _REST_SECONDS)
            pause = _FIRST_LOOK_SECONDS if is_news else min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def step(self) -> bool:
        """Does what can be done now, and returns whether anything is left."""
        has_more = False
        for uid in list(self._guard.pods):
            try:
                if order := self._order_for(uid):
                    await self._answer(uid, order)
                if not self._order_for(uid):
                    await self._free_cut(uid)
            except (ApiError, InputError, OSError) as error:
                log.warning("cannot resize the pod with UID %s yet: %s", uid, error)
            record = self._guard.records.get(uid)
            has_more |= bool(self._order_for(uid) or (record and record.is_being_cut))
        return has_more

    def _order_for(self, uid: str) -> ResizeOrder | None:
        pod, record = self._guard.pods.get(uid), self._guard.records.get(uid)
        if pod is None or record is None or RESIZE not in pod.metadata.annotations:
            return None
        if record.limits_inode == 0:  # its init containers are still running
            return None
        try:
            return unanswered_order(pod, record.assignment())
        except InputError:
            return None

    async def _answer(self, uid: str, order: ResizeOrder) -> None:
        record = self._checked(self._guard.records[uid])
        held = size_of(record.grants)
        before = record.resized or Resized(original=held, limit=held)
        if why := self._refusal(record, before, order.size):
            self._save(replace(record, resized=replace(before, serial=order.serial, refusal=why)))
            return
        if not before.limit.covers(order.size):
            grants = sized(record.grants, held | order.size)
            self._save(replace(record, grants=grants, resized=before))
            # From the annotation the booking is rebuilt if our disk is lost.
            await self.provision.publisher.publish_assignment(uid)
            await self.provision.limit_in_driver(uid)
            if self._order_for(uid) != order:
                return
        answer = Resized(original=before.original, limit=order.size, serial=order.serial)
        record = replace(self._guard.records[uid], resized=answer)
        self.provision.containers.write_limits(record)
        self._save(record)
        log.info("pod %s is held to %s now", record.pod, order.size.describe())

    def _refusal(self, record: Record, before: Resized, size: Size) -> str | None:
        if record.waiting or record.limits_inode is None:
            return "its limiter would not follow"
        if is_kueues(self._guard.pods[record.uid]) and not (before.original | before.limit).covers(
            size
        ):
            return "Kueue has admitted it for no more than its limits"
        if size_of(record.grants).covers(size):
            return None
        return self._guard.no_room_for(growth(record.grants, size))

    def _checked(self, record: Record) -> Record:
        """A running container keeps the limits file that it started with, even if ours is lost."""
        if record.limits_inode not in (None, 0, self.provision.containers.limits_inode(record)):
            self._save(record := replace(record, limits_inode=None))
        return record

    async def _free_cut(self, uid: str) -> None:
        record = self._guard.records.get(uid)
        if record is None or record.resized is None or not record.is_being_cut:
            return
        if not (record := self._checked(record)).is_being_cut or record.resized is None:
            return
        # Again, since we may have stopped between writing a larger limit and recording it.
        self.provision.containers.write_limits(record)
        limit, held = record.resized.limit, size_of(record.grants)
        is_below = limit.memory_mib == held.memory_mib or await asyncio.to_thread(
            self._is_below, record, limit.memory_mib * MIB, self._guard.known()
        )
        size = limit if is_below else Size(held.memory_mib, limit.compute)
        if size != held and self._guard.records.get(uid) == record:
            self._save(replace(record, grants=sized(record.grants, size)))
            await self.provision.limit_in_driver(uid)

    def _is_below(self, record: Record, limit: int, pods: Container[str]) -> bool:
        """The limiter's count has the allocations under way, and NVML what the count misses."""
        usage = self.provision.containers.files_of(record).usage
        for position, grant in enumerate(record.grants):
            counted, managed = most_held(usage, position)
            (card := CardActivity(grant.uuid)).refresh()
            own = (p for p in card.bytes if processes.card_user(p).pod(pods) == record.uid)
            if max(counted, managed + sum(card.bytes[pid] for pid in own)) > limit:
                return False
        return True

    def _save(self, record: Record) -> None:
        self._guard.update(record)
        self.on_change()
