"""YAML, built from libyaml's events in one pass.

`yaml.load` would take sixty times a dump's size, overflow the stack on deep nesting, expand
aliases without bound, let a repeated key replace the first in silence, and read some values
otherwise than kubectl.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent

from gpuslice.core.model.errors import InputError
from gpuslice.files.parsers.yaml_scalars import as_key, plain, tagged
from gpuslice.files.trees import (
    LEAST_STRAY_VALUES,
    LISTS,
    MOST_DEPTH,
    MOST_DOCUMENT_BYTES,
    MOST_VALUES,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY,
    RepeatedKey,
    is_object,
    line_at,
)

MOST_ALIASED_VALUES = 5_000_000
_LARGE_BYTES = 256 << 10
_MOST_BYTES_READ_AGAIN = 4 << 20

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ESCAPE = re.compile(rb"(\\\\)|\\(')")
_MERGE = "<<"


def yaml_documents(
    data: bytes, start: int, end: int | None = None, last_key_wins: bool = False
) -> list[Any]:
    # kubectl cuts a file at its separators before parsing, so a comment may touch one.
    text, above = data[start:end].replace(b"\n---#", b"\n--- #"), line_at(data, start) - 1
    if len(text) > MOST_DOCUMENT_BYTES and b"items:" not in text:
        raise InputError(TOO_LARGE)
    tries = _MOST_BYTES_READ_AGAIN // (len(text) + 1) + 1
    while True:
        try:
            return _Builder(text, above, last_key_wins).documents()
        except yaml.MarkedYAMLError as error:
            mark, tries = error.problem_mark, tries - 1
            if tries and (mended := _as_yaml(text, error)) != text:
                text = mended
                continue
            place = f"line {above + mark.line + 1}, column {mark.column + 1}: " if mark else ""
            raise InputError(f"{place}not valid YAML or JSON: {error.problem}") from error
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from error


def _as_yaml(text: bytes, error: yaml.MarkedYAMLError) -> bytes:
    r"""kubectl takes "it\'s" and [echo, Done:], which libyaml does not."""
    begin, mark, problem = error.context_mark, error.problem_mark, str(error.problem)
    if not (begin and mark) or not ("unknown escape" in problem or "unexpected ':'" in problem):
        return text
    lines = text.splitlines(keepends=True)
    line = b"".join(lines[mark.line : mark.line + 1])
    if "escape" in problem:
        line = _ESCAPE.sub(rb"\1\2", line)
    elif begin.line == mark.line:
        said, first, last = line.decode(errors="surrogateescape"), begin.column, mark.column + 1
        if said[last - 1 : last + 1] in (":,", ":]", ":}"):
            word = said[first:last].replace("'", "''")
            line = f"{said[:first]}'{word}'{said[last:]}".encode(errors="surrogateescape")
    return b"".join((*lines[: mark.line], line, *lines[mark.line + 1 :]))


class _Builder:
    def __init__(self, text: bytes, lines_above: int, last_key_wins: bool) -> None:
        self._last_key_wins = last_key_wins
        self._loader: Any = _Loader(text)
        self._next = self._loader.get_event
        self._lines_above = lines_above
        self._is_large = len(text) > _LARGE_BYTES
        self._anchors: dict[str, tuple[Any, int]] = {}  # with the number of values in each
        self._values = self._aliased = self._packed_characters = 0
        self._most_values = MOST_VALUES  # raised by the values of each object as it ends
        self._in_cluster_file = False

    def documents(self) -> list[Any]:
        found = []
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent) and (value := self._item(event, 0)) is not None:
                found.append(value)
        return found

    def _item(self, event: Any, depth: int) -> Any:
        """A document, or an item of a List."""
        before, most = self._values, self._most_values
        value = self._value(event, depth, are_items=depth == 0)
        if is_object(value):
            self._most_values = most + self._values - before
        else:
            self._values = max(self._values, before + LEAST_STRAY_VALUES)
        return value

    def _value(self, event: Any, depth: int, are_items: bool = False) -> Any:
        before, kind = self._values, type(event)
        if before >= self._most_values:
            raise InputError(TOO_MANY)
        self._values = before + 1
        if kind is ScalarEvent:
            value = event.value
            if event.tag:
                value = self._tagged(event)
            elif not event.style:
                value = plain(value)
            if event.anchor:
                self._anchors[event.anchor] = value, 1
            return value
        if kind is AliasEvent:
            return self._alias(event)
        if depth >= MOST_DEPTH:
            raise InputError(TOO_DEEP)
        if event.start_mark.index - self._packed_characters > MOST_DOCUMENT_BYTES:
            raise InputError(TOO_LARGE)
        aliased = self._aliased
        if kind is MappingStartEvent:
            value = self._mapping(depth + 1)
        else:
            value = self._sequence(depth + 1, are_items)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before + self._aliased - aliased
        return value

    def _sequence(self, depth: int, are_items: bool) -> list[Any]:
        build: Callable[[Any, int], Any] = self._value
        if are_items:
            packs = depth == 1 or (self._is_large and not self._in_cluster_file)
            build = self._packed if packs else self._item
        values = []
        while type(event := self._next()) is not SequenceEndEvent:
            if (value := build(event, depth)) is not None:
                values.append(value)
        return values

    def _mapping(self, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        written = set[str]()  # a merged key may be overridden
        while type(event := self._next()) is not MappingEndEvent:
            key = self._value(event, depth)
            if type(key) is not str:
                key = self._key(key, event)
            elif key == _MERGE and not getattr(event, "style", None):
                self._merge(fields, written, self._next(), depth)
                continue
            if key in written and not self._last_key_wins:
                raise RepeatedKey(key, self._line_of(event), is_outermost=depth == 1)
            written.add(key)
            if depth == 1:
                self._in_cluster_file = key == "nodes"
            event = self._next()
            value = self._value(event, depth, depth == 1 and key in LISTS)
            if value is None and (":" in key or "=" in key):
                fields[key] = ""  # `{a:1}` lacks a space, and must not pass for an empty map
            elif value is None:
                fields.pop(key, None)
            elif type(value) is not str and type(event) is ScalarEvent and self._names(key, event):
                fields[key] = event.value
                if event.anchor:
                    self._anchors[event.anchor] = event.value, 1
            else:
                fields[key] = value
        return fields

    def _names(self, key: str, event: Any) -> bool:
        """Whether a value that looks like a number or a truth value is a name, like `n` or `08`."""
        if self._in_cluster_file:
            return key in ("name", "model")
        return event.value in ("y", "n") and key.lower().endswith(("name", "namespace"))

    def _key(self, value: Any, event: Any) -> str:
        if not isinstance(value, int | float):
            raise InputError(
                f"line {self._line_of(event)}: a key is empty, a list or a map. If this is a "
                "template, fill it in first, as `helm template` does"
            )
        return as_key(value)

    def _merge(self, fields: dict[str, Any], written: set[str], event: Any, depth: int) -> None:
        """For kubectl, what is merged replaces the keys above it. Our own files follow YAML."""
        value = self._value(event, depth)
        kept = written if self._in_cluster_file else ()
        for merged in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(merged, dict):
                raise InputError(f"line {self._line_of(event)}: {_MERGE} takes maps only")
            fields |= {key: each for key, each in merged.items() if key not in kept}

    def _packed(self, event: Any, depth: int) -> msgspec.Raw | None:
        """An item of a large List is kept as JSON text."""
        item = self._item(event, depth)
        self._packed_characters += self._loader.peek_event().start_mark.index
        self._packed_characters -= event.start_mark.index
        return None if item is None else msgspec.Raw(msgspec.json.encode(item))

    def _tagged(self, event: Any) -> Any:
        try:
            return tagged(event.value, event.tag)
        except ValueError as error:
            tag = event.tag.rpartition(":")[2]
            line = self._line_of(event)
            raise InputError(f"line {line}: the value does not suit its tag, !!{tag}") from error

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            line = self._line_of(event)
            raise InputError(f"line {line}: *{event.anchor} has no anchor that ends before it")
        value, size = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MOST_ALIASED_VALUES:
            raise InputError(f"aliases expand to over {MOST_ALIASED_VALUES} values")
        return value

    def _line_of(self, event: Any) -> int:
        return int(self._lines_above + event.start_mark.line + 1)
