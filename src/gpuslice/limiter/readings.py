"""Writing a readings file, which native/limiter/files/readings_file.h lays out.

It is changed in place, because the container has it mounted and mapped.
"""

import os
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpuslice.core.model.requests import MOST_CARDS
from gpuslice.files.descriptors import UNTRUSTED, WORD, opened, read_word
from gpuslice.files.stored import too_new, write_atomically

EVERY_PROCESS = 0

_ROUND_BEGUN_AT, _WRITES_AT, _LATEST_AT = 8, 16, 24
_LATEST = struct.Struct(f"QqQ{MOST_CARDS}Q")
_PROCESS = struct.Struct("4Q")
_MOST_PROCESSES = 2048
_SIZE = _LATEST_AT + _LATEST.size + _MOST_PROCESSES * _PROCESS.size


class ProcessReading(NamedTuple):
    card: int  # its position in the limits file
    pid: int  # in the container, or EVERY_PROCESS
    bytes: int  # for EVERY_PROCESS, the number of rivals
    busy_nanoseconds: int


def ensure_readings(path: Path) -> None:
    """Makes the file with an empty reading, or a quick container would think the agent silent."""
    with suppress(FileNotFoundError), opened(path, os.O_RDONLY | UNTRUSTED) as descriptor:
        _refuse_newer(descriptor, path)
    if not path.is_file() or path.stat().st_size < _SIZE:
        first = _LATEST.pack(0, time.time_ns(), 0, *[100] * MOST_CARDS)
        write_atomically(path, (WORD.pack(1).ljust(_LATEST_AT, b"\0") + first).ljust(_SIZE, b"\0"))


def begin_round(path: Path) -> int:
    """Numbers a new round. Call before asking the driver, so the limiter knows what it covers."""
    with opened(path, os.O_RDWR | UNTRUSTED) as descriptor:
        _refuse_newer(descriptor, path)
        number = read_word(descriptor, _ROUND_BEGUN_AT) + 1
        os.pwrite(descriptor, WORD.pack(number), _ROUND_BEGUN_AT)
    return number


def _refuse_newer(descriptor: int, path: Path) -> None:
    if (version := read_word(descriptor, 0)) > 1:
        raise too_new(path, version, 1)


def finish_round(
    path: Path, number: int, processes: Sequence[ProcessReading], others_percent: Sequence[int]
) -> None:
    processes = processes[:_MOST_PROCESSES]
    others = [*others_percent, *[0] * (MOST_CARDS - len(others_percent))]
    latest = _LATEST.pack(number, time.time_ns(), len(processes), *others)
    with opened(path, os.O_RDWR | UNTRUSTED) as descriptor:
        writing = read_word(descriptor, _WRITES_AT) | 1
        os.pwrite(descriptor, WORD.pack(writing), _WRITES_AT)
        os.pwrite(descriptor, latest + b"".join(_PROCESS.pack(*p) for p in processes), _LATEST_AT)
        os.pwrite(descriptor, WORD.pack(writing + 1), _WRITES_AT)
