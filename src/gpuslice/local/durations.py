"""Lengths of time, as people write and read them."""

import math
import re

from gpuslice.core.model.errors import InputError
from gpuslice.local.store.records import MOST_SECONDS

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])")
_CLOCK = re.compile(r"(?:([0-9]{1,3})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])")


def written_seconds(text: str) -> float | None:
    """The seconds in a text like `90s` or `1h30m`, or None if it is not one."""
    if not text or _PART.sub("", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))


def seconds_of(text: str) -> int:
    """A time limit. A bare number is refused: Slurm would mean minutes, and `timeout` seconds."""
    text = "".join(text.lower().split())
    clock = _CLOCK.fullmatch(text)
    seconds = written_seconds("{}d{}h{}m{}s".format(*clock.groups("0")) if clock else text)
    if seconds is None:
        raise InputError(
            f"{text[:40]!r} is not a length of time; write one like 90s, 30m, 1h30m, 2d or 01:30:00"
        )
    if not 0 < seconds <= MOST_SECONDS:
        raise InputError(f"{text[:40]} is not above 0 and at most {in_words(MOST_SECONDS)}")
    return math.ceil(seconds)


def in_words(seconds: float) -> str:
    """Its two largest units, like `1h30m`."""
    left = int(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _UNITS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
