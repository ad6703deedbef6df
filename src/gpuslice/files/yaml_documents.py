"""YAML, built from libyaml's events in one pass.

`yaml.load` would take sixty times a dump's size, overflow the stack on deep nesting, expand
aliases without bound, and let a second document with no `---` replace the first in silence.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import yaml

from gpuslice.core.model.errors import InputError
from gpuslice.files.trees import MOST_DEPTH, MOST_DOCUMENT_BYTES, TOO_DEEP, TOO_LARGE, line_at

MOST_ALIASED_VALUES = 5_000_000
_LARGE_BYTES = 256 << 10

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ONCE_IN_A_DOCUMENT = ("items", "metadata", "nodes")
_PLAIN_TAGS = (None, "!", "tag:yaml.org,2002:map", "tag:yaml.org,2002:seq")
_ENDS = (yaml.SequenceEndEvent, yaml.MappingEndEvent, yaml.StreamEndEvent)
_MERGE = object()


def yaml_documents(data: bytes, start: int) -> list[Any]:
    if len(data) > MOST_DOCUMENT_BYTES and b"items:" not in data:
        raise InputError(TOO_LARGE)
    builder = _Builder(data, start)
    try:
        return builder.documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {builder.line_of(mark)}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{place}not valid YAML or JSON: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from error
    except (LookupError, AttributeError, TypeError) as error:  # PyYAML's answer to `!!bool x`
        raise InputError("not valid YAML: a value does not suit its !! tag or its place") from error


class _Builder:
    def __init__(self, data: bytes, start: int) -> None:
        self._loader: Any = _Loader(data[start:])
        self._lines_above = line_at(data, start) - 1
        self._is_large = len(data) > _LARGE_BYTES
        self._anchors: dict[str, tuple[Any, int]] = {}  # with the number of values in each
        self._values = self._aliased = self._packed_characters = 0

    def line_of(self, mark: Any) -> int:
        return int(self._lines_above + mark.line + 1)

    def documents(self) -> list[Any]:
        roots = (e for e in self._children() if isinstance(e, yaml.NodeEvent))
        return [value for each in roots if (value := self._value(each, 0)) is not None]

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := self._loader.get_event(), _ENDS):
            yield event

    def _value(self, event: Any, depth: int, pack: bool = False) -> Any:
        before, self._values = self._values, self._values + 1
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event.value, event.tag, event.implicit)
        elif isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        elif depth >= MOST_DEPTH:
            raise InputError(TOO_DEEP)
        elif event.start_mark.index - self._packed_characters > MOST_DOCUMENT_BYTES:
            raise InputError(TOO_LARGE)
        elif event.tag not in _PLAIN_TAGS:
            raise InputError(f"line {self.line_of(event.start_mark)}: {event.tag} is not known")
        elif isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(depth + 1)
        else:
            build = self._packed if pack else self._value
            value = [build(each, depth + 1) for each in self._children()]
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _mapping(self, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        for event in self._children():
            key = self._value(event, depth)
            if depth == 1 and key in own and key in _ONCE_IN_A_DOCUMENT:
                line = self.line_of(event.start_mark)
                raise InputError(f"line {line}: `{key}` is there twice; put --- between documents")
            pack = self._is_large and depth == 1 and key == "items"
            value = self._value(self._loader.get_event(), depth, pack)
            if key is not _MERGE:
                own[key] = value
                continue
            for merged in value if isinstance(value, list) else [value]:
                own = merged | own
        return {key: value for key, value in own.items() if value is not None}

    def _packed(self, event: Any, depth: int) -> msgspec.Raw:
        """An item of a large List is kept as JSON text."""
        item = self._value(event, depth)
        self._packed_characters += self._loader.peek_event().start_mark.index
        self._packed_characters -= event.start_mark.index
        try:
            return msgspec.Raw(msgspec.json.encode(item))
        except (TypeError, ValueError) as error:
            line = self.line_of(event.start_mark)
            raise InputError(f"line {line}: not a Kubernetes object") from error

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            line = self.line_of(event.start_mark)
            raise InputError(f"line {line}: *{event.anchor} has no anchor that ends before it")
        value, size = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._aliased > MOST_ALIASED_VALUES:
            raise InputError(f"aliases expand to over {MOST_ALIASED_VALUES} values")
        return value


_SCALARS: Any = yaml.SafeLoader("")


@lru_cache(maxsize=4096)
def _scalar(text: str, tag: str | None, implicit: tuple[bool, bool]) -> Any:
    if tag in (None, "!"):
        tag = _SCALARS.resolve(yaml.ScalarNode, text, implicit)
    if tag == "tag:yaml.org,2002:merge":
        return _MERGE
    construct = _SCALARS.yaml_constructors.get(tag, yaml.SafeLoader.construct_undefined)
    return construct(_SCALARS, yaml.ScalarNode(str(tag), text))
