"""Four teams on the queueing benchmark's cluster: weights, guarantees and borrowing.

The pods are openb's. It has no teams, so who submits them, and when, is generated.

Run: .venv/bin/python -m benchmarks.teams
"""

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import TypeVar

from benchmarks.queueing import EQUAL, NODES, OURS, TRACE
from benchmarks.support import openb
from benchmarks.support.verdicts import Verdicts
from gpuslice.cluster.quotas import Quotas
from gpuslice.cluster.team_terms import GUARANTEE, WEIGHT
from gpuslice.kube.objects import Metadata, QuotaSpec, ResourceQuota
from gpuslice.offline.arrivals import DAY, Arrival, Arrivals, drawn, queueable
from gpuslice.offline.queue_figures import SEVERAL_CARDS, size_of
from gpuslice.offline.queue_replay import GRACE_SECONDS, Contender, Outcome, run_queue
from gpuslice.offline.replay import Capacity
from gpuslice.offline.traces import TracePod, read_trace

T = TypeVar("T")

SEEDS, DAYS = range(4), 7
WEIGHTS = {"a": 1, "b": 2, "c": 3, "d": 4}
EVEN, UNEVEN = (20, 20, 20, 20), (8, 16, 24, 42)  # percent of the cluster
CAPACITY = Capacity(NODES)
QUARTER = f"{CAPACITY.mib // 4}Mi"
_SHIFT = DAY / 2
_FULL_AFTER, _BURST_SECONDS, _BURST_DAYS = 18 * 3600, 2 * 3600, 1.5


@cache
def trace() -> list[TracePod]:
    return queueable(NODES, read_trace(TRACE, for_queue=True))


def pods_of(team: str, load: float, seed: int, days: float = DAYS) -> list[Arrival]:
    pods = drawn(trace(), CAPACITY, load, days, seed * 1000 + ord(team)).pods
    return [pod._replace(team=team) for pod in pods]


def run(
    contender: Contender,
    hard: Mapping[str, Mapping[str, str]],
    pods: Iterable[Arrival],
    days: float = DAYS,
) -> Outcome:
    quotas = Quotas()
    for team, values in hard.items():
        quotas.see(ResourceQuota(Metadata(name="gpus", namespace=team), QuotaSpec(dict(values))))
    arrivals = Arrivals(sorted(pods, key=lambda pod: pod.time), days * DAY)
    return run_queue(NODES, arrivals, replace(contender, quotas=quotas), drains=False)


def shares_by_weight(seed: int) -> dict[str, float]:
    """Each team asks for twice its part. Returns its card-hours over those that it is due."""
    parts = {team: weight / sum(WEIGHTS.values()) for team, weight in WEIGHTS.items()}
    pods = (pod for team in WEIGHTS for pod in pods_of(team, 200 * parts[team], seed))
    fates = run(EQUAL, {t: {WEIGHT: str(w)} for t, w in WEIGHTS.items()}, pods).fates
    used = {team: sum(f.card_seconds for f in fates if f.pod.team == team) for team in WEIGHTS}
    return {team: used[team] / sum(used.values()) / parts[team] for team in WEIGHTS}


def bursts(team: str, seed: int) -> Iterator[Arrival]:
    """Every two hours, pods that add up to the team's guarantee at most, for an hour at most."""
    chance = random.Random(seed)
    for time in range(_FULL_AFTER, int(_BURST_DAYS * DAY), _BURST_SECONDS):
        load = 0.0
        while (load := load + CAPACITY.load_of((pod := chance.choice(trace())).request)) <= 25:
            yield Arrival(time, pod.request, 3600, 0, team)


def waits_for_guarantee(seed: int) -> list[tuple[float, bool]]:
    """Three teams fill the cluster. Returns each wait of the fourth, and whether for many cards."""
    pods = [pod for team in "bcd" for pod in pods_of(team, 50, seed, _BURST_DAYS)]
    hard = {team: {GUARANTEE: QUARTER} for team in WEIGHTS}
    outcome = run(OURS, hard, [*pods, *bursts("a", seed)], _BURST_DAYS)
    return [
        (fate.waited if fate.card_seconds else DAY, size_of(fate.pod.request) == SEVERAL_CARDS)
        for fate in outcome.fates
        if fate.pod.team == "a"
    ]


def allocation(loads: Sequence[int], seed: int) -> tuple[float, float]:
    """With guarantees, and with the same quarters as limits.

    Each team works in half of the twelve-hour shifts, picked at random, for so much load in all.
    """
    chance, shifts, pods = random.Random(seed), range(int(DAYS * DAY / _SHIFT)), []
    for team, load in zip(WEIGHTS, loads, strict=True):
        working = chance.sample(shifts, len(shifts) // 2)
        pods += [pod for pod in pods_of(team, 2 * load, seed) if pod.time // _SHIFT in working]
    shared, fixed = (
        run(EQUAL, {team: {key: QUARTER} for team in WEIGHTS}, pods).allocated
        for key in (GUARANTEE, "limits.gpuslice.io/memory")
    )
    return shared, fixed


def for_each_seed(measure: Callable[[int], T]) -> list[T]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(measure, SEEDS))


def main() -> int:
    if not TRACE.exists():
        print(openb.ABSENT)
        return 0
    verdicts = Verdicts()
    runs = for_each_seed(shares_by_weight)
    means = ", ".join(f"{fmean(each[team] for each in runs):.3f}" for team in WEIGHTS)
    worst = max(abs(share - 1) for each in runs for share in each.values())
    said = verdicts.of(worst <= 0.05, "5%")
    print(f"card-hours over those due by weight: {means}; furthest in any run {worst:.1%}; {said}")

    waits = [wait for each in for_each_seed(waits_for_guarantee) for wait in each]
    bound = OURS.rules.least_runtime_seconds + GRACE_SECONDS
    late = [is_large for wait, is_large in waits if wait > bound]
    print(
        f"{len(waits) - len(late)} of {len(waits)} guaranteed pods start within {bound:.0f} s; "
        f"{sum(late)} of the others want several cards; the longest wait is "
        f"{max(waits)[0]:.0f} s; {verdicts.of(not late, 'all')}"
    )

    # Teams that each need less than their partition lose only time in it, and no card-hours.
    for loads in (EVEN, UNEVEN):
        shared, fixed = map(fmean, zip(*for_each_seed(partial(allocation, loads)), strict=True))
        said = f"; {verdicts.of(shared >= fixed + 10, '10 points more')}" if loads is UNEVEN else ""
        print(f"loads {loads}: {shared:.1f}% allocated, and {fixed:.1f}% in partitions{said}")
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main() > 0)
