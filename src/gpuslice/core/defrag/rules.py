"""What the operator can choose about moves, and the pods that the scheduler makes room for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from gpuslice.core.defrag.moves import Aim
from gpuslice.core.model.requests import Role
from gpuslice.core.queueing.cycle import Cycle
from gpuslice.core.queueing.gangs import missing
from gpuslice.core.queueing.waiters import Waiter

_WAITED_SECONDS = 60
_MOST_WAITING = 8


@dataclass(frozen=True, kw_only=True)
class DefragRules:
    # What the scheduler moves pods for by itself. Waiting pods come first under any aim.
    aim: Aim | None = None
    interval_seconds: float = 300
    least_age_seconds: float = 1800
    most_moves: int = 10  # in one round
    ready_seconds: float = 600
    rest_seconds: float = 3600  # after a move has failed


def wants_a_place(waiter: Waiter) -> bool:
    """Whether it is a pod that waits for cards, and not a running pod's growth."""
    return any(each.role is not Role.GROWTH for each in waiter.request.requests)


def long_waiting(cycle: Cycle, now: float) -> Iterator[Waiter]:
    """The first of those that ask alike, unless others are being evicted for it already."""

    def is_due(waiter: Waiter) -> bool:
        promise = cycle.promises.get(waiter.key)
        has_waited = now - waiter.arrival >= _WAITED_SECONDS
        return has_waited and wants_a_place(waiter) and (promise is None or promise.is_hold)

    return islice(filter(is_due, cycle.queue.parked()), _MOST_WAITING)


def with_gang(cycle: Cycle, waiter: Waiter) -> Sequence[Waiter]:
    """The pods that must start together with it. None, if some of them do not exist yet."""
    if waiter.gang is None:
        return [waiter]
    members, needed = cycle.queue.members(waiter.gang.name), missing(cycle.room.ledger, waiter)
    if needed <= 1:
        return [waiter]
    return members[:needed] if len(members) >= needed else []
