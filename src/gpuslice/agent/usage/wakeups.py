"""Hearing at once that a limiter waits for a reading. It touches its usage file to say so."""

import asyncio
import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpuslice.files.warnings import warn_once
from gpuslice.kube.service import woken

_IN_ATTRIB = 0x4
_IN_CREATE = 0x100


class Wakeups:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_deaf = self._descriptor < 0
        if self._is_deaf:
            cause = os.strerror(ctypes.get_errno())
            warn_once(f"limiters wait longer for their readings, since inotify fails: {cause}")

    def listen_to(self, paths: Iterable[Path]) -> None:
        """A new entry in a folder rings too. Rings so far are forgotten."""
        add, events = self._libc.inotify_add_watch, _IN_ATTRIB | _IN_CREATE
        self._is_deaf = -1 in [add(self._descriptor, bytes(path), events) for path in paths]
        with suppress(OSError):
            os.read(self._descriptor, 1 << 16)

    async def wait(self, seconds: float) -> bool:
        """Whether a limiter may be waiting."""
        loop, rung = asyncio.get_running_loop(), asyncio.Event()
        with suppress(OSError, ValueError):
            loop.add_reader(self._descriptor, rung.set)
        try:
            return await woken(rung, seconds) or self._is_deaf
        finally:
            with suppress(OSError, ValueError):
                loop.remove_reader(self._descriptor)
