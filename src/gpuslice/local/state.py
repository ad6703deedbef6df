"""The bookings of one machine: a folder for each, which counts while a process keeps it locked.

Nothing has to be cleaned up for a booking to end. The kernel drops the locks of dead processes.
"""

import fcntl
import os
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants
from gpuslice.files import stored
from gpuslice.files.descriptors import UNTRUSTED, opened
from gpuslice.files.folders import ensure_file, exact_modes, make_shared_folder
from gpuslice.limiter.files import limits_text
from gpuslice.limiter.usage import cuda_processes

STATE_VARIABLE = "GPUSLICE_STATE_DIR"
_DEFAULT_FOLDER = "/var/tmp/gpuslice"
_LOCK_PATIENCE_SECONDS = 60
_SILENT_SECONDS = 5
# The state folder may be one that people keep their own work in, so be exact about what is ours.
_RUN_FOLDER = "gpuslice-run-" + "[0-9a-f]" * 16
_RUN_FILES = ("run.json", "limits", "usage", ".new-*")
_MOST_RECORD_BYTES = 1 << 20
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY


def state_folder() -> Path:
    return Path(os.environ.get(STATE_VARIABLE) or _DEFAULT_FOLDER).absolute()


class RunRecord(Struct, frozen=True, kw_only=True):
    """What is stored of a run. Without grants it is in the queue, for any card in `wanted`."""

    VERSION: ClassVar[int] = 1
    turn: int
    owner: str
    wanted: tuple[str, ...] = ()
    grants: Grants = ()


@dataclass(frozen=True)
class Run:
    key: str
    record: RunRecord
    pids: set[int]
    silent: bool  # for a run in the queue: it has stopped asking, as after Ctrl-Z
    age_seconds: float = 0  # since it joined the queue or got its cards


@dataclass(frozen=True)
class Claim:
    """Our own run. It lasts while any process has `lock` open."""

    folder: Path
    lock: int

    @property
    def limits_path(self) -> Path:
        return self.folder / "limits"

    def write_limits(self, grants: Grants, burst: bool) -> None:
        ensure_file(self.folder / "usage", 0o644)
        limits = limits_text(grants, self.folder / "usage", burst=burst)
        stored.write_atomically(self.limits_path, limits)

    def write(self, record: RunRecord) -> None:
        stored.write_atomically(self.folder / "run.json", stored.encode(record).encode())

    def release(self) -> None:
        if not cuda_processes(self.folder / "usage"):
            _remove(self.folder)

    def show_life(self) -> None:
        os.utime(self.folder)


class State:
    """The folder of a machine's runs. Hold `locked` from reading them to writing a decision."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def locked(self, patient: bool = False) -> Iterator[None]:
        make_shared_folder(self.folder)
        give_up_at = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while True:
            with _unstoppable(), opened(self.folder, _AS_FOLDER) as descriptor:
                if _try_lock(descriptor, fcntl.LOCK_EX):
                    yield
                    return
            if not patient and time.monotonic() > give_up_at:
                raise InputError(
                    f"{self.folder} has been locked for {_LOCK_PATIENCE_SECONDS} s; look for a "
                    "stopped gpuslice process with `lslocks`"
                )
            time.sleep(0.01)

    def runs(self) -> list[Run]:
        """The live runs in order of arrival. Dead ones are removed where we may."""
        runs = []
        for folder in self.folder.glob(_RUN_FOLDER):
            try:
                if run := _read_run(folder):
                    runs.append(run)
            except (FileNotFoundError, NotADirectoryError):
                continue  # being released, or not a run at all
        return sorted(runs, key=lambda run: run.record.turn)

    def claim(self) -> Claim:
        folder = self.folder / f"gpuslice-run-{secrets.token_hex(8)}"
        with exact_modes():
            folder.mkdir(mode=0o755)
        lock = os.open(folder, _AS_FOLDER | os.O_NOFOLLOW)
        fcntl.flock(lock, fcntl.LOCK_EX)
        return Claim(folder, lock)


@contextmanager
def _unstoppable() -> Iterator[None]:
    """Puts off a Ctrl-Z, which would otherwise leave every user locked out."""
    stops: list[int] = []
    previous = signal.signal(signal.SIGTSTP, lambda number, _: stops.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous)
        if stops:
            signal.raise_signal(signal.SIGTSTP)


def _remove(folder: Path) -> None:
    with suppress(OSError):  # another user's, or already gone
        for pattern in _RUN_FILES:
            for path in folder.glob(pattern):
                path.unlink()
        folder.rmdir()


def _read_run(folder: Path) -> Run | None:
    if folder.is_symlink():
        return None
    with opened(folder, _AS_FOLDER) as descriptor:
        held = not _try_lock(descriptor, fcntl.LOCK_SH)
        silent = time.time() - os.fstat(descriptor).st_mtime > _SILENT_SECONDS
    pids = cuda_processes(folder / "usage")
    if not held and not pids:
        _remove(folder)
        return None
    path = folder / "run.json"
    with os.fdopen(os.open(path, os.O_RDONLY | UNTRUSTED), "rb") as file:
        text = file.read(_MOST_RECORD_BYTES) or b""
        age = max(0.0, time.time() - os.fstat(file.fileno()).st_mtime)
    record = stored.decode(text, RunRecord, f"the live booking {path}")
    return Run(folder.name, record, pids, silent, age)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
