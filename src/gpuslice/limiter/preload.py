"""Loading the limiter through LD_PRELOAD, and making sure that it will take effect.

The dynamic loader skips a preload that it cannot use, and runs the program anyway.
"""

import hashlib
import os
import stat
import struct
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpuslice.core.model.errors import InputError
from gpuslice.limiter.files import CONTAINER_FOLDER, LIMITS_VARIABLE

_PROBE = "import ctypes; ctypes.c_int.in_dll(ctypes.CDLL(None), 'gpuslice_limiter_loaded')"
_MOST_INTERPRETERS = 4
_ELF_IDENTITY = struct.Struct("4sB13xH")  # magic, word size, machine


def refuse_nesting() -> None:
    if LIMITS_VARIABLE in os.environ or Path(CONTAINER_FOLDER, "limits").exists():
        raise InputError("this process is already under a gpuslice limit, and limits do not nest")


def preloading(library: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` with the limiter added, once a trial process has shown that it loads."""
    library = _without_separators(library)
    others = environment.get("LD_PRELOAD")
    changed = {**environment, "LD_PRELOAD": f"{library}:{others}" if others else str(library)}
    # A program built with AddressSanitizer refuses to start behind any preload without this.
    asan = ["verify_asan_link_order=0", environment.get("ASAN_OPTIONS")]
    changed["ASAN_OPTIONS"] = ":".join(filter(None, asan))
    trial = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PROBE],
        env=changed,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if trial.returncode != 0:
        cause = trial.stderr.partition("\n")[0] or f"a trial ended with status {trial.returncode}"
        raise InputError(f"the limiter {library} cannot be loaded, so nothing was run: {cause}")
    return changed


def _without_separators(library: Path) -> Path:
    """The library, or a link to it if its path has a space or colon, where LD_PRELOAD splits."""
    if not {" ", ":"} & set(str(library)):
        return library
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuslice")
    link = cache / f"limiter-{hashlib.sha256(bytes(library)).hexdigest()[:12]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(library)
    return link


def check_program(program: Path, library: Path) -> None:
    """Refuses a program that can load the driver but would not load the limiter."""
    header = b""
    for _ in range(_MOST_INTERPRETERS):
        try:
            with program.open("rb") as file:
                header = file.read(256)
        except OSError:
            break
        interpreter = header[2:].partition(b"\n")[0].split() if header.startswith(b"#!") else None
        if not interpreter:
            break
        program = Path(os.fsdecode(interpreter[0]))

    refusal = f"the limiter cannot be loaded into {program}, so nothing was run"
    if _gains_privileges(program):
        raise InputError(f"{refusal}: it changes user or privileges, and so ignores LD_PRELOAD")
    if header.startswith(b"\x7fELF") and len(header) >= _ELF_IDENTITY.size:
        with library.open("rb") as file:
            ours = _ELF_IDENTITY.unpack(file.read(_ELF_IDENTITY.size))
        if _ELF_IDENTITY.unpack_from(header) != ours:
            raise InputError(f"{refusal}: it is built for another kind of processor")


def _gains_privileges(program: Path) -> bool:
    try:
        status = program.stat()
        return bool(
            (status.st_mode & stat.S_ISUID and status.st_uid != os.getuid())
            or (status.st_mode & stat.S_ISGID and status.st_gid != os.getgid())
            or (os.getuid() != 0 and "security.capability" in os.listxattr(program))
        )
    except OSError:
        return False
