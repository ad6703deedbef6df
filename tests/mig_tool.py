"""What an operator does with `nvidia-smi mig`, with none of gpuslice's code.

    mig_tool.py CARD [+PROFILE@START[:SLICES,...] | -PROFILE@START]...

It makes those changes, and prints each instance's profile and MIG UUIDs by its start.
"""

import ctypes
import json
import sys
from contextlib import suppress

import pynvml

pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(int(sys.argv[1]))
profiles = {}
for kind in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
    with suppress(pynvml.NVMLError):
        profile = pynvml.nvmlDeviceGetGpuInstanceProfileInfo(card, kind)
        profiles[profile.name.removeprefix("MIG ")] = profile


def array(call, kind, *arguments):
    found, count = (kind * 8)(), ctypes.c_uint()
    call(*arguments, found, ctypes.byref(count))
    return found[: count.value]


def instances():
    for name, each in profiles.items():
        for found in array(
            pynvml.nvmlDeviceGetGpuInstances, pynvml.c_nvmlGpuInstance_t, card, each.id
        ):
            yield name, found, pynvml.nvmlGpuInstanceGetInfo(found)


def compute_id(instance, slices):
    kind = (1, 2, 3, 4, 7).index(slices)
    return pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, kind, 0).id


def make(name, start, parts):
    call, kind = (
        pynvml.nvmlDeviceGetGpuInstancePossiblePlacements,
        pynvml.c_nvmlGpuInstancePlacement_t,
    )
    place = ctypes.byref(kind(start, array(call, kind, card, profiles[name].id)[0].size))
    instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(card, profiles[name].id, place)
    for slices in map(int, (parts or name[0]).split(",")):
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, compute_id(instance, slices))


def destroy(name, start):
    instance = next(each for _, each, info in instances() if info.placement.start == start)
    call, kind = pynvml.nvmlGpuInstanceGetComputeInstances, pynvml.c_nvmlComputeInstance_t
    for compute in array(call, kind, instance, compute_id(instance, int(name[0]))):
        pynvml.nvmlComputeInstanceDestroy(compute)
    pynvml.nvmlGpuInstanceDestroy(instance)


def uuids(instance_id):
    for index in range(7):
        with suppress(pynvml.NVMLError):
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
            if pynvml.nvmlDeviceGetGpuInstanceId(device) == instance_id:
                yield pynvml.nvmlDeviceGetUUID(device)


for change in sys.argv[2:]:
    wanted, _, place = change[1:].partition("@")
    at, _, split = place.partition(":")
    make(wanted, int(at), split) if change[0] == "+" else destroy(wanted, int(at))
print(json.dumps({info.placement.start: [name, *uuids(info.id)] for name, _, info in instances()}))
