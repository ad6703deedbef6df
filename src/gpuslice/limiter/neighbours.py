"""The neighbours folder, where the limiters of a card's tenants find each other.

Each tenant has an activity file, which native/limiter/files/activity_file.h lays out, and for each
of its cards a hard link to it in the folder. The link's name has the share that was booked, so
nothing that a tenant writes to the file can raise it.
"""

import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import MOST_CARDS
from gpuslice.files.descriptors import UNTRUSTED, WORD, opened
from gpuslice.files.folders import ensure_file

# The limiter looks for these beside the usage file.
ACTIVITY_NAME, FOLDER_NAME = "activity", "neighbours"
CARD_ACTIVITY = struct.Struct("qqII")
ACTIVITY_BYTES = WORD.size + MOST_CARDS * CARD_ACTIVITY.size

_PREFIX = "gpuslice-tenant."


def ensure_activity(path: Path, mode: int) -> None:
    ensure_file(path, mode)
    # A tenant may have a lease on it. And glibc reads, where a file system has no fallocate.
    with suppress(BlockingIOError), opened(path, os.O_RDWR | UNTRUSTED) as descriptor:
        os.posix_fallocate(descriptor, 0, ACTIVITY_BYTES)


def enter(folder: Path, tenant: str, activity: Path, grants: Grants) -> None:
    """Lists a tenant, or changes its shares. `grants` are in its limits file's order."""
    wanted = {f"{position}.{grant.uuid}.{grant.compute}" for position, grant in enumerate(grants)}
    listed = {
        entry.name.split(".", 2)[-1]: entry
        for entry in _entries(folder, tenant)
        if _is_link_to(entry, activity)
    }
    for booking in wanted - listed.keys():
        # Another user could take a name that can be foreseen.
        (folder / f"{_PREFIX}{tenant}-{secrets.token_hex(4)}.{booking}").hardlink_to(activity)
    for booking in listed.keys() - wanted:
        listed[booking].unlink()


def leave(folder: Path, tenant: str) -> None:
    """`tenant` may be a pattern."""
    for entry in _entries(folder, tenant):
        with suppress(OSError):  # gone already, or another user's
            entry.unlink()


def _entries(folder: Path, tenant: str) -> Iterator[Path]:
    return folder.glob(f"{_PREFIX}{tenant}-*")


def _is_link_to(entry: Path, activity: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(entry.lstat(), activity.stat())
    return False
