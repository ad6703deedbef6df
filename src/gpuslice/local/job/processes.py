"""Finding a job's processes, and ending them."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from gpuslice.local.job.linux import status_fields

_PARENT_AT, _THREADS_AT, _STARTED_AT = 1, 17, 19


def start_ticks(pid: int) -> int | None:
    """When it started, which tells it from a later process with the same pid."""
    fields = status_fields(pid)
    return int(fields[_STARTED_AT]) if fields else None


def parents() -> dict[int, int]:
    """The parent of each process that we can see, but for those that have ended."""
    found = ((int(e), status_fields(e)) for e in os.listdir("/proc") if e.isdigit())  # noqa: PTH208
    return {pid: int(fields[_PARENT_AT]) for pid, fields in found if _is_live(fields)}


def _is_live(fields: list[bytes]) -> bool:
    """A process whose first thread has ended shows as a zombie while its others work."""
    return bool(fields) and (fields[0] != b"Z" or int(fields[_THREADS_AT]) > 1)


def descendants(roots: Iterable[int], parent_of: dict[int, int]) -> set[int]:
    found: set[int] = set()
    level = set(roots)
    while level := {pid for pid, parent in parent_of.items() if parent in level} - found:
        found |= level
    return found


class Ending:
    """Ends processes: SIGTERM once to each, and after the grace SIGKILL until none is left."""

    def __init__(self, find: Callable[[], Collection[int]], grace_seconds: float) -> None:
        self._find = find
        self.kill_at = time.monotonic() + grace_seconds
        # Those started later are spared until the grace is over, since they may be cleaning up.
        pids = sorted(find())
        _signal(pids, signal.SIGTERM)
        _signal((pid for pid in pids if status_fields(pid)[:1] == [b"T"]), signal.SIGCONT)

    def press(self) -> bool:
        """Kills those that are left once the grace is over. Returns whether any were left."""
        pids = self._find()
        if time.monotonic() >= self.kill_at:
            _signal(pids, signal.SIGKILL)
        return bool(pids)


def _signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
