"""The calls of Linux that Python does not wrap, and starting a bare interpreter."""

import ctypes
import fcntl
import os
import struct
import sys
from collections.abc import Iterable

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_ABOVE_SHELL_DESCRIPTORS = 64
_SIGNAL = struct.Struct("I8xI112x")  # signalfd_siginfo: the signal and its sender
_ARGUMENTS_AT = slice(45, 47)

_libc = ctypes.CDLL(None, use_errno=True)


def bare_python(module: str, *arguments: str) -> list[str]:
    """The command line that runs a module's `main`, with no site hooks and with our packages."""
    paths = [each for each in sys.path if each.startswith("/")]
    code = f"import sys; sys.path += {paths!a}; from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


def status_fields(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if the process cannot be seen."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(4096).rpartition(b") ")[2].split()
    except OSError:
        return []


def is_stopped(pid: int) -> bool:
    return status_fields(pid)[:1] == [b"T"]


def set_title(title: str) -> None:
    """Sets what `ps` shows and `pkill` matches. It is cut to the first command line's length."""
    text = os.fsencode(title)
    _libc.prctl(_PR_SET_NAME, text.partition(b" ")[0], 0, 0, 0)
    if bounds := status_fields("self")[_ARGUMENTS_AT]:
        start, end = map(int, bounds)
        ctypes.memmove(start, text[: end - start - 1].ljust(end - start, b"\0"), end - start)


def adopt_orphans() -> None:
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def inheritable_copy(descriptor: int) -> int:
    """A copy that survives exec, at a number that shell scripts leave alone."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD, _ABOVE_SHELL_DESCRIPTORS)


def detach(kept: Iterable[int]) -> None:
    """Lets go of the caller's files and folder, or a reader of its output would wait for us."""
    start = 0
    for descriptor in [*sorted(kept), os.sysconf("SC_OPEN_MAX")]:
        if start < descriptor:
            os.closerange(start, descriptor)
        start = descriptor + 1
    while (filler := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(filler, True)
    os.close(filler)
    os.chdir("/")


class Signals:
    """Blocked signals, as a descriptor to wait on."""

    def __init__(self, numbers: Iterable[int]) -> None:
        mask = (ctypes.c_uint64 * 16)(sum(1 << number - 1 for number in numbers))
        self._descriptor: int = _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "cannot wait for signals")

    def fileno(self) -> int:
        return self._descriptor

    def take(self, not_from: Iterable[int] = ()) -> set[int]:
        """The signals that have arrived, but for those that these processes sent."""
        try:
            arrived = os.read(self._descriptor, 256 * _SIGNAL.size)
        except BlockingIOError:
            return set()
        ignored = set(not_from)
        return {number for number, pid in _SIGNAL.iter_unpack(arrived) if pid not in ignored}
