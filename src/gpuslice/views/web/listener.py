"""The socket that the page is served on, and the names by which it may be asked for."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit

from gpuslice.core.model.errors import InputError


class Listener:
    def __init__(self, host: str, port: int) -> None:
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
        everywhere = ipaddress.ip_address(bound).is_unspecified
        self.url = f"http://{_joined(socket.gethostname() if everywhere else bound, port)}/"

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


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
