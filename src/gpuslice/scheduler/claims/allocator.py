"""When a pod's claims are allocated: as it is bound and, for kube-scheduler's sake, before.

kube-scheduler must look at the claims of a pod that has another driver's too. It would wait for a
delivery claim to exist, and choose a card by itself for any other.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from gpuslice.core.ledger.states import Booking
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.claims.delivery import deliver
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.refusals import Refused
from gpuslice.scheduler.writer import Writer

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class Allocator:
    def __init__(self, queue: PodQueue, writer: Writer, leads: Callable[[], bool]) -> None:
        self._queue = queue
        self._writer = writer
        self._leads = leads

    async def before_binding(self, pod: Pod, booking: Booking) -> None:
        """Raises ApiError or Refused."""
        if name := delivery_claim(pod):
            await deliver(self._writer, pod, name)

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
