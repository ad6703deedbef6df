"""The errors that the driver reports of cards, which it numbers as XIDs."""

import ctypes
from collections.abc import Iterable
from typing import Any

import pynvml

from gpuslice.hardware.driver.nvml_calls import dispensable, optional

# These are a program's own faults, and say nothing of the card.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
_MOST_AT_ONCE = 1000


class Xids:
    """Hears a card's XIDs from the first `take` that names it. Use inside an NVML session."""

    def __init__(self) -> None:
        self._events: Any = None
        self._uuids: dict[int, str] = {}  # by handle, since a failed card may not tell its UUID

    def take(self, uuids: Iterable[str]) -> list[tuple[str, int]]:
        """The XIDs since the last call, each with its card's UUID."""
        self._events = self._events or dispensable("of XIDs", pynvml.nvmlEventSetCreate)
        if not self._events:
            return []
        for uuid in set(uuids) - set(self._uuids.values()):
            dispensable(f"of XIDs on {uuid}", self._register, uuid)
        found: list[tuple[str, int]] = []
        while len(found) < _MOST_AT_ONCE and (event := dispensable("of XIDs", self._next)):
            uuid_of_event = self._uuids.get(_address(event.device))
            # One that names no card of ours may be about any.
            cards = [uuid_of_event] if uuid_of_event else list(self._uuids.values())
            found += [(uuid, event.eventData) for uuid in cards]
        return found

    def _register(self, uuid: str) -> None:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, self._events)
        self._uuids[_address(handle)] = uuid

    def _next(self) -> Any:
        wait = pynvml.nvmlEventSetWait_v2
        return optional(wait, self._events, 1, also=[pynvml.NVML_ERROR_TIMEOUT])


def _address(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0
