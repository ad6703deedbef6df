"""The pods and runs that wait for a card, each with its reason in a few sentences."""

from collections.abc import Hashable, Iterator

from msgspec import json
from msgspec.structs import replace

from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.cluster.state import key_of
from gpuslice.core.ledger.ledger import Booking
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.grants import NO_LOAD
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.refusals.wording import explain
from gpuslice.dialects import kai
from gpuslice.dialects.pods import container_requests
from gpuslice.dialects.switches import Switches
from gpuslice.kube.objects import Pod, moment
from gpuslice.local.state import Run
from gpuslice.offline.cluster import any_gpu_limit
from gpuslice.offline.plan import Planner
from gpuslice.views.overview.report import WaitingView
from gpuslice.views.overview.snapshot import Snapshot


def waiting_views(snapshot: Snapshot) -> list[WaitingView]:
    views = [*_waiting_pods(snapshot), *(_queued(snapshot, run) for run in snapshot.queue)]
    return sorted(views, key=lambda view: -(view.seconds or 0))


def _waiting_pods(snapshot: Snapshot) -> Iterator[WaitingView]:
    pods = [
        pod for pod in snapshot.cluster.pods if held_booking(snapshot, pod) or _is_unplaced(pod)
    ]
    if not pods:
        return
    # Whether a pod has a place does not depend on the policy, so this is the quickest.
    planner = Planner(snapshot.cluster, BestFit(), Switches(), snapshot.silent)
    known: dict[Hashable, str | None] = {}
    for pod in pods:
        if booking := held_booking(snapshot, pod):
            reason: str | None = why_held(planner, pod, booking)
        elif not (reason := not_asked(pod)):
            if (kind := kind_of(planner, pod)) not in known:
                known[kind] = planner.judge(pod, "It").reason
            reason = known[kind]
        created = moment(pod.metadata.creation_timestamp)
        waited = (
            max(0, int((snapshot.at - created).total_seconds()))
            if created and snapshot.at
            else None
        )
        yield WaitingView(
            owner=pod.full_name,
            namespace=pod.namespace,
            seconds=waited,
            reason=reason or why_unbound(pod),
        )


def _is_unplaced(pod: Pod) -> bool:
    if pod.spec.node_name or pod.finished or pod.metadata.deletion_timestamp:
        return False
    return bool(any_gpu_limit(pod)) or kai.asks_for_share(pod)


def held_booking(snapshot: Snapshot, pod: Pod) -> Booking | None:
    booking = snapshot.cluster.bookings.get(key_of(pod))
    return booking if booking and booking.waiting else None


def kind_of(planner: Planner, pod: Pod) -> Hashable:
    """A key that is equal for pods that would wait for the same reason."""
    spec = pod.spec
    try:
        request: Hashable = planner.request(pod)
    except (InvalidRequest, UnreadableQuota) as error:
        request = str(error)
    limits = [sorted(each.resources.limits) for each, _ in pod.containers()]
    chooses = (spec.node_name, spec.node_selector, spec.affinity.node_affinity.required)
    return request, pod.namespace, json.encode((chooses, spec.tolerations, limits))


def not_asked(pod: Pod) -> str | None:
    """Why gpuslice has no say yet, or none at all, about a pod that is in the cluster."""
    if pod.metadata.deletion_timestamp:
        return "It is being deleted, and is not placed any more."
    if pod.spec.scheduling_gates:
        return "It has scheduling gates, and is not tried until they are removed."
    if takes_slots(pod):
        return None
    scheduler = pod.spec.scheduler_name or "default-scheduler"
    said = f", which says: {pod.scheduler_message}" if pod.scheduler_message else "."
    return f"It did not come to gpuslice, and waits for {scheduler}{said}"


def why_unbound(pod: Pod) -> str:
    if pod.scheduler_message:
        return f"A card has room for it now. When last tried: {pod.scheduler_message}"
    return (
        f"A card has room for it, and the scheduler {pod.spec.scheduler_name} has not tried it "
        "yet. If that lasts, check that the scheduler runs."
    )


def why_held(planner: Planner, pod: Pod, booking: Booking) -> str:
    lead = f"The agent on {booking.node} holds it until its cards have room."
    if planner.ledger.node(booking.node) is None:
        return lead
    node, uuids = planner.ledger.state(booking.node), {grant.uuid for grant in booking.grants}
    tied = tuple(replace(s, queued=NO_LOAD, awaited=()) for s in node.cards if s.card.uuid in uuids)
    if len(tied) < len(uuids):
        return f"It waits for a card that is missing from {booking.node}."
    request = PodRequest(requests=container_requests(pod))
    return f"{lead} {explain('It', request, [replace(node, cards=tied)])}"


def _queued(snapshot: Snapshot, run: Run) -> WaitingView:
    (node,) = snapshot.cluster.nodes.values()
    indexes = [str(card.index) for card in node.cards if card.uuid in run.record.wanted]
    reason = f"It is in the queue for card {' or '.join(indexes)}."
    if not indexes:
        reason = "It waits for a card that is in use outside gpuslice, or out of order."
    if run.silent:
        reason += " It is stopped, and is passed over until it continues."
    return WaitingView(
        owner=run.record.owner, namespace=None, seconds=int(run.age_seconds), reason=reason
    )
