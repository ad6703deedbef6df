"""Instant queries to Prometheus's HTTP API."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2 as httpx
import msgspec
from msgspec import Struct, field

from gpuslice.core.model.errors import InputError

_PATIENCE = httpx.Timeout(300, connect=10)  # longer than Prometheus's own limit on a query


class Series(Struct):
    metric: dict[str, str]
    value: tuple[float, float]  # a time, and the figure


class _Data(Struct):
    result: list[Series] = []


class _Answer(Struct):
    status: str
    data: _Data = field(default_factory=_Data)
    error: str = ""
    warnings: list[str] = []


class Prometheus:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client
        # With no password, since it goes into messages.
        self.name = f"Prometheus at {client.base_url.copy_with(userinfo=b'')}".rstrip("/")
        self.warnings: list[str] = []

    def ask(self, query: str, time: int) -> list[Series]:
        try:
            reply = self._client.post("api/v1/query", data={"query": query, "time": time})
        except (httpx.HTTPError, UnicodeError) as error:
            raise InputError(f"{self.name} does not answer: {error}") from error
        status = f"{reply.status_code} {reply.reason_phrase}"
        if reply.status_code in (401, 403):
            raise InputError(
                f"{self.name} answers {status}; put a user and password into its address, or a "
                "token into GPUSLICE_PROMETHEUS_TOKEN"
            )
        try:
            answer = msgspec.json.decode(reply.content, type=_Answer, strict=False)
        except (msgspec.MsgspecError, UnicodeError):
            raise InputError(
                f"{self.name} answers {status}, and not as Prometheus does; give the address "
                "that /api/v1/query follows"
            ) from None
        if answer.status != "success":
            raise InputError(f"{self.name} refuses the query: {answer.error[:300]}")
        self.warnings += answer.warnings
        return answer.data.result


@contextmanager
def prometheus_at(address: str, token: str = "") -> Iterator[Prometheus]:
    if not (token.isascii() and token.isprintable()):
        raise InputError("GPUSLICE_PROMETHEUS_TOKEN must be one line of ASCII")
    try:
        url = httpx.URL(address)
        if url.scheme not in ("http", "https") or not url.host or url.query:
            raise InputError("write --prometheus like http://prometheus.example:9090")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        client = httpx.Client(base_url=url, headers=headers, timeout=_PATIENCE)
    except (httpx.InvalidURL, ValueError, ImportError) as error:  # the last for a SOCKS proxy
        raise InputError("the address of --prometheus, or of the proxy, cannot be used") from error
    with client:
        yield Prometheus(client)
