"""Waiting in the queue: asleep on the job's socket until the user's planner sends the start.

The planner is one process for all of a user's waiters. Any waiter starts it if there is none.
"""

import fcntl
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from gpuslice.core.model.names import plain
from gpuslice.local.job.linux import bare_python, detach
from gpuslice.local.job.messages import Inbox, say
from gpuslice.local.job.ticket import Start, Ticket

NO_ROOM = 75
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 5.0


def wait_for_start(ticket: Ticket, inbox: Inbox) -> tuple[Start, list[int]]:
    """Returns the start, and the descriptor that holds the job's marks if there is one."""
    folder, line = Path(ticket["folder"]), _StatusLine()
    signal.signal(signal.SIGCONT, lambda *_: _wake_planners(folder))
    retry = _FIRST_RETRY_SECONDS
    while True:
        if not inbox.connections:
            if not os.access(folder / "run.json", os.R_OK):
                say(f"{folder} is gone, so the job has lost its place and nothing was run")
                sys.exit(NO_ROOM)
            complaint = _ensure_planner(Path(ticket["planner_lock"]), folder.parent)
            if complaint and retry > _FIRST_RETRY_SECONDS:  # or it may be from long ago
                line.show(f"the planner failed, and is started again: {complaint}")
            retry = min(2 * retry, _LAST_RETRY_SECONDS)
        if message := inbox.wait(None if inbox.connections else retry):
            retry = _FIRST_RETRY_SECONDS
            if "status" in message:
                line.show(plain(message["status"]))
                continue
            line.clear()
            if "start" in message:
                signal.signal(signal.SIGCONT, signal.SIG_DFL)
                return message["start"], message["descriptors"]
            if "cancel" not in message:
                say("the planner was killed as it started this job, so nothing was run")
                sys.exit(NO_ROOM)
            say(f"job {ticket['id']} was cancelled")
            sys.exit(128 + signal.SIGTERM)


def _wake_planners(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder.parent)


def _ensure_planner(lock_path: Path, state_folder: Path) -> str:
    """Starts a planner unless one holds the lock. Returns the last words of one that crashed."""
    lock_path.parent.mkdir(mode=0o755, exist_ok=True)
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with os.fdopen(os.open(lock_path, flags, 0o600), "r+", errors="replace") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return ""
        complaint = lock.read().strip().rpartition("\n")[2]
        lock.truncate(0)
        if (child := os.fork()) == 0:
            try:
                os.setsid()
                if os.fork() == 0:
                    os.dup2(lock.fileno(), 2)  # its errors go to the file that it keeps locked
                    os.set_inheritable(2, True)
                    detach([2])
                    module = "gpuslice.local.queue.planner"
                    os.execv(sys.executable, bare_python(module, str(state_folder), lock_path.name))
            finally:
                os._exit(0)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
    return plain(complaint)


class _StatusLine:
    """Why the job waits. It is said once, and in a terminal's foreground kept current below."""

    def __init__(self) -> None:
        self._said = self._drawn = False

    def show(self, text: str) -> None:
        if not self._said:
            say(f"waiting: {text}")
            self._said = True
        else:
            # Without wrapping, so that it stays on one row. Nothing above that is ever erased.
            self._drawn = self._draw(f"\x1b[?7lgpuslice: waiting: {text}\x1b[?7h")

    def clear(self) -> None:
        if self._drawn:
            self._draw("")

    @staticmethod
    def _draw(text: str) -> bool:
        with suppress(OSError):
            if os.tcgetpgrp(2) == os.getpgrp() and os.environ.get("TERM") != "dumb":
                return bool(os.write(2, f"\r\x1b[K{text}".encode(errors="replace")))
        return False
