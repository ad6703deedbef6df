"""What would make a whole gang fit. Room for one member alone would start nothing."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence, Set
from functools import reduce

from msgspec.structs import replace

from gpuslice.cluster.eligibility import choices_of
from gpuslice.cluster.queued import QueuedPod, Surroundings
from gpuslice.cluster.quotas import Quotas
from gpuslice.cluster.waiting import listed, owners_of
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import Charge
from gpuslice.core.model.requests import PodRequest, peak_cpus
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.queueing.gangs import Attempt, still_needed
from gpuslice.core.queueing.holds import HoldRules
from gpuslice.core.queueing.room import Room
from gpuslice.core.queueing.waiters import promise_key
from gpuslice.core.refusals.told import Told
from gpuslice.offline.forecast import Forecast
from gpuslice.views.overview.changes import Change, Trial, changes_to, raising
from gpuslice.views.overview.in_the_way import those_ahead
from gpuslice.views.overview.remedies import Remedies


class GangRemedies(Remedies):
    """A change is made to the first member that has no room, and to all that ask as it does."""

    def __init__(self, forecast: Forecast, left_out: QueuedPod, request: PodRequest) -> None:
        super().__init__(forecast, left_out, request)
        assert left_out.gang is not None
        self._gang, self._ledger = left_out.gang, forecast.ledger
        waiting = forecast.cycle.queue.members(self._gang.name)
        self._members = [each for each in waiting if isinstance(each, QueuedPod)]
        self._needed_members = still_needed(self._ledger, waiting, forecast.now)
        asks = left_out.request, choices_of(left_out.pod)
        self._alike = {e.key for e in self._members if (e.request, choices_of(e.pod)) == asks}

    def find(self) -> list[Told]:
        changes = [each for each in changes_to(self._trial, self._cluster) if each.is_own]
        return [*self._by_changing(changes), *self._raise_quota(), *self._shrink(), *self._wait()]

    def fits_when_idle(self) -> bool:
        """Whether the gang would fit nodes that had no other tenant, stranger, fault or cordon."""
        idle = {name: self._ledger.state(name).idle().cards for name in self._ledger.names()}
        ledger = Ledger(
            (
                replace(e, cards=tuple(s.card for s in idle[e.name]))
                for e in self._cluster.nodes.values()
            ),
            self._ledger.members.of(self._gang.name),
        )
        room = self._forecast.cycle.room
        room = Room(ledger, Placer(ledger, BestFit()), room.rules, room.budgets)
        around = self._without_quotas(ledger, ledger.names)
        members = [
            dataclasses.replace(
                each,
                pod=self._on_mended_nodes(Trial(each.pod, each.request)).pod,
                surroundings=around,
            )
            for each in self._members
        ]
        return self._attempt(members, room).is_enough

    def _attempt(self, members: Sequence[QueuedPod], room: Room | None = None) -> Attempt:
        room = room or self._forecast.cycle.room
        attempt = Attempt(room, members, self._needed_members, self._forecast.now)
        with room.ledger.tentatively():
            for each in members:  # a hold is not in its own way
                room.ledger.release(promise_key(each.key))
            attempt.take_free_room({})
        return attempt

    def _without_quotas(self, ledger: Ledger, serving: Callable[[], Set[str]]) -> Surroundings:
        cluster = dataclasses.replace(self._cluster, quotas=Quotas())
        return Surroundings(cluster, ledger, serving, self._forecast.surroundings.eligibility)

    def _place(self, changes: Sequence[Change], values: Sequence[int]) -> Placement | None:
        trial = self._changed(changes, values)
        request = replace(trial.request, allowances=())  # each member's scope adds its own

        def changed(member: QueuedPod) -> QueuedPod:
            booking = replace(
                member.booking,
                cpu_milli=request.cpu_milli,
                host_memory_mib=request.host_memory_mib,
                exclusive_cpus=peak_cpus(request.cpu_wishes),
            )
            return dataclasses.replace(member, pod=trial.pod, request=request, booking=booking)

        attempt = self._attempt([changed(e) if e.key in self._alike else e for e in self._members])
        own = (found.placement for key, found in attempt.seated.items() if key in self._alike)
        return next(own, None) if attempt.is_enough else None

    def _sentence(self, steps: str, placement: Placement) -> Told:
        whom, others = self._queued.pod.full_name, len(self._alike) - 1
        if len(self._alike) == len(self._members):
            whom = "every waiting member"
        elif others:
            whom += f" and the {others} more like it"
        return Told(f"For {whom}, {steps}.")

    def _raise_quota(self) -> Iterator[Told]:
        if not self._trial.request.allowances:
            return
        around = self._without_quotas(self._ledger, self._forecast.surroundings.serving)
        attempt = self._attempt(
            [dataclasses.replace(e, surroundings=around) for e in self._members]
        )
        if attempt.is_enough:
            places = [each.placement for each in attempt.seated.values()][: attempt.needed]
            costs = (charge(each.grants, self._cluster.nodes[each.node].cards) for each in places)
            steps = raising(self._trial.request, reduce(Charge.plus, costs))
            yield Told(f"{steps[0].upper()}{steps[1:]}.")

    def _shrink(self) -> Iterator[Told]:
        attempt = self._attempt(self._members)
        if self._alike & attempt.seated.keys() and not attempt.is_enough:
            size = self._gang.size - attempt.needed + len(attempt.seated)
            yield Told(f"Lower the gang's size to {size}, if it can work with so few members.")

    def _wait(self) -> list[Told]:
        """Nothing if other pods might take that room first, or if its hold says whom it awaits."""
        forecast = self._forecast
        ahead = (each for each, _ in those_ahead(forecast, self._members[0]))
        if self._queued.key in forecast.cycle.promises or next(ahead, None):
            return []
        with forecast.cycle.seating.attempting(self._gang.name, forecast.now) as attempt:
            attempt.hold_room((), HoldRules())
        keys = list(dict.fromkeys(key for each in attempt.seated.values() for key in each.leaving))
        if not (attempt.is_enough and keys):
            return []
        return [Told(f"Wait for {listed(owners_of(keys, self._ledger))} to end.")]
