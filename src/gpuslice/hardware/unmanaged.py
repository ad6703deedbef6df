"""Telling our tenants' memory from everyone else's."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grants, peaks
from gpuslice.core.model.units import MIB, mib_up
from gpuslice.hardware.driver.nvml import Reading


def with_unmanaged(
    reading: Reading,
    bookings: Mapping[str, Grants],
    owner_of: Callable[[int], str | None],
    out_of_sight: Iterable[str] = (),
) -> Card:
    """The card with its unmanaged memory filled in.

    `owner_of` maps a pid to a booking's key. `out_of_sight` names bookings that have processes in
    another pid namespace. The process list leaves those out, and strangers there too. So memory in
    use beyond what the tenants present could account for also counts as unmanaged. So does
    what a tenant holds beyond its booking.
    """
    if reading.card.mig:
        return _with_tenants_instances(reading.card, bookings.values())
    loads = {key: peaks(grants).get(reading.card.uuid) for key, grants in bookings.items()}
    booked = {key: load.memory_mib * MIB for key, load in loads.items() if load is not None}
    present = set(out_of_sight)
    strangers = 0
    held: Counter[str] = Counter()
    for pid, size in reading.process_bytes.items():
        if (owner := owner_of(pid)) in booked:
            present.add(owner)
            held[owner] += size
        elif Path(f"/proc/{pid}").exists():
            strangers += size
        else:
            present.update(booked)  # it has just ended, and may have been any tenant's
    strangers += sum(max(0, size - booked[key]) for key, size in held.items() if booked[key])
    unexplained = reading.used_bytes - sum(booked.get(key, 0) for key in present)
    # Rounded down, as nvidia-smi's `used` is, or an idle card's stray kilobytes would cost 1 MiB.
    unmanaged = max(mib_up(strangers), unexplained // MIB)
    return replace(reading.card, unmanaged_mib=unmanaged)


def _with_tenants_instances(card: Card, bookings: Iterable[Grants]) -> Card:
    """The card with its booked instances usable. One in use is unusable only if not booked."""
    booked = [g.mig for grants in bookings for g in grants if g.mig and g.uuid == card.uuid]
    instances = tuple(
        replace(each, unusable=not each.devices) if any(map(each.is_at, booked)) else each
        for each in card.instances
    )
    return replace(card, instances=instances)
