"""Having the kernel kill an agent that has stalled.

kubelet waits for `Allocate` without a time limit, and meanwhile admits no pod and acts on no probe.
Only our death ends that wait. A timer's SIGKILL needs no code of ours to run, so it also ends a
process that is stopped.
"""

import asyncio
import ctypes
import os
import signal
import struct
import time
from typing import NoReturn

_SIGEV_SIGNAL = 0
_SIGEVENT = struct.Struct("Pii48x")
_ITIMERSPEC = struct.Struct("4l")


def die_in(seconds: int) -> None:
    """Bounds our exit, which a thread that hangs in NVML would put off. kubelet does not: the pod's
    grace period is long enough to stay after an uninstall."""
    signal.alarm(seconds)


async def die_if_stalled(seconds: int) -> NoReturn:
    librt, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = _SIGEVENT.pack(0, signal.SIGKILL, _SIGEV_SIGNAL)
    if librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        code = ctypes.get_errno()
        raise OSError(code, f"the watchdog's timer cannot be made: {os.strerror(code)}")
    try:
        while True:
            librt.timer_settime(timer, 0, _ITIMERSPEC.pack(0, 0, seconds, 0), None)
            await asyncio.sleep(seconds / 5)
    finally:
        librt.timer_delete(timer)
