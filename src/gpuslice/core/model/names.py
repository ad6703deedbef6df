"""Names as people expect them: in natural order, and as plain text."""

import re

_DIGITS = re.compile(r"[0-9]+")
_WIDEST_NUMBER = 20


def natural(name: str) -> tuple[str, str]:
    """A sort key that puts gpu-2 before gpu-10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(_WIDEST_NUMBER), name), name


def plain(text: str) -> str:
    """The text with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
