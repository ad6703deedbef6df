"""The keeper: the command's parent, which holds the booking until the job is off its cards.

It leaves `run`'s session and blocks every signal, so it outlives whatever is sent to the job. It
adopts the command's orphans, so the job's processes are exactly its descendants. The command
inherits the booking's locks too, in case the keeper is killed.
"""

import errno
import os
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

from gpuslice.local.job.linux import Signals, adopt_orphans, detach, is_stopped, set_title
from gpuslice.local.job.messages import GRACE_SECONDS, Inbox, readable, receive, say, send
from gpuslice.local.job.processes import Ending, descendants, parents
from gpuslice.local.job.ticket import Ticket

_SURVIVOR_SECONDS = 0.1  # between looks at processes whose end we may not be told of


def keep(ticket: Ticket, inbox: Inbox, to_run: socket.socket) -> NoReturn:
    try:
        run = os.getppid()
        adopt_orphans()
        if receive(to_run) is not None:
            command = _spawn(ticket)
            send(to_run, {"pid": command})
            sockets = (each.fileno() for each in (to_run, *inbox.sockets))
            detach([ticket["lock"], *ticket["marks"], *sockets])
            set_title(f"gpuslice keeper {ticket['id']}")
            _Keeper(ticket, command, run, to_run).keep(inbox)
    finally:
        os._exit(0)


def _spawn(ticket: Ticket) -> int:
    gate, opener = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(opener)
        os.read(gate, 1)
        _become_command(ticket)
    os.setsid()
    # What the group got before the command was in it. One that it has too merges with this.
    for number in signal.sigpending():
        os.kill(pid, number)
    os.close(opener)
    return pid


def _become_command(ticket: Ticket) -> NoReturn:
    program, arguments = ticket["program"], ticket["arguments"]
    try:
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ticket["blocked_signals"])
        try:
            os.execve(program, arguments, ticket["environment"])
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A script with no #! line, which a shell would run too.
        os.execve("/bin/sh", ["sh", program, *arguments[1:]], ticket["environment"])
    except OSError as error:
        say(f"{arguments[0]!r} cannot be run: {error.strerror}")
    finally:
        os._exit(126)


class _Keeper:
    def __init__(self, ticket: Ticket, command: int, run: int, to_run: socket.socket) -> None:
        from gpuslice.local.job.accounts import Accounts

        self._ticket, self._command, self._run, self._to_run = ticket, command, run, to_run
        self._accounts = Accounts(ticket)
        self._status: int | None = None
        self._ending: Ending | None = None
        self._outcome = "exited"
        self._has_children, self._is_stopped = True, False
        self._stops_told = 0  # that `run` has not come back from

    def keep(self, inbox: Inbox) -> None:
        children, told = Signals([signal.SIGCHLD]), False
        while True:
            children.take()
            self._reap()
            left = self._accounts.seconds_left()
            if left is not None and left <= 0 and self._ending is None:
                send(self._to_run, {"say": f"job {self._ticket['id']} has reached its time limit"})
                self._end("timed-out", GRACE_SECONDS)
            over = self._is_over()
            if over:  # before `run` exits, so that the next command finds the room free
                self._accounts.close(self._outcome, self._status)
            if self._status is not None and not told and (over or self._ending is None):
                told = send(self._to_run, {"status": self._status})
            if over:
                return
            watching = self._wake_run() or self._ending is not None or self._status is not None
            message = inbox.wait(_SURVIVOR_SECONDS if watching else left, children)
            if message and "cancel" in message:
                self._end("cancelled", message["cancel"])
            for reply in message["descriptors"] if message and "marks" in message else ():
                with socket.socket(fileno=reply) as connection:
                    send(connection, {}, self._ticket["marks"])

    def _end(self, outcome: str, grace_seconds: float) -> None:
        if self._ending is None:
            self._outcome, self._ending = outcome, Ending(self._processes, grace_seconds)
        self._ending.kill_at = min(self._ending.kill_at, time.monotonic() + grace_seconds)

    def _is_over(self) -> bool:
        if self._ending is not None and self._has_children:
            self._ending.press()
            return False
        survivors = self._processes if self._has_children else set
        return self._status is not None and self._accounts.shut_out(survivors)

    @staticmethod
    def _processes() -> set[int]:
        return descendants([os.getpid()], parents())

    def _reap(self) -> None:
        try:
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                if changed[0] == self._command:
                    self._follow(changed[1])
        except ChildProcessError:
            self._has_children = False

    def _follow(self, change: int) -> None:
        self._is_stopped = os.WIFSTOPPED(change)
        if self._is_stopped:
            self._stops_told += send(self._to_run, {"stopped": os.WSTOPSIG(change)})
        elif not os.WIFCONTINUED(change):
            self._status = os.waitstatus_to_exitcode(change)
            self._continue_run()

    def _wake_run(self) -> bool:
        """Continues `run` if the command alone was continued. Returns whether to look again.

        Only if it is stopped, since a SIGCONT would undo a Ctrl-Z that it has yet to see.
        """
        while self._stops_told and readable([self._to_run], 0):
            self._stops_told = 0 if receive(self._to_run) is None else self._stops_told - 1
        if self._is_stopped or not self._stops_told:
            return False
        if is_stopped(self._run):
            self._continue_run()
        return True

    def _continue_run(self) -> None:
        if os.getppid() == self._run:
            with suppress(ProcessLookupError):
                os.kill(self._run, signal.SIGCONT)
