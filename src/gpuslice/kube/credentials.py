"""Proving who we are to the API server: by a token, a certificate or a credential plugin."""

import asyncio
import math
import os
import ssl
import sys
import time
from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.kube.kubeconfig import Cluster, Context, Plugin

_TOKEN_FILE_SECONDS = 60  # kubelet replaces a pod's token long before it expires
_PLUGIN_REST_SECONDS = 5  # calls that fail together must not each run it
_PLUGIN_CONFIG = "client.authentication.k8s.io/exec"


class Credential(NamedTuple):
    headers: list[tuple[str, str]]
    tls: ssl.SSLContext
    expires_at: float = math.inf


class _Tls(ssl.SSLContext):
    """It applies tls-server-name itself, since aiohttp's own setting is lost in a SOCKS proxy."""

    cluster: Cluster

    def wrap_bio(self, *streams: Any, **options: Any) -> ssl.SSLObject:
        if (
            self.cluster.tls_server_name
            and options["server_hostname"] in self.cluster.server.lower()
        ):
            options["server_hostname"] = self.cluster.tls_server_name
        return super().wrap_bio(*streams, **options)


class _Status(Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _PluginOutput(Struct):
    status: _Status


class Credentials:
    """Its methods raise InputError."""

    def __init__(self, context: Context) -> None:
        self._cluster, self._user = context.cluster, (user := context.user)
        if user.auth_provider:
            raise InputError("auth-provider is not supported; use a credential plugin (`exec`)")
        certificate = user.client_certificate_data or _read(user.client_certificate)
        self._tls = _tls(self._cluster, certificate, user.client_key_data or _read(user.client_key))
        self._current: Credential | None = None
        self._lock = asyncio.Lock()
        self._rest_until = 0.0
        self._failure = ""

    async def get(self) -> Credential:
        if self._current is None or self._current.expires_at < time.time():
            async with self._lock:
                if self._current is None or self._current.expires_at < time.time():
                    self._current = await self._make()
        return self._current

    def reject(self, credential: Credential) -> bool:
        """Tells that the server turned it down. Returns whether another may be had."""
        if credential is not self._current:
            return True
        if self._user.token_file or (self._user.exec and time.monotonic() > self._rest_until):
            self._current = None
        return self._current is None

    async def _make(self) -> Credential:
        user, tls, expires_at = self._user, self._tls, math.inf
        token = user.token
        if user.token_file:
            token = _read(user.token_file).decode(errors="replace").strip()
            expires_at = time.time() + _TOKEN_FILE_SECONDS
        elif user.exec and not token:
            given = await self._ask(user.exec)
            token = given.token
            if certificate := given.client_certificate_data.encode():
                tls = _tls(self._cluster, certificate, given.client_key_data.encode())
            if given.expiration_timestamp:
                soonest = time.time() + _PLUGIN_REST_SECONDS
                expires_at = max(given.expiration_timestamp.timestamp(), soonest)
        basic = b64encode(f"{user.username}:{user.password}".encode()).decode()
        headers = [
            ("Authorization", f"Bearer {token}" if token else user.username and f"Basic {basic}"),
            ("Impersonate-User", user.as_user),
            ("Impersonate-Uid", user.as_uid),
            *(("Impersonate-Group", group) for group in user.as_groups),
        ]
        for key, values in user.as_user_extra.items():
            headers += [(f"Impersonate-Extra-{quote(key, safe='')}", each) for each in values]
        return Credential([each for each in headers if each[1]], tls, expires_at)

    async def _ask(self, plugin: Plugin) -> _Status:
        if self._failure and time.monotonic() < self._rest_until:
            raise InputError(self._failure)
        self._failure = ""
        try:
            return await _run(plugin, self._cluster)
        except InputError as error:
            self._failure = f"the credential plugin {Path(plugin.command).name} {error}"
            raise InputError(self._failure) from error
        finally:
            self._rest_until = time.monotonic() + _PLUGIN_REST_SECONDS


async def _run(plugin: Plugin, cluster: Cluster) -> _Status:
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    if plugin.interactive_mode == "Always" and not interactive:
        raise InputError("needs a terminal to ask on")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _described(cluster)
    info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {each.get("name", ""): each.get("value", "") for each in plugin.env}
    try:
        process = await asyncio.create_subprocess_exec(
            *(plugin.command, *plugin.args),
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(info)},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            # On a terminal it may be telling the user where to log in.
            stderr=None if sys.stderr.isatty() else asyncio.subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(_one_line(f"cannot be run: {cause}. {plugin.install_hint}")) from error
    try:
        output, errors = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        said = (errors or b"").decode(errors="replace")[-500:]
        raise InputError(_one_line(f"failed with status {process.returncode}: {said}"))
    try:
        status = msgspec.json.decode(output, type=_PluginOutput).status
    except msgspec.MsgspecError as error:
        raise InputError(f"printed no ExecCredential: {error}") from error
    if not (status.token or status.client_certificate_data):
        raise InputError("gave neither a token nor a certificate")
    return status


def _one_line(text: str) -> str:
    return " ".join(text.split()).rstrip(".:")


def _described(cluster: Cluster) -> dict[str, Any]:
    config = (e.get("extension") for e in cluster.extensions if e.get("name") == _PLUGIN_CONFIG)
    fields = msgspec.to_builtins(cluster) | {"config": next(config, None)}
    fields["certificate-authority-data"] = _authority(cluster)
    del fields["certificate-authority"], fields["extensions"]
    return {key: value for key, value in fields.items() if value}


def _authority(cluster: Cluster) -> bytes:
    return cluster.certificate_authority_data or _read(cluster.certificate_authority)


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes() if path else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def _tls(cluster: Cluster, certificate: bytes, key: bytes) -> ssl.SSLContext:
    context = _Tls(ssl.PROTOCOL_TLS_CLIENT)
    context.cluster = cluster
    try:
        if cluster.insecure_skip_tls_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif authority := _authority(cluster):
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        if certificate:
            # ssl takes only a path, and the key must reach no disk.
            with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as file:
                file.write(certificate + b"\n" + key)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    except ssl.SSLError as error:
        raise InputError(f"a certificate or key is not usable PEM: {error}") from error
    return context
