"""Preemption on one node. The real placement, on a trial copy, has the last word."""

from collections.abc import Iterable, Sequence

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Amounts
from gpuslice.core.ledger.totals import Trial
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.preemption.cover import Cover
from gpuslice.core.preemption.victims import (
    Budgets,
    Preemption,
    Preemptor,
    Victim,
    breaking_budgets,
    cost_of,
    is_worth_waiting_for,
    most_important_first,
)


def place_in(trial: Trial, request: PodRequest, others: Amounts) -> Placement | None:
    return None if trial.shortfalls(others) else place([trial.state()], request, BestFit())


def spare(
    trial: Trial, keys: Iterable[str], request: PodRequest, others: Amounts
) -> Placement | None:
    """Restores removed bookings in this order, each if the pod still fits. Returns its place."""
    if (found := place_in(trial, request, others)) is None:
        return None
    for key in keys:
        trial.restore([key])
        if still := place_in(trial, request, others):
            found = still
        else:
            trial.remove([key])
    return found


def preempt_on(ledger: Ledger, node: str, pod: Preemptor, budgets: Budgets) -> Preemption | None:
    """The cheapest way found to make room, in which no victim could be spared."""
    candidates, leaving, promised = [], [], []
    for key, booking in ledger.bookings_on(node).items():
        standing = booking.standing
        is_lower = standing.evictable and standing.priority < pod.priority
        if standing.promised:
            promised += [key] if is_lower else []
        elif not pod.evicts or pod.needs(booking):
            continue
        elif is_worth_waiting_for(standing, pod):
            leaving.append(key)
        elif is_lower and standing.leaves_at is None:
            covering = budgets.covering(booking)
            candidates.append(Victim(key, booking, standing.priority, standing.started, covering))

    def without(victims: Sequence[Victim]) -> Preemption | None:
        trial = ledger.trial(node)
        keys = [*(victim.key for victim in victims), *leaving, *promised]
        trial.remove(keys)
        if (placement := spare(trial, keys, pod.request, pod.others)) is None:
            return None
        evicted = [victim for victim in victims if victim.key in trial.removed]
        return Preemption(
            placement,
            tuple(victim.key for victim in evicted),
            tuple(key for key in leaving if key in trial.removed),
            tuple(key for key in promised if key in trial.removed),
            cost_of(evicted, budgets.allowed),
        )

    if not (candidates or leaving or promised):
        return None
    covered = None
    if candidates and len(pod.request.requests) <= 1:
        trial = ledger.trial(node)
        trial.remove([*leaving, *promised])
        cover = Cover(candidates, budgets.allowed)
        victims = cover.cheapest(trial.state(), pod.request, trial.shortfalls(pod.others))
        covered = None if victims is None else without(sorted(victims, key=most_important_first))
        if covered and not covered.cost.budgets_broken:
            return covered

    # For several containers, or where more than amounts is in the way, spare pods as Kubernetes
    # does. Sparing the smallest first is tried too, since that often leaves fewer victims.
    breaking = breaking_budgets(candidates, budgets.allowed)

    def by_budget(each: Victim) -> tuple[bool, bool]:
        return all(budgets.allowed[name] > 0 for name in each.budgets), each.key not in breaking

    candidates.sort(key=lambda each: (by_budget(each), most_important_first(each)))
    ways = [covered, found := without(candidates)]
    if found and len(found.victims) > 1:
        candidates.sort(key=lambda each: (by_budget(each), -each.priority, _size(each)))
        ways.append(without(candidates))
    return min(filter(None, ways), key=lambda each: each.rank, default=None)


def _size(victim: Victim) -> tuple[int, int]:
    booking = victim.booking
    return sum(grant.memory_mib or 0 for grant in booking.grants), booking.cpu_milli
