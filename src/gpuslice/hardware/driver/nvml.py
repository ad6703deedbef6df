"""This machine's cards, read through NVML. A failing call costs one fact or one card."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.model.cards import DEFAULT_TENANTS, Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Profile
from gpuslice.core.model.units import MIB, mib_up
from gpuslice.core.model.usage import CardUsage, TenantUsage
from gpuslice.files.warnings import warn_once
from gpuslice.hardware import sysfs
from gpuslice.hardware.driver.driver_root import load_nvml
from gpuslice.hardware.driver.nvml_calls import FAILURES, dispensable, optional
from gpuslice.hardware.driver.nvml_links import read_links
from gpuslice.hardware.driver.nvml_mig import read_mig

_LINKS_SECONDS = 60  # they take hundreds of calls to read, and seldom change
_TENANTS_BY_MODE = {
    pynvml.NVML_COMPUTEMODE_PROHIBITED: 0,
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: 1,
}
# By NVML's numbers, as NVIDIA's DRA driver spells them.
_BRANDS = dict(
    enumerate(
        "Quadro Tesla NVS Grid GeForce Titan NvidiaVApps NvidiaVPC NvidiaVCS NvidiaVWS "  # noqa: SIM905
        "NvidiaCloudGaming QuadroRTX NvidiaRTX Nvidia GeForceRTX TitanRTX".split(),
        start=pynvml.NVML_BRAND_QUADRO,
    )
)


class Reading(Struct, frozen=True):
    """A card and what is on it, before anyone has said which processes are ours."""

    card: Card
    used_bytes: int
    process_bytes: dict[int, int]
    bus_id: str = ""
    profiles: tuple[Profile, ...] = ()
    # Its memory has failed in a way that only a reset, or a new card, mends.
    needs_reset: bool = False
    busy_percent: int | None = None

    def usage(self, tenants: Iterable[TenantUsage] = ()) -> CardUsage:
        return CardUsage(
            uuid=self.card.uuid,
            used_mib=None if self.card.total_mib is None else self.used_bytes // MIB,
            compute=self.busy_percent,
            tenants=tuple(tenants),
        )


class Survey(Struct, frozen=True):
    readings: list[Reading]
    # Why a card is not among them, by its index. None if not even their number is known.
    failures: dict[int, str] | None


@contextmanager
def session() -> Iterator[None]:
    load_nvml()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise InputError(f"cannot use the NVIDIA driver on this machine: {error}") from error
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def read_cards() -> list[Reading]:
    return survey().readings


def survey() -> Survey:
    """Reads every card, and notes those that fail. Call inside a `session`."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        warn_once(f"NVML cannot count the cards, so none is used: {error}")
        return Survey([], None)
    readings, failures = [], {}
    for index in range(count):
        try:
            readings.append(_read_card(index))
        except FAILURES as error:
            warn_once(f"card {index} is left out: {error}")
            failures[index] = str(error)
    present = tuple((each.card.index, each.card.uuid, each.bus_id) for each in readings)
    rows = (
        dispensable("how the cards are linked", _links, present, time.monotonic() // _LINKS_SECONDS)
        or {}
    )
    return Survey(
        [replace(r, card=replace(r.card, links=rows.get(r.card.index, ""))) for r in readings],
        failures,
    )


@lru_cache(maxsize=1)
def _links(cards: tuple[tuple[int, str, str], ...], _period: float) -> dict[int, str]:
    handles = {index: pynvml.nvmlDeviceGetHandleByIndex(index) for index, _, _ in cards}
    return read_links(handles, {index: bus_id for index, _, bus_id in cards})


def _read_card(index: int) -> Reading:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)

    def fact(what: str, call: Any) -> Any:
        return dispensable(f"the {what} of card {index}", call, handle)

    # Memory is read on both sides of the process list. Otherwise a tenant that starts or ends
    # in between would look like memory that nobody we know holds.
    before = _memory(handle)
    processes = process_bytes(handle)
    memory = _memory(handle)
    modes = optional(pynvml.nvmlDeviceGetMigMode, handle)
    mig = bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    profiles, instances = (optional(read_mig, handle) if mig else None) or ((), ())
    bus_id = fact("PCI address", lambda card: pynvml.nvmlDeviceGetPciInfo(card).busId.lower()) or ""
    device = sysfs.device_folder(sysfs.root(), bus_id)
    tenants = _TENANTS_BY_MODE.get(
        optional(pynvml.nvmlDeviceGetComputeMode, handle), DEFAULT_TENANTS
    )
    if sysfs.hosts_vgpus(device):
        tenants = 0
    elif mig and tenants:
        tenants = DEFAULT_TENANTS  # an exclusive mode holds for each instance
    capability = fact("compute capability", pynvml.nvmlDeviceGetCudaComputeCapability)
    remapped = fact("remapped rows", pynvml.nvmlDeviceGetRemappedRows)
    cuda = dispensable("the version of CUDA", pynvml.nvmlSystemGetCudaDriverVersion)
    card = Card(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        model=fact("name", pynvml.nvmlDeviceGetName) or "unknown",
        total_mib=memory.total // MIB if memory else None,
        reserved_mib=mib_up(getattr(memory, "reserved", 0)),
        numa=sysfs.numa_node(device),
        max_tenants=tenants,
        mig=mig,
        minor=fact("device number", pynvml.nvmlDeviceGetMinorNumber),
        capability=tuple(capability) if capability else None,
        brand=_BRANDS.get(fact("brand", pynvml.nvmlDeviceGetBrand), ""),
        driver=dispensable("the driver's version", pynvml.nvmlSystemGetDriverVersion) or "",
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else "",
        pcie_root=sysfs.pcie_root(device),
        instances=instances,
    )
    used = min(before.used, memory.used) if before and memory else 0
    needs_reset = bool(remapped and any(remapped[2:]))
    rates = None if mig else fact("utilization", pynvml.nvmlDeviceGetUtilizationRates)
    return Reading(card, used, processes, bus_id, profiles, needs_reset, rates and rates.gpu)


def _memory(handle: Any) -> Any:
    """Older drivers have no `reserved`. They count it as used, which leaves the same to book."""
    call = pynvml.nvmlDeviceGetMemoryInfo
    return optional(call, handle, pynvml.nvmlMemory_v2) or optional(call, handle)


def process_bytes(handle: Any) -> dict[int, int]:
    # Early 535 drivers changed the layout of the third version's entries without saying so.
    lists = (
        pynvml.nvmlDeviceGetComputeRunningProcesses_v2,
        pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2,
    )
    return {
        process.pid: process.usedGpuMemory or 0
        for call in lists
        for process in optional(call, handle) or ()
    }
