"""Opening files by descriptor, and reading those that another process may be writing."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WORD = struct.Struct("Q")
# For a file that others control. Otherwise a link could mislead us, and a lease or pipe hold us up.
UNTRUSTED = os.O_NOFOLLOW | os.O_NONBLOCK


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_word(descriptor: int, offset: int) -> int:
    """What lies past the end of the file reads as zeros."""
    return int(WORD.unpack(os.pread(descriptor, WORD.size, offset).ljust(WORD.size, b"\0"))[0])
