"""The socket that the page is served on, who may connect to it, and by which names."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from gpuslice.core.model.errors import InputError

_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_ESTABLISHED = "01"  # a socket that is closing is listed as root's


class Listener:
    def __init__(self, host: str, port: int, all_users: bool = False) -> None:
        """Opens the socket. Raises InputError."""
        self._names = {"localhost", host.lower()}
        try:
            family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise InputError(f"--address: {host!r} is not an address or a known name") from error
        try:
            self.socket = socket.create_server(place, family=family)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise InputError(
                f"cannot listen on {_joined(host, port)}: {cause}. Give another --address; "
                "port 0 picks a free one"
            ) from error
        bound, port = self.socket.getsockname()[:2]
        self.on_loopback = _is_loopback(bound)
        self.is_private = self.on_loopback and not all_users
        everywhere = ipaddress.ip_address(bound).is_unspecified
        self.url = f"http://{_joined(socket.gethostname() if everywhere else bound, port)}/"

    def admits(self, peer: tuple[str, int] | None) -> bool:
        """Whether to serve a connection from there. Every user of a machine can reach loopback."""
        if not self.is_private:
            return True
        own = self.socket.getsockname()
        return peer is not None and _user_of_socket(peer, own) in (os.geteuid(), 0)

    def answers_to(self, host_header: str) -> bool:
        """Whether to serve this Host header. A web site could point its own name at loopback.

        Any port will do, because a tunnel changes it.
        """
        if not self.on_loopback:
            return True
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        return name in self._names or _is_loopback(name)


def _user_of_socket(near: tuple[str, int], far: tuple[str, int]) -> int | None:
    """Who has the connected socket with these two ends."""

    def as_listed(end: tuple[str, int], prefix: bytes) -> str:
        address = ipaddress.ip_address(end[0]).packed
        words = memoryview((prefix + address)[-16:]).cast("I")
        return "".join(f"{word:08X}" for word in words) + f":{end[1]:04X}"

    for table, prefix in (("tcp", b""), ("tcp6", _IPV4_IN_IPV6)):
        ends = [as_listed(near, prefix), as_listed(far, prefix), _ESTABLISHED]
        with suppress(FileNotFoundError), Path("/proc/net", table).open() as lines:
            for fields in map(str.split, lines):
                if fields[1:4] == ends:
                    return int(fields[7])
    return None


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
