"""Calling NVML so that a failure costs no more than it must."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

import pynvml

from gpuslice.files.warnings import warn_once

T = TypeVar("T")

# nvidia-ml-py decodes names as UTF-8, and some drivers have returned other bytes.
FAILURES = (pynvml.NVMLError, UnicodeDecodeError)
_ABSENT = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
)


def optional(call: Callable[..., T], *arguments: Any, also: Container[int] = ()) -> T | None:
    """Calls NVML, giving None if the card has no such fact, or for an error code in `also`. Other
    errors put the card in doubt."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _ABSENT or error.value in also:
            return None
        raise


def listed(call: Callable[..., T], *arguments: Any) -> T | None:
    """Like `optional`, for a call that takes a position: None too if the card has nothing there."""
    nothing_there = (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND)
    return optional(call, *arguments, also=nothing_there)


def dispensable(what: str, call: Callable[..., T], *arguments: Any) -> T | None:
    """Like `optional`, but any failure only warns. For facts that booking can safely do without."""
    try:
        return optional(call, *arguments)
    except FAILURES as error:
        warn_once(f"NVML cannot tell {what}: {error}")
        return None
