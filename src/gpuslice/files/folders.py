"""Folders that several users of one machine write to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def exact_modes() -> Iterator[None]:
    """Suspends the umask, so that nothing exists for a moment with modes that lock others out."""
    umask = os.umask(0)
    try:
        yield
    finally:
        os.umask(umask)


def make_shared_folder(path: Path) -> None:
    """Like /tmp: anyone may add an entry, and only its owner may remove it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with exact_modes():
        path.mkdir(mode=0o1777, exist_ok=True)


def ensure_file(path: Path, mode: int) -> None:
    """Creates an empty file, and leaves an existing one untouched."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        return
    os.fchmod(descriptor, mode)
    os.close(descriptor)
