"""Each user's own folder in the state folder, and reading what other users have written."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuslice.files.descriptors import UNTRUSTED
from gpuslice.files.folders import exact_modes

_PREFIX = "gpuslice-user-"


def homes(state_folder: Path) -> Iterator[tuple[int, Path]]:
    """Each with its owner. A name proves nothing, since anyone could take it first."""
    for path in sorted(state_folder.glob(_PREFIX + "[0-9a-f]" * 16)):
        with suppress(OSError):
            if stat.S_ISDIR((status := path.lstat()).st_mode):
                yield status.st_uid, path


def own_home(state_folder: Path) -> Path:
    for uid, path in homes(state_folder):
        if uid == os.geteuid():
            return path
    path = state_folder / f"{_PREFIX}{secrets.token_hex(8)}"
    with exact_modes():
        path.mkdir(mode=0o755)
    return path


def note_turn(state_folder: Path) -> None:
    """Sends this user to the back of the round."""
    (own_home(state_folder) / "turn").touch()


def last_turns(state_folder: Path) -> dict[int, float]:
    """When each user last had a turn: a file's change time, which cannot be set back."""
    turns: dict[int, float] = {}
    for uid, home in homes(state_folder):
        with suppress(OSError):
            turns[uid] = max(turns.get(uid, 0), (home / "turn").lstat().st_ctime)
    return turns


def read_bounded(path: Path | str, most_bytes: int, folder: int | None = None) -> bytes:
    """The start of a file that another user may have made huge, or a link or a pipe."""
    with os.fdopen(os.open(path, os.O_RDONLY | UNTRUSTED, dir_fd=folder), "rb") as file:
        return file.read(min(most_bytes, os.fstat(file.fileno()).st_size)) or b""


def refuge_from(folder: Path) -> Path | None:
    """If another user owns `folder` or one above, and so can rename ours: the /tmp above that."""
    for each in [*reversed(folder.parents), folder]:
        if each.stat().st_uid not in (0, os.geteuid()):
            return each.parent if each.parent.stat().st_mode & stat.S_ISVTX else None
    return None
