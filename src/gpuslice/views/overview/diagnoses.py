"""What stands between a waiting pod and a card, and the ways round it."""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct

from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.cluster.waiting import promises_of_gang
from gpuslice.core.queueing.gangs import still_needed
from gpuslice.core.queueing.waiters import promise_key
from gpuslice.core.refusals.told import Told, joined
from gpuslice.core.refusals.wording import about_closed_nodes
from gpuslice.views.overview.gang_remedies import GangRemedies
from gpuslice.views.overview.lineup import Lineup
from gpuslice.views.overview.remedies import Remedies


class Obstacle(Struct, frozen=True):
    count: int
    of: str  # "card", "node" or "quota"
    reason: str  # completes "3 cards ..."


class Diagnosis(NamedTuple):
    obstacles: list[Obstacle]
    nearest_miss: str | None
    changes: list[Told]
    fits_when_idle: bool


class Diagnoses:
    """Pods that ask alike share one, and so do the members of a gang that must start together."""

    def __init__(self, lineup: Lineup) -> None:
        """The lineup has been run."""
        self._lineup, self._forecast = lineup, lineup.forecast
        self._found: dict[Hashable, Diagnosis | None] = {}

    def of(self, queued: QueuedPod) -> Diagnosis | None:
        """None if room is not what it lacks, but such as members of its gang."""
        if not (self._lineup.may_have_remedies(queued) and self._lineup.lacks_room(queued)):
            return None
        try:
            return self._shared(queued)
        except UnreadableQuota:
            return None

    def _shared(self, queued: QueuedPod) -> Diagnosis | None:
        cycle = self._forecast.cycle
        if cycle.queue.get(queued.key) is None:
            return None if queued.gang else self._of_pod(queued)
        line, has_room_held = cycle.queue.line_of(queued.key), queued.key in cycle.promises
        if (kind := (line, has_room_held, queued.request, queued.constraints)) not in self._found:
            self._found[kind] = self._of_member(queued) if queued.gang else self._of_pod(queued)
        return self._found[kind]

    def _of_member(self, queued: QueuedPod) -> Diagnosis | None:
        forecast, cycle = self._forecast, self._forecast.cycle
        assert queued.gang is not None
        members = cycle.queue.members(name := queued.gang.name)
        needed = still_needed(forecast.ledger, members, forecast.now)
        is_spare = queued.key not in cycle.promises and promises_of_gang(name, cycle)
        if len(members) < needed or is_spare:
            return None
        if needed == 1:  # it starts as soon as it has room itself
            return self._of_pod(queued)
        if name not in self._found:
            self._found[name] = self._of_gang(name)
        return self._found[name]

    def _of_pod(self, queued: QueuedPod) -> Diagnosis:
        ledger = self._forecast.ledger
        with ledger.tentatively():
            ledger.release(promise_key(queued.key))  # its hold is not in its own way
            remedies = Remedies(self._forecast, queued, queued.under_quotas())
            return Diagnosis(*self._obstacles(queued), remedies.find(), remedies.fits_when_idle())

    def _of_gang(self, name: str) -> Diagnosis | None:
        """Of the first member that has no room once the others have theirs."""
        forecast = self._forecast
        with forecast.cycle.seating.attempting(name, forecast.now) as attempt:
            member = next(iter(attempt.left_out()), None)
            if not isinstance(member, QueuedPod):
                return None
            obstacles = self._obstacles(member)
        remedies = GangRemedies(forecast, member, member.under_quotas())
        return Diagnosis(*obstacles, remedies.find(), remedies.fits_when_idle())

    def _obstacles(self, queued: QueuedPod) -> tuple[list[Obstacle], str | None]:
        """With the nearest miss."""
        request = queued.under_quotas()
        names, skipped = queued.candidates()
        found = self._forecast.placer.diagnose(request, names)
        closed = found.closed
        obstacles = [Obstacle(count, "card", why.value) for why, count in found.cards.most_common()]
        on_nodes = {
            "short of CPU": closed.cpu.nodes,
            "short of host memory": closed.host_memory.nodes,
            "where a pod's cards are not known": closed.unsure_nodes if request.requests else 0,
            **skipped,
        }
        obstacles += [Obstacle(count, "node", why) for why, count in on_nodes.items() if count]
        obstacles += [Obstacle(1, "quota", "used up")] if found.over_quota else []
        return obstacles, joined(found.nearest, *about_closed_nodes(request, closed)).text or None
