"""Who may be evicted for a pod, and what a set of victims costs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Amounts, Booking
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.preemption.rights import Rights

# A terminating pod that could not be evicted is still waited for, if it ends so soon.
SOON_SECONDS = 60.0
# So long after its grace period a terminating pod is taken to be stuck.
OVERDUE_SECONDS = 120.0
# Kubernetes adds this to each priority in a sum, so that one more victim never costs less.
PRIORITY_OFFSET = 1 << 31


class Budgets:
    """Disruption budgets. This class has none: `covering` says which apply to a pod."""

    def __init__(self) -> None:
        self.allowed: dict[str, int] = {}  # how many more pods each lets go, by its name
        self.version = 0  # it rises when `covering` may answer otherwise

    def covering(self, booking: Booking) -> tuple[str, ...]:
        return ()

    def spend(self, victim: Booking, pods: int = 1) -> None:
        """Counts an eviction ahead of the budget's own controller, or with -1 takes that back."""
        for name in self.covering(victim):
            self.allowed[name] -= pods


class Victim(NamedTuple):
    key: str
    booking: Booking
    priority: int
    started: float
    budgets: tuple[str, ...]
    idle: bool = False  # with all of its gang


class Cost(NamedTuple):
    """What a set of victims costs, in kube-scheduler's order, to which we add `working`."""

    budgets_broken: int = 0
    top_priority: float = -math.inf
    priority_sum: int = 0
    victims: int = 0
    working: int = 0  # those of them that are not known to be idle
    seniority: float = -math.inf  # minus the earliest start among those of the top priority


@dataclass(frozen=True, kw_only=True)
class Preemptor:
    request: PodRequest
    others: Amounts
    priority: int
    now: float
    evicts: bool = True  # if not, it only takes room that is kept for less important pods
    gang: str = ""
    shares: tuple[str, ...] = ()
    team_rights: Rights | None = None
    needs: Callable[[Booking], bool] = lambda _: False  # pods without which it could not run

    @cached_property
    def rights(self) -> Rights:
        return self.team_rights or Rights(self.priority)


class Preemption(Struct, frozen=True):
    """A place for a pod, and the keys of the bookings that must end first."""

    placement: Placement
    victims: tuple[str, ...] = ()
    leaving: tuple[str, ...] = ()  # they are terminating already
    displaced: tuple[str, ...] = ()  # room that was only kept for less important pods
    cost: Cost = Cost()

    @property
    def rank(self) -> tuple[Cost, int, int]:
        return self.cost, len(self.leaving), len(self.displaced)


def is_leaving(standing: Standing, now: float) -> bool:
    return standing.leaves_at is not None and now < standing.leaves_at + OVERDUE_SECONDS


def is_worth_waiting_for(standing: Standing, pod: Preemptor) -> bool:
    if standing.leaves_at is None or not is_leaving(standing, pod.now):
        return False
    return standing.priority < pod.rights.below or standing.leaves_at < pod.now + SOON_SECONDS


def most_important_first(victim: Victim) -> tuple[int, bool, float, str]:
    return -victim.priority, victim.idle, victim.started, victim.key


def breaking_budgets(victims: Sequence[Victim], allowed: Mapping[str, int]) -> set[str]:
    """The keys of the victims that their budgets have no allowance left for."""
    spent: dict[str, int] = {}
    breaking = set()
    for victim in sorted((each for each in victims if each.budgets), key=most_important_first):
        for name in victim.budgets:
            spent[name] = spent.get(name, 0) + 1
            if spent[name] > allowed.get(name, 0):
                breaking.add(victim.key)
    return breaking


def cost_of(victims: Sequence[Victim], allowed: Mapping[str, int]) -> Cost:
    if not victims:
        return Cost()
    priorities = [victim.priority for victim in victims]
    top = max(priorities)
    return Cost(
        len(breaking_budgets(victims, allowed)) if allowed else 0,
        top,
        sum(priorities) + PRIORITY_OFFSET * len(victims),
        len(victims),
        len(victims) - sum([victim.idle for victim in victims]),
        -min([victim.started for victim in victims if victim.priority == top]),
    )
