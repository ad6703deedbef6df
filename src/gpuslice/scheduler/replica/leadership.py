"""Whether this replica may place pods.

The kube-scheduler beside us wins and renews the Lease, and we follow it. With an election of our
own, the two could disagree, and a standby's kube-scheduler would fail every pod that it tried.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from gpuslice.kube.api import Api, leases_path
from gpuslice.kube.objects import Lease, moment
from gpuslice.kube.watch import Watch

log = logging.getLogger(__name__)

NOT_LEADING = "this replica of gpuslice does not lead, or has not caught up yet"
# Of a Lease's duration. The rest is for Bindings on their way, before another replica may lead.
_TRUSTED_PART = 0.7
_SILENCE_SECONDS = 3.0  # the Lease is renewed every second

_Term = tuple[str, str | None]  # the holder, and when it took the Lease


class Leadership:
    def __init__(
        self,
        host: str,
        catch_up: Callable[[], Awaitable[None]],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Follows the kube-scheduler on `host`. `clock` is the time of day, which the two share.

        Timing a renewal by its arrival would make old ones look new after a pause.
        """
        self._host = host
        self._catch_up = catch_up
        self._clock = clock
        self._term: _Term | None = None
        self._caught_up_in: _Term | None = None
        self._renewed_at = self._duration = 0.0
        self._changed = asyncio.Event()

    def leads(self) -> bool:
        if self._term is None or self._term != self._caught_up_in:
            return False
        return -1 < self._clock() - self._renewed_at < _TRUSTED_PART * self._duration

    def seconds_left(self) -> float:
        """The time until another replica could take over."""
        return self._renewed_at + self._duration - self._clock()

    async def wait(self, seconds: float) -> None:
        """Waits up to `seconds` to lead, since kube-scheduler hears of its election before us."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.leads():
                    await self._changed.wait()

    def see(self, lease: Lease | None) -> None:
        term = None
        # kube-scheduler goes by its host name, an underscore and a random ID.
        if lease and lease.spec.holder_identity.rpartition("_")[0] == self._host:
            renewed = moment(lease.spec.renew_time)
            term = lease.spec.holder_identity, lease.spec.acquire_time
            self._renewed_at = renewed.timestamp() if renewed else 0
            self._duration = lease.spec.lease_duration_seconds
        if self._term is not None and term is None:
            log.info("no longer leading")
        self._term = term
        self._tell()

    async def follow(self, api: Api, namespace: str, name: str) -> None:
        watch = Watch(
            path=leases_path(namespace),
            shape=Lease,
            selector={"fieldSelector": f"metadata.name={name}"},
            on_list=lambda leases, _: self.see(next(iter(leases), None)),
            on_change=self.see,
            on_delete=lambda _: self.see(None),
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.run(api))
            tasks.create_task(self.keep_caught_up())
            while True:
                # A connection can die without a sign, while kube-scheduler renews on its own.
                try:
                    await asyncio.wait_for(self._changed.wait(), _SILENCE_SECONDS)
                except TimeoutError:
                    await watch.list_again()

    async def keep_caught_up(self) -> NoReturn:
        """Lists everything anew in each term: our watches may lack the last leader's Bindings."""
        while True:
            if (term := self._term) is None or term == self._caught_up_in:
                await self._changed.wait()
                continue
            await self._catch_up()
            self._caught_up_in = term
            if term == self._term:
                log.info("leading, as %s", term[0])
            self._tell()

    def _tell(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
