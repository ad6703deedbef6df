"""Cards that answer every request alike when idle, and what a request needs of each such kind."""

import math
from collections.abc import Hashable
from itertools import chain

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from gpuslice.core.model.cards import TYPICAL_CARD_MIB, Card
from gpuslice.core.model.grants import charge, grant_for, instance_grant
from gpuslice.core.model.mig_candidates import instances_for
from gpuslice.core.model.quotas import Allowance, Charge
from gpuslice.core.model.requests import CardFilter, Request

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]


def size_of(card: Card) -> int:
    size = (card.bookable_mib or card.usable_mib) if card.mig else card.usable_mib
    return TYPICAL_CARD_MIB if size is None else max(size, 1)


class Needs(Struct, frozen=True):
    """What one request needs of a card. The arrays have an entry for each kind of card."""

    mib: Floats  # the least room that it must have; infinite where no card will do
    least: float
    same_for_all: float | None  # that, if it is also what the request takes
    taken_mib: Floats
    card_mib: Floats


class CardTypes:
    def __init__(self) -> None:
        self.cards: list[Card] = []  # an idle one of each
        self._sizes: Floats = np.zeros(1)
        self._numbers: dict[Hashable, int] = {}

    def number(self, card: Card) -> int:
        fixed = frozenset((each.profile, each.memory_mib, each.compute) for each in card.instances)
        selectable = card.capability, card.brand, card.driver, card.cuda
        sizes = card.total_mib, card.usable_mib
        key = (card.model, sizes, selectable, card.mig, card.profiles, fixed)
        if key not in self._numbers:
            self._numbers[key] = len(self.cards)
            instances = tuple(replace(each, unusable=False) for each in card.instances)
            self.cards.append(replace(card, unmanaged_mib=0, instances=instances))
            self._sizes = np.array([*(each.usable_mib or 0 for each in self.cards), 0.0])
        return self._numbers[key]

    def needs(
        self, request: Request, accepted: CardFilter, allowances: tuple[Allowance, ...]
    ) -> Needs:
        mib = [
            _least_mib(request, card, accepted) if accepted.accepts_model(card) else math.inf
            for card in self.cards
        ]
        if allowances:
            mib = _within_quotas(request, self.cards, mib, allowances)
        if request.memory_mib and not request.up_to_total:
            taken = [float(request.memory_mib)] * len(mib)
        else:
            taken = [grant_for(request, card).memory_mib or math.inf for card in self.cards]
        same = mib[0] if len({*mib, *taken}) == 1 and mib[0] < math.inf else None
        mib.append(math.inf)  # for a cluster with no card at all
        return Needs(
            np.array(mib), float(min(mib)), same, np.array([*taken, math.inf]), self._sizes
        )


def _least_mib(request: Request, card: Card, accepted: CardFilter) -> float:
    if request.mig != card.mig:
        return math.inf
    if request.mig:
        instances = instances_for(request, card)
        selected = (e for e in instances if accepted.may_select(request.container, card, e))
        return min((each.memory_mib for each in selected), default=math.inf)
    if not accepted.may_select(request.container, card):
        return math.inf
    if request.memory_mib and card.total_mib is not None and not request.up_to_total:
        return request.memory_mib
    if card.usable_mib is None:
        return 0 if request.whole or request.exclusive else math.inf
    # Where a request means all of a card, it takes what a little unmanaged memory leaves.
    least_whole = max(0, card.usable_mib - card.tolerated_mib)
    if request.whole or request.memory_percent == 100:
        return least_whole
    mib = request.memory_mib or grant_for(request, card).memory_mib or 0
    if request.up_to_total and mib <= (card.total_mib or 0):
        return min(mib, least_whole)
    return mib


def _within_quotas(
    request: Request, cards: list[Card], mib: list[float], allowances: tuple[Allowance, ...]
) -> list[float]:
    """`mib`, made infinite for each kind that the quotas rule out, however cheap the request's
    other cards may be: a node may have several kinds."""
    costs = [_least_charges(request, card, least) for card, least in zip(cards, mib, strict=True)]
    cheapest = Charge(*map(min, zip(*map(astuple, chain(*costs)), strict=True)))
    others = cheapest.times(request.cards - 1)

    def admitted(cost: Charge) -> bool:
        total = cost.plus(others)
        return all(allowance.admits(total) for allowance in allowances)

    return [
        least if any(map(admitted, of_kind)) else math.inf
        for least, of_kind in zip(mib, costs, strict=True)
    ]


def _least_charges(request: Request, card: Card, least_mib: float) -> list[Charge]:
    """For one card of this kind, or for each size of instance on it."""
    if least_mib == math.inf:
        return []
    if request.mig:
        sizes = {each.profile: each for each in instances_for(request, card)}.values()
        return [charge((instance_grant(request, card, each),), (card,)) for each in sizes]
    grant = grant_for(request, card)
    if grant.memory_mib is not None:
        grant = replace(grant, memory_mib=int(least_mib))
    return [charge((grant,), (card,))]
