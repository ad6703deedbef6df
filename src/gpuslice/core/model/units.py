"""Kubernetes quantities to integers. Requests round up and capacities round down."""

import math
import re
from fractions import Fraction
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from gpuslice.core.model.errors import InputError

MIB = 1 << 20

Quantity = str | int | float
Count = Annotated[int, Meta(ge=0)]

_SUFFIXES: dict[str, Fraction] = {
    "": Fraction(1),
    **{suffix: Fraction(1, 1000**power) for power, suffix in enumerate("mun", 1)},
    **{suffix: Fraction(1000**power) for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Fraction(1024**power) for power, suffix in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))"
    r"(?:[eE](?P<exponent>[+-]?\d{1,2})|(?P<suffix> ?[A-Za-z]*))",
    re.ASCII,
)
_BINARY_SIZE = re.compile(r"\s*(?P<number>[-+0-9.]+)\s*(?P<letter>[KMGTPE])iB?\s*", re.I)


@lru_cache(maxsize=4096, typed=True)  # a cluster's pods repeat the same few
def parse_quantity(quantity: Quantity) -> Fraction:
    """The exact value of a quantity such as `8Gi`, `3k` or `500m`."""
    text = str(quantity).strip()
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise InputError(f"{text[:40]!r} is not a quantity; write one like 2, 512Mi or 8Gi")
    number, suffix = match["number"], match["suffix"] or ""
    if suffix not in _SUFFIXES:
        letter = suffix.strip()[:1].upper()
        example = f"{number}{letter}i" if letter in ("K", "M", "G", "T") else "512Mi or 8Gi"
        if letter in ("M", "G", "T") and "i" not in suffix.lower():
            example += f" for powers of 1024, or {number}{letter} for powers of 1000"
        raise InputError(f"{text[:40]!r} has the unknown unit {suffix[:10]!r}; write {example}")
    value = Fraction(number) * _SUFFIXES[suffix] * Fraction(10) ** int(match["exponent"] or 0)
    if value < 0:
        raise InputError(f"{text!r} is negative; remove the minus sign")
    if value >= 1 << 63:
        raise InputError(f"{text!r} is too large")
    return value


def is_zero(quantity: Quantity) -> bool:
    """Whether a quantity is 0, as the API server spells it. Unlike parsing, this cannot fail."""
    return str(quantity) == "0"


def whole_number(quantity: Quantity) -> int:
    value = parse_quantity(quantity)
    if value.denominator != 1:
        raise InputError(f"{quantity} is not a whole number; write one, like {math.ceil(value)}")
    return value.numerator


def requested_mib(quantity: Quantity) -> int:
    return math.ceil(_memory_bytes(quantity) / MIB)


def capacity_mib(quantity: Quantity) -> int:
    return math.floor(_memory_bytes(quantity) / MIB)


def as_quantity(size: Quantity) -> Quantity:
    """A size as people type it, in Kubernetes' spelling: `8GiB` and `8 gib` are `8Gi`.

    `8GB` and `8g` stay as they are, for the parser to refuse: tools disagree on what they mean.
    """
    found = _BINARY_SIZE.fullmatch(size) if isinstance(size, str) else None
    return f"{found['number']}{found['letter'].upper()}i" if found else size


def _memory_bytes(quantity: Quantity) -> Fraction:
    size = parse_quantity(quantity)
    if 0 < size < MIB:
        # The API server rewrites 8000 as 8k, so the advice is built from the value.
        if str(quantity).endswith("m"):  # as Docker spells MiB
            advice = f"write {str(quantity)[:-1]}Mi"
        elif size.denominator != 1:
            advice = "write a size like 512Mi or 8Gi"
        elif size < 256:
            advice = f"write {size}Gi or {size}Mi"
        else:
            advice = f"write {size}Mi"
        raise InputError(f"{quantity} means {float(size):g} bytes, which is under 1Mi; {advice}")
    return size


def mib_up(size_bytes: int) -> int:
    return -(-size_bytes // MIB)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def lasting(seconds: int) -> str:
    """A length of time, rounded down to the largest unit of which it has two."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit}"
    return f"{seconds} s"
