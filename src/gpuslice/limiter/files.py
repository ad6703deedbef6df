"""The limiter's library and limits file. docs/formats.md describes the file."""

import os
import re
from pathlib import Path, PurePath

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grant, Grants
from gpuslice.core.model.units import MIB
from gpuslice.files.native import native_library
from gpuslice.files.stored import too_new

LIBRARY_NAME = "libgpuslice.so"
LIMITS_VARIABLE = "GPUSLICE_LIMITS"
CONTAINER_FOLDER = PurePath("/etc/gpuslice")
_VERSION = 2


def library() -> Path:
    return native_library(LIBRARY_NAME)


def limits_text(
    grants: Grants, usage_path: PurePath, readings_path: PurePath | None = None, burst: bool = False
) -> bytes:
    """The limits file for one container's grants. The paths are as the workload sees them."""
    if "\n" in str(usage_path):
        raise InputError(f"the path {str(usage_path)!r} holds a line break")
    lines = [f"gpuslice-limits {_VERSION}", f"usage {usage_path}"]
    lines += [f"readings {readings_path}"] if readings_path else []
    lines += ["burst"] if burst else []
    return os.fsencode("\n".join([*lines, *map(_card_line, grants), "end", ""]))


def refuse_newer_limits(path: Path) -> None:
    found = path.is_file() and re.match(rb"gpuslice-limits (\d{1,9})\n", path.read_bytes())
    if found and int(found[1]) > _VERSION:
        raise too_new(path, int(found[1]), _VERSION)


def _is_capped(grant: Grant) -> bool:
    return 0 < grant.compute < FULL_COMPUTE


def _card_line(grant: Grant) -> str:
    size = "unknown" if grant.memory_mib is None else grant.memory_mib * MIB
    return f"card {grant.uuid} {size}" + (f" {grant.compute}" if _is_capped(grant) else "")
