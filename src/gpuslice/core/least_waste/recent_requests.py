"""What recent pods asked for, which is the best guess at what the next will."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gpuslice.core.index.card_types import Floats, size_of
from gpuslice.core.model.cards import Card
from gpuslice.core.model.requests import CardFilter, PodRequest

REMEMBERED = 4096


class _Wish(NamedTuple):
    cards: int
    memory_mib: int
    percent: float  # 100 for a card that it has to itself
    compute: int
    cpu_milli: int
    host_memory_mib: int
    accepted: CardFilter


@dataclass(frozen=True)
class Demand:
    """The recent requests as arrays, an entry for each distinct one that some node could serve."""

    times: Floats
    cards: Floats
    whole: NDArray[np.bool]
    compute: Floats  # over all its cards
    cpu_milli: Floats
    host_memory_mib: Floats
    need_mib: Floats  # with a column for each kind of card; infinite where it will not do
    mib: Floats  # over all its cards, on an average card that will do

    @property
    def share(self) -> Floats:
        """Each request's part of all the memory that was asked for."""
        asked = self.times * self.mib
        return asked / asked.sum()  # type: ignore[no-any-return]


class Mix:
    def __init__(self) -> None:
        self._recent: deque[_Wish] = deque()
        self._times: Counter[_Wish] = Counter()

    def __bool__(self) -> bool:
        return bool(self._recent)

    def add(self, pod: PodRequest) -> None:
        """Remembers a pod's requests, except for MIG, which is placed without regard to the mix."""
        accepted, parts = pod.filter, len(pod.requests)
        if accepted.names_cards:
            accepted = replace(accepted, uuids=(), exclude_uuids=(), alike=())
        for request in pod.requests:
            if request.mig:
                continue
            whole = request.whole or request.exclusive
            if pod.filter.selectors:
                own = pod.filter.selector_for(request.container)
                by_kind = (("", own),) if own is not None and not own.names_cards else ()
                accepted = replace(accepted, selectors=by_kind)
            wish = _Wish(
                request.cards,
                0 if whole else request.memory_mib or 0,
                100 if whole else float(request.memory_percent or 0),
                request.compute,
                pod.cpu_milli // parts,
                pod.host_memory_mib // parts,
                accepted,
            )
            self._recent.append(wish)
            self._times[wish] += 1
        while len(self._recent) > REMEMBERED:
            oldest = self._recent.popleft()
            self._times[oldest] -= 1
            if not self._times[oldest]:
                del self._times[oldest]

    def demand(
        self, kinds: Sequence[Card], cards_of_kind: Floats, largest: tuple[int, int, int]
    ) -> Demand | None:
        """The mix as arrays. `largest` is any node's most cards, CPU and memory; 0 is no limit."""
        if not (self._times and kinds):
            return None
        numbers = np.array([(*wish[:-1], times) for wish, times in self._times.items()], float)
        accepts = {
            accepted: [
                not card.mig and accepted.accepts_model(card) and accepted.may_select("", card)
                for card in kinds
            ]
            for accepted in {wish.accepted for wish in self._times}
        }
        sizes = np.array([size_of(card) for card in kinds], float)
        need = np.maximum(numbers[:, [1]] + np.floor(numbers[:, [2]] * sizes / 100), 1)
        serves = np.array([accepts[wish.accepted] for wish in self._times])
        serves &= (need <= sizes) & (cards_of_kind > 0)
        # One pod with a slip in its units would otherwise outweigh all the rest.
        too_large = numbers[:, [0, 4, 5]] > [each or np.inf for each in largest]
        serves[too_large.any(axis=1)] = False
        if not (kept := serves.any(axis=1)).any():
            return None
        need, serves = need[kept], serves[kept]
        cards, _, percent, compute, cpu, memory, times = numbers[kept].T
        typical = (need * serves) @ cards_of_kind / (serves @ cards_of_kind)
        return Demand(
            times=times,
            cards=cards,
            whole=percent == 100,
            compute=compute * cards,
            cpu_milli=cpu,
            host_memory_mib=memory,
            need_mib=np.where(serves, need, np.inf),
            mib=typical * cards,
        )
