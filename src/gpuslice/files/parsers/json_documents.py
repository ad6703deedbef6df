"""JSON, with the items of a List left as text until someone asks for their fields.

msgspec cannot see a repeated key, so jiter reads each part too, and what it builds is dropped.
"""

import re
from collections.abc import Callable
from typing import Any

import jiter
import msgspec
from msgspec import Raw

from gpuslice.core.model.errors import InputError
from gpuslice.files.pasted import JSON_START, content_start, starts_yaml
from gpuslice.files.trees import (
    LEAST_STRAY_VALUES,
    LISTS,
    MOST_DOCUMENT_BYTES,
    MOST_VALUES,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY,
    RepeatedKey,
    is_object,
    line_at,
    without_nulls,
)

_BLANK = re.compile(rb"\s*\Z")
_AT_BYTE = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")
_REPEATED = re.compile(r'Detected duplicate key "(.*)" at line (\d+) column \d+', re.S)
# Objects with no spaces have some 25 bytes to a value. Splitting a List takes 56 for each item.
_LEAST_BYTES_TO_A_VALUE = 10
_PROBE_BYTES = 4096


def json_documents(data: bytes, start: int) -> tuple[list[Any], int]:
    """The documents, and where YAML follows them. Two commands' output may be in one file."""
    if data.count(b",") > max(MOST_VALUES, len(data) // _LEAST_BYTES_TO_A_VALUE):
        raise InputError(TOO_MANY)
    reader = _Reader(data)
    documents: list[Any] = []
    while not _BLANK.match(data, start):
        if not JSON_START.match(data, start) and starts_yaml(data, start):
            return documents, start
        end = len(data)
        try:
            documents.append(reader.document(start, end))
        except msgspec.DecodeError as error:
            cause = "it is cut off" if "truncated" in str(error) else str(error)
            if found := _AT_BYTE.fullmatch(cause):
                cause, end = found[1], start + int(found[2]) - 1
            if cause != "trailing characters":
                message = f"line {line_at(data, end)}: not valid JSON: {cause}"
                raise msgspec.DecodeError(message) from error
            documents.append(reader.document(start, end))
        start = end if JSON_START.match(data, end) else content_start(data, end)
    return documents, len(data)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._stray_values = 0

    def document(self, start: int, end: int) -> Any:
        data = self._data
        outer = msgspec.json.decode(memoryview(data)[start:end], type=dict[str, Raw] | list[Raw])
        if isinstance(outer, list):
            self._count_stray(1)
            return self._items(outer, start)
        key = next((each for each in LISTS if each in outer), "items")
        listed = outer.get(key)
        if listed is not None and memoryview(listed)[0] != ord("["):
            listed = None
        stays_text = listed is not None and key == "items"
        if end - start - (len(listed or b"") if stays_text else 0) > MOST_DOCUMENT_BYTES:
            raise InputError(TOO_LARGE)
        if listed is None:
            text = data[start:end]
            self._check(text, lambda line: line_at(data, start) + line)
            return without_nulls(msgspec.json.decode(text))
        cut = self._position(listed, start)
        resumed = cut + len(listed)

        def line_in_file(line: int) -> int:
            line += line_at(data, start)
            return line + (data.count(b"\n", cut, resumed) if line > line_at(data, cut) else 0)

        rest = data[start:cut] + b"[]" + data[resumed:end]
        self._check(rest, line_in_file)
        items = self._items(msgspec.json.decode(listed, type=list[Raw]), cut)
        value = items if stays_text else without_nulls(msgspec.json.decode(listed))
        return {**without_nulls(msgspec.json.decode(rest)), key: value}

    def _items(self, items: list[Raw], start: int) -> list[Raw]:
        def line_in_file(line: int) -> int:
            return line_at(self._data, self._position(item, start)) + line

        for item in items:
            if len(item) > MOST_DOCUMENT_BYTES:
                raise InputError(TOO_LARGE)
            self._check(bytes(item), line_in_file)
        return items

    def _check(self, text: bytes, line_in_file: Callable[[int], int]) -> None:
        """`line_in_file` takes a line of the text, counted from 0."""
        if len(text) > MOST_VALUES and text.count(b",") > MOST_VALUES:
            raise InputError(TOO_MANY)
        try:
            value = jiter.from_json(text, catch_duplicate_keys=True)
        except ValueError as error:
            if found := _REPEATED.fullmatch(str(error)):
                raise RepeatedKey(found[1], line_in_file(int(found[2]) - 1)) from error
            if "recursion" in str(error):
                raise InputError(TOO_DEEP) from error
            cause = str(error).partition(" at line")[0]
            raise InputError(f"from line {line_in_file(0)}: not valid JSON: {cause}") from error
        if not is_object(value):
            self._count_stray(text.count(b","))

    def _count_stray(self, values: int) -> None:
        self._stray_values += max(values, LEAST_STRAY_VALUES)
        if self._stray_values > MOST_VALUES:
            raise InputError(TOO_MANY)

    def _position(self, part: Raw, start: int) -> int:
        """Where its text first is. A search for all of a large part would be slow."""
        whole = memoryview(part)
        at = self._data.index(whole[:_PROBE_BYTES], start)
        return at if self._data.startswith(whole, at) else self._data.index(whole, at)
