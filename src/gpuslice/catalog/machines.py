"""A kind of machine that a cloud rents out, and what it costs where."""

from fractions import Fraction

from msgspec import Struct

_FINEST_SLICE = 32


class Rate(Struct, frozen=True, array_like=True):
    """A region's prices in US dollars an hour. The fields' order is part of the stored index."""

    region: str | None = None
    price: float | None = None
    spot_price: float | None = None


class Machine(Struct, frozen=True, array_like=True):
    """A machine type with its GPUs and prices. The fields' order is part of the stored index."""

    gpu: str
    quantity: int | float
    cloud: str
    instance_type: str | None  # None for devices that are added to a machine, and priced without it
    device_memory_mib: int | None  # of one device, or of the slice if the quantity is under 1
    vcpus: int | float | None
    host_memory_mib: int | None
    rates: tuple[Rate, ...] = (Rate(),)


def tidy(number: float) -> int | float:
    """A number as SkyPilot writes it: 8.0 is 8, and a sixth is 0.167."""
    return int(number) if number == int(number) else round(number, 3)


def as_fraction(quantity: float) -> Fraction:
    return Fraction(quantity).limit_denominator(_FINEST_SLICE)


def dearness(price: float | None) -> float:
    """A sort key for prices, with an unknown price last."""
    return float("inf") if price is None else price
