"""The pods and runs that wait for a card, each with its reason in a few sentences."""

from collections.abc import Iterator

from msgspec.structs import asdict

from gpuslice.cluster.queued import QueuedPod
from gpuslice.core.model.names import natural
from gpuslice.core.refusals.told import Place, Told, places_of
from gpuslice.kube.objects import moment
from gpuslice.local.state import Run
from gpuslice.views.overview.lineup import Lineup, held_booking
from gpuslice.views.overview.report import Turn, WaitingView
from gpuslice.views.overview.snapshot import Snapshot


def waiting_views(snapshot: Snapshot, lineup: Lineup | None) -> list[WaitingView]:
    """The lineup has been run."""
    views = list(_pod_views(snapshot, lineup)) if lineup else []
    views += [_queued(snapshot, run) for run in snapshot.queue]
    return sorted(
        views,
        key=lambda view: (-(view.seconds or 0), natural(view.owner) if view.namespace else ()),
    )


def _pod_views(snapshot: Snapshot, lineup: Lineup) -> Iterator[WaitingView]:
    for entry in lineup.entries.values():
        pod = entry.pod
        if isinstance(entry, QueuedPod):
            reason, turn = lineup.reason(entry), lineup.turn(entry)
        else:
            held = held_booking(snapshot.cluster, pod)
            places = places_of(held.node, held.grants) if held else ()
            reason, turn = Told(entry.reason, places), Turn(priority=pod.priority)
        waited = None
        if (created := moment(pod.metadata.creation_timestamp)) and snapshot.at:
            waited = max(0, int((snapshot.at - created).total_seconds()))
        yield WaitingView(
            owner=pod.full_name,
            namespace=pod.namespace,
            seconds=waited,
            reason=reason.text,
            places=list(reason.places),
            **asdict(turn),
        )


def _queued(snapshot: Snapshot, run: Run) -> WaitingView:
    (node,) = snapshot.cluster.nodes.values()
    indexes = [card.index for card in node.cards if card.uuid in run.record.wanted]
    reason = f"It is in the queue for card {' or '.join(map(str, indexes))}."
    if not indexes:
        reason = "It waits for a card that is in use outside gpuslice, or out of order."
    if run.silent:
        reason += " It is stopped, and is passed over until it continues."
    return WaitingView(
        owner=run.record.owner,
        namespace=None,
        seconds=int(run.age_seconds),
        reason=reason,
        places=[Place(node.name, index) for index in indexes],
    )
