"""How much of the openb cluster each policy allocates, by the protocol of the FGD paper.

Run: .venv/bin/python -m benchmarks.packing [LIST...]
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

from benchmarks.support import openb
from benchmarks.support.fgd import Fgd
from benchmarks.support.verdicts import Verdicts
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named
from gpuslice.offline.replay import Replay, Result

SEEDS = range(10)
FGD, STOCK = "FGD", f"{DEFAULT_POLICY}, plain pods by stock"


def run(pod_list: str, way: str, seed: int) -> Result:
    pods = openb.pods(pod_list)
    if way == FGD:
        return Replay(openb.nodes(), partial(Fgd, trace=pods, seed=seed)).fill(pods, seed)
    placer = partial(Placer, policy=policy_named(way.partition(",")[0]))
    return Replay(openb.nodes(), placer, stock_places_plain_pods=way == STOCK).fill(pods, seed)


def main(pod_lists: list[str]) -> int:
    if not openb.NODE_LIST.exists():
        print(openb.ABSENT)
        return 0
    verdicts = Verdicts()
    with ProcessPoolExecutor() as pool:
        for pod_list in pod_lists or openb.PUBLISHED_FGD:
            published = openb.PUBLISHED_FGD[pod_list]
            print(f"{pod_list} (FGD as published: {published:.2f}%)")
            for way in (DEFAULT_POLICY, STOCK, FGD, "best-fit", "first-fit"):
                results = list(pool.map(partial(run, pod_list, way), SEEDS))
                allocated = [each.allocated for each in results]
                early = fmean(each.multi_card_refused_early for each in results)
                print(
                    f"  {way:<33} {fmean(allocated):.2f}% ({min(allocated):.2f} to "
                    f"{max(allocated):.2f}), {early:.1f} multi-card pods refused early",
                    flush=True,
                )
                if way == DEFAULT_POLICY:
                    least = 96.2 if pod_list == "default" else published + 0.5
                    said = [verdicts.of(fmean(allocated) >= least, f"{least:.2f}%")]
                    if pod_list == "default":
                        said.append(verdicts.of(early < 0.5, "under 0.5 refused"))
                    print(f"    {'; '.join(said)}")
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) > 0)
