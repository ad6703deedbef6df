"""Preemption on one node. The real placement, on a trial copy, has the last word."""

from collections import Counter
from collections.abc import Iterable, Sequence

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Amounts, Booking
from gpuslice.core.ledger.totals import Trial
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.one_node import Placement, place, regrant
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.preemption.cover import Cover
from gpuslice.core.preemption.rights import Unit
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
    is_best = True
    for key in keys:
        trial.restore([key])
        # Mostly the same place still serves, which is much quicker to check than to find.
        is_plain = not (request.cpu_wishes or trial.shortfalls(others))
        if is_plain and regrant(trial.state(), request, found.grants) == found.grants:
            is_best = False
        elif still := place_in(trial, request, others):
            found, is_best = still, True
        else:
            trial.remove([key])
    return found if is_best else place_in(trial, request, others) or found


def preempt_on(ledger: Ledger, node: str, pod: Preemptor, budgets: Budgets) -> Preemption | None:
    """The cheapest way found to make room, in which no victim could be spared."""
    candidates, leaving, promised = [], [], []
    for key, booking in ledger.bookings_on(node).items():
        standing = booking.standing
        if standing.promised:
            promised += [key] if _may_take(pod, booking) else []
        elif not pod.evicts or pod.needs(booking):
            continue
        elif is_worth_waiting_for(standing, pod):
            leaving.append(key)
        elif standing.leaves_at is None and _may_take(pod, booking):
            candidates.append(_victim(key, booking, budgets))
    while found := _cheapest(ledger, node, pod, budgets, candidates, leaving, promised):
        if not (barred := _barred(ledger, pod, found.victims)):
            break
        candidates = [each for each in candidates if each.booking not in barred]
    return found


def _may_take(pod: Preemptor, booking: Booking) -> bool:
    return not (pod.gang and pod.gang == booking.standing.gang) and pod.rights.may_take(booking)


def _victim(key: str, booking: Booking, budgets: Budgets) -> Victim:
    standing = booking.standing
    return Victim(key, booking, standing.priority, standing.started, budgets.covering(booking))


def _broken_gangs(ledger: Ledger, victims: Iterable[Booking]) -> list[str]:
    """Those that would be left with fewer members than they need."""
    lost = Counter(each.standing.gang for each in victims if each.standing.gang)
    return [
        gang
        for gang, count in lost.items()
        for members in [ledger.members.of(gang)]
        if len(members) - count < ledger.members.minimum(next(iter(members.values())).standing)
    ]


def _barred(ledger: Ledger, pod: Preemptor, keys: Sequence[str]) -> Unit | None:
    """Victims that must stay: a gang with a member out of reach, or more than a team can lose."""
    victims = [each for key in keys if (each := ledger.booking(key))]
    gangs = {
        gang: list(ledger.members.of(gang).values()) for gang in _broken_gangs(ledger, victims)
    }
    for members in gangs.values():
        if not all(
            pod.rights.may_take(each, with_gang=True) and not pod.needs(each) for each in members
        ):
            return members
    lone = ([each] for each in victims if each.standing.gang not in gangs)
    return pod.rights.too_many([*gangs.values(), *lone])


def _cheapest(
    ledger: Ledger,
    node: str,
    pod: Preemptor,
    budgets: Budgets,
    candidates: list[Victim],
    leaving: Sequence[str],
    promised: Sequence[str],
) -> Preemption | None:
    def without(victims: Sequence[Victim]) -> Preemption | None:
        trial = ledger.trial(node)
        keys = [*(victim.key for victim in victims), *leaving, *promised]
        trial.remove(keys)
        if (placement := spare(trial, keys, pod.request, pod.others)) is None:
            return None
        evicted = [victim for victim in victims if victim.key in trial.removed]
        if gangs := _broken_gangs(ledger, (victim.booking for victim in evicted)):
            # The rest of those gangs go too, which may make room enough to spare others.
            doomed = {key: e for gang in gangs for key, e in ledger.members.of(gang).items()}
            trial.remove(
                [k for k, e in doomed.items() if e.node == node and k not in trial.removed]
            )
            keys = [key for key in keys if key in trial.removed and key not in doomed]
            placement = spare(trial, keys, pod.request, pod.others) or placement
            evicted = [e for e in evicted if e.key in trial.removed and e.key not in doomed]
            evicted += [_victim(key, booking, budgets) for key, booking in doomed.items()]
        return Preemption(
            placement,
            tuple(victim.key for victim in evicted),
            tuple(key for key in leaving if key in trial.removed),
            tuple(key for key in promised if key in trial.removed),
            cost_of(evicted, budgets.allowed),
        )

    def gang_size(each: Victim) -> int:
        return ledger.members.minimum(each.booking.standing)

    has_gangs = any(gang_size(each) > 1 for each in candidates)
    if not (candidates or leaving or promised):
        return None
    covered = None
    if candidates and len(pod.request.requests) <= 1:
        trial = ledger.trial(node)
        trial.remove([*leaving, *promised])
        cover = Cover(candidates, budgets.allowed)
        victims = cover.cheapest(trial.state(), pod.request, trial.shortfalls(pod.others))
        covered = None if victims is None else without(sorted(victims, key=most_important_first))
        if covered and not (covered.cost.budgets_broken or has_gangs):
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
    if found and has_gangs:  # either the largest gangs are spared, or they go and spare the rest
        ways.append(without(sorted(candidates, key=lambda each: -gang_size(each))))
        ways.append(without(sorted(candidates, key=gang_size)))
    return min(filter(None, ways), key=lambda each: each.rank, default=None)


def _size(victim: Victim) -> tuple[int, int]:
    booking = victim.booking
    return sum(grant.memory_mib or 0 for grant in booking.grants), booking.cpu_milli
