"""An overview made ready for searching, and the part of it that one screen shows.

A large cluster is tens of megabytes, so the browser gets only the page that it asks for.
"""

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.team_figures import TeamView
from gpuslice.core.refusals.told import Place
from gpuslice.views.overview.build import Worked
from gpuslice.views.overview.report import CardView, TenantView, WaitingView, in_queue_order
from gpuslice.views.web.advice import Advice, Cases
from gpuslice.views.web.labels import Labels
from gpuslice.views.web.room import Room, rooms
from gpuslice.views.web.totals import Problem, is_over_limit, problems_of, totals_of

T = TypeVar("T")
Row = TypeVar("Row")

NODES_PER_PAGE = 20
CARDS_PER_PAGE = 50
REASONS_PER_PAGE = 5
TEAMS_PER_PAGE = 10
_NAMES_PER_REASON = 6
_MOST_REASON_LETTERS = 1500  # it may quote an annotation of 256 KiB


class Show(enum.StrEnum):
    ALL = "all"
    PROBLEMS = "problems"
    SUGGESTIONS = "suggestions"
    IDLE = "idle"


class TenantRow(Struct):
    tenant: TenantView
    over_limit: bool
    matches: bool  # the search names it


class CardRow(Struct):
    card: CardView
    problems: list[Problem]
    room: Room | None
    out_of_service: bool
    tenants: list[TenantRow]


class NodeRow(Struct):
    name: str
    cards: list[CardRow]
    card_count: int  # with those that the search leaves out
    labels: list[str]  # those that the search names


class Case(Struct):
    """A pod whose remedies can be opened."""

    owner: str
    is_member: bool  # of a gang
    advice: Advice | None  # None until it is opened


class ReasonRow(Struct):
    """Pods that wait for the same reason."""

    reason: str
    places: list[Place]
    count: int
    first: list[WaitingView]  # in the order of the queue
    cases: list[Case]  # those that are opened, or else the first


class Page(Struct, Generic[Row]):
    rows: list[Row]
    number: int
    pages: int
    matches: int  # cards, pods or teams, on all pages


class Entry(Struct):
    card: CardView
    problems: list[Problem]
    room: Room | None
    text: str


class Picture:
    def __init__(self, worked: Worked) -> None:
        self.overview = overview = worked.overview
        self.cases = Cases(worked.lineup)
        room = {(each.node, each.card): each for each in rooms(worked)}
        self._entries = [_entry(card, room.get((card.node, card.index))) for card in overview.cards]
        self._labels = Labels(worked.snapshot.cluster.kube_nodes)
        self._card_counts = Counter(card.node for card in overview.cards)
        self._waiting = [(each.owner.casefold(), each) for each in in_queue_order(overview.waiting)]
        self.totals = totals_of(
            overview,
            [entry.problems for entry in self._entries],
            [entry.room for entry in self._entries if entry.room],
        )

    def search(self, words: Sequence[str], show: Show) -> list[Entry]:
        """The cards that have every word, by name. Words must be in lower case."""
        entries = self._entries
        if show is Show.PROBLEMS:
            entries = [each for each in entries if each.problems]
        elif show is Show.SUGGESTIONS:
            entries = [each for each in entries if any(t.suggested_mib for t in each.card.tenants)]
        elif show is Show.IDLE:
            entries = [each for each in entries if any(t.idle for t in each.card.tenants)]
        for word in words:
            labelled = self._labels.nodes_with(word)
            entries = [each for each in entries if word in each.text or each.card.node in labelled]
        return entries

    def on_node(self, name: str) -> list[Entry]:
        return [each for each in self._entries if each.card.node == name]

    def by_node(self, entries: list[Entry], words: Sequence[str], number: int) -> Page[NodeRow]:
        groups: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            groups[entry.card.node].append(entry)
        return self._cards(_page(list(groups.values()), number, NODES_PER_PAGE), words)

    def by_room(self, entries: list[Entry], words: Sequence[str], number: int) -> Page[NodeRow]:
        """Each card has a row of its own. Cards with equal room stay in the order of names."""
        ranked = sorted(entries, key=lambda each: -each.room.memory_mib if each.room else 0)
        return self._cards(_page([[each] for each in ranked], number, CARDS_PER_PAGE), words)

    def _cards(self, page: Page[list[Entry]], words: Sequence[str]) -> Page[NodeRow]:
        labels = self._labels.matching({found[0].card.node for found in page.rows}, words)

        def row(found: list[Entry]) -> NodeRow:
            name, cards = found[0].card.node, [_card_row(entry, words) for entry in found]
            return NodeRow(name, cards, self._card_counts[name], labels[name])

        return _drawn(page, row)

    def waiting(
        self, words: Sequence[str], number: int, opened: dict[str, Advice]
    ) -> Page[ReasonRow]:
        """An opened row stays, at the end, when the queue moves it to another page."""
        waiting = self._waiting
        for word in words:
            waiting = [(text, each) for text, each in waiting if word in text]
        by_reason: dict[str, list[WaitingView]] = defaultdict(list)
        for _, each in waiting:
            by_reason[each.reason].append(each)
        page = _page(list(by_reason.values()), number, REASONS_PER_PAGE)
        shown = [pods[0].reason for pods in page.rows]
        shown += [each.reason for _, each in waiting if each.owner in opened]
        page.rows = [by_reason[reason] for reason in dict.fromkeys(shown)]
        return _drawn(page, lambda pods: self._reason_row(pods, opened))

    def _reason_row(self, pods: list[WaitingView], opened: dict[str, Advice]) -> ReasonRow:
        reason = pods[0].reason
        if len(reason) > _MOST_REASON_LETTERS:
            half = _MOST_REASON_LETTERS // 2
            reason = f"{reason[:half]} … {reason[-half:]}"
        first = [replace(pod, reason="", places=[]) for pod in pods[:_NAMES_PER_REASON]]
        able = [pod for pod in pods if pod.owner in self.cases]
        cases = [
            Case(pod.owner, pod.gang is not None, opened.get(pod.owner))
            for pod in [pod for pod in able if pod.owner in opened] or able[:1]
        ]
        return ReasonRow(reason, pods[0].places, len(pods), first, cases)

    def teams(self, words: Sequence[str], number: int) -> Page[TeamView]:
        """A team is matched as the start of its pods' names is, with the slash."""
        found = [
            [each]
            for each in self.overview.teams
            if all(word in f"{each.namespace}/".casefold() for word in words)
        ]
        return _drawn(_page(found, number, TEAMS_PER_PAGE), lambda only: only[0])


def _page(groups: list[list[T]], number: int, size: int) -> Page[list[T]]:
    """One page of groups. A number out of range gives the nearest, since pages come and go."""
    pages = max(1, -(-len(groups) // size))
    number = min(max(number, 1), pages)
    return Page(groups[(number - 1) * size : number * size], number, pages, sum(map(len, groups)))


def _drawn(page: Page[T], row: Callable[[T], Row]) -> Page[Row]:
    return Page(list(map(row, page.rows)), page.number, page.pages, page.matches)


def _entry(card: CardView, room: Room | None) -> Entry:
    problems = problems_of(card)
    names = [card.node, card.model, card.uuid or "", f"{card.mig} MIG" if card.mig else ""]
    names += [*problems, *(each.owner for each in card.kept), *map(_names_of, card.tenants)]
    return Entry(card, problems, room, " ".join(names).casefold())


def _names_of(tenant: TenantView) -> str:
    return " ".join([tenant.owner, tenant.container, *tenant.mig])


def _card_row(entry: Entry, words: Sequence[str]) -> CardRow:
    tenants = [
        TenantRow(each, is_over_limit(each), any(w in _names_of(each).casefold() for w in words))
        for each in entry.card.tenants
    ]
    card = replace(entry.card, tenants=[])
    return CardRow(card, entry.problems, entry.room, card.out_of_service, tenants)
