"""Commands and background processes on the host. We signal only what we started."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CHECKOUT = Path(__file__).resolve().parent.parent
CHART = CHECKOUT / "deploy/chart"
BUILD = CHECKOUT / "build/testbed"

Command = Sequence[str | Path]


class ClusterError(Exception):
    pass


def run(*command: str | Path, stdin: str = "", cwd: Path | None = None) -> str:
    done = subprocess.run(
        command, input=stdin, cwd=cwd, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise ClusterError(f"{' '.join(map(str, command))} failed: {done.stderr[-3000:]}")
    return done.stdout


def wait_for(check: Callable[[], T | None], what: str, seconds: float = 90) -> T:
    give_up_at = time.monotonic() + seconds
    cause = ""
    while (began := time.monotonic()) < give_up_at:
        try:
            if result := check():
                return result
        except ClusterError as error:
            cause = f": {error}"
        # A costly check, asked without pause, would take the CPU from what it waits for.
        time.sleep(min(max(0.1, 2 * (time.monotonic() - began)), 0.5))
    raise ClusterError(f"waited {seconds:g} s for {what}{cause}")


def wipe(folder: Path) -> None:
    """The folder itself stays, since a pod has it mounted."""
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)  # a runtime may be making folders in it
        else:
            path.unlink()


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the state on; none once the process has ended."""
    try:
        fields = start_of(pid, "stat").decode(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []
    return [] if fields[0] == "Z" else fields


def is_alive(pid: int) -> bool:
    return bool(_status(pid))


def is_paused(pid: int) -> bool:
    return _status(pid)[:1] == ["T"]


@contextmanager
def paused(*pids: int) -> Iterator[None]:
    for pid in pids:
        kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            kill(pid, signal.SIGCONT)


def cpu_seconds(pid: int) -> float:
    return sum(map(int, _status(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def resident_kib(pid: int, *, peak: bool = False) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0])


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208


def start_of(pid: int, file: str) -> bytes:
    """Of one of its files in /proc. Whole scans run many times a second, and pathlib is slow."""
    descriptor = os.open(f"/proc/{pid}/{file}", os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def children(parent: int) -> list[int]:
    return [pid for pid in all_pids() if _status(pid)[1:2] == [str(parent)]]


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


@dataclass(frozen=True)
class Daemon:
    """Known by its pid and start time in a file, so that a later command can end it."""

    folder: Path
    name: str

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.log"

    def start(self, command: Command, environment: Mapping[str, str]) -> None:
        arguments = [str(part) for part in command]
        pid = os.posix_spawnp(
            arguments[0],
            arguments,
            environment,
            setsid=True,
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
        )
        (self.folder / f"{self.name}.pid").write_text(" ".join([str(pid), *_status(pid)[19:20]]))

    def pid(self) -> int | None:
        try:
            pid, started = (self.folder / f"{self.name}.pid").read_text().split()
        except (OSError, ValueError):
            return None
        return int(pid) if _status(int(pid))[19:20] == [started] else None

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.pid() or 0)

    def worker(self) -> int:
        """The process itself, or its child where unshare or nsenter had to fork."""
        pid = self.pid()
        if pid is None:
            raise ClusterError(f"{self.name} is not running; see {self.log}")
        return next(iter(children(pid)), pid)

    def stop(self, number: int = signal.SIGKILL) -> None:
        pid = self.pid()
        if pid is not None:
            kill(self.worker(), number)
            wait_for(lambda: self.pid() is None, f"{self.name} to end")
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
