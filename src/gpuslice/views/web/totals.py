"""The figures at the top of the page, and what counts as a problem."""

import enum
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuslice.cluster.outages.closed_nodes import NodeClosed
from gpuslice.views.overview.report import CardView, Overview, TenantState, TenantView
from gpuslice.views.web.room import Room


class Problem(enum.StrEnum):
    """What can be wrong with a card, the worst first."""

    OVERSOLD = "oversold"
    UNHEALTHY = "unhealthy"
    NODE_NOT_READY = "node not ready"
    AGENT_SILENT = "agent silent"
    OVER_LIMIT = "over limit"
    TRESPASSING = "trespassing"
    LINGERING = "lingering"
    CORDONED = "cordoned"
    NODE_CORDONED = "node cordoned"


class Sum(Struct):
    known_mib: int | None  # None if nothing is known of any card
    unknown_cards: int


class Totals(Struct, kw_only=True):
    nodes: int
    cards: int
    bookable: Sum
    booked: Sum
    out_of_service_mib: int  # bookable, but neither booked nor free
    used: Sum
    in_doubt: bool  # something may be booked that no card shows
    largest_share: Room | None
    largest_instance: Room | None
    teams: int
    waiting: int
    longest_wait_seconds: int | None
    troubled_cards: int
    problems: dict[Problem, int]  # how many cards have each


def is_over_limit(tenant: TenantView) -> bool:
    """Whether the tenant is over its limit. A trespasser has no limit on this card to be over."""
    return tenant.over_limit and tenant.state is not TenantState.TRESPASSING


def problems_of(card: CardView) -> list[Problem]:
    states = [tenant.state for tenant in card.tenants]
    found = (
        (Problem.OVERSOLD, card.oversold),
        (Problem.UNHEALTHY, card.fault is not None),
        (Problem.NODE_NOT_READY, card.node_closed is NodeClosed.NOT_READY),
        (Problem.AGENT_SILENT, card.agent_silent),
        (Problem.OVER_LIMIT, any(map(is_over_limit, card.tenants))),
        (Problem.TRESPASSING, TenantState.TRESPASSING in states),
        (Problem.LINGERING, TenantState.LINGERING in states),
        (Problem.CORDONED, card.cordoned),
        (Problem.NODE_CORDONED, card.node_closed is NodeClosed.CORDONED),
    )
    return [problem for problem, present in found if present]


def totals_of(
    overview: Overview, problems: Sequence[Sequence[Problem]], rooms: Sequence[Room]
) -> Totals:
    """Adds up the overview. `problems` has a list for each card."""
    cards = overview.cards
    counts = Counter(problem for of_card in problems for problem in of_card)
    waits = [each.seconds for each in overview.waiting if each.seconds is not None]
    booked = _sum([card.booked_mib for card in cards])
    booked.unknown_cards += sum(
        card.booked_mib is not None and any(tenant.booked_mib is None for tenant in card.tenants)
        for card in cards
    )
    return Totals(
        nodes=len({card.node for card in cards}),
        cards=len(cards),
        bookable=_sum([card.bookable_mib for card in cards]),
        booked=booked,
        out_of_service_mib=sum(card.idle_out_of_service_mib for card in cards),
        used=_sum([card.used_mib for card in cards]),
        in_doubt=overview.in_doubt,
        largest_share=_largest(each for each in rooms if each.profile is None),
        largest_instance=_largest(each for each in rooms if each.profile),
        teams=len(overview.teams),
        waiting=len(overview.waiting),
        longest_wait_seconds=max(waits, default=None),
        troubled_cards=sum(map(bool, problems)),
        problems={problem: counts[problem] for problem in Problem if problem in counts},
    )


def _largest(rooms: Iterable[Room]) -> Room | None:
    return max(
        rooms, key=lambda each: (each.memory_mib, not each.taints, each.compute), default=None
    )


def _sum(sizes: list[int | None]) -> Sum:
    known = [size for size in sizes if size is not None]
    return Sum(sum(known) if known or not sizes else None, len(sizes) - len(known))
