"""A plan: pods arrive one after another on a snapshot, and the cycle comes to rest after each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct

from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.waiting import where, why_no_room
from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.grants import Grants
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.placing.policies import Policy
from gpuslice.core.queueing.rules import Rules
from gpuslice.core.queueing.waiters import Promise
from gpuslice.dialects.switches import Switches
from gpuslice.kube.annotations import KEPT_ROOM
from gpuslice.kube.objects import Pod
from gpuslice.offline.admission import Admission, TurnedAway, other_scheduler
from gpuslice.offline.cluster import Cluster, some
from gpuslice.offline.forecast import Forecast
from gpuslice.offline.manifests import PodTemplate


class Outcome(Struct, frozen=True):
    pod: Pod
    status: Literal["placed", "waiting", "invalid", "preempted"]
    node: str | None = None
    reason: str | None = None
    grants: Grants = ()
    victims: list[str] = []


class Plan(NamedTuple):
    outcomes: list[Outcome]
    nodes: list[NodeState]
    kept: list[Promise]  # for pods that still wait, of the cluster or of the files
    notes: list[str]


def plan(
    cluster: Cluster,
    templates: Iterable[PodTemplate],
    policy: Policy,
    switches: Switches,
    rules: Rules,
) -> Plan:
    forecast = Forecast(cluster, policy, rules)
    forecast.restore(_with_kept_room(forecast))
    admission, cycle = Admission(forecast, switches), forecast.cycle
    arrived: list[QueuedPod | TurnedAway] = []
    reasons: dict[str, str] = {}
    for pod in admission.pods(templates):
        arrived.append(queued := admission.admit(pod, f"pod {pod.full_name}"))
        if isinstance(queued, QueuedPod):
            forecast.add(queued)
            forecast.run(victims_end=True)
            # What a pod lacked as it came says more than what the later ones have left.
            if queued.key not in forecast.placed and queued.key not in cycle.promises:
                reasons[queued.key] = _why_waits(forecast, queued)
    victims = defaultdict(list)
    for eviction in forecast.evictions.values():
        victims[eviction.preemptor.key].append(eviction.victim.owner)
    outcomes = [
        Outcome(each.pod, each.status, reason=each.reason)
        if isinstance(each, TurnedAway)
        else _outcome(forecast, each, reasons.get(each.key), victims.get(each.key, []))
        for each in arrived
    ]
    kept = list(cycle.promises.values())
    return Plan(outcomes, forecast.ledger.states(), kept, list(_notes(forecast, arrived)))


def _with_kept_room(forecast: Forecast) -> Iterator[QueuedPod]:
    for pod in forecast.cluster.unbound:
        if KEPT_ROOM in pod.metadata.annotations and not pod.metadata.deletion_timestamp:
            with suppress(InvalidRequest):
                queued = forecast.queued(pod)
                queued.preempts = False  # a plan shows only the evictions of its own pods
                yield queued


def _why_waits(forecast: Forecast, queued: QueuedPod) -> str:
    return why_no_room(f"pod {queued.pod.full_name}", queued, forecast.cycle, forecast.cluster.now)


def _outcome(
    forecast: Forecast, queued: QueuedPod, reason: str | None, victims: list[str]
) -> Outcome:
    pod = queued.pod
    if placed := forecast.placed.get(queued.key):
        return Outcome(pod, "placed", placed.booking.node, None, placed.booking.grants, victims)
    if eviction := forecast.evictions.get(queued.key):
        victim, preemptor, _ = eviction
        reason = (
            f"pod {pod.full_name} (priority {pod.priority}) would be evicted from "
            f"{where(Placement(victim.node, victim.grants))} for {preemptor.booking.owner} "
            f"(priority {preemptor.priority})."
        )
        return Outcome(pod, "preempted", reason=reason, victims=victims)
    if reason is None or queued.key in forecast.cycle.promises:
        reason = _why_waits(forecast, queued)
    return Outcome(pod, "waiting", reason=reason, victims=victims)


def _notes(forecast: Forecast, arrived: Iterable[QueuedPod | TurnedAway]) -> Iterator[str]:
    elsewhere, broken = defaultdict(list), defaultdict(list)
    for each in arrived:
        if isinstance(each, QueuedPod) and (scheduler := other_scheduler(each)):
            elsewhere[scheduler].append(each.pod.full_name)
    for scheduler, names in elsewhere.items():
        yield f"the schedulerName {scheduler} would keep {some(names, 'pod')} from gpuslice"
    for eviction in forecast.evictions.values():
        for budget in eviction.broken_budgets:
            broken[budget].append(eviction.victim.owner)
    for budget, names in broken.items():
        yield f"evicting {some(names, 'pod')} would break the disruption budget {budget}"
