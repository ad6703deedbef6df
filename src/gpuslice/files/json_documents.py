"""JSON, with the items of a List left as text until someone asks for their fields."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from gpuslice.core.model.errors import InputError
from gpuslice.files.pasted import JSON_START, content_start
from gpuslice.files.trees import MOST_DOCUMENT_BYTES, TOO_LARGE, line_at, without_nulls

_BLANK = re.compile(rb"\s*\Z")
_AT_BYTE = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")


def json_documents(data: bytes, start: int) -> Iterator[Any]:
    """Two commands' output may follow each other in one file."""
    while not _BLANK.match(data, start):
        end = len(data)
        try:
            document = _json_document(memoryview(data)[start:])
        except msgspec.DecodeError as error:
            cause = "it is cut off" if "truncated" in str(error) else str(error)
            if found := _AT_BYTE.fullmatch(cause):
                cause, end = found[1], start + int(found[2]) - 1
            if cause != "trailing characters":
                message = f"line {line_at(data, end)}: not valid JSON: {cause}"
                raise msgspec.DecodeError(message) from error
            document = _json_document(memoryview(data)[start:end])
        yield document
        start = end if JSON_START.match(data, end) else content_start(data, end)


def _json_document(text: memoryview) -> Any:
    outer = msgspec.json.decode(text, type=dict[str, Raw] | list[Raw])
    if isinstance(outer, list):
        return outer
    items = outer.get("items")
    if items is not None and memoryview(items)[0] != ord("["):
        items = None
    if len(text) - len(items or b"") > MOST_DOCUMENT_BYTES:
        raise InputError(TOO_LARGE)
    if items is None:
        return without_nulls(msgspec.json.decode(text))
    rest = {key: msgspec.json.decode(value) for key, value in outer.items() if key != "items"}
    return {**without_nulls(rest), "items": msgspec.json.decode(items, type=list[Raw])}
