"""Listing, making and destroying a card's MIG instances. All need root and an NVML session."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance, Profile
from gpuslice.core.model.units import MIB
from gpuslice.hardware.driver.nvml_calls import FAILURES, listed, optional
from gpuslice.hardware.mig_models import IDLE_INSTANCE_MIB

_NAME = re.compile(r"[0-9]g\.[0-9]+gb\S*")
_MOST = 64  # more than any card has of places or instances


@dataclass(frozen=True)
class Access:
    """What the driver's table of capabilities knows a MIG device by."""

    uuid: str
    instance_id: int
    compute_id: int


def read_mig(handle: Any) -> tuple[tuple[Profile, ...], tuple[Instance, ...]]:
    """A card's profiles and instances. One with a process or no compute instance is unusable."""
    profiles = _profiles(handle)
    devices = _devices(handle) if profiles else {}
    instances = []
    for place, _, instance_id in _instances(handle, profiles):
        own = devices.get(instance_id, [])
        uuids = tuple(pynvml.nvmlDeviceGetUUID(device) for device in own)
        instances.append(replace(place, devices=uuids, unusable=not own or any(map(_in_use, own))))
    return tuple(profiles.values()), tuple(sorted(instances, key=lambda each: each.start))


def exists(card: str, wanted: Instance) -> bool:
    with _failing_as(f"look for {_named(card, wanted)}"):
        handle = pynvml.nvmlDeviceGetHandleByUUID(card)
        return _find(handle, _profiles(handle), wanted) is not None


def ensure(card: str, wanted: Instance) -> list[Access]:
    """Makes whatever is missing of the instance, so that it can be repeated after a crash."""
    with _failing_as(f"make {_named(card, wanted)}"):
        handle = pynvml.nvmlDeviceGetHandleByUUID(card)
        profiles = _profiles(handle)
        instance = _find(handle, profiles, wanted) or _create(handle, profiles, wanted)
        instance_id = pynvml.nvmlGpuInstanceGetInfo(instance).id
        if instance_id not in _devices(handle):
            whole = max(_compute_profiles(instance), key=_breadth, default=None)
            if whole is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            pynvml.nvmlGpuInstanceCreateComputeInstance(instance, whole.id)
        if not (devices := _devices(handle).get(instance_id)):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [
            Access(
                pynvml.nvmlDeviceGetUUID(device),
                instance_id,
                pynvml.nvmlDeviceGetComputeInstanceId(device),
            )
            for device in devices
        ]


def destroy(card: str, unwanted: Instance) -> None:
    """Destroys the instance, if it exists. The driver refuses while a process uses it."""
    with _failing_as(f"destroy {_named(card, unwanted)}"):
        handle = pynvml.nvmlDeviceGetHandleByUUID(card)
        if instance := _find(handle, _profiles(handle), unwanted):
            for profile in _compute_profiles(instance):
                call, kind = (
                    pynvml.nvmlGpuInstanceGetComputeInstances,
                    pynvml.c_nvmlComputeInstance_t,
                )
                for compute in _array(call, kind, instance, profile.id):
                    pynvml.nvmlComputeInstanceDestroy(compute)
            pynvml.nvmlGpuInstanceDestroy(instance)


def _named(card: str, instance: Instance) -> str:
    return f"the MIG instance {instance.profile} at slice {instance.start} of {card}"


@contextmanager
def _failing_as(action: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        raise InputError(f"NVML cannot {action}: {error}") from error


def _array(call: Callable[..., Any], element: Any, *arguments: Any) -> list[Any]:
    found, count = (element * _MOST)(), ctypes.c_uint(_MOST)
    call(*arguments, found, ctypes.byref(count))
    return list(found[: count.value])


def _profiles(handle: Any) -> dict[int, Profile]:
    """The card's MIG profiles by ID. There are none for a user who may not see them."""
    kinds = range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
    asked = (listed(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle, kind) for kind in kinds)
    infos = [info for info in asked if info and info.sliceCount]
    profiles = {}
    for info in infos:
        call = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
        places = optional(_array, call, pynvml.c_nvmlGpuInstancePlacement_t, handle, info.id)
        if places and (name := _NAME.search(info.name)):
            profiles[info.id] = Profile(
                name=name[0],
                memory_mib=info.memorySizeMB,
                compute=FULL_COMPUTE * info.sliceCount // max(each.sliceCount for each in infos),
                size=places[0].size,
                starts=tuple(sorted(place.start for place in places)),
                most=info.instanceCount,
            )
    return profiles


def _instances(handle: Any, profiles: dict[int, Profile]) -> Iterator[tuple[Instance, Any, int]]:
    """The card's GPU instances, each with its handle and ID."""
    for profile_id, profile in profiles.items():
        call, kind = pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t
        for instance in _array(call, kind, handle, profile_id):
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            yield profile.at(info.placement.start), instance, info.id


def _find(handle: Any, profiles: dict[int, Profile], wanted: Instance) -> Any:
    there = _instances(handle, profiles)
    return next((found for place, found, _ in there if place.is_at(wanted)), None)


def _create(handle: Any, profiles: dict[int, Profile], wanted: Instance) -> Any:
    for profile_id, profile in profiles.items():
        if profile.name == wanted.profile:
            place = ctypes.byref(pynvml.c_nvmlGpuInstancePlacement_t(wanted.start, profile.size))
            return pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, profile_id, place)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def _compute_profiles(instance: Any) -> list[Any]:
    call = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    kinds = range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    return [info for kind in kinds if (info := listed(call, instance, kind, shared))]


def _breadth(compute_profile: Any) -> tuple[int, int]:
    return compute_profile.sliceCount, compute_profile.multiprocessorCount


def _devices(handle: Any) -> dict[int, list[Any]]:
    """The card's MIG devices, by the ID of their GPU instance."""
    found = defaultdict(list)
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if device := listed(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index):
            found[pynvml.nvmlDeviceGetGpuInstanceId(device)].append(device)
    return dict(found)


def _in_use(device: Any) -> bool:
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, device)
    processes = optional(pynvml.nvmlDeviceGetComputeRunningProcesses_v2, device)
    return bool(processes or (memory and memory.used > IDLE_INSTANCE_MIB * MIB))
