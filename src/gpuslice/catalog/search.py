"""Choosing offerings, cheapest first."""

import re
from collections.abc import Iterable
from fractions import Fraction

from msgspec import Struct

from gpuslice.catalog import names
from gpuslice.catalog.device_memory import least_mib
from gpuslice.catalog.machines import Machine, Rate, dearness, tidy
from gpuslice.core.model.errors import InputError
from gpuslice.hardware.models import is_sold_as, nominal_mib

_QUANTITY = re.compile(r"\d{1,6}(\.\d{0,20})?|\.\d{1,20}|\d{1,3}/[1-9]\d{0,2}", re.ASCII)
_ROUNDING = 0.005  # so that 0.17, 0.166 and 1/6 all find a sixth
_AS_GOOD_AS_NOMINAL = 0.99  # an 80GB H100 shows 81559 MiB, where clouds state 81920


class Offering(Struct, frozen=True):
    """A machine in one region. The field names are public."""

    gpu: str
    quantity: int | float
    cloud: str
    instance_type: str | None
    device_memory_mib: int | None
    vcpus: int | float | None
    host_memory_mib: int | None
    price: float | None
    spot_price: float | None
    region: str | None


class Wish(Struct, frozen=True, kw_only=True):
    name: str | None = None
    quantity: float | None = None
    region: str | None = None
    least_memory_mib: int | None = None

    def names(self, model: str, memory_mib: int | None) -> bool:
        return self.name is None or names.means(self.name, model, memory_mib)

    def is_met_by(self, model: str, memory_mib: int | None, quantity: float = 1) -> bool:
        """Whether a device has the memory, be it the user's own or a cloud's."""
        size = memory_mib or least_mib(model, quantity) or 0
        # A model that we do not know is taken to be sold with the next whole GiB.
        nominal = nominal_mib(model, size) or -(-size // 1024) * 1024
        if size >= nominal * _AS_GOOD_AS_NOMINAL:
            size = max(size, nominal)
        return size >= (self.least_memory_mib or 0)

    def is_just_missed_by(self, model: str, memory_mib: int | None) -> bool:
        """Whether a device is sold with the memory, and shows less, as with ECC."""
        least = self.least_memory_mib
        if not (least and memory_mib) or self.is_met_by(model, memory_mib):
            return False
        nominal = nominal_mib(model, memory_mib)
        return nominal >= least if nominal else is_sold_as(memory_mib, least)


def name_and_quantity(text: str) -> tuple[str, float | None]:
    name, colon, count = (part.strip() for part in text.partition(":"))
    if not colon:
        return name, None
    if not _QUANTITY.fullmatch(count) or not (quantity := tidy(float(Fraction(count)))):
        raise InputError(
            f"{text[:60]!r}: the quantity must be a number above 0, as in A100:8 or L4:0.25"
        )
    return name, quantity


def offerings(machines: Iterable[Machine], wish: Wish, all_regions: bool) -> list[Offering]:
    """The machines that meet `wish`, cheapest first, each in its cheapest region or in all."""
    found = []
    for m in machines:
        size = m.device_memory_mib
        if not (wish.names(m.gpu, size) and wish.is_met_by(m.gpu, size, m.quantity)):
            continue
        if wish.quantity is not None and abs(m.quantity - wish.quantity) > _ROUNDING:
            continue
        rates = sorted((r for r in m.rates if is_in(r.region, wish.region)), key=_by_price)
        machine = (m.gpu, m.quantity, m.cloud, m.instance_type)
        sizes = (m.device_memory_mib, m.vcpus, m.host_memory_mib)
        for rate in rates if all_regions else rates[:1]:
            found.append(Offering(*machine, *sizes, rate.price, rate.spot_price, rate.region))
    return sorted(found, key=_cheapest_then_smallest)


def one_of_each_gpu(ordered: Iterable[Offering]) -> list[Offering]:
    first: dict[frozenset[str], Offering] = {}
    for offering in ordered:
        first.setdefault(names.words(offering.gpu), offering)
    return list(first.values())


def is_in(region: str | None, wanted: str | None) -> bool:
    """Whether `region` is the one wanted. Any part of Vast's `Quebec, CA, NA` will do."""
    if wanted is None or region is None:
        return wanted is None
    return wanted.lower() in (region.lower(), *region.lower().split(", "))


def _by_price(rate: Rate) -> tuple[float, float, str]:
    return dearness(rate.price), dearness(rate.spot_price), rate.region or ""


def _cheapest_then_smallest(each: Offering) -> tuple[object, ...]:
    """A sort key. Without prices, slices come after whole cards, since a name seldom means one."""
    size = (each.quantity < 1, each.quantity, each.device_memory_mib or 0, each.vcpus or 0)
    rest = (each.host_memory_mib or 0, each.cloud, each.instance_type or "", each.region or "")
    return dearness(each.price), dearness(each.spot_price), *size, *rest
