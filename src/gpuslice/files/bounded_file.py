"""A file that a container may write to, and that cannot fill the host's disk or memory.

Linux bounds file systems and not files, so each is the only file of a small tmpfs.
"""

import ctypes
import os
import stat
import tempfile
from pathlib import Path

from gpuslice.files.folders import ensure_file
from gpuslice.files.warnings import warn_once

_NO_SUID_DEV_EXEC = 2 | 4 | 8
_MS_BIND = 4096
_MNT_DETACH = 2
_MOUNT_POINT, _WRITABLE = 0o600, 0o666

_libc = ctypes.CDLL(None, use_errno=True)


def ensure(path: Path, most_bytes: int) -> None:
    """A file that a container may be using already is left as it is."""
    ensure_file(path, _MOUNT_POINT)
    system = os.statvfs(path)
    is_covered = 0 < system.f_blocks * system.f_frsize <= most_bytes
    if is_covered or stat.S_IMODE(path.stat().st_mode) != _MOUNT_POINT:
        return
    try:
        _cover(path, most_bytes)
    except OSError as error:
        warn_once(f"usage files are not bounded, since no tmpfs can be mounted: {error.strerror}")
        path.chmod(_WRITABLE)


def ensure_folder(path: Path, most_bytes: int) -> None:
    """A folder whose files are bounded together. One that is in use already is left as it is."""
    path.mkdir(exist_ok=True)
    if path.is_mount() or any(path.iterdir()):
        return
    try:
        # No nosuid: runc drops that from a read-only mount, and fails where it may not.
        _mount(b"gpuslice", path, b"tmpfs", 0, b"size=%d,mode=755" % most_bytes)
    except OSError as error:
        warn_once(f"{path} is not bounded, since no tmpfs can be mounted: {error.strerror}")
        path.chmod(0o755)


def release(path: Path) -> None:
    _libc.umount2(bytes(path), _MNT_DETACH)


def _cover(path: Path, most_bytes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _mount(b"gpuslice", folder, b"tmpfs", _NO_SUID_DEV_EXEC, b"size=%d,mode=700" % most_bytes)
        try:
            ensure_file(folder / path.name, _WRITABLE)
            _mount(bytes(folder / path.name), path, None, _MS_BIND, None)
        finally:
            release(folder)


def _mount(source: bytes, at: Path, kind: bytes | None, flags: int, options: bytes | None) -> None:
    if _libc.mount(source, bytes(at), kind, ctypes.c_ulong(flags), options) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
