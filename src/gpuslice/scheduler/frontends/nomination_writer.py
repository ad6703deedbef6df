"""Writing nominations on pods, and keeping kube-scheduler from overtaking those writes."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from gpuslice.kube.api import Api, ApiError, pod_path
from gpuslice.scheduler.frontends.nominator import LEAD, Nominator
from gpuslice.scheduler.queue import QueuedPod

log = logging.getLogger(__name__)

_AT_ONCE = 16
_MOST_PACE_SECONDS = 0.05
_REST_SECONDS = 1.0
_FORBIDDEN_REST_SECONDS = 300.0


class NominationWriter:
    def __init__(
        self, api: Api, nominator: Nominator, has_work: asyncio.Event, leads: Callable[[], bool]
    ) -> None:
        self._leads = leads
        self._api = api
        self._nominator = nominator
        self._has_work = has_work
        self._in_flight = 0
        self._written = asyncio.Event()
        self._rest_until = 0.0

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                # Even with no rest due, this lets a filter call in between two nominations.
                await asyncio.sleep(max(0, self._rest_until - time.monotonic()))
                may_write = self._in_flight < _AT_ONCE and self._leads()
                if may_write and (write := self._nominator.next_write()):
                    self._in_flight += 1
                    tasks.create_task(self._write(*write))
                else:
                    self._has_work.clear()
                    await self._has_work.wait()

    async def pace(self) -> None:
        """Delays a filter call until the writes are ahead, since a late nomination is wasted."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_MOST_PACE_SECONDS):
                while self._in_flight and self._nominator.pods_ahead() - self._in_flight < 2 * LEAD:
                    self._written.clear()
                    await self._written.wait()

    async def _write(self, unbound: QueuedPod, node: str | None) -> None:
        pod = unbound.pod
        # The version keeps this off a pod that has been bound or replaced meanwhile.
        body = {
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {"nominatedNodeName": node},
        }
        try:
            await self._api.patch(f"{pod_path(pod.namespace, pod.name)}/status", body)
        except ApiError as error:
            if error.status not in (404, 409):  # then the watch brings the pod's news
                self._nominator.drop(unbound)
                self._rest(error)
        finally:
            self._in_flight -= 1
            self._written.set()
            self._has_work.set()

    def _rest(self, error: ApiError) -> None:
        now = time.monotonic()
        if now >= self._rest_until:
            log.warning("cannot nominate nodes, so a long queue is bound slower: %s", error)
        self._rest_until = now + (_FORBIDDEN_REST_SECONDS if error.status == 403 else _REST_SECONDS)
