"""Opening files by descriptor, and reading those that another process may be writing."""

import os
import struct
from pathlib import Path

WORD = struct.Struct("Q")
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
