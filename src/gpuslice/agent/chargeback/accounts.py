"""Each pod's card-time so far, kept on disk so that a restart neither loses nor repeats any."""

import logging
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from gpuslice.files import stored

log = logging.getLogger(__name__)

_HOLD_SECONDS = 60  # for how long a measurement stands in for those that are missing


class Account(Struct, kw_only=True, omit_defaults=True):
    """One pod's time on the cards of one model. It starts at zero, and never falls."""

    uid: str
    pod: str
    model: str
    labels: dict[str, str] = {}
    # Unix times, between which the card-seconds are counted.
    since: float
    until: float
    booked: float = 0
    used: float = 0
    unmeasured: float = 0  # the part of `booked` in which its use was not known
    # What each further second adds.
    booked_cards: float = 0
    used_cards: float | None = None
    measured_at: float = 0

    @property
    def key(self) -> tuple[str, str, float]:
        return self.uid, self.model, self.since

    def advance(self, now: float) -> None:
        seconds = max(0, now - self.until)  # the clock may have been set back
        measured = 0.0
        if self.used_cards is not None:
            measured = min(seconds, max(0, self.measured_at + _HOLD_SECONDS - self.until))
            self.used += measured * self.used_cards
        self.unmeasured += (seconds - measured) * self.booked_cards
        self.booked += seconds * self.booked_cards
        self.until += seconds


class Accounts(Struct, frozen=True):
    VERSION: ClassVar[int] = 1
    accounts: tuple[Account, ...] = ()


class AccountFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.accounts: tuple[Account, ...] = ()  # as the disk has them
        try:
            self.accounts = stored.decode(path.read_bytes(), Accounts, str(path)).accounts
        except FileNotFoundError:
            pass
        except stored.NewerFormat:
            raise
        except stored.UnreadableRecord as error:
            log.warning("%s; card-time that was not scraped from it is lost", error)

    def save(self, accounts: tuple[Account, ...]) -> None:
        if accounts != self.accounts:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            stored.write_atomically(self._path, stored.encode(Accounts(accounts)).encode(), 0o600)
            self.accounts = accounts
