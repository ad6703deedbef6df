"""Promises as they are noted on pods, so that a new leader and every view know of them."""

from collections.abc import Iterable

from gpuslice.cluster.queued import QueuedPod
from gpuslice.core.placing.one_node import Placement, regrant
from gpuslice.core.queueing.cycle import Cycle
from gpuslice.core.queueing.waiters import Promise
from gpuslice.files import stored
from gpuslice.kube.annotations import KEPT_ROOM, KeptRoom


def note_of(promise: Promise) -> str:
    kept = KeptRoom(
        uid=promise.waiter.key,
        node=promise.placement.node,
        grants=promise.placement.grants,
        awaited=promise.awaited,
        victims=promise.victims,
        hold=promise.is_hold,
        since=int(promise.since),
    )
    return stored.encode(kept)


def keep_noted(cycle: Cycle, waiting: Iterable[QueuedPod]) -> list[Promise]:
    """Keeps the room that is noted on these pods, and so queues them."""
    kept = []
    noted = [each for each in waiting if KEPT_ROOM in each.pod.metadata.annotations]
    for queued in sorted(noted, key=lambda each: (-each.priority, each.arrival)):
        if (promise := _noted_promise(queued)) is None:
            continue
        # A note may outlast its promise for a moment, while another pod has the room.
        node, ledger = promise.placement.node, queued.surroundings.ledger
        here, trial = ledger.bookings_on(node), ledger.trial(node)
        trial.remove(key for key, each in here.items() if not each.standing.promised)
        if regrant(trial.state(), queued.request, promise.placement.grants) is not None:
            kept.append(cycle.keep(promise))
    return kept


def _noted_promise(queued: QueuedPod) -> Promise | None:
    """The promise on a pod, if it still makes sense. Nobody is ever evicted on its word."""
    try:
        kept = stored.decode(queued.pod.metadata.annotations.get(KEPT_ROOM, ""), KeptRoom, "")
    except stored.UnreadableRecord:
        return None
    ledger = queued.surroundings.ledger
    if kept.uid != queued.key or kept.node not in ledger.names():
        return None
    left = [booking for key in kept.victims if (booking := ledger.booking(key))]
    if any(booking.standing.leaves_at is None for booking in left):
        return None  # the last leader did not get as far as evicting them
    grants = regrant(ledger.state(kept.node).emptied(), queued.request, kept.grants)
    if grants is None:
        return None
    placement = Placement(kept.node, grants)
    return Promise(queued, placement, kept.awaited, kept.since, kept.victims, kept.hold)
