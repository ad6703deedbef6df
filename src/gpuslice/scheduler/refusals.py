"""Why a pod got no place, for kube-scheduler, for events and for the metrics."""

import enum
from collections.abc import Hashable

from cachetools import TTLCache
from msgspec.structs import replace

from gpuslice.cluster.kubelets import AGENT_SILENT
from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.cluster.waiting import why_no_room
from gpuslice.scheduler.queue import PodQueue

_SUBJECT = "\0"
_REUSE_FROM = 32  # in a longer queue, alike pods share one explanation for a second
_GANG_SECONDS = 15


class Reason(enum.StrEnum):
    """Why a pod was refused. The values are those of a metric's label."""

    NO_ROOM = enum.auto()
    QUOTA = enum.auto()
    GANG = enum.auto()
    AGENT_SILENT = enum.auto()
    NO_NODE = enum.auto()  # none of those offered has an agent and a kubelet that would take it
    NOT_STEERED = enum.auto()
    OUTDATED = enum.auto()  # the pod is gone or bound, or its reservation has run out
    INVALID = enum.auto()
    NOT_READY = enum.auto()


class Refused(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Refusals:
    def __init__(self, queue: PodQueue) -> None:
        self._queue = queue
        clock = queue.reservations.clock
        self._recent = TTLCache[Hashable, tuple[Reason, str]](64, 1, clock)
        self._of_gangs = TTLCache[Hashable, tuple[Reason, str]](64, _GANG_SECONDS, clock)

    def of(self, queued: QueuedPod) -> Refused:
        """Why a pod in the queue waits."""
        cycle = self._queue.cycle
        key, recent, alike = cycle.queue.line_of(queued.key), self._recent, len(cycle.queue)
        if queued.gang:  # each explanation is a whole attempt
            alike = len(cycle.queue.members(queued.gang.name))
            key, recent = (key, alike, queued.key in cycle.promises and queued.key), self._of_gangs
        if alike < _REUSE_FROM or (found := recent.get(key)) is None:
            text = why_no_room(_SUBJECT, queued, cycle, self._queue.reservations.time_of_day())
            found = recent[key] = self._reason(queued), text
        return Refused(found[0], found[1].replace(_SUBJECT, f"pod {queued.pod.full_name}"))

    def _reason(self, queued: QueuedPod) -> Reason:
        if queued.gang or queued.gang_flaw:
            return Reason.GANG
        try:
            request = queued.under_quotas()
        except UnreadableQuota:
            return Reason.QUOTA
        names, skipped = queued.candidates()
        if not names:
            return Reason.AGENT_SILENT if skipped[AGENT_SILENT] else Reason.NO_NODE
        if request.allowances and self._queue.placer.place(replace(request, allowances=()), names):
            return Reason.QUOTA
        return Reason.NO_ROOM
