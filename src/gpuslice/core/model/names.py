"""The order in which people expect names."""

import re

_DIGITS = re.compile(r"[0-9]+")
_WIDEST_NUMBER = 20


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts gpu-2 before gpu-10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(_WIDEST_NUMBER), name), name
