"""The HTTP side. The process has the user's credentials, so only its own page may read it."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib import resources
from pathlib import PurePath

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from gpuslice.core.queueing.rules import Rules
from gpuslice.views.overview.build import Viewer
from gpuslice.views.overview.sources import Origin, open_source
from gpuslice.views.web.answer import Query, answer
from gpuslice.views.web.latest import Latest
from gpuslice.views.web.listener import Listener

_HEADERS = {
    # Trusted types make the browser refuse to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# Not the machine's table of types: browsers refuse a module that it labels wrongly.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


async def serve(
    listener: Listener,
    origin: Origin,
    patience_seconds: int,
    announce: Callable[[], None],
    rules: Rules | None = None,
) -> None:
    """Serves the page until cancelled. Raises InputError if there is nothing to show at first."""
    async with AsyncExitStack() as cleanup:
        # The first picture's objects all stay. Later the collector must run, to free old pictures.
        gc.disable()
        try:
            source = await cleanup.enter_async_context(open_source(origin))
            latest = Latest(Viewer(source, patience_seconds, rules).work)
            await latest.start()
        finally:
            gc.enable()
        cleanup.push_async_callback(latest.close)
        runner = web.AppRunner(_app(listener, latest), access_log=None, shutdown_timeout=1)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener.socket).start()
        announce()
        await asyncio.Future()


def _app(listener: Listener, latest: Latest) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not listener.admits(request.get_extra_info("peername")):
            raise web.HTTPForbidden(text="This page is served only to the user who started it\n")
        if not listener.answers_to(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text=f"This page is served only as {listener.url}\n")
        if request.method != "GET":
            raise web.HTTPMethodNotAllowed(request.method, ["GET"])
        return await handler(request)

    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def view(request: web.Request) -> web.Response:
        given = {**request.query, "why": request.query.getall("why", [])}
        try:
            query = msgspec.convert(given, Query, strict=False)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from error
        return web.Response(body=await answer(latest, query), content_type="application/json")

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_headers)
    app.router.add_get("/view", view)
    for file in (resources.files("gpuslice.views.web") / "static").iterdir():
        if kind := _TYPES.get(PurePath(file.name).suffix):
            path = "/" + file.name.removesuffix("index.html")
            app.router.add_get(path, _constant(file.read_bytes(), kind))
    return app


def _constant(body: bytes, kind: str) -> Handler:
    async def send(_: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8")

    return send
