"""Ending jobs. The kernel decides who may: only a job's owner and root can reach or signal it."""

import os
import signal
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpuslice.core.model.errors import InputError
from gpuslice.limiter.files import LIMITS_VARIABLE
from gpuslice.local.job.linux import is_stopped
from gpuslice.local.job.messages import connect, send
from gpuslice.local.job.processes import Ending, descendants, parents
from gpuslice.local.store import history
from gpuslice.local.store.records import Run, id_of, user_name
from gpuslice.local.store.state import State

_PEER = struct.Struct("iII")  # pid, uid and gid
_AFTER_KILL_SECONDS = 30


def jobs_named(
    state: State, names: Sequence[str], verb: str = "cancelled"
) -> tuple[list[Run], list[str]]:
    """The live jobs with these ids or names, and those that have finished already."""
    runs, uid = state.runs(), os.geteuid()
    chosen, over = {}, []
    for name in names:
        by_id = [run for run in runs if run.id == name.lower()]
        named = [run for run in runs if run.record.job and run.record.job.name == name]
        # One's own first, since anyone can give a job any id or name.
        found = [run for run in by_id if run.uid == uid] or [r for r in named if r.uid == uid]
        if not found and uid == 0 and len(by_id) == 1:
            found = by_id
        if len(found) > 1:
            ids = ", ".join(run.id for run in found[:20])
            raise InputError(f"{len(found)} of your jobs are named {name!r}; give ids: {ids}")
        if found:
            chosen[found[0].key] = found[0]
        elif not by_id and _has_finished(state, name):
            over.append(name)
        elif others := by_id or named:
            owners = " and ".join(dict.fromkeys(user_name(run.uid) for run in others))
            raise InputError(f"job {name} belongs to {owners}, so nothing was {verb}")
        else:
            raise InputError(f"there is no job {name[:100]!r}; `gpuslice jobs` lists them")
    return list(chosen.values()), over


def _has_finished(state: State, name: str) -> bool:
    return any(
        id_of(entry.key) == name.lower() or (entry.name == name and uid == os.geteuid())
        for uid, entry in history.read(state.folder).entries
    )


def cancel(state: State, runs: Sequence[Run], grace_seconds: float) -> list[Run]:
    """Ends the jobs and waits for that. Returns those that even SIGKILL has not ended."""
    endings: dict[str, Ending] = {}
    asked: set[str] = set()
    give_up_at = time.monotonic() + grace_seconds + _AFTER_KILL_SECONDS
    # Waiters first, or they would start in the room of the others.
    left = sorted(runs, key=lambda run: bool(run.record.grants))
    while left and time.monotonic() < give_up_at:
        for run in left:
            if run.key not in asked and not _ask(state.folder / run.key, run.uid, grace_seconds):
                endings[run.key] = Ending(partial(_processes, state, run), grace_seconds)
            asked.add(run.key)
        time.sleep(0.02)
        endings = {key: each for key, each in endings.items() if each.press()}
        left = [run for run in left if run.key in endings or state.run(run.key)]
    state.wake_planners()
    return left


def _ask(path: Path, uid: int, grace_seconds: float) -> bool:
    """Asks the waiter or keeper, which then sees it through whatever becomes of us."""
    if (connection := connect(path)) is None:
        return False
    with connection:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        pid, owner, _ = _PEER.unpack(peer)
        if owner != uid or not send(connection, {"cancel": grace_seconds}):
            return False
    if pid and is_stopped(pid) and _user_of(pid) == uid:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
    return True


def _processes(state: State, run: Run) -> set[int]:
    """The processes of a job with no keeper to ask: it was killed, or is the first release's."""
    entry = os.fsencode(f"/{run.key}/limits")
    parent_of = parents()
    owned = {pid for pid in parent_of if _user_of(pid) == run.uid} - {os.getpid()}
    found = set()
    for pid in owned:
        with suppress(OSError):
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            if any(v.startswith(LIMITS_VARIABLE.encode()) and v.endswith(entry) for v in variables):
                found.add(pid)
    if not run.record.grants:
        found |= _lockers(state.folder / run.key) & owned
    return (found | descendants(found, parent_of)) & owned


def _lockers(folder: Path) -> set[int]:
    """Who has locked the folder, as the first release's waiter does."""
    with suppress(FileNotFoundError):
        status = folder.stat()
        file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
        locks = map(str.split, Path("/proc/locks").read_text().splitlines())
        return {int(each[4]) for each in locks if each[3] == "WRITE" and each[5] == file}
    return set()


def _user_of(pid: int) -> int | None:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/status").read_bytes().partition(b"\nUid:")[2].split()[0])
    return None
