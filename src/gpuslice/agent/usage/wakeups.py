"""Hearing at once that a limiter waits for a reading. It touches its usage file to say so."""

import asyncio
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from asyncinotify import Inotify, Mask

from gpuslice.files.warnings import warn_once

_MOST_DROPPED = 4096  # a container could keep them coming


class Wakeups:
    def __init__(self) -> None:
        self._inotify: Inotify | None = None
        self._is_deaf = True

    def listen_to(self, paths: Iterable[Path]) -> None:
        """Watches files, and folders for new entries. What has happened so far is dropped."""
        self._is_deaf = False
        try:
            self._inotify = self._inotify or Inotify(sync_timeout=0)
        except OSError as error:
            warn_once(f"limiters wait longer for their readings, since inotify fails: {error}")
            return
        for path in paths:
            try:
                self._inotify.add_watch(path, Mask.ATTRIB | Mask.CREATE)
            except OSError:
                self._is_deaf = True
        list(islice(self._inotify, _MOST_DROPPED))

    async def wait(self, seconds: float) -> bool:
        """Waits for a limiter, and returns whether one may be waiting."""
        if self._inotify is None:
            return await asyncio.sleep(seconds, True)
        try:
            await asyncio.wait_for(self._inotify.get(), seconds)
        except TimeoutError:
            return self._is_deaf
        return True
