"""This machine's cards, read through NVML. A failing call costs one fact or one card."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pynvml
from msgspec import Struct

from gpuslice.core.cards import DEFAULT_TENANTS, Card
from gpuslice.core.errors import InputError
from gpuslice.core.units import MIB, mib_up
from gpuslice.hardware import sysfs

T = TypeVar("T")

log = logging.getLogger(__name__)

_TENANTS_BY_MODE = {
    pynvml.NVML_COMPUTEMODE_PROHIBITED: 0,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 1,
}
_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class Reading(Struct, frozen=True):
    """A card and what is on it, before anyone has said which processes are ours."""

    card: Card
    used_bytes: int
    process_bytes: dict[int, int]


class _Memory(Struct, frozen=True):
    total: int
    reserved: int
    used: int


@contextmanager
def session() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise InputError(f"cannot use the NVIDIA driver on this machine: {error}") from error
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def read_cards() -> list[Reading]:
    """Call inside a `session`."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.warning("NVML cannot count the cards, so none is used: %s", error)
        return []
    readings = []
    for index in range(count):
        try:
            readings.append(_read_card(index))
        except pynvml.NVMLError as error:
            log.warning("card %d is left out: %s", index, error)
    return readings


def _read_card(index: int) -> Reading:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    # Memory is read on both sides of the process list. Otherwise a tenant that starts or ends
    # in between would look like memory that nobody we know holds.
    before = _memory(handle)
    processes = process_bytes(handle)
    memory = _memory(handle)
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    mig_modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    compute_mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    card = Card(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=_optional(pynvml.nvmlDeviceGetName, handle) or "unknown",
        total_mib=memory.total // MIB if memory else None,
        reserved_mib=mib_up(memory.reserved) if memory else 0,
        numa=sysfs.numa_node(pci.busId) if pci else None,
        max_tenants=_TENANTS_BY_MODE.get(compute_mode, DEFAULT_TENANTS),
        mig=bool(mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE),
        minor=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        capability=tuple(capability) if capability else None,
    )
    return Reading(card, min(before.used, memory.used) if before and memory else 0, processes)


def _memory(handle: Any) -> _Memory | None:
    if info := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return _Memory(info.total, info.reserved, info.used)
    # Older drivers count their reserved memory as used, which comes to the same bookable size.
    info = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return _Memory(info.total, 0, info.used) if info else None


def process_bytes(handle: Any) -> dict[int, int]:
    # Early 535 drivers changed the layout of the third version's entries without saying so.
    lists = (
        pynvml.nvmlDeviceGetComputeRunningProcesses_v2,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2,
    )
    return {
        process.pid: process.usedGpuMemory or 0
        for call in lists
        for process in _optional(call, handle) or ()
    }


def _optional(call: Callable[..., T], *arguments: Any) -> T | None:
    """None where the card has no such fact. Other errors put the whole card in doubt."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (*_ABSENT, pynvml.NVML_ERROR_NO_PERMISSION):
            return None
        raise
