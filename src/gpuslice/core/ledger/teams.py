"""The card memory that each team is guaranteed, has and has lately borrowed.

A team is a namespace. Nothing is counted until one of them has a guarantee or a weight.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from msgspec import Struct

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Node
from gpuslice.core.model.grants import peaks
from gpuslice.core.model.requests import PodRequest, Role

K = TypeVar("K")

HALF_LIFE_SECONDS = 86_400.0  # of what a team has borrowed
# The past counts for more than the present, or teams with large pods would stay behind.
_RECENT_WEIGHT = 8


class Terms(Struct, frozen=True):
    guaranteed_mib: int = 0
    weight: float = 1


_NO_TERMS = Terms()


def card_memory(booking: Booking) -> int:
    return sum(load.memory_mib for load in peaks(booking.grants).values())


def usable_cards(node: Node) -> list[int]:
    """The sizes of those that can be booked."""
    return [c.bookable_mib for c in node.cards if c.bookable_mib and not (c.fault or c.cordoned)]


@dataclass(slots=True)
class _OnNode:
    sizes: list[int]
    used: Counter[str]
    kept: Counter[str]
    held: Counter[str]


class Teams:
    def __init__(self, ledger: Ledger) -> None:
        self.terms: Mapping[str, Terms] = {}
        self.capacity_mib = self.guaranteed_mib = 0  # the second as written, added up
        self.used = Counter[str]()  # by pods that are not terminating
        self._kept = Counter[str]()
        self._held = Counter[str]()
        self._sizes = Counter[int]()
        self._ledger = ledger
        self._changed: dict[str, None] | None = None
        self._nodes: dict[str, _OnNode] = {}
        self._recent: dict[str, tuple[float, float]] = {}  # the mean borrowed, and as of when
        self._now = 0.0

    def set_terms(self, terms: Mapping[str, Terms]) -> None:
        for team in self.used:
            self._settle(team)
        self.terms = terms
        self.guaranteed_mib = sum(each.guaranteed_mib for each in terms.values())
        if terms and self._changed is None:
            self._changed = self._ledger.follow()

    def catch_up(self, now: float) -> None:
        self._now = now
        while self._changed:
            self._update(self._changed.popitem()[0])

    def guarantee(self, team: str) -> int:
        """Scaled down, if the guarantees add up to more than the cards."""
        mib = self.terms.get(team, _NO_TERMS).guaranteed_mib
        is_short = self.guaranteed_mib > self.capacity_mib
        return mib * self.capacity_mib // self.guaranteed_mib if is_short else mib

    def taken(self, team: str) -> int:
        """With the room that is being made for its pods. A hold does not use a guarantee up."""
        return self.used[team] + self._kept[team]

    def above(self, team: str, with_kept: bool = False, with_held: bool = False) -> int:
        """How much it borrows, or less than nothing."""
        more = with_kept * self._kept[team] + with_held * self._held[team]
        return self.used[team] + more - self.guarantee(team)

    def lent_to(self, booking: Booking) -> int:
        """The same for a booking's team. Holds are the first to be borrowed, and pods the last."""
        return self.above(booking.namespace, booking.standing.promised, booking.standing.held)

    def figures(self) -> object:
        """A value that is equal for as long as every team has the same claims."""
        return self.capacity_mib, dict(self.used), dict(self._kept), dict(self._held)

    def least_mib(self, pod: PodRequest) -> int:
        """What the pod would book on the smallest cards. A MIG profile counts for nothing."""
        smallest, running, most = min(self._sizes, default=0), 0, 0
        for each in pod.requests:
            part = 100 if each.whole and not each.mig else each.memory_percent or 0
            share = min(each.memory_mib or 0, smallest) if each.up_to_total else each.memory_mib
            mib = each.cards * (share or int(smallest * part // 100))
            most = max(most, running + mib)
            running += 0 if each.role is Role.INIT else mib
        return most

    def has_lent(self, team: str) -> bool:
        """Whether another team is above its guarantee."""
        others = {*self.used, *self._kept, *self._held} - {team}
        return any(self.above(each, with_kept=True, with_held=True) > 0 for each in others)

    def appetite(self, team: str) -> float:
        """What it borrows now and has lately, for its weight. The least goes first."""
        borrowed = max(
            0, self.above(team, with_kept=True, with_held=True)
        ) + _RECENT_WEIGHT * self._recently(team)
        weight = self.terms.get(team, _NO_TERMS).weight
        return borrowed / weight if weight else math.inf

    def _recently(self, team: str) -> float:
        mean, then = self._recent.get(team, (0, self._now))
        kept = math.exp2(-max(0, self._now - then) / HALF_LIFE_SECONDS)
        return mean * kept + max(0, self.above(team)) * (1 - kept)

    def _settle(self, team: str) -> None:
        self._recent[team] = self._recently(team), self._now

    def _update(self, name: str) -> None:
        node, before = self._ledger.node(name), self._nodes.pop(name, None)
        after = _OnNode(usable_cards(node) if node else [], Counter(), Counter(), Counter())
        for booking in self._ledger.bookings_on(name).values() if node else ():
            if booking.grants and (standing := booking.standing).leaves_at is None:
                counts = (
                    after.held if standing.held else after.kept if standing.promised else after.used
                )
                counts[booking.namespace] += card_memory(booking)
        if node is not None:
            self._nodes[name] = after
        if after == before:
            return
        for team in after.used.keys() | (before.used.keys() if before else ()):
            self._settle(team)
        for on_node, sign in ((after, 1), (before, -1)) if before else ((after, 1),):
            self.capacity_mib += sign * sum(on_node.sizes)
            _add(self._sizes, Counter(on_node.sizes), sign)
            _add(self.used, on_node.used, sign)
            _add(self._kept, on_node.kept, sign)
            _add(self._held, on_node.held, sign)
        if len(self._recent) > 2 * len(self.used) + 1024:  # namespaces come and go
            known = [each for each in self._recent if each in self.used or self._recently(each) > 1]
            self._recent = {each: self._recent[each] for each in known}


def _add(totals: Counter[K], part: Counter[K], sign: int) -> None:
    for key, amount in part.items():
        totals[key] += sign * amount
        if not totals[key]:
            del totals[key]
