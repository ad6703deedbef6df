"""Whose room a pod may take: by its priority, or to get its team's guarantee back."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from gpuslice.core.ledger.states import Booking
from gpuslice.core.ledger.teams import Teams, card_memory

SYSTEM_CRITICAL = 2_000_000_000  # the lowest priority of Kubernetes' own two classes

Unit = Sequence[Booking]  # pods that go together: one, a gang, or those of a claim


class Rights:
    """Kubernetes' rule: any pod of a lower priority."""

    def __init__(self, below: int) -> None:
        self.below = below

    def may_take(self, booking: Booking, with_others: bool = False) -> bool:
        """`with_others` if it would go only because its gang or its claim's pods do."""
        return booking.standing.evictable and booking.standing.priority < self.below

    def too_many(self, units: Sequence[Unit]) -> Unit | None:
        """One to leave alone, if each of these may be taken but not all of them."""
        return None


class ByPriority(Rights):
    """The same, but no other team is taken below its guarantee."""

    def __init__(self, below: int, team: str, teams: Teams) -> None:
        super().__init__(below)
        self.has_barred = False  # a guarantee has saved a pod from it
        self._team, self._teams = team, teams

    def may_take(self, booking: Booking, with_others: bool = False) -> bool:
        if not super().may_take(booking):
            return False
        team = booking.namespace
        if team == self._team or not self._teams.guarantee(team):
            return True
        is_free = self._teams.lent_to(booking) >= max(1, card_memory(booking))
        self.has_barred |= not is_free
        return is_free

    def too_many(self, units: Sequence[Unit]) -> Unit | None:
        for team, taken in _by_team(units).items():
            is_covered = team != self._team and self._teams.guarantee(team)
            if is_covered and taken > self._teams.above(team):
                self.has_barred = True
                return max((each for each in units if each[0].namespace == team), key=_memory)
        return None


class Reclaiming(Rights):
    """Pods of any priority, one at a time for as long as their team is above its guarantee.

    The last one may take its team below it. That team cannot then take the room back, since the
    pod would put it above its guarantee again.
    """

    def __init__(self, team: str, teams: Teams, now: float, least_runtime: float) -> None:
        super().__init__(SYSTEM_CRITICAL)
        self.has_spared = False  # a pod was too young
        self.is_strict = False  # no team may go below its guarantee at all
        self._team, self._teams = team, teams
        self._now, self._least_runtime = now, least_runtime

    def may_take(self, booking: Booking, with_others: bool = False) -> bool:
        standing, team = booking.standing, booking.namespace
        if team == self._team or not super().may_take(booking):
            return False
        if self._teams.lent_to(booking) <= 0 or not (booking.grants or with_others):
            return False
        # One that has not started has no work to lose.
        is_young = self._now < standing.started + self._least_runtime < math.inf
        if is_young and self._least_runtime and not standing.promised:
            self.has_spared = True
            return False
        return True

    def too_many(self, units: Sequence[Unit]) -> Unit | None:
        for team, taken in _by_team(units).items():
            own = sorted((each for each in units if each[0].namespace == team), key=_memory)
            if self.is_strict and taken > self._teams.above(team):
                return own[-1]
            if taken - _memory(own[-1]) >= self._teams.above(team):
                return own[0]
        return None

    def cuts_deep(self, victims: Iterable[Booking]) -> bool:
        """Whether some team would be left below its guarantee."""
        taken = _by_team([[each] for each in victims])
        return any(mib > self._teams.above(team) for team, mib in taken.items())


def _memory(unit: Unit) -> int:
    return sum(map(card_memory, unit))


def _by_team(units: Sequence[Unit]) -> Counter[str]:
    taken = Counter[str]()
    for unit in units:
        taken[unit[0].namespace] += _memory(unit)
    return taken
