"""How well cards are connected, and the best-connected sets among them."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations, starmap
from math import comb
from typing import TYPE_CHECKING

from gpuslice.core.model.cards import Card

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SELF, UNKNOWN = "X", "-"
# Ways over PCIe, as nvidia-smi names them, from the farthest. SOC is an old name for SYS.
PATHS = ("SYS", "NODE", "PHB", "PXB", "PIX")
LINK = re.compile(rf"NV[1-9][0-9]?|SOC|{'|'.join(PATHS)}|{SELF}|{UNKNOWN}")

_PATH_STEP = 10
_ONE_NVLINK = 100
_MOST_COMPARED = 16  # cards, of which every set is scored
_FEW_SETS = 70  # up to here, sorting them is quicker than importing numpy

Matrix = tuple[tuple[int, ...], ...]


def strength(link: str) -> int:
    """Ranks a link between two cards: one NVLink beats any way over PCIe, and more are better."""
    if not LINK.fullmatch(link) or link in (SELF, UNKNOWN):
        return 0
    if link.startswith("NV"):
        return _ONE_NVLINK * int(link[2:])
    return _PATH_STEP * (1 + PATHS.index(link.replace("SOC", "SYS")))


def connection(cards: Sequence[Card]) -> int:
    return sum(starmap(_between, combinations(map(_facts, cards), 2)))


def closeness(cards: Sequence[Card], by_numa: bool) -> Matrix | None:
    """A score for each pair of cards, or None if all are alike. A common NUMA node breaks ties."""
    return _closeness(tuple(map(_facts, cards)), by_numa)


_Facts = tuple[int, int | None, str]


def _facts(card: Card) -> _Facts:
    return card.index, card.numa, card.links


@lru_cache(maxsize=4096)
def _between(first: _Facts, second: _Facts) -> int:
    """The strength of the link between two cards: the worse, if their rows disagree."""
    rows = ((first[2].split(), second[0]), (second[2].split(), first[0]))
    return min(strength(row[index]) if index < len(row) else 0 for row, index in rows)


@lru_cache(maxsize=256)
def _closeness(cards: tuple[_Facts, ...], by_numa: bool) -> Matrix | None:
    # The tie-breakers of a whole set must add up to less than one step between links.
    scale = comb(_MOST_COMPARED, 2)
    matrix = tuple(
        tuple(0 if a == b else scale * _between(a, b) + (by_numa and a[1] == b[1]) for b in cards)
        for a in cards
    )
    values = {matrix[a][b] for a, b in combinations(range(len(cards)), 2)}
    return matrix if len(values) > 1 else None


def score(matrix: Matrix, chosen: Sequence[int]) -> int:
    return sum(matrix[a][b] for a, b in combinations(chosen, 2))


def best_sets(matrix: Matrix, among: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    """Sets of positions, the best connected first. Ties go to those that are earlier in `among`."""
    among = list(among)
    while len(among) > max(_MOST_COMPARED, size):
        among.remove(min(reversed(among), key=lambda a: sum(matrix[a][b] for b in among)))
    if comb(len(among), size) <= _FEW_SETS:
        yield from sorted(combinations(among, size), key=lambda chosen: -score(matrix, chosen))
        return
    # The first of `among` is the highest bit, so that a higher mask wins a tie.
    masks = _masks(len(among), size)
    scores = _score_of_every_mask(matrix, among[::-1])[masks]
    for _ in masks:
        best = scores.argmax()
        scores[best] = -1
        mask = int(masks[best])
        yield tuple(each for at, each in enumerate(among, 1) if mask >> (len(among) - at) & 1)


@cache
def _masks(bits: int, size: int) -> "NDArray[np.intp]":
    import numpy as np

    return np.flatnonzero(np.bitwise_count(np.arange(1 << bits)) == size)[::-1].copy()


def _score_of_every_mask(matrix: Matrix, by_bit: Sequence[int]) -> "NDArray[np.int32]":
    """Scores every set of cards. Each card doubles the table: the sets without it, then with it."""
    import numpy as np

    pairs = np.array(matrix, np.int32)[np.ix_(by_bit, by_bit)]
    scores = np.zeros(1 << len(by_bit), np.int32)
    gains = np.zeros((len(by_bit), 1), np.int32)  # what each later card would add to each set
    for bit in range(len(by_bit)):
        np.add(scores[: 1 << bit], gains[0], out=scores[1 << bit : 2 << bit])
        gains = np.concatenate((gains[1:], gains[1:] + pairs[bit + 1 :, bit, None]), axis=1)
    return scores
