"""What NVML tells the host of each process on a card, and the driver's own limits on cgroups.

Call these inside an NVML session.
"""

import time
from collections import defaultdict
from collections.abc import Set
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import pynvml

from gpuslice.core.errors import InputError
from gpuslice.hardware.nvml import process_bytes

# The driver keeps few samples, and makes one at least every second while the card is busy.
_LONGEST_GAP_MICROSECONDS = 2_000_000
_LONGEST_SAMPLE_MICROSECONDS = 1_200_000


def driver_major() -> int:
    """0 if it is not known."""
    try:
        return int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0])
    except (pynvml.NVMLError, ValueError):
        return 0


@dataclass
class CardActivity:
    """One card's processes, by host pid, as of the last `refresh`."""

    uuid: str
    bytes: dict[int, int] = field(default_factory=dict)
    busy_nanoseconds: dict[int, int] = field(default_factory=dict)  # since we first saw each
    _percent: dict[int, float] = field(default_factory=dict)
    _card_percent: int = 100
    _sampled_until: int = 0
    _has_samples: bool = False

    def refresh(self) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
            self.bytes = process_bytes(handle)
        except pynvml.NVMLError as error:
            raise InputError(f"NVML cannot list the processes on {self.uuid}: {error}") from error
        self.busy_nanoseconds = {pid: self.busy_nanoseconds.get(pid, 0) for pid in self.bytes}
        self._sample(handle)

    def has_changed(self) -> bool:
        """Looks with a copy, so that the next `refresh` still gets the new samples."""
        later = copy(self)
        try:
            later.refresh()
        except InputError:
            return True
        return later._figures() != self._figures()

    def _figures(self) -> object:
        return self.bytes, self.busy_nanoseconds, self._percent, self._card_percent

    def percent_besides(self, pids: set[int]) -> int:
        """How much of the card's time has lately gone to other processes."""
        if not self._percent:
            return self._card_percent
        return round(sum(percent for pid, percent in self._percent.items() if pid not in pids))

    def percent_of(self, pids: Set[int]) -> float | None:
        """None where the driver does not say who has had the card's time."""
        if not self._has_samples:
            return None
        if not self._percent and self._card_percent and pids:
            return None
        return sum(self._percent.get(pid, 0) for pid in pids)

    def _sample(self, handle: Any) -> None:
        now = time.time_ns() // 1000
        since = self._sampled_until
        if not 0 <= now - since < _LONGEST_GAP_MICROSECONDS:
            since = self._sampled_until = now - _LONGEST_SAMPLE_MICROSECONDS
            self._percent = {}
        try:
            self._card_percent = 100
            self._card_percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            found = pynvml.nvmlDeviceGetProcessUtilization(handle, since)
            self._has_samples = True
        except pynvml.NVMLError as error:  # which is also how it says that there is no new sample
            found = []
            self._has_samples = error.value == pynvml.NVML_ERROR_NOT_FOUND
        percents = defaultdict(list)
        for sample in found:
            if since < sample.timeStamp and sample.smUtil <= 100:
                percents[sample.pid].append(sample.smUtil)
                self._sampled_until = max(self._sampled_until, sample.timeStamp)
        if percents or not self._card_percent or now - since > _LONGEST_SAMPLE_MICROSECONDS:
            self._percent = {pid: fmean(each) for pid, each in percents.items()}
        for pid in percents.keys() & self.busy_nanoseconds.keys():
            span = self._sampled_until - since
            self.busy_nanoseconds[pid] += round(span * 10 * self._percent[pid])


def set_cgroup_limit(uuid: str, cgroup: Path, limit_bytes: int) -> None:
    if not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):
        raise InputError("the installed nvidia-ml-py is too old to set it")
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t()
    limits.nameSpace = bytes(cgroup)
    limits.softLimit = limits.hardLimit = limit_bytes  # the soft limit is what it is guaranteed
    try:
        pynvml.nvmlDeviceSetMemoryLimits_v1(pynvml.nvmlDeviceGetHandleByUUID(uuid), limits)
    except pynvml.NVMLError as error:
        raise InputError(str(error)) from error
