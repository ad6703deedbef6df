"""The limiter's library and limits file. docs/formats.md describes the file."""

import os
import re
import zlib
from pathlib import Path, PurePath

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grant, Grants
from gpuslice.core.model.units import MIB
from gpuslice.files.descriptors import UNTRUSTED, opened
from gpuslice.files.native import native_library
from gpuslice.files.stored import too_new

LIBRARY_NAME = "libgpuslice.so"
LIMITS_VARIABLE = "GPUSLICE_LIMITS"
CONTAINER_FOLDER = PurePath("/etc/gpuslice")
_VERSION = 3


def library() -> Path:
    return native_library(LIBRARY_NAME)


def limits_text(
    grants: Grants, usage_path: PurePath, readings_path: PurePath | None = None, burst: bool = False
) -> bytes:
    """The limits file for one container's grants. The paths are as the workload sees them."""
    if "\n" in str(usage_path):
        raise InputError(f"the path {str(usage_path)!r} holds a line break")
    lines = [f"usage {usage_path}"]
    lines += [f"readings {readings_path}"] if readings_path else []
    lines += ["burst"] if burst else []
    return _checked(os.fsencode("\n".join([*lines, *map(_card_line, grants), "end", ""])))


def rewrite_limits(path: Path, text: bytes) -> None:
    """Changes the limits of running processes, which have this very file mapped or mounted.

    It takes one write. A shorter text is padded, since cutting the file would be a second step.
    """
    with opened(path, os.O_RDWR | UNTRUSTED) as descriptor:
        before = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        padded = _checked(_body(text.ljust(len(before), b"\n")))
        if padded != before:
            os.pwrite(descriptor, padded, 0)


def is_rewritable(path: Path) -> bool:
    """Not a file of an earlier version, whose readers would not understand the new text."""
    return _version_of(path) == _VERSION


def says_the_same(path: Path, text: bytes) -> bool:
    """Whether a file of an earlier version has the lines that `text` has."""
    return _version_of(path) > 0 and path.read_bytes().split(b"\n", 1)[1] == _body(text)


def refuse_newer_limits(path: Path) -> None:
    if (version := _version_of(path)) > _VERSION:
        raise too_new(path, version, _VERSION)


def _version_of(path: Path) -> int:
    found = path.is_file() and re.match(rb"gpuslice-limits (\d{1,9})\n", path.read_bytes())
    return int(found[1]) if found else 0


def _checked(body: bytes) -> bytes:
    return b"gpuslice-limits %d\ncheck %08x\n%s" % (_VERSION, zlib.crc32(body), body)


def _body(text: bytes) -> bytes:
    return text.split(b"\n", 2)[2]


def _is_capped(grant: Grant) -> bool:
    return 0 < grant.compute < FULL_COMPUTE


def _card_line(grant: Grant) -> str:
    size = "unknown" if grant.memory_mib is None else grant.memory_mib * MIB
    return f"card {grant.uuid} {size}" + (f" {grant.compute}" if _is_capped(grant) else "")
