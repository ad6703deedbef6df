"""Taking a card out of use when it fails, and bringing it back once it has been well for long."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.hardware import faults
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.hardware.driver.xids import APPLICATION_XIDS
from gpuslice.kube.events import Event

UNHEALTHY = "GpuUnhealthy"
RECOVERED = "GpuRecovered"


@dataclass(frozen=True, kw_only=True)
class Check:
    cards: Sequence[Card] = ()
    # Why NVML could not read a card, by index. None if it could not even count them.
    failures: Mapping[int, str] | None = None
    xids: Sequence[tuple[str, int]] = ()
    needing_reset: Sequence[str] = ()
    cause: str = "NVML does not list it"  # for a missing card that has no failure of its own
    readings: Sequence[Reading] = ()


class Health:
    def __init__(self, recovery_seconds: float) -> None:
        self.news: list[Event] = []  # whoever posts one removes it
        self._recovery = recovery_seconds
        self._known: dict[str, Card] = {}
        self._seen: set[str] = set()
        self._faults: dict[str, tuple[str, float]] = {}  # with when it was last seen

    def recover(self, published: Iterable[Card], now: float) -> None:
        """Takes up the published cards and their faults, since a restart of ours cures nothing."""
        for card in published:
            self._known[card.uuid] = card
            if card.fault is not None:
                self._faults[card.uuid] = (card.fault, now)

    def review(self, check: Check, now: float) -> list[Card]:
        """Takes in a check, and returns the cards with their faults.

        A lost card stays on the list, so that people see it, unless another has its index. One that
        had gone before we started, and that NVML does not count, was taken out.
        """
        present = {card.uuid: card for card in check.cards}
        self._known |= present
        self._seen |= present.keys()
        troubles = self._troubles(check)
        for uuid, trouble in troubles.items():
            if uuid not in self._faults:
                message = f"{self._named(uuid)} takes no new pods, because {trouble}"
                self.news.append(Event(UNHEALTHY, message))
            self._faults[uuid] = (trouble, now)
        for uuid, (_, seen_at) in list(self._faults.items()):
            if uuid not in troubles and now - seen_at >= self._recovery:
                del self._faults[uuid]
                message = f"{self._named(uuid)} is back, after {self._recovery:g} s of clean checks"
                self.news.append(Event(RECOVERED, message, "Normal"))
        by_index = {
            card.index: card
            for card in self._known.values()
            if card.uuid in self._seen or check.failures is None or card.index in check.failures
        }
        by_index |= {card.index: card for card in check.cards}
        return [
            replace(card, fault=self._faults.get(card.uuid, (None,))[0])
            for _, card in sorted(by_index.items())
        ]

    def _troubles(self, check: Check) -> dict[str, str]:
        troubles = {
            uuid: f"it reported XID {xid}"
            for uuid, xid in check.xids
            if xid not in APPLICATION_XIDS and uuid in self._known
        }
        troubles |= dict.fromkeys(check.needing_reset, faults.NEEDS_RESET)
        for uuid in self._known.keys() - {card.uuid for card in check.cards}:
            cause = (check.failures or {}).get(self._known[uuid].index)
            troubles[uuid] = faults.unreadable(cause) if cause else check.cause
        return troubles

    def _named(self, uuid: str) -> str:
        return f"card {self._known[uuid].index} ({uuid})"
