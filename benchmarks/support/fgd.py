"""Fragmentation gradient descent (Weng et al., USENIX ATC 2023), as a baseline for `Replay`.

It is told the request mix beforehand, and serves cards of one size that are shared by percent.
"""

import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from gpuslice.core.index.card_types import Floats, Ints
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.grants import grant_for
from gpuslice.core.model.requests import CardFilter, PodRequest
from gpuslice.core.placing.one_node import Placement, regrant
from gpuslice.offline.traces import TracePod

_POPULAR = 0.95  # of the pods, whose kinds are the mix
_WHOLE = 1000


def _share(pod: PodRequest) -> tuple[int, int]:
    """Cards, and thousandths of each."""
    if not pod.requests:
        return 0, 0
    return pod.requests[0].cards, int(10 * (pod.requests[0].memory_percent or 100))


class Fgd:
    def __init__(self, ledger: Ledger, trace: Sequence[TracePod], seed: int = 0) -> None:
        self._ledger, self._changed = ledger, ledger.follow()
        self._states = states = ledger.states()
        random.Random(seed).shuffle(states)  # whole-number scores often tie, and the first wins
        self._places = {state.name: at for at, state in enumerate(states)}
        self._left = np.zeros((len(states), max(len(each.cards) for each in states)), np.intp)
        self._cpu, self._memory = np.zeros((2, len(states)))
        self._accepted: dict[CardFilter, Ints] = {}
        # For each request, the score and card of each node, and when they were worked out.
        self._known: dict[PodRequest, tuple[Ints, Ints, int]] = {}
        self._changed_at = np.zeros(len(states), np.intp)
        self._now = 0

        kinds = Counter(replace(pod.request, host_memory_mib=0) for pod in trace).most_common()
        counts = np.array([count for _, count in kinds])
        kinds = kinds[: np.searchsorted(counts.cumsum(), _POPULAR * len(trace)) + 1]
        self._popularity = counts[: len(kinds)] / counts[: len(kinds)].sum()
        self._kind_cpu = np.array([pod.cpu_milli for pod, _ in kinds])
        self._kind_cards, milli = np.array([_share(pod) for pod, _ in kinds]).T
        self._suits = np.array([self._accepts(pod.filter) for pod, _ in kinds]).T * (milli > 0)
        rooms = np.arange(_WHOLE + 1)[:, None]
        self._fits = (rooms >= milli).astype(np.intp)
        self._usable = rooms * self._fits

    def learn(self, pod: PodRequest) -> None:
        pass

    def place(self, pod: PodRequest) -> Placement | None:
        self._catch_up()
        fresh = (np.zeros(len(self._states), np.intp), np.zeros(len(self._states), np.intp), 0)
        scores, cards, then = self._known.get(pod) or fresh
        self._known[pod] = scores, cards, self._now
        self._score(pod, (self._changed_at > then).nonzero()[0], scores, cards)
        if scores[at := scores.argmax()] < 0:
            return None

        node, count = self._ledger.state(self._states[at].name), _share(pod)[0]
        chosen = [cards[at]] if count == 1 else (self._left[at] == _WHOLE).nonzero()[0][:count]
        proposed = tuple(grant_for(pod.requests[0], node.cards[each].card) for each in chosen)
        grants = regrant(node, pod, proposed)
        assert grants is not None, "FGD chose a place that the ledger has no room for"
        return Placement(node.name, grants)

    def _score(self, pod: PodRequest, stale: Ints, scores: Ints, cards: Ints) -> None:
        count, milli = _share(pod)
        scores[stale] = -1
        has_room = (self._left[stale] >= milli).sum(axis=1) >= count
        has_room &= (self._cpu[stale] >= pod.cpu_milli) & (self._accepts(pod.filter)[stale] > 0)
        nodes = stale[has_room & (self._memory[stale] >= pod.host_memory_mib)]
        left = self._left[nodes]
        total, fits, usable = left.sum(axis=1), self._fits[left].sum(1), self._usable[left].sum(1)
        before = self._fragments(nodes, self._cpu[nodes], total, fits, usable)

        # Each different room of a node's cards, by its first card.
        repeats = np.tril(left[:, :, None] == left[:, None, :], -1).any(axis=2)
        rows, places = ((left >= milli) & ~repeats).nonzero()
        was = left[rows, places]
        after = self._fragments(
            nodes[rows],
            self._cpu[nodes[rows]] - pod.cpu_milli,
            total[rows] - count * milli,
            fits[rows] + count * (self._fits[was - milli] - self._fits[was]),
            usable[rows] + count * (self._usable[was - milli] - self._usable[was]),
        )
        by_card = np.full(left.shape, -1)
        by_card[rows, places] = 100 / (1 + np.exp((after - before[rows]) / _WHOLE))
        scores[nodes], cards[nodes] = by_card.max(axis=1), by_card.argmax(axis=1)

    def _fragments(self, nodes: Ints, cpu: Floats, total: Ints, fits: Ints, usable: Ints) -> Floats:
        """The free thousandths that a pod drawn from the mix could not use."""
        runs = self._suits[nodes] * (fits >= self._kind_cards) * (cpu[:, None] >= self._kind_cpu)
        return total - (runs * usable) @ self._popularity  # type: ignore[no-any-return]

    def _accepts(self, accepted: CardFilter) -> Ints:
        if accepted not in self._accepted:
            self._accepted[accepted] = np.array(
                [all(accepted.accepts_model(s.card) for s in node.cards) for node in self._states],
                np.intp,
            )
        return self._accepted[accepted]

    def _catch_up(self) -> None:
        self._now += 1
        for name in self._changed:
            at, state = self._places[name], self._ledger.state(name)
            rooms = [each.room_mib * _WHOLE // (each.card.usable_mib or 1) for each in state.cards]
            self._left[at, : len(rooms)] = rooms
            self._cpu[at], self._memory[at] = state.free_cpu_milli, state.free_host_memory_mib
            self._changed_at[at] = self._now
        self._changed.clear()
