"""What each priority holds on every card, as arrays, to find the nodes worth a search.

It only proposes: it may list a node where evicting would not help, and never leaves out one where
it would. Its costs are lower bounds.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuslice.core.index.card_types import CardTypes, Floats
from gpuslice.core.index.room_index import spare
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import FULL_COMPUTE, Node
from gpuslice.core.model.grants import peaks
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.card_search import hardest_first
from gpuslice.core.preemption.victims import Budgets

# Whether a budget lets none of the pods go, their priority, and roughly the size of their gangs.
# The cheapest come first.
_Level = tuple[bool, float, int]
_LEAVING: _Level = False, -math.inf, 0  # the pods that are terminating already

# A table has a layer for each field, a row for each card of a node, and a column for each node.
# Row 0 is the node itself: its host memory is under MIB, and its CPU under COMPUTE.
_MIB, _COMPUTE, _TENANTS, _PODS = _SUMS = range(4)
_MOST_MIB, _MOST_COMPUTE, _LATEST = range(4, 7)
_FIELDS = 7
# The table of what is free has these two after the first three.
_SEATS, _KIND = 3, 4
_NOT_STARTED = 1e12
_IDLE = 1.5 * _NOT_STARTED  # as a start, so that nodes with idle pods come first
_FIRST_BATCH = 32


class Lead(NamedTuple):
    """A node, and the least that victims there could cost."""

    node: str
    breaks_budget: bool
    top_priority: float
    victims: float
    working: float
    seniority: float


class VictimTable:
    def __init__(self, ledger: Ledger, budgets: Budgets) -> None:
        self._ledger = ledger
        self._budgets, self._budgets_version = budgets, budgets.version
        self._used_up: set[str] = set()
        self._nodes_under: dict[
            str, set[str]
        ] = {}  # by budget, and perhaps some that no longer are
        self._changed = ledger.follow()
        self._kinds = CardTypes()
        self._columns: dict[str, int] = {}
        self._names: list[str] = []
        self._vacant: list[int] = []
        self._cards: dict[str, tuple[Node, dict[str, int], list[int]]] = {}
        self._free: Floats = np.zeros((_FIELDS, 2, 0))
        self._levels: dict[_Level, Floats] = {}
        self._levels_on: dict[str, list[_Level]] = {}

    def catch_up(self, most: float = math.inf) -> None:
        """Takes in the ledger's changes, of at most so many nodes."""
        if self._budgets_version != self._budgets.version:
            self._budgets_version, self._nodes_under = self._budgets.version, {}
            self._changed.update(dict.fromkeys(self._columns))
        used_up = {name for name, allowed in self._budgets.allowed.items() if allowed < 1}
        for name in used_up ^ self._used_up:
            self._changed.update(dict.fromkeys(self._nodes_under.pop(name, ())))
        self._used_up = used_up
        while self._changed and (most := most - 1) >= 0:
            self._update(self._changed.popitem()[0])

    def leads(self, pod: PodRequest, priority: int) -> Iterator[Lead]:
        """The nodes where the pod may fit without less important ones, the most promising first."""
        self.catch_up()
        for level in self._levels.keys() - {_LEAVING}:
            if level[1] not in self._ledger.priorities:
                del self._levels[level]
        count = len(self._names)
        short = self._shortfalls(pod, self._free[:, :, :count])
        cards = min(pod.requests, key=hardest_first, default=None)
        wanted = 0 if cards is None else 1 if cards.mig else cards.cards
        held, done = None, np.zeros(count, bool)
        for level in sorted(each for each in self._levels if each[1] < priority):
            table = self._levels[level][:, :, :count]
            held = table if held is None else _joined(held, table)
            serves = np.logical_and.reduce(short <= held[: len(short)])
            found = (serves[0] & (serves[1:].sum(axis=0) >= wanted) & ~done).nonzero()[0]
            done[found] = True
            if level == _LEAVING:
                yield from (
                    Lead(self._names[at], *level[:2], 0, 0, -math.inf) for at in found.tolist()
                )
                short, held = short - table[: len(short)], None
            elif len(found):
                with np.errstate(divide="ignore", invalid="ignore"):
                    victims, latest = _least_cost(short, held, table[_LATEST], serves, wanted)
                for at in _in_order(victims[found] * _NOT_STARTED * 2 - latest[found]):
                    column = found.item(at)
                    fewest, start = victims.item(column), latest.item(column)
                    working = 0 if start == _IDLE else fewest
                    seniority = -math.inf if start >= _NOT_STARTED else -start
                    yield Lead(self._names[column], *level[:2], fewest, working, seniority)

    def _shortfalls(self, pod: PodRequest, free: Floats) -> Floats:
        short = np.zeros((_TENANTS + 1, *free.shape[1:]))
        for field, amount in ((_MIB, pod.host_memory_mib), (_COMPUTE, pod.cpu_milli)):
            short[field, 0] = amount - free[field, 0] if amount else 0
        short[_TENANTS, 0] = np.where(free[_SEATS, 0], 0, np.inf)  # a column without a node
        if request := min(pod.requests, key=hardest_first, default=None):
            cards = free[:, 1:]
            least = self._kinds.needs(request, pod.filter, pod.allowances).mib
            short[_MIB, 1:] = least.take(cards[_KIND].astype(np.intp) - 1) - cards[_MIB]
            short[_COMPUTE, 1:] = 0 if request.mig else request.compute - cards[_COMPUTE]
            alone = pod.filter.only_unused or (request.whole or request.exclusive) > request.mig
            short[_TENANTS, 1:] = cards[_TENANTS] + (0 if alone else 1 - cards[_SEATS])
        return short

    def _update(self, name: str) -> None:
        node, column = self._ledger.node(name), self._columns.get(name)
        for level in self._levels_on.pop(name, ()):
            self._levels[level][:, :, column] = 0
        if node is None:
            if column is not None:
                self._free[:, :, column] = 0
                self._vacant.append(self._columns.pop(name))
                del self._cards[name]
            return
        if name not in self._cards or self._cards[name][0] is not node:
            column = self._enter(node)
        _, rows, kinds = self._cards[name]
        state, height = self._ledger.state(name), len(node.cards) + 1
        host = state.free_host_memory_mib, state.free_cpu_milli
        free = [(*(spare(None) if each is None else each for each in host), 0, 1, 0)]
        for each, kind in zip(state.cards, kinds, strict=True):
            card, taken = each.card, each.taken
            room = (card.bookable_mib or 0) - taken.memory_mib
            usable = card.fault is None and not card.cordoned
            compute = FULL_COMPUTE - taken.compute
            free.append((room, compute, taken.tenants, card.max_tenants, kind if usable else 0))
        self._free[: _KIND + 1, :height, column] = np.array(free).T

        held: dict[_Level, list[list[float]]] = {}
        for booking in self._ledger.bookings_on(name).values():
            standing = booking.standing
            if standing.leaves_at is not None or standing.evictable:
                level = _LEAVING if standing.leaves_at is not None else self._level_of(booking)
                if level not in held:
                    held[level] = [[0] * _FIELDS for _ in range(height)]
                _add(held[level], booking, rows)
        for level, fields in held.items():
            if level not in self._levels:
                self._levels[level] = np.zeros_like(self._free)
            self._levels[level][:, :height, column] = np.array(fields).T
        self._levels_on[name] = list(held)

    def _level_of(self, booking: Booking) -> _Level:
        covering = () if booking.standing.promised else self._budgets.covering(booking)
        for name in covering:
            self._nodes_under.setdefault(name, set()).add(booking.node)
        together = self._ledger.members.minimum(booking.standing).bit_length()
        return not self._used_up.isdisjoint(covering), booking.standing.priority, together

    def _enter(self, node: Node) -> int:
        if node.name not in self._columns:
            if not self._vacant:
                self._vacant.append(len(self._names))
                self._names.append("")
            self._columns[node.name] = self._vacant.pop()
        column = self._columns[node.name]
        self._names[column] = node.name
        _, height, width = self._free.shape
        more = (
            max(0, len(node.cards) + 1 - height),
            0 if column < width else max(64, width // 2),
        )
        if any(more):
            padding = ((0, 0), (0, more[0]), (0, more[1]))
            self._free = np.pad(self._free, padding)
            self._levels = {level: np.pad(each, padding) for level, each in self._levels.items()}
        self._free[:, :, column] = 0
        rows = {card.uuid: at for at, card in enumerate(node.cards, 1)}
        # Kind 0 stands for no card, and reads the infinite need at the end of `Needs.mib`.
        self._cards[node.name] = node, rows, [self._kinds.number(card) + 1 for card in node.cards]
        return column


def _add(fields: list[list[float]], booking: Booking, rows: dict[str, int]) -> None:
    started = _IDLE if booking.standing.idle else min(booking.standing.started, _NOT_STARTED)
    loads = peaks(booking.grants)
    parts = [(0, booking.host_memory_mib, booking.cpu_milli, 1)]
    parts += [
        (rows[uuid], load.memory_mib, load.compute, load.tenants)
        for uuid, load in loads.items()
        if uuid in rows
    ]
    for at, mib, compute, tenants in parts:
        row = fields[at]
        row[_MIB] += mib
        row[_COMPUTE] += compute
        row[_TENANTS] += tenants
        row[_PODS] += 1 / len(loads) if at else 1
        if mib > row[_MOST_MIB]:
            row[_MOST_MIB] = mib
        if compute > row[_MOST_COMPUTE]:
            row[_MOST_COMPUTE] = compute
        if started > row[_LATEST]:
            row[_LATEST] = started


def _joined(lower: Floats, upper: Floats) -> Floats:
    sums = len(_SUMS)
    return np.concatenate((lower[:sums] + upper[:sums], np.maximum(lower[sums:], upper[sums:])))


def _least_cost(
    short: Floats, held: Floats, latest: Floats, serves: Floats, cards: int
) -> tuple[Floats, Floats]:
    """For each node, the fewest victims that could do, and the latest start among them."""
    counts = np.fmax(short[_MIB] / held[_MOST_MIB], short[_COMPUTE] / held[_MOST_COMPUTE])
    counts = np.fmax(np.ceil(counts), short[_TENANTS] > 0)
    # Where every tenant must go, one with several cards counts in part on each.
    all_go = short[_TENANTS] >= held[_TENANTS]
    pods = np.where(all_go, held[_PODS], 0)
    counts = np.where(serves, np.fmax(counts, np.ceil(pods - 1e-6)), np.inf)
    if not cards:
        return counts[0], latest[0]
    if cards == 1:
        on_cards = counts[1:].min(axis=0)
    else:
        in_all = np.sort(np.where(serves, pods, np.inf)[1:], axis=0)[:cards].sum(axis=0)
        on_cards = np.maximum(np.sort(counts[1:], axis=0)[cards - 1], np.ceil(in_all - 1e-6))
    victims = np.maximum(np.maximum(on_cards, counts[0]), 1)
    # If the node itself lacks nothing, the victims are on the cards that could serve.
    of_cards = np.where(counts[1:] <= victims, latest[1:], 0).max(axis=0)
    return victims, np.where(counts[0] > 0, latest[0], of_cards)


def _in_order(costs: Floats) -> Iterator[int]:
    """Positions from the lowest cost up. The first few nearly always do, so the rest sort late."""
    first: list[int] = []
    if len(costs) > _FIRST_BATCH:
        few = np.argpartition(costs, _FIRST_BATCH)[:_FIRST_BATCH]
        yield from (first := few[np.argsort(costs[few], kind="stable")].tolist())
    seen = set(first)
    yield from (at for at in np.argsort(costs, kind="stable").tolist() if at not in seen)
