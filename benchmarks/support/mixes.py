"""Generated clusters and pods that have nothing of the openb trace: sizes in MiB, mixed cards."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.requests import CardFilter, PodRequest, Request
from gpuslice.offline.traces import TracePod


@dataclass(frozen=True)
class Build:
    model: str
    usable_mib: int
    cards: int
    cpus: int
    host_gib: int


MIXED = (
    Build("T4", 14931, 4, 32, 128),
    Build("A10", 22563, 4, 48, 192),
    Build("A10", 22563, 1, 8, 32),
    Build("L40S", 45459, 4, 64, 512),
    Build("A100", 40330, 8, 96, 1152),
    Build("H100", 81000, 8, 192, 2048),
)
# A whole card books more MiB the larger it is, so the share booked compares policies only here.
ONE_SIZE = tuple(
    Build("A100", 40330, *rest)
    for rest in ((2, 16, 128), (4, 64, 512), (8, 96, 1152), (8, 192, 2048))
)

Draw = Callable[[random.Random, int], tuple[Request, tuple[str, ...]]]


def _share(
    mib: float, *models: str, cards: int = 1, compute: int = 0
) -> tuple[Request, tuple[str, ...]]:
    return Request(container="c", cards=cards, memory_mib=int(mib), compute=compute), models


def _training(chance: random.Random, _: int) -> tuple[Request, tuple[str, ...]]:
    if chance.random() < 0.4:
        return Request(container="c", cards=chance.choice((1, 1, 1, 2, 2, 4, 8))), ()
    return _share(chance.randrange(2000, 30000))


MIXES: dict[str, tuple[tuple[Build, ...], Draw]] = {
    "round sizes": (MIXED, lambda c, _: _share(1024 * c.choice((1, 2, 4, 4, 8, 8, 16, 24, 40)))),
    "any size": (MIXED, lambda c, _: _share(min(70000, max(600, c.lognormvariate(8.9, 0.9))))),
    "large models": (MIXED, lambda c, _: _share(1000 * c.choice((10, 14, 18, 26, 35, 48, 66)))),
    "with compute": (
        MIXED,
        lambda c, _: _share(
            1024 * c.choice((2, 4, 6, 8, 12, 16, 24)), compute=c.choice((0, 10, 20, 30, 50, 70))
        ),
    ),
    "changing mix": (
        MIXED,
        lambda c, n: _share(1000 * c.choice((13, 20, 30) if n // 700 % 2 else (3, 5, 7))),
    ),
    "whole cards too": (ONE_SIZE, _training),
    # These two had no part in setting the policy's weights.
    "named models": (
        MIXED,
        lambda c, _: _share(
            c.choice((2500, 6000, 9000, 13500)),
            *c.choice(((), (), (), ("A100", "H100"), ("T4", "A10"), ("L40S",))),
        ),
    ),
    "shares of several": (
        MIXED,
        lambda c, _: _share(c.choice((3500, 7000, 12000, 21000)), cards=c.choice((1, 1, 1, 2, 4))),
    ),
}


def cluster(mix: str, size: int, seed: int) -> list[Node]:
    nodes = []
    for at, build in enumerate(random.Random(seed).choices(MIXES[mix][0], k=size)):
        cards = tuple(
            Card(index=index, uuid=f"{at}/{index}", model=build.model, total_mib=build.usable_mib)
            for index in range(build.cards)
        )
        nodes.append(Node(f"n{at}", cards, 1000 * build.cpus, 1024 * build.host_gib))
    return nodes


def trace(mix: str, nodes: list[Node], seed: int, load: float, leaving: bool) -> list[TracePod]:
    """A pod a second. If they stay, they ask for `load` percent in all. If they leave, they ask
    for four clusters' worth, and live so long that `load` percent is asked for at a time."""
    chance, draw = random.Random(seed), MIXES[mix][1]
    sizes = [card.total_mib or 0 for node in nodes for card in node.cards]
    typical, clusters = sum(sizes) / len(sizes), 4 if leaving else load / 100
    pods: list[PodRequest] = []
    wanted = clusters * sum(sizes)
    while wanted > 0:
        request, models = draw(chance, len(pods))
        mib = request.cards * (request.memory_mib or typical)
        cpu = 500 + 1000 * int(mib / typical * chance.choice((2, 4, 8, 16)))
        accepted = CardFilter(models=models)
        pods.append(
            PodRequest(requests=(request,), filter=accepted, cpu_milli=cpu, host_memory_mib=4 * cpu)
        )
        wanted -= mib
    life, end = len(pods) / clusters * load / 100, len(pods)
    ends = (at + 1 + int(chance.expovariate(1 / life)) for at in range(end))
    return [
        TracePod(pod, at, gone if leaving and gone < end else None)
        for at, (pod, gone) in enumerate(zip(pods, ends, strict=True))
    ]
