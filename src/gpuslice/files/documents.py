"""The documents of a YAML or JSON file, and typed objects from them.

An item of a List may still be JSON text (`Raw`), of which `convert` reads only the fields wanted.
"""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gpuslice.core.model.errors import InputError
from gpuslice.files.parsers import helm
from gpuslice.files.parsers.json_documents import json_documents
from gpuslice.files.parsers.yaml_documents import yaml_documents
from gpuslice.files.pasted import JSON_START, content_start
from gpuslice.files.trees import TOO_DEEP, RepeatedKey, without_nulls

T = TypeVar("T")

_MOST_FLOW_YAML_BYTES = 1 << 20
_NOT_TEXT = re.compile(r"Expected `str( \| null)?`, got `(bool|int|float)`")


def parse_documents(data: bytes, source: str) -> list[Any]:
    """Less empty documents, nulls, and what Helm prints around a chart's manifests."""
    try:
        return [each for document in _documents(data) for each in _unwrapped(document)]
    except RecursionError as error:
        raise InputError(f"{source}: {TOO_DEEP}") from error
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def parse_settings(data: bytes, source: str) -> list[Any]:
    """Another program's own file, in which the last of a repeated key counts, as it does there."""
    try:
        return parse_documents(data, source)
    except InputError as error:
        if not isinstance(error.__cause__, RepeatedKey):
            raise
    try:
        return yaml_documents(data, content_start(data), last_key_wins=True)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def _documents(data: bytes) -> list[Any]:
    start = content_start(data)
    if (parts := helm.manifest_parts(data, start)) is not None:
        return [each for part in parts for each in yaml_documents(data, *part)]
    if not JSON_START.match(data, start):
        return yaml_documents(data, start)
    try:
        documents, end = json_documents(data, start)
    except msgspec.DecodeError as error:
        return _as_flow_yaml(data, start, error)
    return documents + yaml_documents(data, end) if end < len(data) else documents


def _unwrapped(document: Any) -> list[Any]:
    if (texts := helm.release_manifests(document)) is None:
        return [document]
    try:
        return [each for text in texts for each in yaml_documents(text.encode(), 0)]
    except InputError as error:
        raise InputError(f"in a manifest of the release, {error}") from error


def convert(document: Any, shape: type[T], source: str) -> T:
    if isinstance(document, Raw):
        try:
            return msgspec.json.decode(document, type=shape)
        except (msgspec.MsgspecError, RecursionError):
            document = fields_of(document, source)  # it may only have a null field
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        said = str(error).replace("`$.", "`")
        raise InputError(f"{source}: {with_advice(said)}") from error


def with_advice(said: str) -> str:
    """What msgspec said of a value of the wrong type."""
    return f"{said}; put it in quotes" if _NOT_TEXT.match(said) else said


def fields_of(document: Any, source: str) -> Any:
    if not isinstance(document, Raw):
        return document
    try:
        return without_nulls(msgspec.json.decode(document))
    except (InputError, msgspec.MsgspecError) as error:
        raise InputError(f"{source}: {error}") from error
    except RecursionError as error:
        raise InputError(f"{source}: {TOO_DEEP}") from error


def _as_flow_yaml(data: bytes, start: int, json_error: Exception) -> list[Any]:
    """YAML may start like JSON. If it is neither, JSON is what was meant."""
    if len(data) <= _MOST_FLOW_YAML_BYTES:
        try:
            return yaml_documents(data, start)
        except RepeatedKey:
            raise
        except InputError:
            pass
    raise InputError(str(json_error)) from json_error
