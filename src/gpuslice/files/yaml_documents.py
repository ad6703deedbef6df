"""YAML, within limits that keep a bad file from costing much."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml
from msgspec import Raw

from gpuslice.core.model.errors import InputError
from gpuslice.files.trees import (
    MOST_DEPTH,
    MOST_DOCUMENT_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    line_at,
    without_nulls,
)

MOST_ALIASED_VALUES = 5_000_000
_PIECE_BYTES = 256 << 10

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_LIST_ITEMS = re.compile(rb"^items:\r?\n(?=- )", re.M)
_AFTER_ITEMS = re.compile(rb"\n(?=[^-\s#]|---)")
_ANCHOR = re.compile(rb"[:-] &[\w-]+\s")
_ONCE_IN_A_DOCUMENT = ("items", "metadata", "nodes")


def yaml_documents(data: bytes, start: int) -> list[Any]:
    lines_above = line_at(data, start) - 1
    lists: dict[int, list[Raw]] = {}
    outline = []
    if len(data) > _PIECE_BYTES and not _ANCHOR.search(data):
        while found := _LIST_ITEMS.search(data, start):
            after = _AFTER_ITEMS.search(data, found.end())
            end = after.end() if after else len(data)
            # A number stands in for the items, and empty lines keep the line numbers true.
            outline += [data[start : found.start()], b"items: %d" % len(lists)]
            outline.append(b"\n" * data.count(b"\n", found.start(), end))
            lists[len(lists)] = list(_yaml_items(data, found.end(), end))
            start = end
    documents = _load_yaml(b"".join([*outline, data[start:]]), lines_above)
    for document in documents:
        if isinstance(document, dict) and isinstance(number := document.get("items"), int):
            document["items"] = lists.get(number, number)
    return documents


def _yaml_items(data: bytes, start: int, end: int) -> Iterator[Raw]:
    lines_above = line_at(data, start) - 1
    while start < end:
        cut = data.find(b"\n- ", start + _PIECE_BYTES, end) + 1 or end
        piece = data[start:cut]
        for item in _load_yaml(piece, lines_above)[0]:
            try:
                yield Raw(msgspec.json.encode(item))
            except (TypeError, ValueError) as error:
                raise InputError(f"after line {lines_above}: not a Kubernetes object") from error
        lines_above += piece.count(b"\n")
        start = cut


def _load_yaml(text: bytes, lines_above: int) -> list[Any]:
    if len(text) - text.count(b"\n") > MOST_DOCUMENT_BYTES:
        raise InputError(f"{TOO_LARGE}, without YAML anchors")
    try:
        _check_yaml(text, lines_above)
        return [without_nulls(each) for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {lines_above + mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise InputError(f"{place}not valid YAML or JSON: {error.problem}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML or JSON: {str(error).splitlines()[0]}") from error
    except (LookupError, AttributeError, TypeError) as error:  # PyYAML's answer to `!!bool x`
        raise InputError("not valid YAML: a value does not suit its !! tag") from error


def _check_yaml(text: bytes, lines_above: int) -> None:
    """libyaml overflows the stack on deep nesting, aliases can expand without bound, and of two
    documents with no `---` between them, the second silently replaces the first."""
    open_collections: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    top_keys: set[str] | None = None
    values = aliased = top_children = 0
    for event in yaml.parse(text, _Loader):
        values += 1
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[anchor] = values - start
            continue
        if not open_collections:
            top_keys = set() if isinstance(event, yaml.MappingStartEvent) else None
            top_children = 0
        elif len(open_collections) == 1 and top_keys is not None:
            top_children += 1
            if top_children % 2 and isinstance(event, yaml.ScalarEvent):
                if event.value in top_keys and event.value in _ONCE_IN_A_DOCUMENT:
                    line = lines_above + (event.start_mark.line if event.start_mark else 0) + 1
                    raise InputError(
                        f"line {line}: `{event.value}` is there twice; put --- between documents"
                    )
                top_keys.add(event.value)
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            if len(open_collections) > MOST_DEPTH:
                raise InputError(TOO_DEEP)
        elif isinstance(event, yaml.AliasEvent):
            aliased += anchor_sizes.get(event.anchor, 0)
            values += anchor_sizes.get(event.anchor, 0)
            if aliased > MOST_ALIASED_VALUES:
                raise InputError(f"aliases expand to over {MOST_ALIASED_VALUES} values")
