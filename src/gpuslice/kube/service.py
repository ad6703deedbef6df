"""The life of a long-running service."""

import asyncio
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import uvloop


def run_service(service: Coroutine[Any, Any, None]) -> None:
    """Runs until SIGTERM or SIGINT, which cancel the service so that it can tidy up."""

    async def until_signalled() -> None:
        task = asyncio.create_task(service)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        uvloop.run(until_signalled())
    except ExceptionGroup as group:
        # The first failure is the cause, and the command line shows its own errors plainly.
        cause: Exception = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause from None


async def woken(event: asyncio.Event, seconds: float) -> bool:
    """Whether the event comes before the time is up. It is cleared."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    came = event.is_set()
    event.clear()
    return came
