"""Calls to the API server: lightkube's credentials, with our own small structs on the wire."""

import os
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import httpx2 as httpx
import msgspec
from lightkube import ConfigError, KubeConfig
from lightkube.config import client_adapter

from gpuslice.core.model.errors import InputError
from gpuslice.files.documents import parse_documents
from gpuslice.files.reading import read_utf8
from gpuslice.kube.objects import Pod

T = TypeVar("T")
# Given the server and its TLS context. None leaves the connections to httpx.
Transport = Callable[[str, ssl.SSLContext], httpx.AsyncBaseTransport | None]

PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
QUOTAS = "/api/v1/resourcequotas"
_PAGE_SIZE = 500
TIMEOUT_SECONDS = 10


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def pods_on(node: str) -> dict[str, str]:
    return {"fieldSelector": f"spec.nodeName={node}"}


def leases_path(namespace: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def refused(self) -> bool:
        """The call certainly changed nothing. After any other error it may have."""
        return self.status is not None and 400 <= self.status < 500


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct, Generic[T]):
    metadata: _ListMetadata
    items: list[T]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    message: str = ""
    code: int | None = None


class Shortcut(httpx.AsyncBaseTransport, ABC):
    """A transport that can also write without httpx, which costs more than the call itself."""

    @abstractmethod
    async def write(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> tuple[int, bytes] | None:
        """The status and the body, or None if nothing was written and httpx must do it."""


class Api:
    def __init__(
        self,
        client: httpx.AsyncClient,
        transport: httpx.AsyncBaseTransport | None = None,
        namespace: str = "default",
    ) -> None:
        self.namespace = namespace  # the one that kubectl would use
        self.server = f"{client.base_url.scheme}://{client.base_url.netloc.decode()}"
        self.unanswered = 0  # calls so far
        self._client = client
        self._last_date: tuple[str, float] = ("", 0)
        self._shortcut = transport if isinstance(transport, Shortcut) else None

    @classmethod
    def connect(cls, transport: Transport = lambda *_: None) -> Self:
        """With the pod's service account, or else the current kubeconfig."""
        params = client_adapter.ConnectionParams(timeout=httpx.Timeout(TIMEOUT_SECONDS))
        try:
            config = _credentials().get()
            assert config is not None
            options = params.httpx_params(config)
            options["transport"] = transport(options["base_url"], options["verify"])
            return cls(httpx.AsyncClient(**options), options["transport"], config.namespace)
        except InputError as error:
            raise InputError(f"no usable kubeconfig or service account: {error}") from error
        except Exception as error:  # lightkube lets any parsing error of a kubeconfig through
            cause = " ".join(str(error).split())
            raise InputError(
                f"no usable kubeconfig or service account: {type(error).__name__}: {cause}"
            ) from error

    def now(self) -> datetime:
        """By the API server's clock, to within a second or two, once it has answered."""
        date, heard_at = self._last_date
        try:
            then = parsedate_to_datetime(date).astimezone(UTC)
        except ValueError:
            return datetime.now(UTC)
        return then + timedelta(seconds=time.time() - heard_at)

    async def close(self) -> None:
        await self._client.aclose()

    async def get(self, path: str, shape: type[T]) -> T:
        return _decode(await self._call("GET", path), shape)

    async def get_pod(self, namespace: str, name: str) -> Pod:
        return await self.get(pod_path(namespace, name), Pod)

    async def dry_run(self, path: str, body: Mapping[str, Any], shape: type[T]) -> T:
        """The object as admission would let it be created. Nothing is stored."""
        return _decode(await self._call("POST", path, json=body, params={"dryRun": "All"}), shape)

    async def create(self, path: str, body: Mapping[str, Any]) -> None:
        await self._write("POST", path, body, "application/json")

    async def patch(self, path: str, body: Mapping[str, Any]) -> None:
        await self._write("PATCH", path, body, "application/merge-patch+json")

    async def patch_by_name(self, path: str, body: Mapping[str, Any]) -> None:
        """Unlike `patch`, it changes only the named items of a list."""
        await self._write("PATCH", path, body, "application/strategic-merge-patch+json")

    async def annotate(self, path: str, uid: str, annotations: Mapping[str, str | None]) -> None:
        """The UID keeps the patch off a newer object of the same name."""
        await self.patch(path, {"metadata": {"uid": uid, "annotations": annotations}})

    async def evict(self, pod: Pod) -> None:
        """Unlike a delete, this respects disruption budgets."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.metadata.uid}},
        }
        await self.create(f"{pod_path(pod.namespace, pod.name)}/eviction", eviction)

    async def list(
        self, path: str, shape: type[T], selector: Mapping[str, str] | None = None
    ) -> tuple[list[T], str]:
        """Every object, and the resource version to watch from."""
        items: list[T] = []
        version = ""
        async for page, version in self.pages(path, shape, selector):  # noqa: B007
            items += page
        return items, version

    async def pages(
        self, path: str, shape: type[T], selector: Mapping[str, str] | None = None
    ) -> AsyncIterator[tuple[Sequence[T], str]]:
        """The same in parts, all of one moment."""
        params = {**(selector or {}), "limit": str(_PAGE_SIZE)}
        while True:
            body = await self._call("GET", path, params=params)
            page: _Page[T] = _decode(body, _Page[shape])  # type: ignore[valid-type]
            yield page.items, page.metadata.resource_version
            if not page.metadata.next_page:
                return
            params["continue"] = page.metadata.next_page

    async def watch(
        self, path: str, shape: type[T], selector: Mapping[str, str], version: str, seconds: int
    ) -> AsyncIterator[tuple[str, T]]:
        params = {
            **selector,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(seconds),
        }
        timeout = httpx.Timeout(TIMEOUT_SECONDS, read=seconds + TIMEOUT_SECONDS)
        try:
            async with self._client.stream("GET", path, params=params, timeout=timeout) as reply:
                if reply.is_error:
                    raise _failure(await reply.aread(), reply.status_code)
                # Not aiter_lines: it also splits at Unicode line breaks inside annotations.
                rest = b""
                async for chunk in reply.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        event = _decode(line, _Event)
                        if event.type == "ERROR":
                            raise _failure(bytes(event.object), None)
                        if event.type == "BOOKMARK":
                            yield event.type, _decode(_metadata_only(event.object), shape)
                        else:
                            yield event.type, _decode(bytes(event.object), shape)
        except (httpx.HTTPError, OSError) as error:
            raise self._unreachable(error) from error

    async def _write(self, method: str, path: str, body: Mapping[str, Any], kind: str) -> None:
        content, headers = msgspec.json.encode(body), {"Content-Type": kind}
        reply = None
        try:
            if self._shortcut is not None:
                reply = await self._shortcut.write(method, path, content, headers)
        except (httpx.HTTPError, OSError) as error:
            raise self._unreachable(error) from error
        if reply is None:
            await self._call(method, path, content=content, headers=headers)
        elif reply[0] >= 400:
            raise _failure(reply[1], reply[0])

    async def _call(self, method: str, path: str, **options: Any) -> bytes:
        try:
            reply = await self._client.request(method, path, **options)
        except (httpx.HTTPError, OSError) as error:
            raise self._unreachable(error) from error
        if reply.is_error:
            raise _failure(reply.content, reply.status_code)
        self._last_date = reply.headers.get("Date", ""), time.time()
        return reply.content

    def _unreachable(self, error: Exception) -> ApiError:
        self.unanswered += 1
        cause = str(error) or type(error).__name__
        return ApiError(f"no answer from the API server at {self._client.base_url}: {cause}")


def _credentials() -> KubeConfig:
    try:
        return KubeConfig.from_service_account()
    except ConfigError:
        # lightkube's own reader takes only the locale's encoding, and kubectl takes UTF-16 too.
        path = Path(os.environ.get("KUBECONFIG") or "~/.kube/config").expanduser()
        if os.pathsep in str(path) and not path.exists():
            raise InputError(
                "KUBECONFIG names several files; make one with `kubectl config view --flatten`"
            ) from None
        return KubeConfig.from_dict(parse_documents(read_utf8(path), str(path))[0], path)


def _metadata_only(bookmark: msgspec.Raw) -> bytes:
    """A bookmark's other fields are nulls, which real objects never hold."""
    fields = _decode(bytes(bookmark), dict[str, msgspec.Raw])
    return msgspec.json.encode({"metadata": fields["metadata"]})


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.MsgspecError as error:
        raise ApiError(f"the API server's answer is unreadable: {error}") from error


def _failure(body: bytes, http_status: int | None) -> ApiError:
    try:
        status = msgspec.json.decode(body, type=_Status)
    except msgspec.MsgspecError:
        status = _Status(body[:200].decode(errors="replace"))
    code = http_status or status.code
    return ApiError(f"the API server answered {code}: {status.message}", code)
