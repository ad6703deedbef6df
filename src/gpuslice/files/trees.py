"""Tidying what a parser returns."""

from typing import Any

from gpuslice.core.errors import InputError

MOST_DEPTH = 100
TOO_DEEP = f"nested more than {MOST_DEPTH} levels deep"


def without_nulls(value: Any, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, dict):
        return {k: without_nulls(item, depth + 1) for k, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    return value


def line_at(data: bytes, position: int) -> int:
    return data.count(b"\n", 0, max(0, position)) + 1
