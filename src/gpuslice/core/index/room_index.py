"""An index of where a ledger has room, as a table that numpy can filter and score at once.

Nodes in the same state form a group, and a bucket stands for the cards of one group that are in the
same state. So a thousand idle nodes are one bucket, and a change to a node rewrites only that
node's buckets. The index only proposes: it may list a bucket that does not fit, and never leaves
out one that does.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuslice.core.index.card_types import CardTypes, Floats, Ints, size_of
from gpuslice.core.index.table import (
    FIRST,
    LAYOUT,
    MASK,
    PENALTY,
    UNUSED,
    USED,
    USEFUL,
    WHOLE,
    BucketTable,
)
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import FULL_COMPUTE, Node
from gpuslice.core.placing import links

STEPS = 400  # in which a card's room is measured for scoring; fitting is exact
UNLIMITED = 1e15


def spare(free: int | None, taken: int = 0) -> float:
    """A node's free CPU or host memory less `taken`, or UNLIMITED if it has no limit."""
    return UNLIMITED if free is None else max(free - taken, 0)


def hole_at(kind: int, room_mib: int, size_mib: int) -> int:
    return kind * (STEPS + 1) + min(max(room_mib, 0) * STEPS // size_mib, STEPS)


class Opening(NamedTuple):
    """A card that can take another tenant. Cards with equal openings serve a pod equally."""

    room_mib: int
    compute: int
    fresh: int
    kind: int
    size_mib: int
    hole: int
    rest: Hashable


_NO_CARD = Opening(-1, 0, USED, 0, 1, 0, None)  # for pods that want none


@dataclass(slots=True, eq=False)
class Group:
    key: Hashable
    openings: tuple[Opening | None, ...]  # for each card of a member
    holes: list[int]
    buckets: list[int] = field(default_factory=list)
    members: list[int] = field(default_factory=list)  # by position, sorted


@dataclass(slots=True)
class Entry:
    position: int
    node: Node
    kinds: list[int]
    layout: int
    size_mib: int
    closeness: links.Matrix | None
    state: NodeState | None = None
    group: Group | None = None
    room_mib: int = 0


@dataclass(frozen=True, kw_only=True)
class Stock:
    """A snapshot of all the room in the index, from which least-waste makes its tables."""

    nodes: Floats  # the fields of one bucket of each group
    members: Floats
    largest: tuple[int, int, int]  # the most cards, CPU and host memory known on a node
    holes: Floats  # how many, by kind and step
    cards_of_kind: Floats
    has_kind: NDArray[np.bool]  # by layout
    # These two are beside the number of their group.
    each_hole: tuple[Ints, Ints]
    each_bucket: tuple[Ints, Ints]

    def sum_by_group(self, by_hole: Floats) -> Floats:
        holes, owners = self.each_hole
        return np.bincount(owners, by_hole[holes], len(self.members)).astype(float)


# From a layout, free CPU and host memory, whole cards and holes, to USEFUL and PENALTY.
Appraise = Callable[[int, float, float, int, Sequence[int]], tuple[float, float]]


class RoomIndex:
    def __init__(self, ledger: Ledger) -> None:
        self.kinds = CardTypes()
        self.layouts: list[NodeState] = []  # an idle node of each build
        self.mig_cards: list[CardState] = []  # one of each sort that has had room
        self.entries: dict[str, Entry] = {}
        self.names: dict[int, str] = {}  # by position, which is the order of the ledger's nodes
        self.groups: dict[Hashable, Group] = {}
        self.table = BucketTable()
        self.owners: dict[int, tuple[Group, int]] = {}  # of each bucket, with a card's place
        self._appraise: Appraise | None = None
        self._ledger = ledger
        self._changed = ledger.follow()
        self._positions = count()
        self._layout_numbers: dict[Hashable, int] = {}
        self._mig_numbers: dict[Hashable, int] = {}
        self._by_uuid: dict[str, list[str]] | None = None
        self._kinds_of_layout: list[list[int]] = []

    def catch_up(self) -> None:
        for name in self._changed:
            self._update(name)
        self._changed.clear()

    def buckets_of(self, names: Iterable[str]) -> Ints:
        groups = (entry.group for name in names if (entry := self.entries.get(name)))
        return np.array([bucket for group in groups if group for bucket in group.buckets], np.intp)

    def nodes_with(self, uuids: Iterable[str]) -> set[str]:
        """The nodes that have any of these cards, and perhaps some that no longer do."""
        if self._by_uuid is None:
            self._by_uuid = {}
            for entry in self.entries.values():
                self._note_uuids(entry.node)
        return {name for uuid in uuids for name in self._by_uuid.get(uuid.lower(), ())}

    def stock(self) -> Stock:
        groups, kinds = self.groups.values(), len(self.kinds.cards)
        members = np.array([len(group.members) for group in groups], float)
        nodes = self.table.rows[[group.buckets[0] for group in groups]].T
        holes, hole_owners = _flattened([group.holes for group in groups])
        buckets, bucket_owners = _flattened([group.buckets for group in groups])
        built_of = np.zeros((len(self.layouts), kinds))
        for layout, numbers in enumerate(self._kinds_of_layout):
            built_of[layout] = np.bincount(np.array(numbers, np.intp), minlength=kinds)
        nodes_of_layout = np.bincount(nodes[LAYOUT].astype(np.intp), members, len(self.layouts))
        counted = np.bincount(holes, members[hole_owners], kinds * (STEPS + 1))
        machines = [entry.node for entry in self.entries.values()]
        return Stock(
            largest=(
                max((len(node.cards) for node in machines), default=0),
                max((node.cpu_milli or 0 for node in machines), default=0),
                max((node.host_memory_mib or 0 for node in machines), default=0),
            ),
            nodes=nodes,
            members=members,
            holes=counted.reshape(kinds, STEPS + 1).astype(float),
            cards_of_kind=nodes_of_layout @ built_of,
            has_kind=built_of > 0,
            each_hole=(holes, hole_owners),
            each_bucket=(buckets, bucket_owners),
        )

    def revalue(self, stock: Stock, useful: Floats, penalty: Floats, appraise: Appraise) -> None:
        """Sets the least-waste values of the stock's groups. `appraise` values later groups."""
        buckets, owners = stock.each_bucket
        rows = self.table.rows
        rows[buckets, USEFUL], rows[buckets, PENALTY] = useful[owners], penalty[owners]
        self._appraise = appraise

    def _update(self, name: str) -> None:
        node, entry = self._ledger.node(name), self.entries.get(name)
        if node is None:
            if entry is not None:
                self._leave(self.entries.pop(name))
                del self.names[entry.position]
                self._by_uuid = None
            return
        state = self._ledger.state(name)
        if entry is not None and entry.node is node and entry.state and entry.group:
            openings = list(entry.group.openings)
            for at, (card, before) in enumerate(zip(state.cards, entry.state.cards, strict=True)):
                if card != before:
                    openings[at] = opening_of(card, entry.kinds[at])
                    entry.room_mib += card.room_mib - before.room_mib
            self._leave(entry)
        else:
            if entry is not None:
                self._leave(entry)
            entry = self._enter(node, state, entry.position if entry else next(self._positions))
            openings = list(map(opening_of, state.cards, entry.kinds))
            entry.room_mib = sum(card.room_mib for card in state.cards)
        entry.state = state
        self._join(entry, state, tuple(openings))

    def _enter(self, node: Node, state: NodeState, position: int) -> Entry:
        kinds = [self.kinds.number(card) for card in node.cards]
        build = (*kinds, *((c.index, c.numa, c.links, c.max_tenants) for c in node.cards))
        if build not in self._layout_numbers:
            self._layout_numbers[build] = len(self.layouts)
            self.layouts.append(state.idle())
            self._kinds_of_layout.append(kinds)
        size = sum(card.bookable_mib or 0 for card in node.cards)
        self.names[position] = node.name
        self._note_uuids(node)
        closeness = links.closeness(node.cards, by_numa=True)
        self.entries[node.name] = Entry(
            position, node, kinds, self._layout_numbers[build], size, closeness
        )
        return self.entries[node.name]

    def _note_uuids(self, node: Node) -> None:
        if self._by_uuid is not None:
            for card in node.cards:
                if node.name not in (names := self._by_uuid.setdefault(card.uuid.lower(), [])):
                    names.append(node.name)

    def _leave(self, entry: Entry) -> None:
        group = entry.group
        assert group is not None
        at = bisect_left(group.members, entry.position)
        del group.members[at]
        if not group.members:
            del self.groups[group.key]
            self.table.remove(group.buckets)
        elif at == 0:
            self._note_first(group)

    def _join(self, entry: Entry, state: NodeState, openings: tuple[Opening | None, ...]) -> None:
        cpu, memory = state.free_cpu_milli, state.free_host_memory_mib
        closed = bool(state.unknown_owners)
        room = entry.room_mib
        aligns = state.alignment is not None
        key = (entry.layout, cpu, memory, closed, aligns, room, entry.size_mib, openings)
        if (group := self.groups.get(key)) is not None:
            entry.group = group
            insort(group.members, entry.position)
            if group.members[0] == entry.position:
                self._note_first(group)
            return

        open_cards = [] if closed else [each for each in openings if each is not None]
        holes = [each.hole for each in open_cards]
        group = entry.group = self.groups[key] = Group(key, openings, holes, [], [entry.position])
        free_cpu, free_memory = spare(cpu), spare(memory)
        wholes = [each.fresh for each in open_cards].count(WHOLE)
        useful, penalty = (
            self._appraise(entry.layout, free_cpu, free_memory, wholes, holes)
            if self._appraise
            else (0, 0)
        )
        of_node = (free_cpu, free_memory, wholes, room, entry.size_mib, entry.layout)
        places: dict[Opening, int] = {}
        for at, each in enumerate(() if closed else openings):
            if each is not None:
                places[each] = places.get(each, 0) | 1 << at
        for opening, bits in places.items() or ((_NO_CARD, 0),):
            first = (bits & -bits).bit_length() - 1
            is_mig = first >= 0 and state.cards[first].card.mig
            which = self._mig_number(state.cards[first], opening) if is_mig else bits & MASK
            bucket = self.table.add(*opening[:6], *of_node, useful, penalty, entry.position, which)
            group.buckets.append(bucket)
            self.owners[bucket] = group, first

    def _mig_number(self, state: CardState, opening: Opening) -> int:
        sort = (opening.kind, mig_sort(state))
        if sort not in self._mig_numbers:
            self._mig_numbers[sort] = len(self.mig_cards)
            self.mig_cards.append(state)
        return self._mig_numbers[sort]

    def _note_first(self, group: Group) -> None:
        for bucket in group.buckets:
            self.table.rows[bucket, FIRST] = group.members[0]


def _flattened(lists: Sequence[list[int]]) -> tuple[Ints, Ints]:
    owners = np.repeat(np.arange(len(lists)), np.array([len(each) for each in lists], np.intp))
    return np.fromiter(chain.from_iterable(lists), np.intp), owners


def mig_sort(state: CardState) -> Hashable:
    """A key that is equal for MIG cards with the same instances in the same places."""
    parts = (state.card.instances, state.held, state.awaited)
    return tuple(frozenset((e.profile, e.start, e.unusable) for e in part) for part in parts)


def opening_of(state: CardState, kind: int) -> Opening | None:
    card, taken = state.card, state.taken
    if taken.whole or taken.tenants >= card.max_tenants or card.fault is not None or card.cordoned:
        return None
    size, fresh = size_of(card), USED if taken.tenants else UNUSED
    if card.mig:
        if state.unknown_owner is not None or not (offered := state.offered):
            return None
        room = max(each.memory_mib for each in offered)
        rest = (taken.tenants, card.instances, state.held, state.awaited)
        return Opening(room, FULL_COMPUTE, fresh, kind, size, hole_at(kind, room, size), rest)
    bookable = card.bookable_mib
    room = size if bookable is None else bookable - taken.memory_mib
    if room <= 0:
        return None
    if fresh and card.unmanaged_mib <= card.tolerated_mib:
        fresh = WHOLE
    hole = hole_at(kind, size if fresh == WHOLE else room, size)
    compute = FULL_COMPUTE - taken.compute
    if compute < 0:
        return None
    return Opening(room, compute, fresh, kind, size, hole, (taken.tenants, bookable))
