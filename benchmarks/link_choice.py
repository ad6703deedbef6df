"""How long placing a multi-card request on one node of 16 cards takes, against brute force."""

import random
import time
from collections.abc import Callable
from functools import partial
from itertools import combinations
from statistics import median

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.requests import Numa, PodRequest, Request
from gpuslice.core.placing.links import strength
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named

CARDS = 16
_ROUNDS = 51


def _bridged(a: int, b: int) -> str:
    """NVLink pairs, two to a PCIe switch, on two sockets."""
    return next(
        link
        for span, link in ((2, "NV4"), (4, "PXB"), (8, "NODE"), (16, "SYS"))
        if a // span == b // span
    )


def _jumbled(a: int, b: int) -> str:
    return random.Random(CARDS * min(a, b) + max(a, b)).choice(["NV1", "NV2", "PIX", "PHB", "SYS"])


MACHINES: dict[str, Callable[[int, int], str]] = {
    "NVSwitch": lambda *_: "NV6",
    "bridged pairs": _bridged,
    "random": _jumbled,
}


def _microseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - start)


def _best_by_brute_force(scores: list[list[int]], size: int) -> int:
    sets = combinations(range(CARDS), size)
    return max(sum(scores[a][b] for a, b in combinations(each, 2)) for each in sets)


def main() -> None:
    policy = policy_named(DEFAULT_POLICY)
    for name, link in MACHINES.items():
        rows = [["X" if a == b else link(a, b) for b in range(CARDS)] for a in range(CARDS)]
        scores = [list(map(strength, row)) for row in rows]
        cards = (
            Card(
                index=at,
                uuid=str(at),
                model="V100",
                total_mib=32768,
                numa=at // 8,
                links=" ".join(row),
            )
            for at, row in enumerate(rows)
        )
        nodes = Ledger([Node("a", tuple(cards))]).states()
        for numa in (Numa.PREFER, Numa.NONE):
            times, firsts = {}, []
            for size in range(2, CARDS + 1):
                pod = PodRequest(requests=(Request(container="c", cards=size),), numa=numa)
                first, *rest = (
                    _microseconds(partial(place, nodes, pod, policy)) for _ in range(_ROUNDS)
                )
                times[size] = median(rest)
                firsts.append(first)
                found = place(nodes, pod, policy)
                assert found is not None
                if numa is Numa.NONE:
                    got = sum(scores[a.index][b.index] for a, b in combinations(found.grants, 2))
                    assert got == _best_by_brute_force(scores, size), (name, size)
            worst = max(times, key=times.__getitem__)
            brute = _microseconds(partial(_best_by_brute_force, scores, 8))
            print(
                f"{name:14} numa {numa.value:6}  8 cards {times[8]:4.0f} µs "
                f"({times[8] / brute:.3f} of brute force), "
                f"slowest {times[worst]:4.0f} µs for {worst}, "
                f"slowest first call {max(firsts) / 1000:.1f} ms"
            )


if __name__ == "__main__":
    main()
