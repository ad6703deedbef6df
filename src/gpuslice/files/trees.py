"""Limits on what is parsed whole, and tidying the result."""

from typing import Any

from gpuslice.core.model.errors import InputError

# Parsed whole, a document takes up to sixty times its size. So kubectl's Lists are not.
MOST_DOCUMENT_BYTES = 32 << 20
TOO_LARGE = (
    f"larger than {MOST_DOCUMENT_BYTES >> 20} MiB, the limit for anything but a List as kubectl "
    "prints it"
)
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
