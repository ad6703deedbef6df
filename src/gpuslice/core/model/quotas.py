"""How much more a namespace may be granted."""

import enum

from msgspec import Struct


class Metered(enum.Enum):
    """What a quota limits. The value is the unit, as it follows a number."""

    MEMORY = " MiB"
    COMPUTE = "% compute"


class Charge(Struct, frozen=True):
    """What grants count for, added up over their cards."""

    memory_mib: int = 0
    compute: int = 0
    unsized_cards: int = 0

    def plus(self, other: "Charge", sign: int = 1) -> "Charge":
        return Charge(
            self.memory_mib + sign * other.memory_mib,
            self.compute + sign * other.compute,
            self.unsized_cards + sign * other.unsized_cards,
        )

    def of(self, metered: Metered) -> int:
        return self.memory_mib if metered is Metered.MEMORY else self.compute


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
