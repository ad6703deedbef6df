"""The survey for a refusal on a large ledger: cards that would be refused alike are judged once."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable

import numpy as np
from numpy.typing import NDArray

from gpuslice.core.index.card_types import CardTypes, Floats, Ints
from gpuslice.core.index.room_index import mig_sort
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import grant_for
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placing.fit import Misfit
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.placing.policies import Policy
from gpuslice.core.refusals.mig import Miss
from gpuslice.core.refusals.scan import Cards, Closed, Scan, Shortage, Survey, verdict

Place = Callable[
    [PodRequest, Policy, Collection[str] | None, Callable[[str], bool] | None], Placement | None
]

_CPU, _MEMORY, _UNSURE = range(3)
_SORT, _KIND, _ROOM, _BOOKABLE, _COMPUTE = range(5)
_CARD_FIELDS = _COMPUTE + 1
_FEW_NODES = 2
_MOST = 1 << 40  # so that absurd sizes still fit the arrays


class IndexedScan:
    def __init__(self, ledger: Ledger, kinds: CardTypes) -> None:
        self.kinds = kinds
        self.states: list[NodeState] = []
        self.places: dict[str, int] = {}
        self.nodes: Floats = np.zeros((3, 0))
        self.cards = np.zeros((5, 0), np.int64)
        self.node_of_card: Ints = np.zeros(0, np.intp)
        self.starts: list[int] = []  # of each node's cards
        self.sorts: dict[Hashable, int] = {}
        self._rows: dict[str, tuple[tuple[float, ...], NDArray[np.int64]]] = {}
        self._ledger = ledger
        self._changed = ledger.follow()

    def view(self, pod: PodRequest, among: Collection[str] | None, place: Place) -> Survey:
        self.catch_up()
        if among is None:
            chosen = np.ones(len(self.states), bool)
        else:
            chosen = np.fromiter(map(among.__contains__, self.places), bool, len(self.places))
        # Claims can tell cards apart in more ways than the cases below have room for.
        by_card = (pod.filter.selectors or pod.filter.alike) and pod.filter.names_cards
        if by_card or np.count_nonzero(chosen) <= _FEW_NODES:
            return Scan(pod, [self.states[at] for at in chosen.nonzero()[0]])
        return _View(self, pod, chosen, lambda pod, policy, only: place(pod, policy, among, only))

    def catch_up(self) -> None:
        ledger = self._ledger
        in_place = all(map(self._keeps_its_place, self._changed))
        for name in self._changed:
            if ledger.node(name) is None:
                self._rows.pop(name, None)
                continue
            state = ledger.state(name)
            free = (state.free_cpu_milli, state.free_host_memory_mib)
            of_node = (
                *(np.inf if each is None else each for each in free),
                bool(state.unknown_owners),
            )
            of_cards = np.array([*map(self._row, state.cards)], np.int64).reshape(-1, _CARD_FIELDS)
            self._rows[name] = of_node, of_cards
            if in_place:
                at = self.places[name]
                self.states[at], self.nodes[:, at] = state, of_node
                self.cards.T[self.starts[at] : self.starts[at + 1]] = of_cards
        self._changed.clear()
        if not in_place:
            self._lay_out()

    def _lay_out(self) -> None:
        self.states = self._ledger.states()
        self.places = {state.name: at for at, state in enumerate(self.states)}
        rows = [self._rows[name] for name in self.places]
        counts = np.array([len(cards) for _, cards in rows], np.intp)
        self.starts = [0, *counts.cumsum().tolist()]
        self.node_of_card = np.repeat(np.arange(len(counts)), counts)
        self.nodes = np.array([node for node, _ in rows], float).reshape(-1, _UNSURE + 1).T.copy()
        none = np.zeros((0, _CARD_FIELDS), np.int64)
        self.cards = np.concatenate([none, *(cards for _, cards in rows)]).T.copy()

    def _keeps_its_place(self, name: str) -> bool:
        node, at = self._ledger.node(name), self.places.get(name)
        return not (node is None or at is None) and len(node.cards) == len(self.states[at].cards)

    def _row(self, state: CardState) -> tuple[int, ...]:
        """A card as numbers. The first, its sort, is all that `misfit` sees but for amounts."""
        card, taken, kind = state.card, state.taken, self.kinds.number(state.card)
        sort: tuple[Hashable, ...] = (
            *(kind, card.fault is None, card.cordoned, card.unmanaged_mib > card.tolerated_mib),
            *(taken.whole > 0, taken.tenants > 0, taken.tenants < card.max_tenants),
            card.bookable_mib == 0,
        )
        if card.mig:
            sort += (state.unknown_owner is None, mig_sort(state))
        amounts = (state.room_mib, card.bookable_mib or 0, FULL_COMPUTE - taken.compute)
        number = self.sorts.setdefault(sort, len(self.sorts))
        return number, kind, *(max(-_MOST, min(each, _MOST)) for each in amounts)


class _View:
    def __init__(
        self,
        scan: IndexedScan,
        pod: PodRequest,
        chosen: NDArray[np.bool],
        place: Callable[[PodRequest, Policy, Callable[[str], bool] | None], Placement | None],
    ) -> None:
        self._scan = scan
        self._pod = pod
        self._chosen = chosen
        self._place = place
        free = np.maximum(scan.nodes[:_UNSURE], 0)
        self._short = chosen & (free < [[pod.cpu_milli], [pod.host_memory_mib]])
        self._unsure = chosen & (scan.nodes[_UNSURE] > 0)
        self._open = chosen & ~(self._short[_CPU] | self._short[_MEMORY])
        if pod.requests:
            self._open &= ~self._unsure
        self._open_cards = self._open.take(scan.node_of_card).nonzero()[0]

    def closed(self) -> Closed:
        unsure = self._unsure.nonzero()[0]
        return Closed(
            nodes=int(np.count_nonzero(self._chosen)),
            open_nodes=int(np.count_nonzero(self._open)),
            open_cards=len(self._open_cards),
            cpu=self._shortage(_CPU),
            host_memory=self._shortage(_MEMORY),
            unsure_nodes=len(unsure),
            first_unsure=self._scan.states[unsure[0]] if len(unsure) else None,
        )

    def cards(self, request: Request) -> Cards:
        scan, places = self._scan, self._open_cards
        cards = scan.cards.take(places, axis=1)
        wanted = [min(grant_for(request, c).memory_mib or 0, _MOST) for c in scan.kinds.cards]
        need = min(request.memory_mib or 0, _MOST) or np.array(wanted).take(cards[_KIND])
        cases = cards[_SORT] * 16 + (cards[_ROOM] < need) * 4 + (cards[_BOOKABLE] < need) * 2
        cases += cards[_COMPUTE] < request.compute
        if (accepted := self._pod.filter).names_cards:
            each_card = (state.card for node in scan.states for state in node.cards)
            cases += np.fromiter(map(accepted.accepts_uuid, each_card), bool)[places] * 8

        # The roomiest card of each case stands for it, and the earliest of those.
        span, room = len(scan.node_of_card), cards[_ROOM] - cards[_ROOM].min()
        best = np.full(16 * len(scan.sorts), -1)
        np.maximum.at(best, cases, room * span + (span - 1 - places))
        counts = np.bincount(cases, minlength=len(best))
        present = counts.nonzero()[0]
        standing = span - 1 - best[present] % span

        misses: list[Miss] = []
        whys: dict[int, Misfit] = {}
        gives = np.zeros(len(best))
        for place, case in sorted(zip(standing.tolist(), present.tolist(), strict=True)):
            at = scan.node_of_card[place]
            node = scan.states[at]
            state = node.cards[place - scan.starts[at]]
            if isinstance(found := verdict(request, state, self._pod.filter), Misfit):
                misses.append((node, state, found))
                whys[case] = found
            else:
                gives[case] = found
        first = np.full(len(best), span)
        np.minimum.at(first, cases, places)
        tally: Counter[Misfit] = Counter()
        for case in sorted(whys, key=first.item):
            tally[whys[case]] += int(counts[case])
        if not gives.any():
            return Cards(misses, tally, None)
        by_node = np.bincount(scan.node_of_card[places], gives[cases])
        return Cards(misses, tally, (scan.states[by_node.argmax()].name, int(by_node.max())))

    def roomiest(self) -> NodeState:
        scan = self._scan
        room = np.bincount(scan.node_of_card, scan.cards[_ROOM], len(scan.states))
        return scan.states[np.where(self._open, room, -np.inf).argmax()]

    def place(
        self, pod: PodRequest, policy: Policy, only: Callable[[NodeState], bool] | None = None
    ) -> Placement | None:
        return self._place(pod, policy, only and (lambda name: only(self.node(name))))

    def node(self, name: str) -> NodeState:
        return self._scan.states[self._scan.places[name]]

    def _shortage(self, row: int) -> Shortage:
        free = self._scan.nodes[row, self._short[row]]
        return Shortage(len(free), int(free.max()) if len(free) else 0)
