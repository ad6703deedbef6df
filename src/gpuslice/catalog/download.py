"""Fetching SkyPilot's catalog. A cloud's file replaces the cached one only if it is sound."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import httpx2 as httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from gpuslice.catalog import cache
from gpuslice.catalog.skypilot import read_listing
from gpuslice.core.model.errors import InputError

SKYPILOT_URL = "https://raw.githubusercontent.com/skypilot-org/skypilot-catalog/master/catalogs/v8"
CLOUDS = (
    *("aws", "azure", "cudo", "do", "fluidstack", "gcp", "hyperbolic", "ibm", "lambda", "mithril"),
    *("nebius", "oci", "paperspace", "primeintellect", "runpod", "scp", "seeweb", "shadeform"),
    *("vast", "verda", "yotta"),
)
PAUSES_SECONDS = (0.3, 1.5)
SILENCE_SECONDS = 10.0
MOST_SECONDS = 300.0
MOST_BYTES = 64 << 20


class Steps(Protocol):
    def start_step(self, label: str) -> None: ...
    def within_step(self, done: float) -> None: ...


@dataclass
class Refresh:
    renewed: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # why, by cloud


class _Failed(Exception):
    pass


class _Absent(_Failed):
    pass


class _Passing(_Failed):
    """A failure that is worth another try."""


class _NoAnswer(_Passing):
    """The server does not answer, so the other files would fare no better."""


def refresh(url: str, clouds: Sequence[str], steps: Steps) -> Refresh:
    done = Refresh()
    with _client(url) as client:
        for at, cloud in enumerate(clouds):
            steps.start_step(f"{cloud}/{cache.FILE_NAME}")
            try:
                data = _fetch(client, cloud, steps.within_step)
                _check(cloud, data)
                cache.keep(cloud, data)
                done.renewed.append(cloud)
            except _Absent:
                done.absent.append(cloud)
            except _NoAnswer as error:
                done.failed |= dict.fromkeys(clouds[at:], str(error))
                break
            except _Failed as error:
                done.failed[cloud] = str(error)
            except OSError as error:
                cause = f"{cache.cache_folder()} cannot be written: {error.strerror}"
                done.failed |= dict.fromkeys(clouds[at:], cause)
                break
    return done


def _client(url: str) -> httpx.Client:
    try:
        base = httpx.URL(url)
        if base.scheme not in ("http", "https") or not base.host:
            raise InputError(f"--mirror: {url[:80]!r} is not an http:// or https:// address")
        return httpx.Client(base_url=base, timeout=SILENCE_SECONDS, follow_redirects=True)
    except (httpx.InvalidURL, ValueError, ImportError) as error:  # the last for a SOCKS proxy
        raise InputError(f"the mirror's or the proxy's address cannot be used: {error}") from error


@retry(
    retry=retry_if_exception_type(_Passing),
    wait=lambda state: PAUSES_SECONDS[min(state.attempt_number, len(PAUSES_SECONDS)) - 1],
    stop=stop_after_attempt(len(PAUSES_SECONDS) + 1),
    reraise=True,
)
def _fetch(client: httpx.Client, cloud: str, report: Callable[[float], None]) -> bytes:
    report(0)
    try:
        with client.stream("GET", f"{cloud}/{cache.FILE_NAME}") as reply:
            status = reply.status_code
            if status != 200:
                passing = status in (408, 429) or status >= 500
                kind = _Absent if status == 404 else _Passing if passing else _Failed
                raise kind(f"{client.base_url.host} answered {status}")
            return _body(reply, report)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = str(error) or type(error).__name__
        raise _NoAnswer(f"no answer from {client.base_url.host}: {cause}") from error


def _body(reply: httpx.Response, report: Callable[[float], None]) -> bytes:
    length = int(reply.headers.get("Content-Length", 0))
    if not {"content-length", "transfer-encoding"} & reply.headers.keys():
        raise _Failed("the server gave no length, so the download may have been cut off")
    data, give_up_at = bytearray(), time.monotonic() + MOST_SECONDS
    try:
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) > MOST_BYTES:
                raise _Failed(f"the download is larger than {MOST_BYTES >> 20} MiB")
            if time.monotonic() > give_up_at:
                raise _Failed(f"the download took more than {MOST_SECONDS:g} s")
            report(reply.num_bytes_downloaded / length if length else 0)
    except httpx.DecodingError as error:
        raise _Passing(f"the download is garbled: {error}") from error
    except httpx.HTTPError as error:
        raise _Passing("the download was cut off") from error
    return bytes(data)


def _check(cloud: str, data: bytes) -> None:
    try:
        listing = read_listing(cloud, data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _Failed(f"the download is garbled: byte {error.start} is not UTF-8") from error
    except InputError as error:
        raise _Failed(f"the download is garbled: {error}") from error
    flaw = "it holds NUL characters" if b"\0" in data else listing.flaw
    if flaw or not listing.machines:
        raise _Failed(f"the download is garbled: {flaw or 'it lists no GPU'}")
