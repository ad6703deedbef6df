"""`run` while its command runs: it passes on signals, stops when the command does, and waits.

The command stays in `run`'s process group, so that the terminal and the shell treat it as they
would without us. A signal to the group has then reached it already, and one to `run` alone has
not. The kernel does not say which it was. So a witness sits in the group too, and `run` passes on
only what the witness did not get.
"""

import os
import signal
import socket
import time
from contextlib import suppress
from typing import NoReturn

from gpuslice.local.job.keeper import keep
from gpuslice.local.job.linux import Signals, adopt_orphans, detach, is_stopped, set_title
from gpuslice.local.job.messages import Inbox, Readable, pair, readable, receive, say, send
from gpuslice.local.job.ticket import Ticket

_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_RELAYED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
# systemd and Slurm signal a job's processes one by one, and get this long to reach the witness.
_ONE_BY_ONE_SECONDS = 0.02
_CANNOT_RUN = 126


def supervise(ticket: Ticket, inbox: Inbox) -> int:
    """Runs the command, and returns its status or minus its signal."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    adopt_orphans()
    to_keeper, to_run = pair()
    if (keeper := os.fork()) == 0:
        to_keeper.close()
        keep(ticket, inbox, to_run)
    to_run.close()
    inbox.close()
    witness = _Witness()
    try:
        send(to_keeper, {})  # only now, so that the witness misses nothing that the command gets
        if (started := receive(to_keeper)) is None:
            say("the job's keeper ended before the command started")
            return _CANNOT_RUN
        return _Relay(started["pid"], keeper, witness).run(to_keeper)
    finally:
        witness.end()


class _Witness:
    def __init__(self) -> None:
        self.connection, theirs = pair()
        run = os.getpid()
        self._pid: int | None = os.fork()
        if self._pid == 0:
            self._serve(theirs, run)
        theirs.close()

    @staticmethod
    def _serve(connection: socket.socket, run: int) -> NoReturn:
        """Tells `run` when it has a signal, so that none is left to be mistaken for a later one."""
        try:
            detach([connection.fileno()])
            set_title("signal-witness")  # or `pkill gpuslice` would look like a group's signal
            signals = Signals(_RELAYED)
            while True:
                if connection not in readable([connection, signals], None):
                    send(connection, {})
                if receive(connection) is None:
                    break
                send(connection, {"got": list(signals.take(not_from=[run]))})
        finally:
            os._exit(0)

    def ask(self) -> set[int]:
        """The signals that it got since it was last asked."""
        send(self.connection, {})
        while self._pid:
            if not readable([self.connection], 0.1):
                if is_stopped(self._pid):  # with the group, of which only `run` was continued
                    os.kill(self._pid, signal.SIGCONT)
            elif (answer := receive(self.connection)) is None:
                self._pid = None
            elif "got" in answer:
                return set(answer["got"])
        return set()

    @property
    def connections(self) -> list[socket.socket]:
        return [self.connection] if self._pid else []

    def end(self) -> None:
        with suppress(ChildProcessError):
            if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


class _Relay:
    def __init__(self, command: int, keeper: int, witness: _Witness) -> None:
        self._command, self._witness = command, witness
        self._ours = (os.getpid(), keeper)
        self._signals, self._children = Signals(_RELAYED), Signals([signal.SIGCHLD])

    def run(self, to_keeper: socket.socket) -> int:
        keepers: list[Readable] = [to_keeper]
        while True:
            heard: list[Readable] = [self._signals, *self._witness.connections]
            ready = readable([*heard, *(keepers or [self._children])], None)
            if to_keeper in ready:
                if (message := receive(to_keeper)) is None:
                    keepers.clear()  # it was killed, and the command becomes our child
                elif "status" in message:
                    return int(message["status"])
                elif "say" in message:
                    say(message["say"])
                else:
                    self._pass_on()
                    self._stop(message["stopped"])
                    send(to_keeper, {})
            elif self._children in ready:
                if (status := self._reap()) is not None:
                    return status
            else:
                self._pass_on()

    def _pass_on(self) -> None:
        ours = self._signals.take(self._ours)
        while True:
            time.sleep(_ONE_BY_ONE_SECONDS)
            _let_group_signals_land()
            theirs = self._witness.ask()
            _let_group_signals_land()
            later = self._signals.take(self._ours)
            # A stop and a continue each cancel the other, for the witness too.
            ours -= _STOPS if signal.SIGCONT in later else set()
            ours -= {signal.SIGCONT} if (later | theirs) & _STOPS else set()
            with suppress(ProcessLookupError, PermissionError):
                for number in sorted(ours - theirs):
                    os.kill(self._command, number)
                self._pass_to_own_group(theirs & (ours | later))
            if not (ours := later - theirs):
                return

    def _pass_to_own_group(self, numbers: set[int]) -> None:
        """Our group's signals, if the command has made a group of its own, as `timeout` does."""
        if (group := os.getpgid(self._command)) != os.getpgrp():
            deliver = os.killpg if group == self._command else os.kill
            for number in sorted(numbers):
                # With its parent in another session, the kernel drops any other stop.
                deliver(self._command, signal.SIGSTOP if number in _STOPS else number)

    def _stop(self, number: int) -> None:
        """Stops with the command. It is raised first, so that a continue from now on undoes it."""
        number = number if number in _STOPS else signal.SIGTSTP
        os.kill(os.getpid(), number)
        if is_stopped(self._command):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def _reap(self) -> int | None:
        self._children.take()
        try:
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if changed[0] == self._command and os.WIFSTOPPED(changed[1]):
                    self._stop(os.WSTOPSIG(changed[1]))
                elif changed[0] == self._command:
                    return os.waitstatus_to_exitcode(changed[1])
            os.kill(self._command, 0)
        except (ChildProcessError, ProcessLookupError):
            return -signal.SIGKILL  # its status went with the keeper
        except PermissionError:
            pass
        return None


def _let_group_signals_land() -> None:
    """Linux signals a whole group under a lock that setpgid takes, even to change nothing."""
    with suppress(PermissionError):  # a session's leader is refused, once it has had the lock
        os.setpgid(0, os.getpgrp())
