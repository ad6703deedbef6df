"""Why a pod waits, or what it got. The field names are public."""

import enum
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.state import key_of
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.placing.policies import Policy
from gpuslice.core.refusals.wording import about_closed_nodes, wish
from gpuslice.dialects.pods import pod_request
from gpuslice.dialects.switches import Switches
from gpuslice.kube.objects import Pod
from gpuslice.offline.manifests import PodTemplate
from gpuslice.offline.plan import Outcome, Planner
from gpuslice.views.overview.cards import card_views
from gpuslice.views.overview.changes import Trial
from gpuslice.views.overview.remedies import Remedies, where
from gpuslice.views.overview.report import CardView, TenantState
from gpuslice.views.overview.snapshot import Snapshot
from gpuslice.views.overview.waiting import held_booking, kind_of, not_asked, why_held, why_unbound


class Status(enum.StrEnum):
    PLACED = "placed"  # it is on a node, or from a manifest it would be
    WAITING = "waiting"
    INVALID = "invalid"
    FINISHED = "finished"


class Obstacle(Struct, frozen=True):
    count: int
    of: str  # "card", "node" or "quota"
    reason: str  # completes "3 cards ..."


class Explanation(Struct, kw_only=True):
    namespace: str
    name: str
    status: Status
    node: str | None = None
    wants: str | None = None
    summary: str
    obstacles: list[Obstacle] = []
    nearest_miss: str | None = None
    changes: list[str] = []  # any one of them makes it fit
    fits_when_idle: bool | None = None
    cards: list[CardView] = []  # those that it has, with its own containers alone


def explain_pod(snapshot: Snapshot, pod: Pod, policy: Policy, patience_seconds: int) -> Explanation:
    """Explains a pod that is in the cluster."""
    if pod.finished:
        return _finished(pod)
    if pod.spec.node_name and not held_booking(snapshot, pod):
        return _bound(snapshot, pod, patience_seconds)
    planner = Planner(snapshot.cluster, policy, Switches(), snapshot.silent)
    if booking := held_booking(snapshot, pod):
        return _told(pod, Status.WAITING, why_held(planner, pod, booking))
    if reason := not_asked(pod):
        return _told(pod, Status.WAITING, reason)
    outcome = planner.judge(pod, "It")
    if outcome.status == "placed":
        return _told(pod, Status.WAITING, why_unbound(pod))
    return _refused(snapshot, planner, outcome, pod)


def explain_unseen(pod: Pod, why_unseen: str) -> Explanation:
    """Explains a pod from its own fields alone, for a user who may not see the cluster."""
    if pod.finished:
        return _finished(pod)
    if pod.spec.node_name:
        return _told(pod, Status.PLACED, f"It is on {pod.spec.node_name}. {why_unseen}")
    said = pod.scheduler_message
    reason = f"The scheduler says: {said}" if said else "The scheduler has not tried it yet."
    return _told(pod, Status.WAITING, f"{not_asked(pod) or reason} {why_unseen}")


def explain_manifests(
    snapshot: Snapshot, templates: Iterable[PodTemplate], policy: Policy, switches: Switches
) -> Iterator[Explanation]:
    """Explains a manifest's pods. Each takes its place before the next is tried, as in a plan."""
    planner = Planner(snapshot.cluster, policy, switches, snapshot.silent)
    refused: dict[Hashable, Explanation] = {}
    for number, pod in enumerate(planner.pods(templates)):
        if alike := refused.get(kind := kind_of(planner, pod)):
            yield replace(alike, name=pod.name)
            continue
        outcome = planner.add(pod, f"planned {number}", "It")
        if outcome.node is None:
            yield refused.setdefault(
                kind, _refused(snapshot, planner, outcome, switches.stamped(pod))
            )
        else:
            refused.clear()
            summary = f"It would go to {where(Placement(outcome.node, outcome.grants))}."
            yield replace(_told(switches.stamped(pod), Status.PLACED, summary), node=outcome.node)


def _told(pod: Pod, status: Status, summary: str) -> Explanation:
    wants = None
    with suppress(InvalidRequest):
        wants = wish(pod_request(pod))
    return Explanation(
        namespace=pod.namespace,
        name=pod.name,
        status=status,
        node=pod.spec.node_name or None,
        wants=wants,
        summary=summary,
    )


def _finished(pod: Pod) -> Explanation:
    why = " ".join(
        filter(None, [pod.status.reason and f"{pod.status.reason}:", pod.status.message])
    )
    summary = f"It has {pod.status.phase.lower()}, and holds no card. {why.removesuffix(':')}"
    return _told(pod, Status.FINISHED, summary.strip())


def _bound(snapshot: Snapshot, pod: Pod, patience_seconds: int) -> Explanation:
    node, key = pod.spec.node_name, key_of(pod)
    cards = [
        replace(card, tenants=own)
        for card in card_views(snapshot, patience_seconds, only_on=node)
        if (
            own := [
                t
                for t in card.tenants
                if t.owner == pod.full_name and t.state is not TenantState.LINGERING
            ]
        )
    ]
    booking, held = snapshot.cluster.bookings.get(key), snapshot.cluster.holdings.get(key)
    summary = f"It is on {node}" + (
        ", and has not started." if pod.status.phase == "Pending" and not pod.started else "."
    )
    if held is not None:
        summary += f" {held.system} placed it, so it is not measured."
    if held is not None and held.doubt:
        summary += f" Not all its cards are known: {held.doubt}."
    elif not cards and (
        takes_slots(pod) or (booking and (booking.grants or booking.cards_unknown))
    ):
        summary += " Its cards are not known; `gpuslice audit` says why."
    return replace(_told(pod, Status.PLACED, summary), cards=cards)


def _refused(snapshot: Snapshot, planner: Planner, outcome: Outcome, pod: Pod) -> Explanation:
    reason = outcome.reason or ""
    if outcome.status == "invalid":
        return _told(pod, Status.INVALID, reason.removeprefix("It: "))
    told = replace(_told(pod, Status.WAITING, reason), node=None)
    if not outcome.lacks_room:
        return told
    request = planner.request(pod)
    names, skipped = planner.candidates(pod)
    found = planner.placer.diagnose(request, names)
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
    remedies = Remedies(planner, snapshot.cluster, Trial(pod, request))
    return replace(
        told,
        obstacles=obstacles,
        nearest_miss=" ".join([*found.nearest, *about_closed_nodes(request, closed)]) or None,
        changes=remedies.find(),
        fits_when_idle=remedies.fits_when_idle(),
    )
