"""The planner: one process that starts all of one user's waiters, and ends with the last of them.

It sleeps until the state folder changes. What changes without a trace there, such as unmanaged
memory or a waiter that is stopped, it finds with a cheap look every two seconds.
"""

import logging
import os
import random
import resource
import signal
import socket
import sys
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

from asyncinotify import Inotify, Mask
from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.hardware.driver import nvml
from gpuslice.local.job.linux import set_title
from gpuslice.local.job.messages import Readable, connect, readable, send
from gpuslice.local.machine import Machine, survey
from gpuslice.local.queue.booking import book
from gpuslice.local.queue.plan import Turn, current_plan
from gpuslice.local.store.records import RUN_PREFIX, Run
from gpuslice.local.store.state import State

_LOOK_SECONDS = 2
_SETTLE_SECONDS = 0.2  # the driver may free a dead process's memory after its job has ended
_REPLAN_SECONDS = 30  # whatever a look says, as caps may have changed
_LAPSE_SECONDS = 20  # after which another user whose job does not take its room is passed over
_LOCK = 2  # our standard error, which the waiter that started us has locked


def main() -> None:
    folder, name = sys.argv[1:]
    set_title(f"gpuslice planner {folder}")
    logging.disable()  # waiters take what is in our standard error for the cause of a crash
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one for each waiter
    with nvml.session():
        _Planner(State(Path(folder)), name).serve()


class _Changes:
    """Jobs that come and go. A user may be out of inotify instances, and then there are looks."""

    def __init__(self, folder: Path) -> None:
        self._inotify: Inotify | None = None
        with suppress(OSError):
            inotify = Inotify(sync_timeout=0)
            inotify.add_watch(folder, Mask.ATTRIB | Mask.DELETE | Mask.MOVED_FROM)
            self._inotify = inotify

    @property
    def sources(self) -> list[Readable]:
        return [self] if self._inotify else []

    def fileno(self) -> int:
        assert self._inotify
        return self._inotify.fd

    def any(self) -> bool:
        """Whether the folder was touched or lost a job. A touch of a job's folder is neither."""
        events = list(self._inotify or ())
        return any(
            not each.name
            or (Mask.ATTRIB not in each.mask and each.name.name.startswith(RUN_PREFIX))
            for each in events
        )


class _Planner:
    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name
        self._changes = _Changes(state.folder)
        self._waiters: dict[str, socket.socket] = {}
        self._told: dict[str, str] = {}
        self._due_since: dict[str, float] = {}
        self._watched: list[str] = []  # the jobs whose end or stop would change the plan

    def serve(self) -> None:
        for run in self._state.runs():
            if self._is_ours(run) and run.record.grants:
                self._disown(run.key)
        while self._state.folder.exists():  # locking it would make it again
            seen: Hashable = None
            try:
                with self._state.locked():
                    machine, turns = self._start_those_due()
                    if not any(self._is_ours(turn.run) for turn in turns):
                        os.close(_LOCK)  # under the state's lock, so that no new waiter is missed
                        return
                self._tell(turns)
                seen = self._signs(machine)
            except (InputError, OSError) as error:
                if not self._waiters:
                    raise
                for key in self._waiters:
                    self._say(key, str(error))
            self._sleep(seen)

    def _disown(self, key: str) -> None:
        """Ends a waiter that was booked for and never told. A job that has started ignores it."""
        if connection := connect(self._state.folder / key):
            with connection:
                send(connection, {"lost": True})

    def _is_ours(self, run: Run) -> bool:
        job = run.record.job
        return run.uid == os.geteuid() and job is not None and job.planner == self._name

    def _start_those_due(self) -> tuple[Machine, list[Turn]]:
        """Plans until none of ours is due, and returns the last plan."""
        while True:
            self._changes.any()
            machine, now = survey(self._state), time.time()
            self._follow([r for r in machine.runs if self._is_ours(r) and not r.record.grants])
            turns = current_plan(self._state, self._without_lapsed(machine), now)
            due = [turn for turn in turns if turn.grants]
            self._watched = [turn.run.key for turn in turns if turn.grants or turn.hold]
            self._watched += [run.key for run in machine.runs if run.record.grants or run.stopped]
            self._note_due([turn.run.key for turn in due if not self._is_ours(turn.run)], machine)
            if not (ours := [turn for turn in due if turn.run.key in self._waiters]):
                return machine, turns
            for turn in ours:
                if (booked := book(self._state, machine, turns, turn, now)) is None:
                    time.sleep(random.uniform(0, 0.05))
                    break
                with self._waiters.pop(turn.run.key) as connection:
                    if not send(connection, {"start": booked[0]}, booked[1]):
                        self._disown(turn.run.key)
                for descriptor in booked[1]:
                    os.close(descriptor)
            self._state.wake_planners()

    def _follow(self, waiters: list[Run]) -> None:
        """Keeps a connection to each of our waiters, which also tells each of the other's death."""
        for key in self._waiters.keys() - {run.key for run in waiters}:
            self._waiters.pop(key).close()
        self._told = {key: text for key, text in self._told.items() if key in self._waiters}
        for run in waiters:
            path = self._state.folder / run.key
            if run.key not in self._waiters and (connection := connect(path)):
                self._waiters[run.key] = connection
            with suppress(FileNotFoundError):
                # For users from whom /proc hides it.
                if run.stopped != os.access(f"{path}/stopped", os.F_OK):
                    (path / "stopped").touch() if run.stopped else (path / "stopped").unlink()

    def _note_due(self, keys: list[str], machine: Machine) -> None:
        now, waiting = time.monotonic(), {r.key for r in machine.runs if not r.record.grants}
        lapsed = self._lapsed() & waiting
        self._due_since = {key: self._due_since.get(key, now) for key in (*keys, *lapsed)}

    def _lapsed(self) -> set[str]:
        before = time.monotonic() - _LAPSE_SECONDS
        return {key for key, since in self._due_since.items() if since < before}

    def _without_lapsed(self, machine: Machine) -> Machine:
        keys = self._lapsed()
        users = {run.uid for run in machine.runs if run.key in keys and not run.stopped} - {
            os.geteuid()
        }
        runs = [
            replace(run, stopped=True) if run.key in keys or run.uid in users else run
            for run in machine.runs
        ]
        return replace(machine, runs=runs)

    def _tell(self, turns: list[Turn]) -> None:
        for place, turn in enumerate(turns, 1):
            key, job = turn.run.key, turn.run.record.job
            if key in self._waiters and job and (job.on_terminal or key not in self._told):
                self._say(key, f"job {turn.run.id} is number {place} in the queue. {turn.reason()}")

    def _say(self, key: str, text: str) -> None:
        if self._told.get(key) != text and send(self._waiters[key], {"status": text}):
            self._told[key] = text

    def _signs(self, machine: Machine) -> Hashable:
        """What a plan rests on, but for the waiters that are far from their turn."""
        watched = set(self._watched)
        runs = frozenset(
            (run.key, run.stopped, run.record.grants) for run in machine.runs if run.key in watched
        )
        return runs, machine.node.cards, tuple(machine.elsewhere), frozenset(self._lapsed())

    def _sleep(self, seen: Hashable) -> None:
        """Returns once the plan may have changed."""
        began, seconds = time.monotonic(), _SETTLE_SECONDS
        while time.monotonic() < began + _REPLAN_SECONDS:
            look_at, seconds = time.monotonic() + seconds, _LOOK_SECONDS
            sources = [*self._changes.sources, *self._waiters.values()]
            while ready := readable(sources, look_at - time.monotonic()):
                gone = [key for key, each in self._waiters.items() if each in ready]
                for key in gone:
                    self._waiters.pop(key).close()
                if gone or self._changes.any():
                    return
            if seen is None or not self._changes.sources:
                return
            with suppress(InputError, OSError):
                if self._signs(survey(self._state, self._state.runs(self._watched))) == seen:
                    continue
            return
