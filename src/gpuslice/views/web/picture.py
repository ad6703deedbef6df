"""An overview made ready for searching, and the part of it that one screen shows.

A large cluster is tens of megabytes, so the browser gets only the page that it asks for.
"""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.team_figures import TeamView
from gpuslice.views.overview.report import (
    CardView,
    Overview,
    TenantView,
    WaitingView,
    in_queue_order,
)
from gpuslice.views.web.totals import Problem, is_over_limit, problems_of, totals_of

T = TypeVar("T")
Row = TypeVar("Row")

NODES_PER_PAGE = 20
REASONS_PER_PAGE = 5
TEAMS_PER_PAGE = 10
_NAMES_PER_REASON = 6
_MOST_REASON_LETTERS = 1500  # it may quote an annotation of 256 KiB


class Show(enum.StrEnum):
    ALL = "all"
    PROBLEMS = "problems"
    SUGGESTIONS = "suggestions"


class TenantRow(Struct):
    tenant: TenantView
    over_limit: bool
    matches: bool  # the search names it


class CardRow(Struct):
    card: CardView
    problems: list[Problem]
    tenants: list[TenantRow]


class NodeRow(Struct):
    name: str
    cards: list[CardRow]
    card_count: int  # with those that the search leaves out


class ReasonRow(Struct):
    """Pods that wait for the same reason."""

    reason: str
    count: int
    first: list[WaitingView]  # in the order of the queue


class Page(Struct, Generic[Row]):
    rows: list[Row]
    number: int
    pages: int
    matches: int  # cards, pods or teams, on all pages


class _Entry(Struct):
    card: CardView
    problems: list[Problem]
    text: str


class Picture:
    def __init__(self, overview: Overview) -> None:
        self.overview = overview
        self._entries = [_entry(card) for card in overview.cards]
        self._entries.sort(key=lambda entry: (entry.card.node, entry.card.index))
        self._card_counts: dict[str, int] = defaultdict(int)
        for card in overview.cards:
            self._card_counts[card.node] += 1
        self._waiting = [(each.owner.casefold(), each) for each in in_queue_order(overview.waiting)]
        self.totals = totals_of(overview, [entry.problems for entry in self._entries])

    def nodes(self, words: Sequence[str], show: Show, number: int) -> Page[NodeRow]:
        """A page of nodes, with the cards that have every word. Words must be in lower case."""
        entries = self._entries
        if show is Show.PROBLEMS:
            entries = [each for each in entries if each.problems]
        elif show is Show.SUGGESTIONS:
            entries = [each for each in entries if any(t.suggested_mib for t in each.card.tenants)]
        for word in words:
            entries = [each for each in entries if word in each.text]
        by_node: dict[str, list[_Entry]] = defaultdict(list)
        for entry in entries:
            by_node[entry.card.node].append(entry)

        def row(name: str, found: list[_Entry]) -> NodeRow:
            cards = [_card_row(entry, words) for entry in found]
            return NodeRow(name, cards, self._card_counts[name])

        return _page(by_node, row, number, NODES_PER_PAGE)

    def waiting(self, words: Sequence[str], number: int) -> Page[ReasonRow]:
        waiting = self._waiting
        for word in words:
            waiting = [(text, each) for text, each in waiting if word in text]
        by_reason: dict[str, list[WaitingView]] = defaultdict(list)
        for _, each in waiting:
            by_reason[each.reason].append(each)
        return _page(by_reason, _reason_row, number, REASONS_PER_PAGE)

    def teams(self, words: Sequence[str], number: int) -> Page[TeamView]:
        """A team is matched as the start of its pods' names is, with the slash."""
        found = {
            each.namespace: [each]
            for each in self.overview.teams
            if all(word in f"{each.namespace}/".casefold() for word in words)
        }
        return _page(found, lambda _, only: only[0], number, TEAMS_PER_PAGE)


def _page(
    groups: dict[str, list[T]], row: Callable[[str, list[T]], Row], number: int, size: int
) -> Page[Row]:
    """One page of rows. A number out of range gives the nearest, since pages come and go."""
    pages = max(1, -(-len(groups) // size))
    number = min(max(number, 1), pages)
    keys = list(groups)[(number - 1) * size : number * size]
    rows = [row(key, groups[key]) for key in keys]
    return Page(rows, number, pages, sum(map(len, groups.values())))


def _entry(card: CardView) -> _Entry:
    problems = problems_of(card)
    names = [card.node, card.model, card.uuid or "", "MIG" if card.mig else "", *problems]
    names += [each.owner for each in card.kept]
    return _Entry(card, problems, " ".join([*names, *map(_names_of, card.tenants)]).casefold())


def _names_of(tenant: TenantView) -> str:
    return " ".join([tenant.owner, tenant.container, *tenant.mig])


def _card_row(entry: _Entry, words: Sequence[str]) -> CardRow:
    tenants = [
        TenantRow(each, is_over_limit(each), any(w in _names_of(each).casefold() for w in words))
        for each in entry.card.tenants
    ]
    return CardRow(replace(entry.card, tenants=[]), entry.problems, tenants)


def _reason_row(reason: str, pods: list[WaitingView]) -> ReasonRow:
    if len(reason) > _MOST_REASON_LETTERS:
        half = _MOST_REASON_LETTERS // 2
        reason = f"{reason[:half]} … {reason[-half:]}"
    first = [replace(pod, reason="") for pod in pods[:_NAMES_PER_REASON]]
    return ReasonRow(reason, len(pods), first)
