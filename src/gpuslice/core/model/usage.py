"""What tenants use of their cards, and the most that they have used.

The field names of the three reports are part of the stored formats. Unknown is None.
"""

from collections import deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

from msgspec import Struct

from gpuslice.core.model.idleness import IDLE_AFTER_SECONDS, IdleClock, Signs
from gpuslice.core.model.units import Count, mib_up

_COMPUTE_SECONDS = 10  # a capped tenant runs in bursts, so one sample says little


class TenantUsage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one container uses of one card."""

    uid: str
    container: str
    used_mib: Count | None = None
    peak_mib: Count | None = None
    compute: Count | None = None
    peak_compute: Count | None = None
    refused: Count | None = None
    seconds: Count = 0  # for how long it has been measured
    idle_seconds: Count | None = None
    idle: bool = False  # that is long enough for it to be flagged
    # The other pods' containers that have it by a shared claim, each after its pod's UID.
    sharers: tuple[tuple[str, str], ...] = ()


class CardUsage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: str
    used_mib: Count | None = None
    compute: Count | None = None
    tenants: tuple[TenantUsage, ...] = ()


class NodeUsage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    VERSION: ClassVar[int] = 1
    cards: tuple[CardUsage, ...] = ()
    idle_pods: dict[str, Count] = {}  # the seconds of those that are idle as a whole, by UID


class Sample(Struct, frozen=True, kw_only=True):
    """One measurement of one container on one card."""

    uid: str
    container: str
    card: str
    used_bytes: int | None
    compute: float | None = None
    # These two are its limiter's, which also sees what happens between measurements.
    peak_bytes: int = 0
    refusals: int | None = None
    age_seconds: float = 0  # at least this much of its life is covered by `peak_bytes`
    signs: Signs | None = None  # of work. None if some could go unseen.


@dataclass
class _Track:
    peak_mib: int | None = None
    peak_compute: int | None = None
    seconds: float = 0
    refused: int = 0
    last_refusals: int | None = None
    measured_at: float | None = None
    computes: deque[tuple[float, float]] = field(default_factory=deque)
    computes_since: float = 0  # a mean of fewer samples would be too high for a peak
    idle_clock: IdleClock = field(default_factory=IdleClock)

    def see(self, sample: Sample, now: float, idle_after: int) -> TenantUsage:
        used = None if sample.used_bytes is None else mib_up(sample.used_bytes)
        if used is not None and self.measured_at is not None:
            self.seconds += now - self.measured_at
        self.measured_at = None if used is None else now
        self.seconds = max(self.seconds, sample.age_seconds)
        if used is not None or sample.peak_bytes:
            self.peak_mib = max(self.peak_mib or 0, used or 0, mib_up(sample.peak_bytes))
        compute = self._mean_compute(sample.compute, now)
        if compute is not None and now - self.computes_since >= _COMPUTE_SECONDS:
            self.peak_compute = max(self.peak_compute or 0, compute)
        idle_seconds = self.idle_clock.see(sample.signs, now)
        return TenantUsage(
            uid=sample.uid,
            container=sample.container,
            used_mib=used,
            peak_mib=self.peak_mib,
            compute=compute,
            peak_compute=self.peak_compute,
            refused=self._count_refusals(sample.refusals),
            seconds=int(self.seconds),
            idle_seconds=idle_seconds,
            idle=idle_seconds is not None and idle_seconds >= idle_after,
        )

    def _mean_compute(self, percent: float | None, now: float) -> int | None:
        while self.computes and self.computes[0][0] <= now - _COMPUTE_SECONDS:
            self.computes.popleft()
        if percent is None:
            return None
        if not self.computes:
            self.computes_since = now
        self.computes.append((now, percent))
        return min(100, round(fmean(each for _, each in self.computes)))

    def _count_refusals(self, refusals: int | None) -> int | None:
        """Adds up refused allocations, since the limiter's count restarts if its file is lost."""
        if refusals is None:
            return None
        if self.last_refusals is None:
            self.refused = max(self.refused, refusals)
        else:
            self.refused += max(0, refusals - self.last_refusals)
        self.last_refusals = refusals
        return self.refused


class History:
    def __init__(
        self, earlier: NodeUsage | None = None, idle_after_seconds: int = IDLE_AFTER_SECONDS
    ) -> None:
        """Idle time is not taken from `earlier`, since nobody has watched in between."""
        self._idle_after = idle_after_seconds
        self._tracks = {
            (tenant.uid, tenant.container, card.uuid): _Track(
                tenant.peak_mib, tenant.peak_compute, tenant.seconds, tenant.refused or 0
            )
            for card in (earlier.cards if earlier else ())
            for tenant in card.tenants
        }

    def see(
        self, samples: Iterable[Sample], alive: Container[str], now: float
    ) -> dict[str, list[TenantUsage]]:
        """Each card's tenants after these samples. Those `alive` keep their peaks if unmeasured."""
        self._tracks = {key: track for key, track in self._tracks.items() if key[0] in alive}
        found: dict[str, list[TenantUsage]] = {}
        unmeasured = set(self._tracks)
        for sample in samples:
            key = (sample.uid, sample.container, sample.card)
            unmeasured.discard(key)
            track = self._tracks.get(key) or self._tracks.setdefault(key, _Track())
            found.setdefault(sample.card, []).append(track.see(sample, now, self._idle_after))
        for key in sorted(unmeasured):
            uid, container, card = key
            blank = Sample(uid=uid, container=container, card=card, used_bytes=None)
            found.setdefault(card, []).append(self._tracks[key].see(blank, now, self._idle_after))
        return found
