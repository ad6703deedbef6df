"""Giving up on a call that shows no sign of life.

It runs in a child process, since nothing else can stop a name lookup or a credential plugin.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from gpuslice.core.model.errors import InputError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")
Work = Callable[[Callable[[], None]], T]


class NoAnswer(Exception):
    pass


def call_watched(work: Work[T], seconds: float) -> T:
    """Runs `work` in a child. Raises NoAnswer unless it ends or calls its argument in `seconds`."""
    import multiprocessing

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, writer))
    child.start()
    writer.close()
    message: list[T] | InputError | None = None
    try:
        if not reader.poll(seconds):
            raise NoAnswer
        while message is None:
            message = reader.recv()
    except EOFError:
        raise InputError("the process that was reading them died") from None
    finally:
        child.kill()
        if message is None and child.pid:
            with suppress(ProcessLookupError):  # it had started nothing yet
                os.killpg(child.pid, signal.SIGKILL)
        child.join()
        reader.close()
    if isinstance(message, InputError):
        raise message
    return message[0]


def _serve(work: Work[Any], writer: "Connection[Any, Any]") -> None:
    os.setsid()  # so that what it starts can be ended with it
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        writer.send([work(lambda: writer.send(None))])
    except InputError as error:
        writer.send(InputError(str(error)))


def _end_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)
