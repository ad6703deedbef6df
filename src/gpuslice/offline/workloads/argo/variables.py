"""A workflow's parameters, and the `{{variables}}` that they fill in."""

import json
import re
from typing import Any

from msgspec import field

from gpuslice.offline.workloads.templates import Shape

Values = dict[str, str]

_VARIABLE = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
_MOST_TEXT = 1 << 16  # a parameter may repeat its caller's, and so double with each call


class _Parameter(Shape):
    name: str
    value: Any = None
    default: Any = None


class Parameters(Shape):
    parameters: list[_Parameter] = field(default_factory=list)


def values_of(listed: Parameters, values: Values) -> Values:
    given = ((e.name, e.default if e.value is None else e.value) for e in listed.parameters)
    return {name: filled(as_text(value), values) for name, value in given if value is not None}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)


def filled(text: str, values: Values) -> str:
    room = _MOST_TEXT

    def value(found: re.Match[str]) -> str:
        nonlocal room
        room -= len(given := values.get(found[1], found[0]))
        return given if room > 0 else found[0]

    return _VARIABLE.sub(value, text) if "{{" in text else text


def filled_in(value: Any, values: Values) -> Any:
    if isinstance(value, dict):
        return {key: filled_in(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [filled_in(item, values) for item in value]
    return filled(value, values) if isinstance(value, str) else value
