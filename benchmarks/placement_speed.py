"""The time of a placement at 5,000 nodes, beside best fit by a look at every node.

Run: .venv/bin/python -m benchmarks.placement_speed
"""

import gc
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from statistics import fmean, quantiles
from time import perf_counter

from msgspec.structs import replace

from benchmarks.support import mixes, openb
from benchmarks.support.verdicts import Verdicts
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import DEFAULT_POLICY, BestFit, policy_named
from gpuslice.offline.replay import Replay

NODES = 5000
_PODS_PER_SCAN = 8000


class Timed:
    """Learning, bringing the index up to date and choosing, for each pod that gets a place."""

    def __init__(self, ledger: Ledger, seconds: list[float], scans: list[float]) -> None:
        self._ledger, self._seconds, self._scans = ledger, seconds, scans
        self._placer = Placer(ledger, policy_named(DEFAULT_POLICY))
        self._placer.catch_up()
        gc.freeze()  # as the scheduler does once it has its lists

    def learn(self, pod: PodRequest) -> None:
        pass

    def place(self, pod: PodRequest) -> Placement | None:
        start = perf_counter()
        self._placer.learn(pod)
        found = self._placer.place(pod)
        if found is not None:
            self._seconds.append(perf_counter() - start)
            if len(self._seconds) % _PODS_PER_SCAN == 1:
                start = perf_counter()
                place(self._ledger.states(), pod, BestFit())
                self._scans.append(perf_counter() - start)
        return found


def trace_filling(chooser: Callable[[Ledger], Timed]) -> None:
    copies = zip(range(NODES), cycle(openb.nodes()))
    nodes = [replace(node, name=f"n{at}") for at, node in copies]
    Replay(nodes, chooser).fill(openb.pods("default"), seed=0)


def pods_leaving(mix: str, chooser: Callable[[Ledger], Timed]) -> None:
    """The start of the mix's trace, on nodes whose cards are on two NUMA nodes."""
    nodes = [
        replace(
            node, cards=tuple(replace(c, numa=2 * c.index // len(node.cards)) for c in node.cards)
        )
        for node in mixes.cluster(mix, NODES, seed=0)
    ]
    pods = mixes.trace(mix, nodes, seed=0, load=90, leaving=True)
    end = len(pods) * 3 // 8
    early = [
        replace(p, deleted=p.deleted if (p.deleted or end) < end else None) for p in pods[:end]
    ]
    Replay(nodes, chooser).timed(early)


def measure(
    label: str, run: Callable[[Callable[[Ledger], Timed]], None], verdicts: Verdicts
) -> None:
    seconds: list[float] = []
    scans: list[float] = []
    run(lambda ledger: Timed(ledger, seconds, scans))
    mean, p99 = fmean(seconds), quantiles(seconds, n=100)[-1]
    print(
        f"{label}: {len(seconds)} placements; a scan takes {fmean(scans) * 1e3:.0f} ms\n"
        f"  mean {mean * 1e6:.0f} µs ({mean / fmean(scans):.4f}x); "
        f"{verdicts.of(mean <= 200e-6, '200 µs')}\n"
        f"  p99 {p99 * 1e6:.0f} µs; {verdicts.of(p99 <= 1e-3, '1000 µs')}\n"
        f"  worst {max(seconds) * 1e3:.0f} ms",
        flush=True,
    )


def main() -> int:
    verdicts = Verdicts()
    if openb.NODE_LIST.exists():
        measure("openb, filling", trace_filling, verdicts)
    else:
        print(openb.ABSENT)
    for mix in ("any size", "shares of several"):
        measure(f"{mix}, pods leaving", partial(pods_leaving, mix), verdicts)
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main() > 0)
