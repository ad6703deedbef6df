"""The rows of one of SkyPilot's `vms.csv` files, as they are written."""

import math
from collections.abc import Collection

from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.files.csv_tables import CsvTable

_NEEDED = ("InstanceType", "AcceleratorName", "AcceleratorCount")
_TEXTS = ("InstanceType", "AcceleratorName", "GpuInfo", "Region", "AvailabilityZone")
_NUMBERS = ("AcceleratorCount", "vCPUs", "MemoryGiB", "Price", "SpotPrice")
_MOST_NUMBER = 1e9


class Row(Struct):
    instance_type: str
    gpu: str
    gpu_info: str
    region: str
    zone: str
    count: float | None
    vcpus: float | None
    memory_gib: float | None
    price: float | None
    spot_price: float | None


def read_rows(text: str, hosts: Collection[str]) -> tuple[list[Row], list[str]]:
    """The rows that name an accelerator or one of `hosts`, and what is wrong on which line."""
    table = CsvTable.find(text, [_NEEDED[0].lower()], strict=True)
    if missing := [name for name in _NEEDED if not table or name.lower() not in table.columns]:
        raise InputError(f"not a SkyPilot catalog: it has no column {missing[0]}")
    assert table is not None
    header, rows = table.columns, []
    flaws: list[str] = []
    # An absent column reads the empty field that is added to each row.
    at = {n: header.index(n.lower()) if n.lower() in header else -1 for n in _TEXTS + _NUMBERS}
    for fields in table.rows(flaws):
        if fields[at["AcceleratorName"]].strip() or fields[at["InstanceType"]] in hosts:
            rows.append(_row([*fields, ""], at, table.line, flaws))
    return rows, flaws


def _row(fields: list[str], at: dict[str, int], line: int, flaws: list[str]) -> Row:
    def number(column: str) -> float | None:
        text = fields[at[column]].strip()
        try:
            value = float(text or "nan")
        except ValueError:
            value = -1
        if 0 <= value < _MOST_NUMBER:
            return value
        if not math.isnan(value):
            flaws.append(f"line {line} has {text[:20]!r} for {column}, not a number like 1.5")
        return None

    instance_type, gpu, gpu_info, region, zone = [fields[at[name]].strip() for name in _TEXTS]
    return Row(instance_type, gpu, gpu_info, region, zone, *map(number, _NUMBERS))
