"""What would make a waiting pod fit, worked out only for the pods that a reader has opened.

One pod can take seconds on a large cluster, so the work is done off the event loop, a pod at a
time, and no request waits long for it.
"""

import asyncio
import enum
import logging
import time
from collections.abc import Callable, Sequence

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.queued import QueuedPod
from gpuslice.core.refusals.told import Place
from gpuslice.views.overview.diagnoses import Diagnoses, Obstacle
from gpuslice.views.overview.lineup import Lineup

log = logging.getLogger(__name__)

_MOST_WANTED = 32
_MOST_KEPT = 256
_MOST_WAIT_SECONDS = 0.5


class Progress(enum.StrEnum):
    PENDING = "pending"
    EARLIER = "earlier"  # it is from earlier figures, and is being worked out again
    DONE = "done"
    FAILED = "failed"


class Remedy(Struct):
    text: str
    places: Sequence[Place]


class Advice(Struct):
    """The parts of `explain`'s answer that a waiting pod's reason does not have."""

    progress: Progress
    obstacles: list[Obstacle] = []
    remedies: list[Remedy] = []  # any one of them is enough
    fits_when_idle: bool | None = None  # None if room is not what it lacks


class Cases:
    """The waiting pods of one picture that may have remedies. One thread at a time may `advise`."""

    def __init__(self, lineup: Lineup | None) -> None:
        self.token = object()  # stands for these figures without keeping them in memory
        self._pods: dict[str, QueuedPod] = {}
        if lineup is not None:
            self._diagnoses = Diagnoses(lineup)
            for each in lineup.entries.values():
                if isinstance(each, QueuedPod) and lineup.may_have_remedies(each):
                    self._pods[each.pod.full_name] = each

    def __contains__(self, owner: str) -> bool:
        return owner in self._pods

    def advise(self, owner: str) -> Advice:
        if (found := self._diagnoses.of(self._pods[owner])) is None:
            return Advice(Progress.DONE)
        remedies = [Remedy(*each) for each in found.changes]
        return Advice(Progress.DONE, found.obstacles, remedies, found.fits_when_idle)


class Adviser:
    """All tabs share it. Pods are served in the order in which they were asked about."""

    def __init__(self, newest: Callable[[], Cases]) -> None:
        self._newest = newest
        self._wanted: dict[str, asyncio.Future[None]] = {}
        self._known: LRUCache[str, tuple[object, Advice]] = LRUCache(_MOST_KEPT)
        self._work: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self._work is not None:
            self._work.cancel()
            await asyncio.wait([self._work])

    async def freshen(self, owners: Sequence[str]) -> None:
        """Has advice worked out for these pods, and waits a moment for it."""
        for owner in owners:
            is_due = self.about(owner).progress in (Progress.PENDING, Progress.EARLIER)
            # One that finds the line full is asked about again at its tab's next poll.
            if is_due and owner in self._newest() and len(self._wanted) < _MOST_WANTED:
                self._wanted.setdefault(owner, asyncio.get_running_loop().create_future())
        if awaited := [self._wanted[owner] for owner in owners if owner in self._wanted]:
            self._work = self._work or asyncio.create_task(self._serve())
            await asyncio.wait(awaited, timeout=_MOST_WAIT_SECONDS)

    def about(self, owner: str) -> Advice:
        if owner not in self._known:
            return Advice(Progress.PENDING)
        token, advice = self._known[owner]
        if token is self._newest().token:
            return advice
        was_done = advice.progress is Progress.DONE
        return replace(advice, progress=Progress.EARLIER if was_done else Progress.PENDING)

    async def _serve(self) -> None:
        while self._wanted:
            owner, began = next(iter(self._wanted)), time.monotonic()
            await self._advise(owner, self._newest())
            self._wanted.pop(owner).set_result(None)
            # Resting for as long as the work took leaves half of the time to new figures.
            await asyncio.sleep(time.monotonic() - began)
        self._work = None

    async def _advise(self, owner: str, cases: Cases) -> None:
        if owner not in cases:
            return
        try:
            advice = await asyncio.to_thread(cases.advise, owner)
        except Exception:
            log.exception("working out the remedies for %s", owner)
            advice = Advice(Progress.FAILED)
        self._known[owner] = cases.token, advice
