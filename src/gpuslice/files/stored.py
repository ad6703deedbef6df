"""What we store: versioned JSON, written so that a reader never sees half a file."""

import os
import tempfile
from pathlib import Path
from typing import ClassVar, Protocol, TypeVar

import msgspec

from gpuslice.core.model.errors import InputError


class Format(Protocol):
    """A struct that is stored. Raise its version only when older readers would misread it."""

    VERSION: ClassVar[int]


T = TypeVar("T", bound=Format)


class UnreadableRecord(InputError):
    pass


class NewerFormat(UnreadableRecord):
    """Written by a later gpuslice. It must be left as it is."""


def too_new(source: object, version: int, known: int) -> NewerFormat:
    return NewerFormat(
        f"{source} has format version {version}, and this gpuslice reads up to {known}; upgrade "
        "gpuslice"
    )


class _Envelope(msgspec.Struct):
    version: int


def encode(record: Format) -> str:
    return msgspec.json.encode({"version": record.VERSION, **msgspec.to_builtins(record)}).decode()


def decode(text: str | bytes, shape: type[T], source: str) -> T:
    try:
        version = msgspec.json.decode(text, type=_Envelope).version
        if version > shape.VERSION:
            raise too_new(source, version, shape.VERSION)
        return msgspec.json.decode(text, type=shape)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise UnreadableRecord(f"{source} is unreadable: {error}") from error


def refuse_if_newer(text: str | None, shape: type[Format], source: str) -> None:
    """Before replacing what is there. What is merely unreadable may be replaced."""
    try:
        decode(text or "", shape, source)
    except NewerFormat:
        raise
    except UnreadableRecord:
        return


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            os.fchmod(descriptor, mode)
        Path(temporary).replace(path)
    except OSError:
        Path(temporary).unlink(missing_ok=True)
        raise
