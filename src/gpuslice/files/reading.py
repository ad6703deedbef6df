"""Text and documents from files people hand us. Every failure names the file and the cause."""

import codecs
import json
import sys
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from gpuslice.core.errors import InputError

T = TypeVar("T")

_MOST_DEPTH = 100
_MOST_ALIASED_VALUES = 5_000_000
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_text(path: Path) -> str:
    """The file's text; `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8 or UTF-16 text") from error
    if not text.strip():
        raise InputError(f"{path}: the file is empty")
    return text


def parse_documents(text: str, source: str) -> list[Any]:
    """The documents of a YAML stream or JSON file, less empty documents and null fields."""
    try:
        return [_without_nulls(each) for each in _parse(text, source) if each is not None]
    except RecursionError as error:
        raise InputError(f"{source}: nested too deeply") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{source}: {place}not valid YAML or JSON: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{source}: not valid YAML or JSON: {cause}") from error


def convert(document: Any, shape: type[T], source: str) -> T:
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {str(error).replace('`$.', '`')}") from error


def _parse(text: str, source: str) -> list[Any]:
    if text.lstrip().startswith(("{", "[")):
        try:
            return [json.loads(text)]
        except json.JSONDecodeError:
            pass  # YAML may start with a bracket too, and its errors give the place
    _check_size(text, source)
    try:
        return list(yaml.load_all(text, _Loader))
    except (LookupError, AttributeError, TypeError) as error:  # PyYAML's answer to `!!bool x`
        raise ValueError("a value does not suit its !! tag") from error


def _check_size(text: str, source: str) -> None:
    """libyaml overflows the stack on deep nesting, and aliases can expand without bound."""
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    values = aliased = 0
    for event in yaml.parse(text, _Loader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            aliased += anchor_sizes.get(event.anchor, 0)
            values += anchor_sizes.get(event.anchor, 0)
        if len(open_collections) > _MOST_DEPTH:
            raise InputError(f"{source}: nested more than {_MOST_DEPTH} levels deep")
        if aliased > _MOST_ALIASED_VALUES:
            raise InputError(f"{source}: aliases expand to over {_MOST_ALIASED_VALUES} values")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _without_nulls(key): _without_nulls(item)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, str) and not value.isascii():
        value.encode()  # JSON can spell half a character, which would fail wherever it is printed
    return value
