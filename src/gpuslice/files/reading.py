"""The text of files that people hand us. Every failure names the file and the cause."""

import codecs
import os
import sys
from pathlib import Path
from typing import BinaryIO

from gpuslice.core.model.errors import InputError
from gpuslice.files.pasted import failure_in, without_ending

MOST_BYTES = 1 << 30

_CHUNK_BYTES = 1 << 20


def read_utf8(path: Path) -> bytes:
    """As bytes, since a large dump is never made a string. `-` is standard input."""
    try:
        if str(path) == "-":
            data = _read(sys.stdin.buffer, path)
        else:
            with path.open("rb") as file:
                data = _read(file, path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if not data.isascii():
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            data = data.decode("utf-16" if utf16 else "utf-8-sig").encode()
            data = data.replace(b"\n" + codecs.BOM_UTF8, b"\n")  # as when files are joined
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: byte {error.start} is not UTF-8 or UTF-16 text; save it as UTF-8"
            ) from error
    if b"\0" in data[:4]:
        raise InputError(
            f"{path}: is not UTF-8, or UTF-16 with a byte order mark; save it as UTF-8"
        )
    if not data or data.isspace():
        raise InputError(f"{path}: the file is empty")
    if failure := failure_in(data):
        raise InputError(f"{path}: is not complete, because kubectl said {failure!r}")
    return without_ending(data)


def _read(file: BinaryIO, path: Path) -> bytes:
    too_large = InputError(f"{path}: is larger than the limit of {MOST_BYTES >> 20} MiB")
    size = os.fstat(file.fileno()).st_size
    if size > MOST_BYTES:
        raise too_large
    chunks = [file.read(size)]
    while chunk := file.read(_CHUNK_BYTES):  # a pipe has no size
        chunks.append(chunk)
        size += len(chunk)
        if size > MOST_BYTES:
            raise too_large
    return b"".join(chunks)
