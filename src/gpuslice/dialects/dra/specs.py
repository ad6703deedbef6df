"""Reads a claim's spec and classes into requests. What we cannot honour is refused by name."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS
from gpuslice.dialects.dra import cel
from gpuslice.dialects.dra.devices import COMPUTE, MEMORY
from gpuslice.dialects.dra.selectors import Expressions, can_agree, only_profile, wants_mig
from gpuslice.dialects.fields import hint, number
from gpuslice.kube.annotations import Asked
from gpuslice.kube.claims import (
    ASKED_CAPACITY,
    DRIVER,
    NVIDIA_DRIVER,
    ClaimSpec,
    Constraint,
    DeviceClass,
    DeviceRequest,
)
from gpuslice.kube.objects import Metadata

NVIDIA_MIG_CLASS = "mig.nvidia.com"
NVIDIA_CLASSES = (NVIDIA_DRIVER, NVIDIA_MIG_CLASS)

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MOST_DEVICES = 32  # the results that an allocation may have
_OUR_NAME = rf"""["']{re.escape(DRIVER)}["']"""
_OUR_DRIVER = re.compile(rf"device\.driver\s*==\s*{_OUR_NAME}|{_OUR_NAME}\s*==\s*device\.driver")


class Class(Struct, frozen=True):
    """A DeviceClass that we serve."""

    selectors: tuple[str, ...] = ()
    has_config: bool = False


class Wanted(Struct, frozen=True):
    """A request before any container is known to use it."""

    asked: Asked
    selectors: Expressions


class Reading(Struct, frozen=True):
    requests: dict[str, Wanted]
    alike: list[tuple[str, list[str]]]  # attributes, each with the requests that must agree in it


def served_class(name: str, found: DeviceClass | None, serves_nvidia: bool) -> Class | None:
    """None unless it is ours. Those that are ours by name need no object."""
    selectors = tuple(each.cel.expression for each in found.spec.selectors) if found else ()
    is_named = name == DRIVER or (serves_nvidia and name in NVIDIA_CLASSES)
    if not (is_named or any(map(_OUR_DRIVER.search, selectors))):
        return None
    if found is None and name == NVIDIA_MIG_CLASS:
        return Class((f"device.attributes['{NVIDIA_DRIVER}'].type == 'mig'",))
    telling = tuple(each for each in selectors if not _OUR_DRIVER.fullmatch(each.strip()))
    return Class(telling, bool(found and found.spec.config))


def class_names(spec: ClaimSpec) -> list[str]:
    return [
        each.device_class_name
        for request in spec.devices.requests
        for each in (request.exactly, *request.first_available)
        if each is not None
    ]


def asks_capacity(spec: ClaimSpec) -> bool:
    return any(
        each is not None and each.capacity is not None and each.capacity.requests
        for request in spec.devices.requests
        for each in (request.exactly, *request.first_available)
    )


def check_capacity_kept(spec: ClaimSpec, *sent: Metadata) -> None:
    """Refuses a share that the API server has silently made a request for a whole card."""
    if not asks_capacity(spec) and any(map(_was_sent_with_capacity, sent)):
        raise InputError(
            "it asked for a capacity, which the API server dropped because the feature gate "
            "DRAConsumableCapacity is off; ask for the share with the limit gpuslice.io/memory, "
            "or turn the gate on and create it again"
        )


def read_spec(spec: ClaimSpec, classes: Mapping[str, Class]) -> Reading:
    """`classes` has those of the spec's that are ours. Raises InputError."""
    if others := [name for name in class_names(spec) if name not in classes]:
        raise InputError(
            f"it mixes cards with the class {others[0]}; put that in a claim of its own"
        )
    if spec.devices.config:
        raise InputError("it has an opaque config, which gpuslice cannot honour; remove config")
    requests: dict[str, Wanted] = {}
    for request in spec.devices.requests:
        try:
            if request.name in requests:
                raise InputError("two requests have that name")
            requests[request.name] = _wanted(request, classes)
        except InputError as error:
            raise InputError(f"request {request.name}: {error}") from error
    if (count := sum(each.asked.cards for each in requests.values())) > _MOST_DEVICES:
        raise InputError(f"it asks for {count} devices; the most in one claim is {_MOST_DEVICES}")
    alike = (_alike(each, requests) for each in spec.devices.constraints)
    return Reading(requests, [each for each in alike if each is not None])


def _wanted(request: DeviceRequest, classes: Mapping[str, Class]) -> Wanted:
    if (exact := request.exactly) is None or request.first_available:
        raise InputError("gpuslice cannot honour firstAvailable; use exactly")
    if exact.admin_access:
        raise InputError("gpuslice gives no adminAccess; remove it")
    if exact.allocation_mode != "ExactCount":
        raise InputError(
            f"gpuslice cannot honour allocationMode {exact.allocation_mode[:40]}; give a count"
        )
    if not 0 < exact.count <= MOST_CARDS:
        raise InputError(f"count is {exact.count}; it must be from 1 to {MOST_CARDS}")
    name = exact.device_class_name
    if classes[name].has_config:
        raise InputError(f"its class {name} has an opaque config, which gpuslice cannot honour")
    texts = (*classes[name].selectors, *(each.cel.expression for each in exact.selectors))
    selectors = tuple(_selector(text, name) for text in texts)
    memory, compute = _capacity(exact.capacity.requests if exact.capacity else {})
    mig = bool(selectors) and wants_mig(selectors)
    if compute and memory is None and not mig:
        raise InputError(f"the capacity {COMPUTE} needs {MEMORY} beside it")
    asked = Asked(
        claim="",
        request=request.name,
        containers=(),
        cards=exact.count,
        memory_mib=memory,
        compute=compute,
        mig=mig,
        # A request for a profile has no size of its own.
        profile=only_profile(selectors) if mig and not (memory or compute) else None,
    )
    return Wanted(asked, selectors)


def _selector(expression: str, class_name: str) -> tuple[str, str]:
    try:
        cel.check(expression)
    except InputError as error:
        shown = " ".join(expression.split())[:80]
        raise InputError(f"the selector `{shown}` cannot be used: {error}") from error
    is_for_nvidia = class_name in NVIDIA_CLASSES and not _OUR_DRIVER.search(expression)
    return NVIDIA_DRIVER if is_for_nvidia else DRIVER, expression


def _capacity(requests: Mapping[str, units.Quantity]) -> tuple[int | None, int]:
    amounts: dict[str, units.Quantity] = {}
    for key, value in requests.items():
        domain, _, name = key.rpartition("/")
        if domain not in ("", DRIVER, NVIDIA_DRIVER) or name not in (MEMORY, COMPUTE):
            known = hint(key, (MEMORY, COMPUTE))
            raise InputError(f"{key} is not a capacity that gpuslice knows{known}")
        if name in amounts:
            raise InputError(f"the capacity {name} is given twice")
        amounts[name] = value
    memory = number(amounts, MEMORY, 1, parse=units.requested_mib)
    return memory, number(amounts, COMPUTE, 0, 100) or 0


def _alike(constraint: Constraint, requests: Mapping[str, Wanted]) -> tuple[str, list[str]] | None:
    """None for a constraint that always holds."""
    names = constraint.requests or list(requests)
    if unknown := [name for name in names if name not in requests]:
        raise InputError(f"a constraint names the request {unknown[0]}, which it does not have")
    kinds = {requests[name].asked.mig for name in names}
    if attribute := constraint.distinct_attribute:
        is_uuid = attribute in (f"{DRIVER}/uuid", f"{NVIDIA_DRIVER}/uuid")
        if is_uuid and len(names) == 1:  # one request never gets a device twice
            return None
        raise InputError(f"gpuslice cannot honour distinctAttribute {attribute}; remove it")
    attribute = constraint.match_attribute
    if not all(can_agree(attribute, mig) for mig in kinds):
        raise InputError(f"gpuslice cannot honour matchAttribute {attribute}; remove it")
    return attribute, names


def _was_sent_with_capacity(metadata: Metadata) -> bool:
    if ASKED_CAPACITY in metadata.annotations:
        return True
    applied = metadata.annotations.get(_LAST_APPLIED, "")
    if '"capacity"' not in applied:
        return False
    try:
        spec: Any = msgspec.json.decode(applied)["spec"]
        requests = spec.get("spec", spec)["devices"]["requests"]
        # Before v1beta2 there was no `exactly`.
        return any(
            (each.get("exactly", each).get("capacity") or {}).get("requests") for each in requests
        )
    except (msgspec.DecodeError, RecursionError, LookupError, TypeError, AttributeError):
        return True  # in doubt, it must not become a whole card
