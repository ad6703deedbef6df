"""Why a queued pod waits, in words: its place in the queue, whom it waits for, and what is kept."""

from collections.abc import Sequence

from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.queueing.cycle import Cycle
from gpuslice.core.queueing.waiters import Promise

_MOST_NAMED = 3


def why_no_room(subject: str, queued: QueuedPod, cycle: Cycle, placer: Placer) -> str:
    """Sentences on what the pod lacks, or on the room that is kept for it."""
    ledger = queued.surroundings.ledger
    if promise := cycle.promises.get(queued.key):
        return about_promise(subject, promise, ledger)
    try:
        request = queued.under_quotas()
    except UnreadableQuota as error:
        return f"{subject} waits because {error}"
    names, skipped = queued.candidates()
    sentences = [placer.explain(subject, request, names, skipped)]
    kept = [each for each in cycle.promises.values() if each.placement.node in names]
    if kept:
        owners = listed([each.waiter.booking.owner for each in kept])
        nodes = listed(list(dict.fromkeys(each.placement.node for each in kept)))
        sentences.append(f"Room on {nodes} is kept for {owners}.")
    return " ".join(sentences)


def about_place(queued: QueuedPod, cycle: Cycle) -> str:
    return f"It is number {cycle.queue.position(queued)} of {len(cycle.queue)} in the queue."


def about_promise(subject: str, promise: Promise, ledger: Ledger) -> str:
    lead = (
        f"{subject} has room {'held' if promise.is_hold else 'kept'} on {where(promise.placement)}"
    )
    evicted = owners_of(promise.victims, ledger)
    others = owners_of([key for key in promise.awaited if key not in promise.victims], ledger)
    steps = [f"evicts {listed(evicted)}"] if evicted else []
    steps += [f"waits for {listed(others)} to end"] if others else []
    return f"{lead}, and {' and '.join(steps) or 'starts once that is free'}."


def owners_of(keys: Sequence[str], ledger: Ledger) -> list[str]:
    """The pods that still have these bookings."""
    return [booking.owner for key in keys if (booking := ledger.booking(key))]


def where(placement: Placement) -> str:
    indexes = list(dict.fromkeys(str(grant.index) for grant in placement.grants))
    cards = f", card{'s' * (len(indexes) > 1)} {', '.join(indexes)}" if indexes else ""
    return placement.node + cards


def listed(names: Sequence[str]) -> str:
    """Such as "a, b, c and 2 more"."""
    named = list(names[:_MOST_NAMED])
    named += [f"{len(names) - len(named)} more"] if len(names) > len(named) else []
    return " and ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
