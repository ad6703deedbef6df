"""How long openb's GPU pods wait on a contended cluster, beside first-come and stock scheduling.

Run: .venv/bin/python -m benchmarks.queueing [LOAD...]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.support import openb
from benchmarks.support.verdicts import Verdicts
from gpuslice.core.defrag.moves import Aim
from gpuslice.core.defrag.rules import DefragRules
from gpuslice.core.placing.policies import DEFAULT_POLICY
from gpuslice.core.queueing.rules import Rules
from gpuslice.offline.arrivals import Arrival, drawn, queueable
from gpuslice.offline.moves.simulated import Moves
from gpuslice.offline.queue_figures import SEVERAL_CARDS, Figures, figures_of
from gpuslice.offline.queue_replay import FIRST_COME, STOCK, Contender, Outcome, run_queue
from gpuslice.offline.replay import Capacity
from gpuslice.offline.traces import nodes_from_list, read_trace

TRACE = openb.FOLDER / "openb_pod_list_default.csv"
LOADS, SEEDS, DAYS = (80, 90), range(10), 7
HIGH = 1
# G3 is the only build of eight cards in openb that has room for each of its pods.
NODES = nodes_from_list(
    "sn,cpu_milli,memory_mib,gpu,model\n"
    + "".join(f"n{n},128000,786432,8,G3\n" for n in range(16)),
    Path("nodes"),
)


def is_service(pod: Arrival) -> bool:
    return pod.priority == HIGH


OURS = Contender(name="gpuslice", policy=DEFAULT_POLICY)
EQUAL = replace(OURS, name="no priorities", heeds_priorities=False)
NO_HOLDS = replace(EQUAL, name="nor holds", rules=Rules(holds=None))

# openb's latency-sensitive pods, which have the high priority, stand for services' replicas.
MOVES = Moves(rules=DefragRules(aim=Aim.POD), may_move=is_service)
MOVING = replace(EQUAL, name="with moves", moves=MOVES)


def one_run(contender: Contender, load: int, seed: int) -> Outcome:
    trace = queueable(NODES, read_trace(TRACE, for_queue=True))
    return run_queue(NODES, drawn(trace, Capacity(NODES), load, DAYS, seed), contender, seed)


def runs(contender: Contender, load: int) -> list[Outcome]:
    with ProcessPoolExecutor() as pool:
        return list(pool.map(partial(one_run, contender, load), SEEDS))


def measure(contender: Contender, load: int) -> Figures:
    return figures_of(contender.name, runs(contender, load))


def with_moves(contender: Contender, load: int, without: Figures) -> str:
    figures = figures_of(contender.name, outcomes := runs(contender, load))
    large, before = (each.waits_by_size[SEVERAL_CARDS].mean_seconds for each in (figures, without))
    moves = sum(each.moves for each in outcomes) / len(outcomes)
    return (
        f"{described(figures)}\n  {'':<13} {moves:.0f} moves a run; several cards' mean "
        f"{large / before - 1:+.0%} against no moves"
    )


def described(figures: Figures) -> str:
    groups = {
        "high": figures.waits_by_priority[HIGH],
        "low": figures.waits_by_priority[0],
        **figures.waits_by_size,
    }
    waits = ", ".join(
        f"{name} {each.mean_seconds / 60:.1f} ({each.p95_seconds / 60:.1f})"
        for name, each in groups.items()
    )
    return (
        f"  {figures.scheduler:<13} {waits}\n"
        f"  {'':<13} {figures.allocated_percent:.2f}% allocated, {figures.lost_card_hours:.0f} "
        f"card-hours lost, {figures.waits.waiting_at_end:.1f} of {figures.waits.pods:.0f} pods "
        f"waiting at the end, longest wait {figures.waits.longest_seconds / 3600:.1f} h"
    )


def judge(ours: Figures, equal: Figures, first: Figures, verdicts: Verdicts) -> None:
    high, high_before = (each.waits_by_priority[HIGH].p95_seconds for each in (ours, first))
    said = verdicts.of(high <= high_before / 10, "a tenth")
    print(f"    high priority's p95: {high:.0f} s against {high_before:.0f} s; {said}")
    large, before = (each.waits_by_size[SEVERAL_CARDS].mean_seconds for each in (equal, first))
    said = verdicts.of(large <= 0.7 * before, "-30%")
    print(f"    no priorities, several cards' mean: {large / before - 1:+.0%}; {said}")
    gained = equal.allocated_percent - first.allocated_percent
    said = verdicts.of(gained >= -1, "-1")
    print(f"    no priorities, allocation: {gained:+.2f} points; {said}")


def main(loads: list[int]) -> int:
    if not TRACE.exists():
        print(openb.ABSENT)
        return 0
    verdicts = Verdicts()
    for load in loads or LOADS:
        print(f"{load}% load; mean waits in minutes, with p95 in brackets")
        found = {}
        for contender in (OURS, EQUAL, NO_HOLDS, FIRST_COME, STOCK):
            found[contender.name] = measure(contender, load)
            print(described(found[contender.name]), flush=True)
        judge(found[OURS.name], found[EQUAL.name], found[FIRST_COME.name], verdicts)
        print(with_moves(MOVING, load, found[EQUAL.name]), flush=True)
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main([int(each) for each in sys.argv[1:]]) > 0)
