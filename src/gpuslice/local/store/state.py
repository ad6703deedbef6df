"""The jobs of one machine: a folder for each, which counts while a process keeps it locked.

Nothing has to be cleaned up for a booking to end. The kernel drops the locks of dead processes.
"""

import fcntl
import os
import re
import secrets
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.units import mib_up
from gpuslice.files import stored
from gpuslice.files.descriptors import opened
from gpuslice.files.folders import exact_modes, make_shared_folder
from gpuslice.files.warnings import warn_once
from gpuslice.limiter import neighbours
from gpuslice.limiter.usage import cuda_processes, read_usage
from gpuslice.local.job.messages import SOCKET_NAME
from gpuslice.local.store import history
from gpuslice.local.store.homes import read_bounded, refuge_from
from gpuslice.local.store.marks import Device
from gpuslice.local.store.records import (
    RUN_PREFIX,
    CardUse,
    Job,
    Outcome,
    Progress,
    Run,
    RunRecord,
    id_of,
)

STATE_VARIABLE = "GPUSLICE_STATE_DIR"
DEFAULT_FOLDER = Path("/var/tmp/gpuslice")
AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
MOST_COMMAND = 4096
_LOCK_PATIENCE_SECONDS, _LOCK_PATIENCE_WITH_MARKS_SECONDS = 60, 10
_SILENT_SECONDS = 5
# The state folder may be one that people keep their own work in, so be exact about what is ours.
_RUN_FOLDER = re.compile(RUN_PREFIX + "[0-9a-f]{16}")
_RUN_FILES = ("limits", "run.json", "usage", "progress.json", "command", "stopped", SOCKET_NAME)
_NEIGHBOUR_FILES = (neighbours.ACTIVITY_NAME, neighbours.FOLDER_NAME)
_MOST_RECORD_BYTES = 1 << 16


def state_folder() -> Path:
    return Path(os.environ.get(STATE_VARIABLE) or DEFAULT_FOLDER).absolute()


class State:
    """The folder of a machine's jobs. Hold `locked` from reading them to writing a decision."""

    def __init__(self, folder: Path, with_commands: bool = True) -> None:
        self.folder = folder
        self.device = Device()
        self._with_commands = with_commands
        self._read_before: dict[str, tuple[tuple[int, int], Run]] = {}

    def refuse_if_blind(self) -> None:
        """Whoever names a state folder answers for all the cards' users having the same one."""
        if (why := self.device.why_private()) and not os.environ.get(STATE_VARIABLE):
            raise InputError(
                f"{why}, so jobs outside {self.folder} would not be seen; set {STATE_VARIABLE} to "
                "a folder that everyone who uses these cards shares"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Any user could keep the lock. It keeps the order, and marks alone can keep the room."""
        make_shared_folder(self.folder)
        began = time.monotonic()
        while True:
            with _unstoppable(), opened(self.folder, AS_FOLDER & ~os.O_NOFOLLOW) as descriptor:
                waited = time.monotonic() - began
                if _try_lock(descriptor, fcntl.LOCK_EX) or (
                    waited > _LOCK_PATIENCE_WITH_MARKS_SECONDS and not self.device.why_private()
                ):
                    yield
                    return
            if waited > _LOCK_PATIENCE_SECONDS:
                raise InputError(
                    f"{self.folder} has been locked for {_LOCK_PATIENCE_SECONDS} s; look for a "
                    "stopped gpuslice process with `lslocks`"
                )
            time.sleep(min(0.002 + waited / 10, 0.05))

    def runs(self, keys: Collection[str] | None = None) -> list[Run]:
        """The live jobs, or those among `keys`, in order of arrival. Our dead ones are removed."""
        if keys is None:
            keys = set(filter(_RUN_FOLDER.fullmatch, _names_in(self.folder)))
            self._read_before = {k: v for k, v in self._read_before.items() if k in keys}
        return sorted(filter(None, map(self.run, keys)), key=lambda run: (run.since, run.key))

    def run(self, key: str) -> Run | None:
        path = f"{self.folder}/{key}"
        try:
            folder = os.open(path, AS_FOLDER)
        except OSError:
            return None  # being released, or no job's folder
        try:
            return self._live_run(key, folder)
        except FileNotFoundError:
            return None
        except (OSError, stored.UnreadableRecord) as error:
            if os.fstat(folder).st_uid == os.geteuid() or self.device.why_private():
                raise
            # Or any user could stop all booking. If it is a job, its marks count.
            warn_once(f"another user's {path} is left out: {error}")
            return None
        finally:
            os.close(folder)

    def _live_run(self, key: str, folder: int) -> Run | None:
        status = os.fstat(folder)
        if _try_lock(folder, fcntl.LOCK_SH) and not cuda_processes(self.folder / key / "usage"):
            if status.st_uid == os.geteuid():
                self._sweep(key, folder)
            return None
        run = self._stored_run(key, folder, status.st_uid)
        if run.record.grants:
            return replace(run, pids=cuda_processes(self.folder / key / "usage"))
        if (job := run.record.job) is None:  # the first release's waiters touch their folders
            return replace(run, stopped=abs(time.time() - status.st_mtime) > _SILENT_SECONDS)
        if (letter := job.process.state()) is None:  # hidden from us, so its planner tells
            return replace(run, stopped=os.access("stopped", os.F_OK, dir_fd=folder))
        return replace(run, stopped=True) if letter == b"T" else run

    def _stored_run(self, key: str, folder: int, uid: int) -> Run:
        status = os.stat("run.json", dir_fd=folder, follow_symlinks=False)
        stamp = status.st_ino, status.st_ctime_ns
        if (known := self._read_before.get(key)) and known[0] == stamp:
            return known[1]
        text = read_bounded("run.json", _MOST_RECORD_BYTES, folder)
        source = f"the live booking {self.folder / key}/run.json"
        record = stored.decode(text, RunRecord, source)
        if any(grant.mig for grant in record.grants):
            raise stored.UnreadableRecord(f"{source} has a MIG instance, which `run` never books")
        command = None
        if self._with_commands and uid == os.geteuid():
            with suppress(FileNotFoundError):
                command = read_bounded("command", 4 * MOST_COMMAND, folder).decode(errors="replace")
        # A waiter's is the change time, which its owner cannot set back to jump the queue.
        since = (record.grants and record.job and record.job.started) or status.st_ctime
        run = Run(key=key, uid=uid, record=record, since=since, command=command)
        self._read_before[key] = stamp, run
        return run

    def _sweep(self, key: str, folder: int) -> None:
        """Files a job that left the queue, or whose keeper was killed."""
        with suppress(OSError, stored.UnreadableRecord):
            run = State(self.folder)._stored_run(key, folder, os.geteuid())
            outcome: Outcome = "lost" if run.record.grants else "cancelled"
            self.record_end(run, self.progress(key), outcome, None)
        self.remove(key)

    def claim(self, taken_ids: Collection[str]) -> tuple[str, int]:
        """Makes a job's folder. Returns its key, and the lock that keeps it alive."""
        while id_of(key := RUN_PREFIX + secrets.token_hex(8)) in taken_ids:
            pass
        if refuge := refuge_from(self.folder):
            with suppress(PermissionError):
                (refuge / key).mkdir(mode=0o700)
        draft = self.folder / f".new-{key}"  # or it could be swept up before it is locked
        with exact_modes():
            draft.mkdir(mode=0o700)
        lock = os.open(draft, AS_FOLDER)
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.chmod(0o755)
        draft.rename(self.folder / key)
        return key, lock

    def limiter_folder(self, key: str) -> Path:
        """Where a job of ours has its limits, so that no other user can take them away."""
        with suppress(OSError):
            if (refuge := refuge_from(self.folder)) and (
                refuge / key
            ).lstat().st_uid == os.geteuid():
                return refuge / key
        return self.folder / key

    def _tell_neighbours(self, key: str, grants: Grants) -> None:
        """Lists a job of ours, with the shares that it has booked, for its cards' limiters."""
        activity, link = (self.limiter_folder(key) / name for name in _NEIGHBOUR_FILES)
        neighbours.ensure_activity(activity, 0o644)
        with suppress(FileExistsError):
            link.symlink_to(self.folder)
        neighbours.enter(self.folder, key, activity, grants)

    def write(self, key: str, record: RunRecord) -> None:
        if record.grants:
            self._tell_neighbours(key, record.grants)
        stored.write_atomically(self.folder / key / "run.json", stored.encode(record).encode())

    def wake_planners(self) -> None:
        with suppress(OSError):
            os.utime(self.folder)

    def progress(self, key: str) -> Progress | None:
        with suppress(OSError, stored.UnreadableRecord):
            text = read_bounded(self.folder / key / "progress.json", _MOST_RECORD_BYTES)
            return stored.decode(text, Progress, key)
        return None

    def write_progress(self, key: str, progress: Progress) -> None:
        path = self.folder / key / "progress.json"
        stored.write_atomically(path, stored.encode(progress).encode())

    def card_uses(
        self, run: Run, progress: Progress | None, until: float | None = None
    ) -> tuple[CardUse, ...]:
        """What the keeper has measured, with the peaks that the limiter has noted."""
        job = run.record.job
        cards = (progress and progress.cards) or (job.cards if job else ())
        if job and job.resize:
            parts = job.mean_parts(until or time.time())
            # The limiter's peak is read only up to the booking, which may have been larger.
            peaks = {card.uuid: card.peak_mib or 0 for card in job.cards}
            cards = tuple(
                replace(c, part=parts[c.uuid], peak_mib=max(c.peak_mib or 0, peaks[c.uuid]))
                for c in cards
                if c.uuid in parts
            )
        told = read_usage(self.folder / run.key / "usage", run.record.grants)
        sized = [grant.uuid for grant in run.record.grants if grant.memory_mib is not None]
        return tuple(
            replace(card, peak_mib=max(card.peak_mib or 0, mib_up(told[card.uuid].peak_bytes)))
            if card.uuid in sized
            else card
            for card in cards
        )

    def record_end(
        self, run: Run, progress: Progress | None, outcome: Outcome, status: int | None
    ) -> None:
        if (job := run.record.job) is None:
            return
        ended = progress.at if progress else job.started or time.time()
        entry = entry_of(run.key, job, ended, outcome, self.card_uses(run, progress, ended))
        if status is not None:
            entry = replace(entry, exit_status=status if status >= 0 else 128 - status)
        with suppress(OSError):  # a full disk must not keep the cards booked
            history.append(self.folder, entry, run.command)

    def remove(self, key: str) -> None:
        neighbours.leave(self.folder, key)
        names = (*_RUN_FILES, *_NEIGHBOUR_FILES)
        for folder in dict.fromkeys([self.limiter_folder(key), self.folder / key]):
            with suppress(OSError):  # already gone, or it holds files that are not ours
                for path in [*(folder / name for name in names), *folder.glob(".new-*")]:
                    path.unlink(missing_ok=True)
                folder.rmdir()


def entry_of(
    key: str, job: Job, ended: float, outcome: Outcome, cards: tuple[CardUse, ...]
) -> history.Entry:
    return history.Entry(
        key=key,
        name=job.name,
        program=job.program,
        submitted=job.submitted,
        started=job.started,
        ended=ended,
        outcome=outcome,
        cards=cards,
    )


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (paths cost a planner a third of its look)
    except FileNotFoundError:
        return []


@contextmanager
def _unstoppable() -> Iterator[None]:
    """Puts off a Ctrl-Z, which would otherwise leave every user locked out."""
    if threading.current_thread() is not threading.main_thread():
        yield  # a keeper's, which blocks every signal
        return
    stops: list[int] = []
    previous = signal.signal(signal.SIGTSTP, lambda number, _: stops.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous)
        if stops:
            signal.raise_signal(signal.SIGTSTP)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
