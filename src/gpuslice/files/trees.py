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
# Time follows values and not bytes. No object that etcd's 1.5 MiB can hold has so many.
MOST_VALUES = 1_000_000
TOO_MANY = (
    f"has more than {MOST_VALUES} values, the limit for one Kubernetes object and for all that is "
    "not one"
)
# The keys of a List and of a cluster file, under which each item has that limit to itself.
LISTS = ("items", "nodes")
# A document or item that is no object counts as at least so many, for the work of starting it.
LEAST_STRAY_VALUES = 10


class RepeatedKey(InputError):
    """kubectl would keep the last value, and drop the other without a word."""

    def __init__(self, key: str, line: int, is_outermost: bool = False) -> None:
        advice = "keep one"
        if is_outermost:
            advice = "put --- between documents, or keep one"
        super().__init__(f"line {line}: `{key[:100]}` is there twice; {advice}")


def is_object(value: Any) -> bool:
    """Whether it may be a Kubernetes object or a cluster file's node. A PodList's have no kind."""
    return isinstance(value, dict) and (
        "kind" in value or "metadata" in value or ("name" in value and "cards" in value)
    )


def without_nulls(value: Any, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, dict):
        return {k: without_nulls(item, depth + 1) for k, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value if item is not None]
    return whole_if_exact(value) if isinstance(value, float) else value


def whole_if_exact(number: float) -> int | float:
    """kubectl sends `replicas: 2.0` as 2."""
    return int(number) if number.is_integer() and abs(number) < 1e21 else number


def line_at(data: bytes, position: int) -> int:
    return data.count(b"\n", 0, max(0, position)) + 1
