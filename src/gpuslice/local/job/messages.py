"""How a job is reached: a socket in its folder, to which only its owner and root can connect."""

import json
import os
import select
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

SOCKET_NAME = "socket"
GRACE_SECONDS = 10  # from SIGTERM to SIGKILL
_MOST_BYTES = 1 << 16

Message = dict[str, Any]


class Readable(Protocol):
    def fileno(self) -> int: ...


def _address(folder: int) -> str:
    return f"/proc/self/fd/{folder}/{SOCKET_NAME}"  # an address has room for only 107 bytes


def listen(folder: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    os.fchmod(listener.fileno(), 0o600)
    listener.bind(_address(folder))
    listener.listen()
    return listener


def connect(folder: os.PathLike[str]) -> socket.socket | None:
    """A connection that never blocks, or None if the job does not listen."""
    try:
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    failed = connection.connect_ex(_address(descriptor))
    os.close(descriptor)
    if failed:
        connection.close()
    return None if failed else connection


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> bool:
    try:
        socket.send_fds(connection, [json.dumps(message).encode()], descriptors)
    except OSError:
        return False
    return True


def receive(connection: socket.socket) -> Message | None:
    """The next message, with any `descriptors` that came with it. None once the peer has gone."""
    try:
        data, descriptors, _, _ = socket.recv_fds(connection, _MOST_BYTES, 1)
    except ConnectionResetError:  # it left ours unread, and its own are still to be read
        return receive(connection)
    return {**json.loads(data), "descriptors": descriptors} if data else None


def readable(sources: Sequence[Readable], seconds: float | None) -> list[Readable]:
    """Waits until some can be read. Unlike `select`, it takes descriptors above 1023."""
    poll = select.poll()
    for source in sources:
        poll.register(source.fileno(), select.POLLIN)
    ready = dict(poll.poll(None if seconds is None else min(max(0, seconds), 3600) * 1000))
    return [source for source in sources if source.fileno() in ready]


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # the terminal may have hung up
        if sys.stderr:
            print(f"gpuslice: {message}", file=sys.stderr, flush=True)


class Inbox:
    """The job's end of the socket. It passes from the waiter to the keeper."""

    def __init__(self, listener: int) -> None:
        os.set_inheritable(listener, False)
        self._listener = socket.socket(fileno=listener)
        self.connections: list[socket.socket] = []

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._listener, *self.connections]

    def wait(self, seconds: float | None, *others: Readable) -> Message | None:
        """Waits until anything happens here or on `others`. The earliest connection goes first."""
        ready = readable([*self.sockets, *others], seconds)
        for connection in self.connections:
            if connection in ready:
                if (message := receive(connection)) is None:
                    self.connections.remove(connection)
                    connection.close()
                return message
        if self._listener in ready:
            self.connections.append(self._listener.accept()[0])
        return None

    def close(self) -> None:
        for each in self.sockets:
            each.close()
