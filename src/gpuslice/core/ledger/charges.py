"""What each namespace's bookings count against its quotas.

A booking is priced only once somebody asks about its namespace, since most have no quota.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Node
from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import NO_CHARGE, Charge

ByTraits = dict[frozenset[str], Charge]


@dataclass(slots=True)
class _Account:
    unpriced: dict[str, Booking] = field(default_factory=dict)
    # Kept, since the cards may have changed or gone by the time that the booking ends.
    prices: dict[str, Charge] = field(default_factory=dict)
    promised: dict[str, Booking] = field(default_factory=dict)  # of those priced
    totals: ByTraits = field(default_factory=dict)


class Charges:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        """`nodes` is the ledger's own mapping, which it keeps current."""
        self._nodes = nodes
        self._accounts: dict[str, _Account] = {}

    def count(self, key: str, booking: Booking, sign: int) -> None:
        if (account := self._accounts.get(booking.namespace)) is None:
            account = self._accounts[booking.namespace] = _Account()
        if sign > 0:
            account.unpriced[key] = booking
            return
        if account.unpriced.pop(key, None) is None:
            account.promised.pop(key, None)
            _add(account.totals, booking, account.prices.pop(key), -1)
        if not (account.unpriced or account.prices):
            del self._accounts[booking.namespace]

    def reprice(self, bookings: Mapping[str, Booking]) -> set[str]:
        """Counts these again, as their cards have changed. Returns their namespaces."""
        charged = {key: each for key, each in bookings.items() if each.namespace and each.grants}
        for key, booking in charged.items():
            self.count(key, booking, -1)
            self.count(key, booking, 1)
        return {booking.namespace for booking in charged.values()}

    def of(self, namespace: str, priority: int | None) -> ByTraits:
        if (account := self._accounts.get(namespace)) is None:
            return {}
        while account.unpriced:
            key, booking = account.unpriced.popitem()
            node = self._nodes.get(booking.node)
            price = account.prices[key] = charge(booking.grants, node.cards if node else ())
            _add(account.totals, booking, price, 1)
            if booking.standing.promised:
                account.promised[key] = booking
        totals = account.totals.copy()
        if priority is not None:
            for key, booking in account.promised.items():
                if booking.standing.priority < priority:
                    _add(totals, booking, account.prices[key], -1)
        return totals


def _add(totals: ByTraits, booking: Booking, price: Charge, sign: int) -> None:
    total = totals.pop(booking.traits, NO_CHARGE).plus(price, sign)
    if total != NO_CHARGE:
        totals[booking.traits] = total
