"""Running a command so that its booking lasts exactly as long as its processes.

    run ── keeper ── command ── its children

`run` passes on signals and the exit status. The keeper adopts the command's orphans and holds the
booking until the last has ended, so `run` may be killed and the command may leave daemons behind.
The command inherits the booking's lock too, in case the keeper is killed.
"""

import ctypes
import errno
import fcntl
import os
import signal
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_PASSED_ON = _FROM_TERMINAL | {
    signal.SIGHUP,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_SI_KERNEL = 0x80
_PR_SET_CHILD_SUBREAPER = 36
_ABOVE_SHELL_DESCRIPTORS = 64
_NUMBER = struct.Struct("i")


@dataclass(frozen=True)
class Command:
    path: str
    arguments: Sequence[str]
    environment: Mapping[str, str]


def supervise(command: Command, lock: int, release: Callable[[], None]) -> int:
    """Runs the command. Gives its status or minus its signal, or OSError if it cannot start."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
    _adopt_orphans()
    from_keeper, to_run = os.pipe()
    if os.fork() == 0:
        _keep(command, mask, lock, release, to_run)
    os.close(to_run)

    pid = _receive(from_keeper)
    if pid is None or pid < 0:
        code = errno.ECHILD if pid is None else -pid
        raise OSError(code, os.strerror(code))
    os.set_blocking(from_keeper, False)
    while True:
        arrived = signal.sigwaitinfo(_PASSED_ON | {signal.SIGCHLD})
        if arrived.si_signo == signal.SIGCHLD:
            if (status := _outcome(from_keeper, pid)) is not None:
                return status
        elif arrived.si_code != _SI_KERNEL or arrived.si_signo not in _FROM_TERMINAL:
            # What the terminal sends has reached the command already, through the process group.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, arrived.si_signo)


def _outcome(from_keeper: int, command_pid: int) -> int | None:
    """The command's status, if it has ended: from the keeper, or directly if that was killed."""
    childless = False
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command_pid:
                return os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        childless = True
    status = _receive(from_keeper)
    return -signal.SIGKILL if status is None and childless else status


def _keep(
    command: Command, mask: Iterable[int], lock: int, release: Callable[[], None], to_run: int
) -> NoReturn:
    try:
        run_pid = os.getppid()
        _adopt_orphans()
        inherited = fcntl.fcntl(lock, fcntl.F_DUPFD, _ABOVE_SHELL_DESCRIPTORS)
        try:
            pid = _spawn(command, mask)
        except OSError as error:
            release()
            _send(to_run, -(error.errno or errno.ENOEXEC))
            os._exit(0)
        os.setsid()
        _close_all_but({inherited, to_run})
        _send(to_run, pid)

        while (ended := os.wait())[0] != pid:
            pass
        if not _has_children():
            release()  # before `run` exits, so that the next command finds the room free
        _send(to_run, os.waitstatus_to_exitcode(ended[1]))
        if os.getppid() == run_pid:
            os.kill(run_pid, signal.SIGCHLD)
        while _has_children():
            os.wait()
        release()
    finally:
        os._exit(0)


def _spawn(command: Command, mask: Iterable[int]) -> int:
    # Python ignores these two, and the command would inherit that.
    spawn = partial(os.posix_spawn, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    try:
        return spawn(command.path, list(command.arguments), command.environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line, which a shell would run too.
    return spawn("/bin/sh", ["sh", command.path, *command.arguments[1:]], command.environment)


def _adopt_orphans() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _close_all_but(kept: set[int]) -> None:
    """Closes other descriptors, or a reader of the command's output would wait for the keeper."""
    start = 0
    for descriptor in sorted(kept):
        os.closerange(start, descriptor)
        start = descriptor + 1
    os.closerange(start, os.sysconf("SC_OPEN_MAX"))


def _send(pipe: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(pipe, _NUMBER.pack(number))


def _receive(pipe: int) -> int | None:
    try:
        data = os.read(pipe, _NUMBER.size)
    except BlockingIOError:
        return None
    return int(_NUMBER.unpack(data)[0]) if data else None
