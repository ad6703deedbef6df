"""The documents of a YAML or JSON file, and typed objects from them.

An item of a List may still be JSON text (`Raw`), of which `convert` reads only the fields wanted.
"""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from gpuslice.core.model.errors import InputError
from gpuslice.files.json_documents import json_documents
from gpuslice.files.pasted import JSON_START, content_start
from gpuslice.files.trees import TOO_DEEP, without_nulls
from gpuslice.files.yaml_documents import yaml_documents

T = TypeVar("T")

_MOST_FLOW_YAML_BYTES = 1 << 20


def parse_documents(data: bytes, source: str) -> list[Any]:
    """Less empty documents and null fields."""
    start = content_start(data)
    try:
        if JSON_START.match(data, start):
            try:
                return list(json_documents(data, start))
            except msgspec.DecodeError as error:
                return _as_flow_yaml(data, start, error)
        return yaml_documents(data, start)
    except RecursionError as error:
        raise InputError(f"{source}: {TOO_DEEP}") from error
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def convert(document: Any, shape: type[T], source: str) -> T:
    if isinstance(document, Raw):
        try:
            return msgspec.json.decode(document, type=shape)
        except (msgspec.MsgspecError, RecursionError):
            document = fields_of(document, source)  # it may only have a null field
    try:
        return msgspec.convert(document, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {str(error).replace('`$.', '`')}") from error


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
        except InputError:
            pass
    raise InputError(str(json_error)) from json_error
