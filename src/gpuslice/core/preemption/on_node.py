"""Preemption on one node. The real placement, on a trial copy, has the last word."""

from collections.abc import Iterable, Sequence

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Amounts, Booking
from gpuslice.core.ledger.totals import Trial
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.one_node import Placement, place, regrant
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.preemption.cover import Cover
from gpuslice.core.preemption.rights import Unit
from gpuslice.core.preemption.together import is_idle, sharers, units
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
        elif standing.shares and (others := sharers(ledger.members, booking).values()):
            if all(is_worth_waiting_for(each.standing, pod) for each in others):
                leaving.append(key)
            elif _may_take(pod, booking) and all(_may_go(pod, each) for each in others):
                candidates.append(_victim(ledger, key, booking, budgets))
        elif is_worth_waiting_for(standing, pod):
            leaving.append(key)
        elif standing.leaves_at is None and _may_take(pod, booking):
            candidates.append(_victim(ledger, key, booking, budgets))
    while found := _cheapest(ledger, node, pod, budgets, candidates, leaving, promised):
        if not (barred := _barred(ledger, pod, found, candidates)):
            break
        candidates = [each for each in candidates if each.booking not in barred]
    return found


def _may_take(pod: Preemptor, booking: Booking, with_others: bool = False) -> bool:
    standing = booking.standing
    if pod.gang and pod.gang == standing.gang:
        return False
    if pod.shares and not set(pod.shares).isdisjoint(standing.shares):
        return False  # it would end the claim that it is about to join
    return pod.rights.may_take(booking, with_others)


def _victim(ledger: Ledger, key: str, booking: Booking, budgets: Budgets) -> Victim:
    standing = booking.standing
    covering, idle = budgets.covering(booking), is_idle(ledger.members, booking)
    return Victim(key, booking, standing.priority, standing.started, covering, idle)


def _may_go(pod: Preemptor, booking: Booking) -> bool:
    """Whether a pod that has to go with a victim may."""
    if booking.standing.leaves_at is not None:
        return is_worth_waiting_for(booking.standing, pod)
    return not pod.needs(booking) and _may_take(pod, booking, with_others=True)


def _barred(
    ledger: Ledger, pod: Preemptor, found: Preemption, candidates: Iterable[Victim]
) -> Unit | None:
    """Victims that must stay: a unit with a pod out of reach, or more than a team can lose."""
    victims = {key: each for key in found.victims if (each := ledger.booking(key))}
    if found.leaving:  # one of those may have the cards of a claim that others still use
        victims |= {each.key: each.booking for each in candidates if each.key in found.leaving}
    together = units(ledger.members, victims)
    for unit in together:
        if not all(_may_go(pod, each) for each in unit.values()):
            return list(unit.values())
    lone = ([each] for key, each in victims.items() if not any(key in unit for unit in together))
    return pod.rights.too_many([*(list(unit.values()) for unit in together), *lone])


def _cheapest(
    ledger: Ledger,
    node: str,
    pod: Preemptor,
    budgets: Budgets,
    candidates: list[Victim],
    leaving: Sequence[str],
    promised: Sequence[str],
) -> Preemption | None:
    here = ledger.bookings_on(node)

    def without(victims: Sequence[Victim]) -> Preemption | None:
        trial = ledger.trial(node)
        keys = [*(victim.key for victim in victims), *leaving, *promised]
        trial.remove(keys)
        if (placement := spare(trial, keys, pod.request, pod.others)) is None:
            return None
        evicted = [victim for victim in victims if victim.key in trial.removed]
        awaited: dict[str, Booking] = {}
        if together := units(ledger.members, {victim.key: victim.booking for victim in evicted}):
            # The rest of those go too, which may make room enough to spare others.
            doomed = {key: each for unit in together for key, each in unit.items()}
            trial.remove(
                [k for k, e in doomed.items() if e.node == node and k not in trial.removed]
            )
            keys = [key for key in keys if key in trial.removed and key not in doomed]
            placement = spare(trial, keys, pod.request, pod.others) or placement
            awaited = {k: e for k, e in doomed.items() if e.standing.leaves_at is not None}
            evicted = [e for e in evicted if e.key in trial.removed and e.key not in doomed]
            evicted += [
                _victim(ledger, k, e, budgets) for k, e in doomed.items() if k not in awaited
            ]
        for key in leaving:
            if key in trial.removed:  # its cards pass to the next pod of its claim as it ends
                awaited |= {key: here[key], **sharers(ledger.members, here[key])}
        return Preemption(
            placement,
            tuple(victim.key for victim in evicted),
            tuple(awaited),
            tuple(key for key in promised if key in trial.removed),
            cost_of(evicted, budgets.allowed),
        )

    def unit_size(each: Victim) -> int:
        standing = each.booking.standing
        size = ledger.members.minimum(standing)
        return max(size, len(sharers(ledger.members, each.booking))) if standing.shares else size

    has_units = any(unit_size(each) > 1 for each in candidates)
    if not (candidates or leaving or promised):
        return None
    covered = None
    if candidates and len(pod.request.requests) <= 1:
        trial = ledger.trial(node)
        trial.remove([*leaving, *promised])
        cover = Cover(candidates, budgets.allowed)
        victims = cover.cheapest(trial.state(), pod.request, trial.shortfalls(pod.others))
        covered = None if victims is None else without(sorted(victims, key=most_important_first))
        if covered and not (covered.cost.budgets_broken or has_units):
            return covered

    # For several containers, or where more than amounts is in the way, spare pods as Kubernetes
    # does. Sparing the smallest first is tried too, since that often leaves fewer victims.
    breaking = breaking_budgets(candidates, budgets.allowed)

    def by_budget(each: Victim) -> tuple[bool, bool]:
        return all(budgets.allowed[name] > 0 for name in each.budgets), each.key not in breaking

    candidates.sort(key=lambda each: (by_budget(each), most_important_first(each)))
    ways = [covered, found := without(candidates)]
    if found and len(found.victims) > 1:
        candidates.sort(key=lambda each: (by_budget(each), -each.priority, _size(each), each.idle))
        ways.append(without(candidates))
    if found and has_units:  # either the largest units are spared, or they go and spare the rest
        ways.append(without(sorted(candidates, key=lambda each: -unit_size(each))))
        ways.append(without(sorted(candidates, key=unit_size)))
    return min(filter(None, ways), key=lambda each: each.rank, default=None)


def _size(victim: Victim) -> tuple[int, int]:
    booking = victim.booking
    return sum(grant.memory_mib or 0 for grant in booking.grants), booking.cpu_milli
