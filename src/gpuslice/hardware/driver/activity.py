"""What NVML tells the host of each process on a card.

Call these inside an NVML session.
"""

import time
from collections import Counter
from collections.abc import Set
from copy import copy
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import pynvml

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.idleness import Engines
from gpuslice.hardware.driver.nvml import process_bytes

# Over a longer stretch, a lone sample would be rounded away.
_LONGEST_STRETCH_MICROSECONDS = 4_000_000
_LATELY_MICROSECONDS = 2_000_000
# A process with 5% of the card is named within this time, 19 times of 20.
_REMEMBERED_MICROSECONDS = 10_000_000
_VIDEO_ENGINES = ("nvmlDeviceGetDecoderUtilization", "nvmlDeviceGetEncoderUtilization")
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def driver_major() -> int:
    """The driver's major version, or 0 if it is not known."""
    try:
        return int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0])
    except (pynvml.NVMLError, ValueError):
        return 0


@dataclass
class CardActivity:
    """One card's processes, by host pid, as of the last `refresh`.

    A sample has the whole card's busy share and one pid, or none if the card was idle just then. So
    the card's recent time is divided as its samples are, which is right only on average.
    """

    uuid: str
    bytes: dict[int, int] = field(default_factory=dict)
    # The samples that name each since we first saw it, and those that name any process.
    busy_nanoseconds: dict[int, int] = field(default_factory=dict)
    all_busy_nanoseconds: int = 0
    _recent: tuple[tuple[int, int, int], ...] = ()  # a time, a pid and its nanoseconds
    _percent: dict[int, float] = field(default_factory=dict)
    _card_percent: int = 100
    _sampled_until: int = 0
    _has_samples: bool = False
    _named: Set[int] = frozenset()  # by the last new samples, on any engine
    _video_engines: tuple[str, ...] = _VIDEO_ENGINES  # less those that the card turns out to lack
    _plays_video: bool = False

    def refresh(self) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
            self.bytes = process_bytes(handle)
        except pynvml.NVMLError as error:
            raise InputError(f"NVML cannot list the processes on {self.uuid}: {error}") from error
        self.busy_nanoseconds = {pid: self.busy_nanoseconds.get(pid, 0) for pid in self.bytes}
        self._sample(handle)
        self._plays_video = bool(self.bytes) and self._video_is_busy(handle)

    def has_changed(self) -> bool:
        """Whether the figures have changed. It asks on a copy, so `refresh` keeps its samples."""
        later = copy(self)
        try:
            later.refresh()
        except InputError:
            return True
        return later._figures() != self._figures()

    def _figures(self) -> object:
        return self.bytes, self.busy_nanoseconds, self._percent, self._card_percent, self._named

    def percent_besides(self, pids: set[int]) -> int:
        """How much of the card's time has lately gone to other processes."""
        if not self._percent:
            return self._card_percent
        return round(sum(percent for pid, percent in self._percent.items() if pid not in pids))

    def rivals_of(self, pids: Set[int]) -> int:
        """How many other processes have had some of the card's time in the last ten seconds."""
        return len({pid for _, pid, _ in self._recent} - pids)

    def percent_of(self, pids: Set[int]) -> float | None:
        """The percent of the card's time that `pids` had, or None if the driver does not say."""
        if not self._has_samples:
            return None
        if not self._percent and self._card_percent and pids:
            return None
        return sum(self._percent.get(pid, 0) for pid in pids)

    def engines_for(self, pids: Set[int]) -> Engines | None:
        """None if the card does work that could be theirs, and that no sample need ever name."""
        if not pids:
            return Engines.QUIET
        if not self._named.isdisjoint(pids):
            return Engines.WORKING
        if self._plays_video or (self._card_percent and not self._has_samples):
            return None
        return Engines.UNNAMED if self._card_percent and not self._percent else Engines.QUIET

    def _video_is_busy(self, handle: Any) -> bool:
        for call in self._video_engines:
            try:
                if getattr(pynvml, call)(handle)[0]:
                    return True
            except pynvml.NVMLError as error:
                if error.value not in _ABSENT:
                    return True
                self._video_engines = tuple(each for each in self._video_engines if each != call)
        return False

    def _sample(self, handle: Any) -> None:
        now = time.time_ns() // 1000
        since = min(max(self._sampled_until, now - _LONGEST_STRETCH_MICROSECONDS), now)
        try:
            self._card_percent = 100
            self._card_percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            found = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
            self._has_samples = True
        except pynvml.NVMLError as error:  # which is also how it says that there is no new sample
            found = []
            self._has_samples = error.value == pynvml.NVML_ERROR_NOT_FOUND
        found = [each for each in found if since < each.timeStamp and each.smUtil <= 100]
        self._named = {e.pid for e in found if e.smUtil or e.memUtil or e.encUtil or e.decUtil}
        self._sampled_until = max((each.timeStamp for each in found), default=since)
        for each in found:
            busy = (self._sampled_until - since) * 10 * each.smUtil
            self._recent += ((each.timeStamp, each.pid, busy),)
            self.all_busy_nanoseconds += busy
            if each.pid in self.busy_nanoseconds:
                self.busy_nanoseconds[each.pid] += busy
        oldest = now - _REMEMBERED_MICROSECONDS
        self._recent = tuple(each for each in self._recent if oldest < each[0] and each[2])
        self._percent = self._divided(handle, now - _LATELY_MICROSECONDS)

    def _divided(self, handle: Any, since: int) -> dict[int, float]:
        named: Counter[int] = Counter()
        for at, pid, busy in self._recent:
            if since < at:
                named[pid] += busy
        mean = _mean_percent(handle, since) if named else None
        whole, total = self._card_percent if mean is None else mean, named.total()
        return {pid: whole * busy / total for pid, busy in named.items()}


def _mean_percent(handle: Any, since: int) -> float | None:
    try:
        _, samples = pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since)
    except pynvml.NVMLError:
        return None
    return fmean(each.sampleValue.uiVal for each in samples) if samples else None
