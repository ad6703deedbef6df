"""Claims, templates, classes and slices in files, in each version that has had today's model."""

from collections.abc import Collection
from typing import Any

from gpuslice.core.model.errors import InputError
from gpuslice.dialects.fields import hint
from gpuslice.files.documents import convert, fields_of
from gpuslice.kube.claims import (
    API_VERSION,
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
    ResourceSlice,
)

DraObject = ResourceClaim | ResourceClaimTemplate | DeviceClass | ResourceSlice

GROUP = API_VERSION.partition("/")[0]
SHAPES: dict[str, type[DraObject]] = {
    f"{GROUP}/{shape.__name__}": shape
    for shape in (ResourceClaim, ResourceClaimTemplate, DeviceClass, ResourceSlice)
}

_VERSIONS = ("v1", "v1beta2", "v1beta1")
_EXACT = (
    *("deviceClassName", "selectors", "allocationMode", "count"),
    *("adminAccess", "tolerations", "capacity"),
)


def dra_object(kind: str, version: str, body: Any, place: str, is_written: bool) -> DraObject:
    """`is_written` is for a manifest, whose fields no API server has checked."""
    shape = SHAPES[kind]
    if version not in _VERSIONS:
        raise InputError(
            f"{place}: a {shape.__name__} of {GROUP}/{version} cannot be read; use {API_VERSION}"
        )
    if version == "v1beta1" or is_written:
        body = fields_of(body, place)
        if shape is ResourceSlice:
            body = _changed(body, ("spec", "devices"), _without_basic)
        elif shape is not DeviceClass:
            path = ("spec",) * (1 + (shape is ResourceClaimTemplate)) + ("devices", "requests")
            body = _changed(body, path, _with_exactly) if version == "v1beta1" else body
            if is_written:
                _check(body, path, place)
    found: DraObject = convert(body, shape, place)
    if not found.metadata.name:
        raise InputError(f"{place}: metadata.name is missing")
    return found


def _changed(value: Any, path: tuple[str, ...], change: Any) -> Any:
    """A copy with each item of the list at `path` changed. Wrong types are left to `convert`."""
    if not path and isinstance(value, list):
        return [change(each) if isinstance(each, dict) else each for each in value]
    if path and isinstance(value, dict) and path[0] in value:
        return value | {path[0]: _changed(value[path[0]], path[1:], change)}
    return value


def _without_basic(device: dict[str, Any]) -> dict[str, Any]:
    return device | device["basic"] if isinstance(device.get("basic"), dict) else device


def _with_exactly(request: dict[str, Any]) -> dict[str, Any]:
    exactly = {key: value for key, value in request.items() if key in _EXACT}
    rest = {key: value for key, value in request.items() if key not in _EXACT}
    return rest | {"exactly": exactly} if exactly else rest


def _check(body: Any, path: tuple[str, ...], place: str) -> None:
    """A capacity in the wrong place would otherwise be planned as a whole card."""
    for depth, key in enumerate(path):
        if key == "requests":
            _only(body, ("requests", "constraints", "config"), f"{place}: {'.'.join(path[:depth])}")
        body = body.get(key) if isinstance(body, dict) else None
    if not body:
        raise InputError(f"{place}: {'.'.join(path)} is missing")
    for at, request in enumerate(body if isinstance(body, list) else ()):
        where = f"{place}: {'.'.join(path)}[{at}]"
        if isinstance(request, dict):
            if misplaced := [key for key in _EXACT if key in request]:
                raise InputError(f"{where} has {misplaced[0]}; move it under `exactly`")
            _only(request, ("name", "exactly", "firstAvailable"), where)
            if isinstance(exactly := request.get("exactly"), dict):
                _only(exactly, _EXACT, f"{where}.exactly")
                _only(exactly.get("capacity"), ("requests",), f"{where}.exactly.capacity")


def _only(fields: Any, known: Collection[str], where: str) -> None:
    for key in fields if isinstance(fields, dict) else ():
        if key not in known:
            raise InputError(f"{where} has no field {key}{hint(str(key), list(known))}")
