"""Finding the cluster and the user as kubectl does: in kubeconfig files, or else from the pod."""

import os
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

from msgspec import Struct, field
from yarl import URL

from gpuslice.core.model.errors import InputError
from gpuslice.files.documents import convert, parse_settings
from gpuslice.files.reading import read_utf8

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Cluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[dict[str, Any]] = []


class Plugin(Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] = []
    env: list[dict[str, str]] = []
    install_hint: str = ""
    interactive_mode: str = "IfAvailable"
    provide_cluster_info: bool = False


class User(Struct, rename="kebab"):
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    exec: Plugin | None = None
    auth_provider: dict[str, Any] = {}
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class Context(Struct):
    cluster: Cluster
    user: User = field(default_factory=User)
    namespace: str = "default"


class _Entry(Struct):
    name: str
    cluster: dict[str, Any] = {}
    user: dict[str, Any] = {}
    context: dict[str, Any] = {}


class _File(Struct, rename="kebab"):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


def current_context() -> Context:
    named = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")  # noqa: PTH111
    paths = [Path(each).expanduser() for each in named.split(os.pathsep) if each]
    if found := [path for path in paths if path.exists()]:
        return _merged(found)
    if (host := os.environ.get("KUBERNETES_SERVICE_HOST")) and (_ACCOUNT / "token").exists():
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT") or 443)
        server = URL.build(scheme="https", host=host, port=port)
        return Context(
            Cluster(str(server), certificate_authority=str(_ACCOUNT / "ca.crt")),
            User(token_file=str(_ACCOUNT / "token")),
            (_ACCOUNT / "namespace").read_text().strip(),
        )
    raise InputError(f"{named}: there is no such file")


def proxy_for(cluster: Cluster, server: URL) -> str | None:
    """As in Go, loopback is never proxied by the environment, and NO_PROXY may name networks."""
    host, proxies = server.host or "", getproxies()
    if cluster.proxy_url or host == "localhost" or proxy_bypass(f"{host}:{server.port}"):
        return cluster.proxy_url or None
    for network in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        try:
            if ip_address(host) in ip_network(network.strip(), strict=False):
                return None
        except ValueError:
            continue
    proxy = proxies.get(server.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _merged(paths: list[Path]) -> Context:
    """For each name, the first file that has it wins."""
    current, source = "", ", ".join(map(str, paths))
    entries: dict[tuple[str, str], dict[str, Any]] = {}
    for path in paths:
        documents = parse_settings(read_utf8(path), str(path)) if _has_text(path) else []
        file = convert(documents[0], _File, str(path)) if documents else _File()
        current = current or file.current_context
        for kind in ("cluster", "user", "context"):
            for entry in getattr(file, f"{kind}s"):
                entries.setdefault((kind, entry.name), _beside(path, getattr(entry, kind)))

    def named(kind: str, name: object) -> dict[str, Any]:
        if (kind, str(name)) not in entries:
            raise InputError(f"{source}: there is no {kind} named {name!r}")
        return entries[kind, str(name)]

    if not current:
        raise InputError(f"{source}: no context is current; see `kubectl config use-context`")
    context = named("context", current)
    whole = {
        "cluster": named("cluster", context.get("cluster")),
        "user": named("user", context["user"]) if context.get("user") else {},
        "namespace": context.get("namespace") or "default",
    }
    return convert(whole, Context, f"{source}: context {current}")


def _has_text(path: Path) -> bool:
    return not path.is_char_device() and (not path.is_file() or path.stat().st_size > 0)


def _beside(file: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Makes paths relative to the file that names them, and joins base64 that is wrapped."""
    folder = file.absolute().parent
    fields = fields | {key: str(folder / str(fields[key])) for key in _PATHS if fields.get(key)}
    fields |= {k: "".join(str(v).split()) for k, v in fields.items() if str(k).endswith("-data")}
    if isinstance(plugin := fields.get("exec"), dict) and "/" in str(plugin.get("command")):
        fields["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return fields
