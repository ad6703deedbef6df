"""The limiter's library, limits file and usage file. docs/formats.md describes the files."""

import fcntl
import os
import struct
from pathlib import Path, PurePath

from gpuslice.core.errors import InputError
from gpuslice.core.grants import Grants
from gpuslice.core.units import MIB
from gpuslice.files.native import native_library

LIBRARY_NAME = "libgpuslice.so"
LIMITS_VARIABLE = "GPUSLICE_LIMITS"
CONTAINER_FOLDER = PurePath("/etc/gpuslice")

_SLOTS = 1024
_FLOCK = struct.Struct("hhqqi4x")


def library() -> Path:
    return native_library(LIBRARY_NAME)


def limits_text(grants: Grants, usage_path: PurePath) -> bytes:
    """For one container's grants. `usage_path` is as the workload sees it."""
    if "\n" in str(usage_path):
        raise InputError(f"the path {str(usage_path)!r} holds a line break")
    cards = [
        f"card {grant.uuid} {'unknown' if grant.memory_mib is None else grant.memory_mib * MIB}"
        for grant in grants
    ]
    return os.fsencode("\n".join(["gpuslice-limits 1", f"usage {usage_path}", *cards, "end", ""]))


def cuda_processes(usage_path: Path) -> set[int]:
    """The live processes that have a slot in a usage file. 0 stands for any we cannot see."""
    try:
        descriptor = os.open(usage_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return set()
    pids = set()
    try:
        # The kernel names any one lock in a range, so look on both sides of each one it names.
        ranges = [(0, _SLOTS)]
        while ranges:
            start, end = ranges.pop()
            if start >= end:
                continue
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
            kind, _, at, length, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))
            if kind != fcntl.F_UNLCK:
                pids.add(max(pid, 0))
                ranges += [(start, at), (at + length if length else end, end)]
    finally:
        os.close(descriptor)
    return pids
