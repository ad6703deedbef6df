"""How much more a namespace may be granted."""

import enum
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

# Parts of a card are in millionths, rounded down, so those that fill one add up to no more than it.
ONE_CARD = 1_000_000
ONE_PERCENT = ONE_CARD // 100


class Metered(enum.Enum):
    """What a quota limits. The value is the field of `Charge` that counts it."""

    MEMORY = "memory_mib"
    COMPUTE = "compute"
    CARDS = "card_parts"
    MEMORY_PERCENT = "memory_parts"
    SLOTS = "slots"

    def describe(self, amount: int) -> str:
        """Parts are rounded up, so that amounts which pass a limit are seen to pass it."""
        thousandths = -(-amount * 1000 // ONE_CARD)
        match self:
            case Metered.MEMORY:
                return f"{amount} MiB"
            case Metered.COMPUTE:
                return f"{amount}% compute"
            case Metered.CARDS:
                return f"{thousandths / 1000:.10g} card{'s' * (thousandths != 1000)}"
            case Metered.MEMORY_PERCENT:
                return f"{thousandths / 10:.10g}% of a card's memory"
            case Metered.SLOTS:
                return f"{amount} slot{'s' * (amount != 1)}"


class Charge(Struct, frozen=True):
    """What grants count for, added up over their cards."""

    memory_mib: int = 0
    compute: int = 0
    unsized_cards: int = 0
    card_parts: int = 0
    memory_parts: int = 0
    slots: int = 0

    def plus(self, other: "Charge", sign: int = 1) -> "Charge":
        return Charge(*map(add if sign > 0 else sub, astuple(self), astuple(other)))

    def times(self, count: int) -> "Charge":
        return Charge(*(count * each for each in astuple(self)))

    def of(self, metered: Metered) -> int:
        amount: int = getattr(self, metered.value)
        return amount


NO_CHARGE = Charge()


class Allowance(Struct, frozen=True):
    """One limit of one quota, and what has been granted under it."""

    source: str
    metered: Metered
    limit: int
    granted: int

    def cannot_measure(self, charge: Charge) -> bool:
        return self.metered is Metered.MEMORY and charge.unsized_cards > 0

    def admits(self, charge: Charge) -> bool:
        more = charge.of(self.metered)
        return not self.cannot_measure(charge) and (not more or self.granted + more <= self.limit)
