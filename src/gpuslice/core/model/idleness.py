"""For how long a tenant has done nothing on a card. Only time that is known to be idle counts."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass

IDLE_AFTER_SECONDS = 600
# After a longer gap between two looks, the driver may have dropped the samples that showed work.
_LONGEST_GAP_SECONDS = 15


class Engines(enum.Enum):
    """What the driver's samples say of a tenant's processes, since the last look."""

    QUIET = enum.auto()
    WORKING = enum.auto()
    UNNAMED = enum.auto()  # the card has worked a little, and no sample says for whom


# What the samples say, and a value that changes whenever the tenant does anything else.
Signs = tuple[Engines, Hashable]


@dataclass(slots=True)
class IdleClock:
    _marks: Hashable = None
    _seen_at: float | None = None
    _seconds: float = 0

    def see(self, signs: Signs | None, now: float) -> int | None:
        """The idle seconds so far. Without `signs` they are unknown, and then start again."""
        if signs is None:
            self._seen_at = None
            return None
        engines, marks = signs
        if (
            self._seen_at is None
            or now - self._seen_at > _LONGEST_GAP_SECONDS
            or marks != self._marks
            or engines is Engines.WORKING
        ):
            self._seconds = 0
        elif engines is Engines.QUIET:
            self._seconds += now - self._seen_at
        self._marks, self._seen_at = marks, now
        return int(self._seconds)
