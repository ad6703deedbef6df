"""Placement on a whole ledger. The scheduler, `plan` and `replay` all go through here.

The index proposes nodes, the best first, and the same checks as on one node have the last word.
"""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from gpuslice.core.index.card_types import Floats
from gpuslice.core.index.ranking import RANKINGS, in_order
from gpuslice.core.index.room_index import Entry, Group, RoomIndex
from gpuslice.core.index.table import FRESH, KIND, ROOM, UNUSED, USED, WHOLE, Ask
from gpuslice.core.index.topology_bounds import BoundFinder
from gpuslice.core.least_waste.cost import Learned
from gpuslice.core.least_waste.tables import Learner
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.grants import charge, grant_for
from gpuslice.core.model.requests import Numa, PodRequest
from gpuslice.core.placing import links
from gpuslice.core.placing.card_search import hardest_first
from gpuslice.core.placing.fit import misfit, node_is_open
from gpuslice.core.placing.one_node import Placement, has_shape, place
from gpuslice.core.placing.policies import BestFit, LeastWaste, Policy, Spread, policy_named
from gpuslice.core.refusals.indexed_scan import IndexedScan
from gpuslice.core.refusals.wording import Diagnosis, diagnose, in_words

Admits = Callable[[str], bool]

_FEW_NODES = 2  # up to here, trying each is quicker than the index
_SMALL_POOL = 256  # up to here, leaving other nodes out is quicker than passing them over
# For a pod that the index can rank only roughly, so many of its best nodes are compared.
_COMPARED = 16
_MOST_SEATS = 110  # kubelet's default limit on pods


class Placer:
    """Places pods on a ledger, whose changes it follows. It books nothing: callers do that.

    `among` limits a call to some nodes, and `admits` is asked only about nodes that would win.
    """

    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self._index = RoomIndex(ledger)
        self._learner = Learner(self._index, ledger.turnover)
        self._policy = policy
        self._scan = IndexedScan(ledger, self._index.kinds)
        self._needs = lru_cache(4096)(lambda _, *asked: self._index.kinds.needs(*asked))
        self._floors = BoundFinder(self._index)

    def learn(self, pod: PodRequest) -> None:
        """Adds a pod to the policy's mix. Call once for each, whether or not it finds a place."""
        self._learner.learn(pod)

    def catch_up(self) -> None:
        """Does now what the next call would have to, such as indexing a new list of nodes."""
        self._index.catch_up()
        self._scan.catch_up()

    def study(self) -> None:
        """Keeps the policy's tables, and its count of turnover, current while nothing is placed."""
        if isinstance(self._policy, LeastWaste):
            self._index.catch_up()
            self._learner.tables()

    def place(
        self, pod: PodRequest, among: Collection[str] | None = None, admits: Admits | None = None
    ) -> Placement | None:
        if pod.policy is None:
            return self._place(pod, self._policy, among, admits)
        return self._place(replace(pod, policy=None), policy_named(pod.policy), among, admits)

    def fitting(
        self, pod: PodRequest, among: Collection[str] | None = None, admits: Admits | None = None
    ) -> list[str]:
        """Every node with a place for the pod, in the ledger's order."""
        buckets = self._index
        buckets.catch_up()
        pod = replace(pod, policy=None, card_policy=None)
        found, table = buckets.table.matching(self._ask(pod))
        if len(found) and has_shape(pod):
            found = found[self._floors.find(pod, table).kept]
        cards = dict(buckets.owners[bucket] for bucket in found.tolist())
        if pod.filter.uuids and pod.requests:
            among = self._having(pod.filter.uuids, among)
        fitting = []
        for group, card in cards.items():
            fits = None
            for position in group.members:
                name = buckets.names[position]
                if (among is None or name in among) and (admits is None or admits(name)):
                    entry = buckets.entries[name]
                    if fits is None or _tells_members_apart(pod, entry):
                        fits = self._on_node(entry, card, pod, BestFit()) is not None
                    if fits:
                        fitting.append(position)
        return [buckets.names[position] for position in sorted(fitting)]

    def seats(
        self, pod: PodRequest, among: Collection[str] | None = None, admits: Admits | None = None
    ) -> dict[str, int]:
        """About how many such pods each node could take, for the nodes that can take one."""
        counts: dict[Group | None, int] = {}
        found = {}
        for name in self.fitting(pod, among, admits):
            entry = self._index.entries[name]
            if entry.group not in counts:
                counts[entry.group] = max(1, self._seats_on(entry, pod))
            found[name] = counts[entry.group]
        return found

    def explain(
        self,
        subject: str,
        pod: PodRequest,
        among: Collection[str] | None = None,
        skipped: Mapping[str, int] | None = None,
    ) -> str:
        return in_words(subject, pod, self.diagnose(pod, among), skipped).text

    def diagnose(self, pod: PodRequest, among: Collection[str] | None = None) -> Diagnosis:
        return diagnose(pod, self._scan.view(pod, among, self._place))

    def _place(
        self, pod: PodRequest, policy: Policy, among: Collection[str] | None, admits: Admits | None
    ) -> Placement | None:
        buckets = self._index
        buckets.catch_up()
        if isinstance(policy, LeastWaste):
            tables = None if _wants_one_instance(pod) else self._learner.tables()
            policy = BestFit() if tables is None else Learned(tables, buckets, pod)
        if by_uuid := bool(pod.filter.uuids and pod.requests):
            among = self._having(pod.filter.uuids, among)
        if among is not None and (by_uuid or len(among) <= _FEW_NODES):
            entries = [buckets.entries[name] for name in among if name in buckets.entries]
            entries.sort(key=lambda entry: entry.position)
            nodes = (e.state for e in entries if e.state and (not admits or admits(e.node.name)))
            return place(nodes, pod, policy)

        ask = self._ask(pod)
        found, table = buckets.table.matching(ask)
        if among is not None and len(among) <= _SMALL_POOL:
            kept = np.isin(found, buckets.buckets_of(among), kind="table").nonzero()[0]
            found, table = found[kept], table[:, kept]
        floors = self._floors.find(pod, table) if len(found) and has_shape(pod) else None
        if floors:
            found, table = found[floors.kept], table[:, floors.kept]
        if not len(found):
            return None
        ranking = policy.ranking if isinstance(policy, Learned) else RANKINGS[type(policy)]
        costs = ranking(table, _left(table, ask), ask)
        if floors:
            if isinstance(policy, BestFit) and _wants_one_instance(pod):
                costs = (floors.prospects_lost, *costs[1:])
            costs = (floors.ranks.astype(float), *costs)

        best: Placement | None = None
        to_compare = 1 if _is_ranked_exactly(pod) else _COMPARED
        if isinstance(policy, Learned):  # its ranking has weighed the whole node already
            to_compare = min(to_compare, max(1, 2 * len(pod.requests) - 1))
        done: set[Group] = set()
        tried: set[str] = set()
        for position, card, column, group in in_order(buckets, found, table, costs, done):
            name = buckets.names[position]
            entry = buckets.entries[name]
            floor = floors.topologies[floors.ranks[column]] if floors else (False,)
            if best and (best.topology < floor or (best.topology == floor and to_compare <= 0)):
                break
            if name in tried or not (among is None or name in among):
                continue
            tried.add(name)
            if admits is not None and not admits(name):
                continue
            if not _tells_members_apart(pod, entry):
                done.add(group)
            if (here := self._on_node(entry, card, pod, policy)) is not None:
                # Spread ranks a node by its unused card, which the pod may not get after all.
                shares = isinstance(policy, Spread) and here.grants and here.by_policy[0]
                if not (shares and table[FRESH, column]):
                    to_compare -= 1
                if best is None or here.cost < best.cost or self._wins_tie(here, best, policy):
                    best = here
                if best.topology <= floor and to_compare <= 0:
                    break
        return best

    def _wins_tie(self, here: Placement, best: Placement, policy: Policy) -> bool:
        """Ties go to the earlier node, which only spread may come to later."""
        entries = self._index.entries
        is_tied = isinstance(policy, Spread) and here.cost == best.cost
        return is_tied and entries[here.node].position < entries[best.node].position

    def _ask(self, pod: PodRequest) -> Ask:
        if not pod.requests:
            return Ask(pod.cpu_milli, pod.host_memory_mib)
        request, *others = pod.requests
        if others:
            request = min(pod.requests, key=hardest_first)
        needs = self._needs(len(self._index.kinds.cards), request, pod.filter, pod.allowances)
        fresh = UNUSED if pod.filter.only_unused else USED
        if (request.whole or request.exclusive) and not request.mig:
            fresh = WHOLE
        return Ask(pod.cpu_milli, pod.host_memory_mib, needs, request.cards, request.compute, fresh)

    def _on_node(
        self, entry: Entry, card: int, pod: PodRequest, policy: Policy
    ) -> Placement | None:
        """Places the pod on one node, trying first the card at the position the index proposes."""
        node = entry.state
        assert node is not None
        if not node_is_open(node, pod):
            return None
        if _wants_one_card(pod) and not (pod.cpu_wishes and node.alignment):
            if not pod.requests:
                return Placement(node.name, (), (False,))
            if isinstance(policy, BestFit | Learned):  # for the others, the index ranks only nodes
                state = node.cards[_least_missed(entry, card, pod)]
                grants = (grant_for(pod.requests[0], state.card),)
                if misfit(state, grants, pod.filter) is None and all(
                    allowance.admits(charge(grants, [state.card])) for allowance in pod.allowances
                ):
                    return Placement(node.name, grants, (False,))
        return place([node], pod, policy) if self._has_enough_cards(entry, pod) else None

    def _has_enough_cards(self, entry: Entry, pod: PodRequest) -> bool:
        """Whether enough of the node's cards have room: a quick check that spares a search."""
        assert entry.group is not None
        for request in pod.requests:
            least = self._needs(len(self._index.kinds.cards), request, pod.filter, ()).mib
            cards = sum(
                each is not None
                and each.room_mib >= least[each.kind]
                and each.compute >= request.compute
                for each in entry.group.openings
            )
            if cards < (1 if request.mig else request.cards):
                return False
        return True

    def _seats_on(self, entry: Entry, pod: PodRequest) -> int:
        assert entry.state is not None
        assert entry.group is not None
        host = (
            (entry.state.free_cpu_milli, pod.cpu_milli),
            (entry.state.free_host_memory_mib, pod.host_memory_mib),
        )
        counts = [free // wanted for free, wanted in host if wanted and free is not None]
        if pod.requests:
            request = min(pod.requests, key=hardest_first)
            least = self._needs(len(self._index.kinds.cards), request, pod.filter, ()).mib
            places = 0
            for each, state in zip(entry.group.openings, entry.state.cards, strict=True):
                if each is not None and (request.whole or request.exclusive) and not request.mig:
                    places += each.fresh == WHOLE and each.room_mib >= least[each.kind]
                elif each is not None:
                    places += min(
                        int(each.room_mib // max(1, least[each.kind])),
                        each.compute // (request.compute or 1),
                        state.card.max_tenants - state.taken.tenants,
                    )
            counts.append(places // request.cards)
        return min(counts, default=_MOST_SEATS)

    def _having(self, uuids: Collection[str], among: Collection[str] | None) -> set[str]:
        return {name for name in self._index.nodes_with(uuids) if among is None or name in among}


def _left(table: Floats, ask: Ask) -> Floats:
    room: Floats = table[ROOM]
    if ask.needs is None:
        return room
    if ask.needs.same_for_all is not None:
        return room - ask.needs.same_for_all
    left: Floats = np.maximum(room - ask.needs.taken_mib.take(table[KIND].astype(np.intp)), 0)
    return left


def _wants_one_card(pod: PodRequest) -> bool:
    """Whether the pod wants no card, or just one with no MIG, card policy or list of UUIDs."""
    if len(pod.requests) != 1:
        return not pod.requests
    request = pod.requests[0]
    return request.cards == 1 and not (request.mig or pod.card_policy or pod.filter.names_cards)


def _wants_one_instance(pod: PodRequest) -> bool:
    return len(pod.requests) == 1 and pod.requests[0].mig and pod.requests[0].cards == 1


def _is_ranked_exactly(pod: PodRequest) -> bool:
    if len(pod.requests) == 1 and pod.requests[0].whole and not pod.requests[0].mig:
        return not pod.filter.names_cards
    if _wants_one_instance(pod):
        return not (pod.filter.names_cards or pod.card_policy)
    return _wants_one_card(pod)


def _tells_members_apart(pod: PodRequest, entry: Entry) -> bool:
    """Whether a group's nodes may differ for this pod, by card UUIDs or kubelet's free CPUs."""
    return pod.filter.names_cards or bool(pod.cpu_wishes and entry.node.alignment)


def _least_missed(entry: Entry, card: int, pod: PodRequest) -> int:
    """Of unused cards like `card`, the one least connected to the other unused, as in `Search`."""
    assert entry.group is not None
    openings = entry.group.openings
    proposed = openings[card]
    if proposed is None or proposed.fresh != WHOLE:
        return card
    matrix = (
        entry.closeness if pod.numa is not Numa.NONE else links.closeness(entry.node.cards, False)
    )
    if matrix is None:
        return card
    unused = [at for at, each in enumerate(openings) if each and each.fresh == WHOLE]
    alike = [at for at in unused if entry.kinds[at] == proposed.kind]
    return min(alike, key=lambda at: (sum(map(matrix[at].__getitem__, unused)), at != card))
