"""Using gpuslice from a process that a job has left behind, such as a window of its tmux server.

Such a process still has the limiter, which refuses it the cards and follows it into its children.
"""

import ctypes
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from gpuslice.limiter.files import LIMITS_VARIABLE

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_VISIBLE_BEFORE = "GPUSLICE_VISIBLE_BEFORE"


def noting_visible_cards(environment: Mapping[str, str]) -> dict[str, str]:
    """A job's environment, which remembers the cards that its `run` could choose from."""
    before = {_VISIBLE_BEFORE: environment[_VISIBLE]} if _VISIBLE in environment else {}
    return {**environment, **before}


def leave_limit(even_if_live: bool = False) -> None:
    """Starts this command again without the limiter, if it is under that of a job that is over."""
    limits = Path(os.environ.get(LIMITS_VARIABLE, ""))
    if not limits.parent.name.startswith("gpuslice-run-") or (limits.exists() and not even_if_live):
        return
    environment = dict(os.environ)
    del environment[LIMITS_VARIABLE]
    # The limiter is always the first preload.
    environment["LD_PRELOAD"] = environment.get("LD_PRELOAD", "").partition(":")[2]
    count = len(environment.pop("GPUSLICE_CARDS", "").split(","))
    before = environment.pop(_VISIBLE_BEFORE, None)
    if environment.get(_VISIBLE) == ",".join(map(str, range(count))):  # as the limiter shows it
        del environment[_VISIBLE]
        environment |= {} if before is None else {_VISIBLE: before}
    entries = [f"{name}={value}" for name, value in environment.items()]
    # The C library's own execve, since the limiter's would put the limit back.
    execve = ctypes.CDLL("libc.so.6", use_errno=True).execve
    execve(os.fsencode(sys.executable), _vector(sys.orig_argv), _vector(entries))
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), sys.executable)


def _vector(words: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words))
