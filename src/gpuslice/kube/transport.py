"""aiohttp's connections under an httpx client, which lightkube's credentials need.

httpx's own pool goes through all its connections for each waiting call, and a burst has hundreds.
"""

import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2 as httpx
from yarl import URL

from gpuslice.kube.api import TIMEOUT_SECONDS, Shortcut

_MOST_CONNECTIONS = 32  # each costs both ends a TLS handshake
_REUSED = ("Authorization", "User-Agent")


def pooled(server: str, tls: ssl.SSLContext) -> httpx.AsyncBaseTransport | None:
    """None where a proxy may be meant, as httpx knows more kinds of them."""
    url = httpx.URL(server)
    if getproxies().keys() & {url.scheme, "all"} and not proxy_bypass(url.host):
        return None
    return _Transport(server, tls)


class _Transport(Shortcut):
    def __init__(self, server: str, tls: ssl.SSLContext) -> None:
        self._server = str(URL(server).with_user(None)).rstrip("/")
        self._accepted: dict[str, str] | None = None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=_MOST_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        seconds = request.extensions["timeout"]
        with _as_httpx_errors():
            reply = await self._session.request(
                request.method,
                URL(str(request.url), encoded=True).with_user(None),  # httpx has made it a header
                headers=request.headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(connect=seconds["pool"], sock_read=seconds["read"]),
            )
        if reply.ok:
            self._accepted = {k: request.headers[k] for k in _REUSED if k in request.headers}
        return httpx.Response(reply.status, headers=reply.raw_headers, stream=_Body(reply))

    async def write(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> tuple[int, bytes] | None:
        if self._accepted is None:
            return None
        with _as_httpx_errors():
            async with self._session.request(
                method,
                self._server + path,
                headers={**self._accepted, "Accept-Encoding": "identity", **headers},
                data=body,
                allow_redirects=False,
            ) as reply:
                content = await reply.read()
        if reply.status == 401:  # nothing was written, and httpx knows how to renew a token
            self._accepted = None
            return None
        return reply.status, content

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            while chunk := await self._reply.content.readany():
                yield chunk

    async def aclose(self) -> None:
        self._reply.release()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except (
        aiohttp.ClientError,
        aiohttp.http.HttpProcessingError,
        TimeoutError,
        ValueError,
    ) as error:
        raise httpx.TransportError(str(error) or type(error).__name__) from error
