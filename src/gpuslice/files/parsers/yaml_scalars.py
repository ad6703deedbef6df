"""What a YAML scalar means to kubectl, whose go-yaml differs from PyYAML's YAML 1.1.

Dates, `1:30` and `=` are text, `1e3`, `08` and `0o17` are numbers, and `y` is true.
"""

import base64
import math
import re
from functools import lru_cache

from gpuslice.files.trees import whole_if_exact

Scalar = str | int | float | bool | None

_TAG = "tag:yaml.org,2002:"
_TYPES = {f"{_TAG}bool": (bool,), f"{_TAG}int": (int,), f"{_TAG}float": (int, float)}
_TYPES[f"{_TAG}null"] = (type(None),)
_WORDS: dict[str, Scalar] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "~ null"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_WORDS[""] = None
_NUMBER_STARTS = frozenset("0123456789+-.")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,22}")
_INTEGER = re.compile(r"[-+]?(0x[0-9a-f]{1,16}|0o[0-7]{1,22}|0b[01]{1,64}|[1-9][0-9]{0,18})", re.I)
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)(e[-+]?[0-9]+)?", re.I)


@lru_cache(maxsize=4096)
def plain(text: str) -> Scalar:
    """With no quotes and no tag."""
    if text[:1] not in _NUMBER_STARTS:
        return _WORDS.get(text, text)
    digits = text if text.startswith("._") else text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return whole_if_exact(number)
    return text


def tagged(text: str, tag: str) -> Scalar:
    """Under an unknown tag it is text. A ValueError says that it does not suit a known one."""
    if tag == f"{_TAG}binary":
        return base64.b64decode("".join(text.split()), validate=True).decode(errors="replace")
    if tag not in _TYPES:
        return text
    if type(value := plain(text)) not in _TYPES[tag]:
        raise ValueError(text)
    return value


def as_key(value: int | float | bool) -> str:
    """JSON's keys are text."""
    return str(value).lower()
