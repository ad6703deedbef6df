"""How many MIG slices eight dynamic cards accept, against simpler ways of choosing a place.

Requests arrive at random and stay for a random time. One that finds no place is turned away.
"""

import heapq
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Protocol

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.mig import Profile, places
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named
from gpuslice.hardware.mig_models import profiles_of

CARDS, SLICES = 8, 7
LOAD = 0.9
PROFILES = profiles_of("A100", 40960)
_KINDS = [p for p in PROFILES if p.name in ("1g.5gb", "2g.10gb", "3g.20gb", "4g.20gb", "7g.40gb")]
# How often each of those is asked for.
MIXES = {"small": (50, 25, 15, 7, 3), "even": (20, 20, 20, 20, 20), "large": (10, 15, 30, 30, 15)}


@dataclass(frozen=True)
class Arrival:
    at: float
    until: float
    profile: Profile


class Packer(Protocol):
    def add(self, key: int, profile: Profile) -> bool: ...

    def remove(self, key: int) -> None: ...


def compute_slices(profile: Profile) -> int:
    return int(profile.name[0])


def arrivals(mix: Sequence[int], seed: int, count: int) -> list[Arrival]:
    """If all were accepted, they would hold `LOAD` of the compute slices on average."""
    chance = random.Random(seed)
    rate = LOAD * CARDS * SLICES / fmean(map(compute_slices, _KINDS), mix)
    found, now = [], 0.0
    for profile in chance.choices(_KINDS, mix, k=count):
        now += chance.expovariate(rate)
        found.append(Arrival(now, now + chance.expovariate(1), profile))
    return found


def accepted_percent(packer: Packer, requests: Sequence[Arrival]) -> float:
    leaving: list[tuple[float, int]] = []
    accepted = 0
    for key, each in enumerate(requests):
        while leaving and leaving[0][0] <= each.at:
            packer.remove(heapq.heappop(leaving)[1])
        if packer.add(key, each.profile):
            heapq.heappush(leaving, (each.until, key))
            accepted += compute_slices(each.profile)
    return 100 * accepted / sum(compute_slices(each.profile) for each in requests)


class Ours:
    """The scheduler's own ledger and placement."""

    def __init__(self) -> None:
        cards = (
            Card(index=at, uuid=str(at), model="A100", total_mib=40960, mig=True, profiles=PROFILES)
            for at in range(CARDS)
        )
        self._ledger = Ledger([Node("a", tuple(cards))])

    def add(self, key: int, profile: Profile) -> bool:
        pod = PodRequest(requests=(Request(container="c", mig=True, profile=profile.name),))
        if found := place(self._ledger.states(), pod, policy_named(DEFAULT_POLICY)):
            self._ledger.book(str(key), Booking(owner="p", node="a", grants=found.grants))
        return found is not None

    def remove(self, key: int) -> None:
        self._ledger.release(str(key))


class FirstFree:
    """The first card with a place, and its lowest or highest start."""

    def __init__(self, highest: bool) -> None:
        self._step = -1 if highest else 1
        self._taken = [0] * CARDS
        self._held: dict[int, tuple[int, int]] = {}

    def add(self, key: int, profile: Profile) -> bool:
        for card in range(CARDS):
            for spot in places(profile)[:: self._step]:
                if not spot.slices & self._taken[card]:
                    self._taken[card] |= spot.slices
                    self._held[key] = (card, spot.slices)
                    return True
        return False

    def remove(self, key: int) -> None:
        card, slices = self._held.pop(key)
        self._taken[card] &= ~slices


class Repacking:
    """Accepts whatever fits if every running instance could be moved for free."""

    def __init__(self) -> None:
        self._held: dict[int, Profile] = {}

    def add(self, key: int, profile: Profile) -> bool:
        wanted = [*self._held.values(), profile]
        if fits := _fit(tuple(map(wanted.count, _KINDS)), CARDS):
            self._held[key] = profile
        return fits

    def remove(self, key: int) -> None:
        del self._held[key]


@cache
def _fillings(taken: int = 0) -> frozenset[tuple[int, ...]]:
    """Every way to fill a card until nothing more fits, as counts of each kind."""
    found = {
        tuple(count + (at == kind) for at, count in enumerate(rest))
        for kind, profile in enumerate(_KINDS)
        for spot in places(profile)
        if not spot.slices & taken
        for rest in _fillings(taken | spot.slices)
    }
    return frozenset(found or {(0,) * len(_KINDS)})


@cache
def _fit(counts: tuple[int, ...], cards: int) -> bool:
    if not any(counts):
        return True
    if (
        sum(n * compute_slices(kind) for n, kind in zip(counts, _KINDS, strict=True))
        > cards * SLICES
    ):
        return False
    largest = max(at for at, count in enumerate(counts) if count)
    return any(
        _fit(tuple(max(0, n - less) for n, less in zip(counts, filling, strict=True)), cards - 1)
        for filling in _fillings()
        if filling[largest]
    )


PACKERS: dict[str, Callable[[], Packer]] = {
    "gpuslice": Ours,
    "lowest first": lambda: FirstFree(highest=False),
    "highest first": lambda: FirstFree(highest=True),
    "free repacking": Repacking,
}


def main(seeds: int = 10, count: int = 10_000) -> None:
    print(f"Percent of the requested slices accepted; mean of {seeds} seeds of {count} requests.")
    for name, mix in MIXES.items():
        runs = [arrivals(mix, seed, count) for seed in range(seeds)]
        results = {
            key: [accepted_percent(new(), run) for run in runs] for key, new in PACKERS.items()
        }
        print(f"{name} {mix}")
        for key, percents in results.items():
            line = f"  {key:15} {fmean(percents):5.1f}"
            if key != "gpuslice":
                leads = [a - b for a, b in zip(results["gpuslice"], percents, strict=True)]
                line += (
                    f"   gpuslice {fmean(leads):+.1f}, from {min(leads):+.1f} to {max(leads):+.1f}"
                )
            print(line)


if __name__ == "__main__":
    main()
