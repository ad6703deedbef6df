"""Telling our tenants' memory from everyone else's."""

from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.cards import Card
from gpuslice.core.grants import Grants, peaks
from gpuslice.core.units import MIB, mib_up
from gpuslice.hardware.nvml import Reading


def with_unmanaged(
    reading: Reading, bookings: Mapping[str, Grants], owner_of: Callable[[int], str | None]
) -> Card:
    """The card with its unmanaged memory filled in. `owner_of` maps a pid to a booking's key.

    The process list alone is not enough: it leaves out processes in other pid namespaces. So
    memory in use beyond what the tenants present could account for counts as unmanaged too.
    """
    strangers = 0
    tenants: dict[str, int] = {}
    for pid, size in reading.process_bytes.items():
        owner = owner_of(pid) or ""
        load = peaks(bookings.get(owner, ())).get(reading.card.uuid)
        if load is not None:
            tenants[owner] = load.memory_mib * MIB
        elif Path(f"/proc/{pid}").exists():  # a tenant that has just ended is no stranger
            strangers += size
    unexplained = reading.used_bytes - sum(tenants.values())
    # Rounded down, as nvidia-smi's `used` is, or an idle card's stray kilobytes would cost 1 MiB.
    unmanaged = max(mib_up(strangers), unexplained // MIB)
    return replace(reading.card, unmanaged_mib=unmanaged)
