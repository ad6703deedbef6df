"""The host's files and processes by the host's own paths, wherever its root is seen."""

import errno
import os
import re
import stat
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import msgspec
import yaml

from gpuslice.agent.kubelet_files import listener_pid
from gpuslice.core.model.errors import InputError
from gpuslice.files.descriptors import opened

_MOST_LINKS = 40
_MOST_BYTES = 4 << 20


class Unreadable(InputError):
    """Something on the host that we cannot get at, though its own program may."""


class Garbled(InputError):
    """A file that its own program would refuse too."""


@dataclass(frozen=True)
class Process:
    folder: Path
    arguments: tuple[str, ...]

    @property
    def name(self) -> str:
        return PurePath(self.arguments[0].partition(" ")[0]).name

    def flag(self, *names: str) -> str | None:
        """The value of a Go flag, which has one dash or two, and its value after `=` or a space."""
        pattern = rf"\0--?(?:{'|'.join(names)})[=\0]([^\0]+)"
        values = re.findall(pattern, "\0".join(self.arguments))
        return str(values[-1]) if values else None

    def path_flag(self, *names: str) -> PurePath | None:
        value = self.flag(*names)
        return None if value is None else PurePath("/", self.link("cwd") or "", value)

    def link(self, name: str) -> str | None:
        try:
            return str((self.folder / name).readlink())
        except OSError:
            return None


class Host:
    def __init__(self, root: Path) -> None:
        self._root = root

    def locate(self, path: PurePath) -> Path:
        """Where we see a host's path. Absolute links, like /var/run, are kept under its root."""
        done: list[str] = []
        left, links = list(reversed(path.parts)), 0
        while left:
            part = left.pop()
            if part.startswith("/"):
                done = []
            elif part == "..":
                done = done[:-1]
            elif (here := self._root.joinpath(*done, part)).is_symlink():
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                left += reversed(here.readlink().parts)
            else:
                done.append(part)
        return self._root.joinpath(*done)

    def exists(self, path: PurePath) -> bool:
        with _reading(path):
            self.locate(path).stat()
            return True
        return False

    def names(self, folder: PurePath) -> list[str]:
        """The sorted names in a folder, and none if there is no such folder."""
        with _reading(folder):
            return sorted(entry.name for entry in self.locate(folder).iterdir())
        return []

    def glob(self, pattern: PurePath) -> list[PurePath]:
        found = [PurePath("/")]
        for part in pattern.parts[1:]:
            if set(part) & set("*?["):
                found = [f / n for f in found for n in self.names(f) if fnmatchcase(n, part)]
            else:
                found = [folder / part for folder in found]
        return list(filter(self.exists, found))

    def read(self, path: PurePath) -> bytes | None:
        """A file's bytes, or None if there is no such file."""
        with _reading(path):
            located = self.locate(path)
            if not stat.S_ISREG(located.stat().st_mode):  # a pipe would block
                raise Unreadable(f"{path} is not a plain file")
            with located.open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES:
                raise Unreadable(f"{path} is larger than {_MOST_BYTES >> 20} MiB")
            return data
        return None

    def toml(self, path: PurePath) -> dict[str, Any] | None:
        if (data := self.read(path)) is None:
            return None
        with parsing(path):
            return tomllib.loads(data.decode("utf-8-sig"))

    def listener(self, socket: PurePath) -> int | None:
        """The pid that listens on a socket: 0 if we cannot see it, and None if nothing listens."""
        # Through a descriptor, since a socket's path has room for about a hundred bytes.
        with (
            _reading(socket),
            suppress(ConnectionRefusedError),
            opened(self.locate(socket.parent), os.O_PATH) as folder,
        ):
            return listener_pid(Path(f"/proc/self/fd/{folder}", socket.name))
        return None

    def process(self, pid: int) -> Process | None:
        folder = self._root / "proc" / str(pid)
        try:
            line = (folder / "cmdline").read_text(errors="replace")
        except OSError:
            return None
        return Process(folder, tuple(line.rstrip("\0").split("\0")))

    @cached_property
    def processes(self) -> list[Process]:
        pids = sorted(int(name) for name in self.names(PurePath("/proc")) if name.isdecimal())
        return list(filter(None, map(self.process, pids)))


@contextmanager
def _reading(path: PurePath) -> Iterator[None]:
    """Leaves the block quietly if the path is not there. Other errors become Unreadable."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Unreadable(f"{path} cannot be read: {cause}") from error


@contextmanager
def parsing(path: PurePath) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError, yaml.YAMLError, msgspec.MsgspecError) as error:
        raise Garbled(f"{path} is not valid: {' '.join(str(error).split())[:160]}") from error
