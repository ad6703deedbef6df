"""Finished jobs: a line each in its user's `history`, and its arguments in a private `commands`.

A file that has reached its bound replaces the one before it, so a user has at most two of each.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from gpuslice.files import stored
from gpuslice.files.descriptors import UNTRUSTED, opened
from gpuslice.files.folders import ensure_file
from gpuslice.files.warnings import warn_once
from gpuslice.local.store.homes import homes, own_home, read_bounded
from gpuslice.local.store.records import CardUse, Name, Outcome, Seconds

MOST_FILE_BYTES = 4 << 20
_MOST_LINE_BYTES = 1 << 16


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    VERSION: ClassVar[int] = 1
    key: Name
    name: Name | None = None
    program: Name
    submitted: Seconds
    started: Seconds | None = None  # None if it left the queue
    ended: Seconds
    outcome: Outcome
    exit_status: Annotated[int, Meta(ge=0, le=255)] | None = None
    cards: tuple[CardUse, ...] = ()


class Command(Struct, frozen=True):
    VERSION: ClassVar[int] = 1
    key: str
    command: str


class History(Struct):
    entries: list[tuple[int, Entry]]  # each after its user, the earliest end first
    commands: dict[str, str]  # our own, by key
    whole_since: float  # older entries have been dropped


def append(state_folder: Path, entry: Entry, command: str | None) -> None:
    home = own_home(state_folder)
    ensure_file(home / "history.lock", 0o600)
    with opened(home / "history.lock", os.O_RDONLY | UNTRUSTED) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if command is not None:
            _append(home / "commands", Command(entry.key, command), 0o600)
        _append(home / "history", entry, 0o644)


def _append(path: Path, record: stored.Format, mode: int) -> None:
    with suppress(FileNotFoundError):
        if path.stat().st_size >= MOST_FILE_BYTES:
            path.replace(path.with_suffix(".old"))
    ensure_file(path, mode)
    with opened(path, os.O_WRONLY | os.O_APPEND | UNTRUSTED) as file:
        # The break comes first, so that a line cut short by a full disk spoils no other.
        os.write(file, b"\n" + stored.encode(record).encode())


def read(state_folder: Path) -> History:
    entries: dict[tuple[int, str], Entry] = {}
    commands: dict[str, str] = {}
    whole_since = 0.0
    for uid, home in homes(state_folder):
        own = list(_records(home / "history", Entry))
        entries |= {(uid, entry.key): entry for entry in reversed(own)}
        if own and os.path.lexists(home / "history.old"):
            whole_since = max(whole_since, own[0].ended)
        if uid == os.geteuid():
            commands |= {each.key: each.command for each in _records(home / "commands", Command)}
    in_order = sorted(entries.items(), key=lambda item: item[1].ended)
    return History([(uid, entry) for (uid, _), entry in in_order], commands, whole_since)


def _records(path: Path, shape: type[stored.T]) -> Iterator[stored.T]:
    for each in (path.with_suffix(".old"), path):
        try:
            text = read_bounded(each, MOST_FILE_BYTES + _MOST_LINE_BYTES)
        except FileNotFoundError:
            continue
        except OSError as error:
            warn_once(f"{each} is left out of the history: {error.strerror}")
            continue
        for line in filter(None, text.split(b"\n")):
            try:
                yield stored.decode(line, shape, f"a line of {each}")
            except stored.NewerFormat as error:
                warn_once(str(error))
            except stored.UnreadableRecord:
                warn_once(f"{each} has lines that are unreadable, and are left out")
