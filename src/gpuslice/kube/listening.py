"""Serving HTTP for as long as a service lives."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from gpuslice.core.model.errors import InputError

Address = tuple[str, int]


@asynccontextmanager
async def listening(
    app: web.Application, address: Address, flag: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """`flag` is the one that gave the address."""
    host, port = address
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"{flag}: cannot listen on port {port} of {host}: {_cause(error)}"
            ) from error
        yield
    finally:
        await runner.cleanup()


def _cause(error: OSError | UnicodeError) -> str:
    if isinstance(error, UnicodeError):
        return "that is not a host name"
    # The event loop's own text repeats the address. The resolver's numbers are negative.
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error)
