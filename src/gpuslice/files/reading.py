"""The text of files that people hand us. Every failure names the file and the cause."""

import codecs
import io
import json
import sys
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from gpuslice.core.model.errors import InputError
from gpuslice.files.pasted import failure_in, without_ending

MOST_BYTES = 1 << 30

_CHUNK_BYTES = 1 << 20


def read_utf8(path: Path) -> bytes:
    """A file's text in UTF-8, which the parsers take as bytes. `-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = _read(file, path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    if codecs.BOM_UTF8[0] in data:  # one byte is found much faster than four
        data = data.replace(b"\n" + codecs.BOM_UTF8, b"\n")  # joined files each have a mark
    if not data or data.isspace():
        raise InputError(f"{path}: the file is empty")
    if failure := failure_in(data):
        raise InputError(f"{path}: is not complete, because kubectl said {failure!r}")
    return without_ending(data)


def _read(file: BinaryIO, path: Path) -> bytes:
    """In parts, so that a large dump is held only once."""
    too_large = InputError(f"{path}: is larger than the limit of {MOST_BYTES >> 20} MiB")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise too_large
    first, text = file.read(_CHUNK_BYTES), io.BytesIO()
    chunks = chain([first], iter(partial(file.read, _CHUNK_BYTES), b""))
    try:
        for part in codecs.iterdecode(chunks, json.detect_encoding(first)):
            text.write(part.encode())
            if text.tell() > MOST_BYTES:  # a pipe has no size
                raise too_large
    except UnicodeDecodeError as error:
        at = text.tell() + error.start
        raise InputError(
            f"{path}: byte {at} is not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from error
    return text.getvalue()
