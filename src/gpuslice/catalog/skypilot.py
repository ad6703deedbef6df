"""One cloud's machines from SkyPilot's catalog, with its known errors corrected."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.catalog.built_in import built_in
from gpuslice.catalog.device_memory import model_mib, stated_mib
from gpuslice.catalog.machines import Machine, Rate, tidy
from gpuslice.catalog.rows import Row, read_rows


class Listing(Struct, frozen=True):
    """One cloud's machines, and its file's flaws. The field names are part of the stored index."""

    machines: list[Machine]
    flaw: str | None = None
    uncounted: int = 0


def read_listing(cloud: str, text: str) -> Listing:
    rows, flaws = read_rows(text, hosts=built_in(cloud))
    if cloud == "mithril":  # it is rented by spot bid alone, and both columns have the least bid
        rows = [replace(row, price=None) for row in rows]
    alike: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in _with_hosts(rows, built_in(cloud)):
        key = (row.instance_type, row.gpu, row.count, row.vcpus, row.memory_gib, row.gpu_info)
        alike[key].append(row)
    # Rows that spell GpuInfo differently may still be one machine.
    by_machine: dict[Machine, list[Row]] = defaultdict(list)
    for same in alike.values():
        if machine := _machine(cloud, same[0]):
            by_machine[machine] += same
    machines = [replace(machine, rates=_rates(same)) for machine, same in by_machine.items()]
    others = f" (and {len(flaws) - 1} more)" if len(flaws) > 1 else ""
    uncounted = sum(bool(row.gpu) and row.count is None for row in rows)
    return Listing(machines, flaws[0] + others if flaws else None, uncounted)


def _with_hosts(rows: list[Row], known: dict[str, Machine]) -> Iterator[Row]:
    """Joins the separate rows in which GCP prices a machine and its cards, zone by zone."""
    loose = [row for row in rows if row.gpu and not row.instance_type]
    in_zone = {(row.gpu, row.count, row.region, row.zone): row for row in loose}
    hosted = set()
    for row in rows:
        if row.gpu and row.instance_type:
            yield row
            continue
        host = known.get(row.instance_type)
        if host and (cards := in_zone.get((host.gpu, host.quantity, row.region, row.zone))):
            hosted.add((cards.gpu, cards.count))
            yield replace(
                cards,
                instance_type=row.instance_type,
                vcpus=row.vcpus,
                memory_gib=row.memory_gib,
                price=_sum(cards.price, row.price),
                spot_price=_sum(cards.spot_price, row.spot_price),
            )
    yield from (row for row in loose if (row.gpu, row.count) not in hosted)


def _sum(cards: float | None, host: float | None) -> float | None:
    """The price of cards and host together. A host may be free, as an A4's is."""
    return round(cards + host, 6) if cards and host is not None else None


def _machine(cloud: str, row: Row) -> Machine | None:
    known = built_in(cloud).get(row.instance_type)
    if known and known.quantity < 1:  # the clouds' own APIs count a slice as 0 or 1
        quantity, memory = known.quantity, known.device_memory_mib
    elif quantity := tidy(row.count or 0):
        memory = (
            stated_mib(cloud, row.gpu_info, quantity)
            or (known.device_memory_mib if known else None)
            or model_mib(row.gpu, quantity)
        )
    else:
        return None
    vcpus, host = tidy(row.vcpus or 0) or None, int(1024 * (row.memory_gib or 0)) or None
    return Machine(row.gpu, quantity, cloud, row.instance_type or None, memory, vcpus, host)


def _rates(rows: list[Row]) -> tuple[Rate, ...]:
    """The lowest prices among each region's zones. A price of 0 stands for none."""
    by_region = defaultdict(list)
    for row in rows:
        by_region[row.region.strip(", ")].append(row)
    return tuple(
        Rate(
            region or None,
            min((row.price for row in zones if row.price), default=None),
            min((row.spot_price for row in zones if row.spot_price), default=None),
        )
        for region, zones in by_region.items()
    )
