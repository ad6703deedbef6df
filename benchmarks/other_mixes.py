"""The default policy against best fit and first fit, on generated mixes.

Run: .venv/bin/python -m benchmarks.other_mixes [MIX...]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

from benchmarks.support import mixes
from benchmarks.support.verdicts import Verdicts
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named
from gpuslice.offline.replay import Replay

SEEDS = range(10)
NODES = 120
# Percent asked for, and whether pods leave.
CASES = ((130, False), (95, True), (115, True))


def allocated(mix: str, load: int, leaving: bool, policy: str, seed: int) -> float:
    """At the end if pods stay, and else on average over the second half."""
    nodes = mixes.cluster(mix, NODES, seed)
    replay = Replay(nodes, partial(Placer, policy=policy_named(policy)))
    result = replay.timed(mixes.trace(mix, nodes, seed, load, leaving))
    return fmean(y for _, y in result.curve[len(result.curve) // 2 :]) if leaving else result.peak


def main(names: list[str]) -> int:
    verdicts = Verdicts()
    with ProcessPoolExecutor() as pool:
        for mix in names or mixes.MIXES:
            for load, leaving in CASES:
                ours, best, first = (
                    fmean(pool.map(partial(allocated, mix, load, leaving, policy), SEEDS))
                    for policy in (DEFAULT_POLICY, "best-fit", "first-fit")
                )
                lead = ours - max(best, first)
                print(
                    f"{mix:<17} {'leaving' if leaving else 'staying'} {load:3}%: {ours:.2f}%, best "
                    f"fit {best:.2f}, first fit {first:.2f}, lead {lead:+.2f}; "
                    + verdicts.of(lead >= -0.2, "-0.2"),
                    flush=True,
                )
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) > 0)
