"""What teams' guarantees do for a pod that waits, or against it, in words."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from gpuslice.cluster.waiting import listed
from gpuslice.core.ledger.teams import card_memory
from gpuslice.core.queueing.gangs import still_needed
from gpuslice.core.queueing.promises import Promises
from gpuslice.core.queueing.room import Room
from gpuslice.core.queueing.seating import Seating
from gpuslice.core.queueing.waiters import Waiter
from gpuslice.offline.forecast import Forecast


class Guarantees:
    """Ask only while the forecast is at rest."""

    def __init__(self, forecast: Forecast) -> None:
        self._forecast, self._cycle, self._teams = forecast, forecast.cycle, forecast.cycle.teams
        room = forecast.cycle.room
        self._without_terms = Room(room.ledger, room.placer, room.rules, room.budgets)
        self._said: dict[Hashable, str] = {}

    def about(self, waiter: Waiter) -> str:
        """For a queued pod that has no room kept. Nothing, if guarantees play no part."""
        forecast, queue = self._forecast, self._cycle.queue
        if not self._teams.guaranteed_mib or waiter.key in self._cycle.promises:
            return ""
        members = queue.members(waiter.gang.name) if waiter.gang else [waiter]
        state = (
            queue.line_of(waiter.key),
            len(members),
            len(forecast.placed),
            len(forecast.evictions),
        )
        if state not in self._said:
            self._teams.catch_up(forecast.now)
            self._said[state] = " ".join(self._sentences(waiter, members))
        return self._said[state]

    def _sentences(self, waiter: Waiter, members: Sequence[Waiter]) -> Iterator[str]:
        forecast, teams = self._forecast, self._teams
        needed = still_needed(forecast.ledger, members, forecast.now) if waiter.gang else 1
        is_served = any(each.key in self._cycle.promises for each in members)
        if is_served or len(members) < needed or waiter.scope() is None:
            return
        if teams.guarantee(waiter.team) and any(each.request.requests for each in members):
            asked = sum(sorted(teams.least_mib(each.request) for each in members)[:needed])
            yield self._about_own(waiter, asked)
        if barred := self._about_others(waiter):
            yield barred

    def _about_own(self, waiter: Waiter, asked_mib: int) -> str:
        teams, it = self._teams, "its gang" if waiter.gang else "it"
        taken, guarantee = teams.taken(waiter.team), teams.guarantee(waiter.team)
        lead = f"Its team has or is getting {taken} MiB and is guaranteed {guarantee} MiB"
        if taken + max(1, asked_mib) > guarantee:
            return f"{lead}. {it.capitalize()} would go beyond that, so it takes no room back."
        if not self._cycle.rules.preempts:
            return f"{lead}, but preemption is off."
        if not waiter.preempts:
            return f"{lead}, but this pod may not preempt."
        if not teams.has_lent(waiter.team):
            return f"{lead}, but no other team borrows."
        return f"{lead}, but no borrowers that may be evicted would make room for {it} within that."

    def _about_others(self, waiter: Waiter) -> str:
        """Tries its priority as if nobody had a guarantee, to see whether one is in its way."""
        ledger, teams = self._forecast.ledger, self._teams
        if not self._without_terms.outranks_any(waiter.priority):
            return ""
        seating = Seating(self._without_terms, self._cycle.queue, Promises(ledger))
        seats = seating.find(waiter, None, self._forecast.now).seats
        victims = [e for _, found in seats for key in found.victims if (e := ledger.booking(key))]
        lost = Counter[str]()
        for victim in victims:
            lost[victim.namespace] += card_memory(victim)
        protected = [
            team
            for team, mib in lost.items()
            if team != waiter.team and teams.guarantee(team) and max(1, mib) > teams.above(team)
        ]
        if not protected:
            return ""
        return (
            f"By priority it would evict {listed([each.owner for each in victims])}, but the "
            f"guarantee of {listed(protected)} keeps it from that."
        )
