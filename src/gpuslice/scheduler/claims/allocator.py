"""When a pod's claims are allocated: as it is bound and, for kube-scheduler's sake, before.

kube-scheduler must look at the claims of a pod that has another driver's too. It would wait for a
delivery claim to exist, and choose a card by itself for any other.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import NoReturn
from weakref import WeakValueDictionary

from gpuslice.core.ledger.states import Booking
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.dialects.dra.allocation import allocation_for
from gpuslice.kube.annotations import read_claimed
from gpuslice.kube.api import ApiError
from gpuslice.kube.claims import ResourceClaim
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.claims.asking import ClaimStatuses, nodes_of
from gpuslice.scheduler.claims.delivery import deliver, made_up_allocation
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.refusals import Reason, Refused
from gpuslice.scheduler.reservations import Stage
from gpuslice.scheduler.writer import Writer

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Allocator:
    def __init__(self, queue: PodQueue, writer: Writer, leads: Callable[[], bool]) -> None:
        self._queue = queue
        self._writer = writer
        self._leads = leads
        self._claims = queue.reservations.cluster.claims
        # By claim, so that no write that is under way can land after a later one.
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def before_binding(self, pod: Pod, booking: Booking) -> None:
        """Raises ApiError or Refused."""
        if name := delivery_claim(pod):
            await deliver(self._writer, pod, name)
            return
        if (claimed := read_claimed(pod)) is None:
            return

        def has_its_place() -> bool:
            reservation = self._queue.reservations.reservation_of(pod.metadata.uid)
            return reservation is not None and reservation.booking is booking

        statuses = ClaimStatuses(self._writer, self._is_unbound, has_its_place)
        for name, known in self._claims.ours(pod).items():
            if known is None:
                raise Refused(Reason.OUTDATED, f"its claim {name} has been deleted")
            async with self._turns.setdefault(known.metadata.uid, asyncio.Lock()):
                claim = await self._latest(pod, known)
                if claimed.joins:
                    await statuses.join(pod, claim, booking.node)
                else:
                    asked = [each for each in claimed.requests if each.claim == name]
                    allocation = allocation_for(claim, asked, booking.node, booking.grants)
                    await statuses.allocate(pod, claim, allocation)

    async def run(self) -> NoReturn:
        todo = self._queue.work.allocate
        while True:
            uid = await todo.next()
            if not self._leads() or (unbound := self._queue.pods.get(uid)) is None:
                continue
            try:
                await self._ahead(unbound.pod)
            except (ApiError, Refused) as error:
                log.warning("cannot ready the claims of pod %s: %s", unbound.pod.full_name, error)
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, todo.add, uid)

    async def _ahead(self, pod: Pod) -> None:
        if name := delivery_claim(pod):
            await deliver(self._writer, pod, name)
            return
        is_due = partial(self._is_founder_before_filter, pod.metadata.uid)
        statuses = ClaimStatuses(self._writer, self._is_unbound, is_due)
        for claim in filter(None, self._claims.ours(pod).values()):
            if is_due() and (claim.status.allocation is None or nodes_of(claim)):
                requests = (each.name for each in claim.spec.devices.requests)
                async with self._turns.setdefault(claim.metadata.uid, asyncio.Lock()):
                    await statuses.allocate(pod, claim, made_up_allocation(requests))

    async def _latest(self, pod: Pod, claim: ResourceClaim) -> ResourceClaim:
        """A claim that looks right already would not be written, so nothing would show that the
        watch is behind."""
        if all(each.uid != pod.metadata.uid for each in claim.status.reserved_for):
            return claim
        return await self._writer.read_claim(pod.namespace, claim.metadata.name)

    def _is_founder_before_filter(self, uid: str) -> bool:
        unbound, reservation = (
            self._queue.pods.get(uid),
            self._queue.reservations.reservation_of(uid),
        )
        is_early = reservation is None or reservation.stage in (Stage.OFFERED, Stage.GATHERING)
        return is_early and bool(unbound and unbound.queued and unbound.queued.request.requests)

    def _is_unbound(self, uid: str) -> bool:
        reservation = self._queue.reservations.reservation_of(uid)
        return uid in self._queue.pods and not (reservation and reservation.sent)
