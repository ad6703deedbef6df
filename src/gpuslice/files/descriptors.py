"""Opening files by descriptor, and reading those that another process may be writing."""

import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

WORD = struct.Struct("Q")
_FLOCK = struct.Struct("hhqqi4x")
# For a file that others control. Otherwise a link could mislead us, and a lease or pipe hold us up.
UNTRUSTED = os.O_NOFOLLOW | os.O_NONBLOCK


class opened:
    """A class, since a generator would cost the agent's meter more than the two calls do."""

    def __init__(self, path: Path, flags: int) -> None:
        self._path, self._flags = path, flags

    def __enter__(self) -> int:
        self._descriptor = os.open(self._path, self._flags)
        return self._descriptor

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def read_word(descriptor: int, offset: int) -> int:
    """What lies past the end of the file reads as zeros."""
    return int(WORD.unpack(os.pread(descriptor, WORD.size, offset).ljust(WORD.size, b"\0"))[0])


def set_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    """Sets a lock that all copies of the descriptor share, or raises BlockingIOError."""
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))


def write_locks(descriptor: int, size: int) -> Iterator[tuple[int, int, int]]:
    """The start, length and pid of each write lock on the first `size` bytes, but for its own.

    Read locks are left out, since anyone who may read the file can set one.
    """
    # The kernel names any one lock in a range, so look on both sides of each one it names.
    ranges = [(0, size)]
    while ranges:
        start, end = ranges.pop()
        if start >= end:
            continue
        query = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, at, length, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query))
        if kind != fcntl.F_UNLCK:
            yield max(at, start), length, pid
            ranges += [(start, at), (at + length if length else end, end)]
