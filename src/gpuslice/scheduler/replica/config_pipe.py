"""Letting the kube-scheduler beside us start only while we are ready.

Its probe ends it when we are down, and it frees the Lease. But kubelet starts it again at once, and
it would win the Lease back. So it reads its settings from a pipe, where it waits for us.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpuslice.core.model.errors import InputError
from gpuslice.files.descriptors import opened

_LOOK_SECONDS = 0.25
_PIPE_BYTES = 65536


async def keep_starting(settings: Path, pipe: Path, is_ready: Callable[[], bool]) -> NoReturn:
    text = settings.read_bytes()  # noqa: ASYNC240 - once, and before anything is served
    if len(text) > _PIPE_BYTES:
        raise InputError(f"{settings} has more than the {_PIPE_BYTES} bytes that a pipe holds")
    while True:
        if is_ready():
            # This fails unless a reader is waiting.
            with suppress(OSError), opened(pipe, os.O_WRONLY | os.O_NONBLOCK) as descriptor:
                # A new pipe takes its place, or a slow reader would be given the text twice.
                fresh = pipe.with_suffix(".new")
                fresh.unlink(missing_ok=True)
                os.mkfifo(fresh)
                fresh.rename(pipe)
                os.write(descriptor, text)
        await asyncio.sleep(_LOOK_SECONDS)
