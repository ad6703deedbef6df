"""A card's MIG instances from `nvidia-smi -q -x`, which gives neither profiles nor places."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance, Profile
from gpuslice.hardware import mig_models

_MOST_INSTANCES = 8
# The fewest that a compute slice has, by compute capability.
_MULTIPROCESSORS = {(8, 0): 14, (9, 0): 16}


class _Shown(Struct):
    memory_mib: int
    in_use: bool
    multiprocessors: int = 0


def instances_from_xml(gpu: Element, card: Card) -> tuple[Instance, ...]:
    shown = _gpu_instances(gpu, card)
    profiles = mig_models.profiles_of(card.model, card.total_mib)
    names = [_profile_name(profiles, each, card) for each in shown]
    if mig_models.fit_together(profiles, names):
        instances = mig_models.laid_out(profiles, names)
    else:
        # These can be asked for by size alone, and their places only tell them apart.
        instances = [
            Instance(profile="unknown", memory_mib=0, compute=0, start=at, size=1)
            for at in range(len(shown))
        ]
    return tuple(
        replace(instance, memory_mib=each.memory_mib, unusable=each.in_use)
        for instance, each in zip(mig_models.with_devices(instances, card.uuid), shown, strict=True)
    )


def _gpu_instances(gpu: Element, card: Card) -> list[_Shown]:
    """The card's GPU instances. Each of one's compute instances reports all of its memory."""
    busy = {each.text for each in gpu.iterfind("processes/process_info/gpu_instance_id")}
    found: dict[int, _Shown] = {}
    for device in gpu.iterfind("mig_devices/mig_device"):
        number, total, used, multiprocessors = (
            _number(device, path)
            for path in (
                *("gpu_instance_id", "fb_memory_usage/total", "fb_memory_usage/used"),
                "device_attributes/shared/multiprocessor_count",
            )
        )
        if number is None or total is None:
            return []  # as when the user may not see them
        in_use = str(number) in busy or used is None or used > mig_models.IDLE_INSTANCE_MIB
        found.setdefault(number, _Shown(total, in_use)).multiprocessors += multiprocessors or 0
    together = sum(each.memory_mib for each in found.values())
    if len(found) > _MOST_INSTANCES or together > (card.total_mib or together):
        raise InputError(f"card {card.index}: its MIG instances add up to more than the card")
    return list(found.values())


def _profile_name(profiles: Sequence[Profile], shown: _Shown, card: Card) -> str:
    """Guesses an instance's profile by its memory, and between two by its multiprocessors."""
    alike = [
        each
        for each in profiles
        if each.is_plain and abs(each.memory_mib - shown.memory_mib) < shown.memory_mib // 10
    ]
    slices = shown.multiprocessors // _MULTIPROCESSORS.get(card.capability or (0, 0), 16)
    reached = [each for each in alike if int(each.name[0]) <= slices]
    return (reached[-1:] or alike)[0].name if alike else ""


def _number(device: Element, path: str) -> int | None:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(MiB)?\s*", device.findtext(path) or "")
    return int(match[1]) if match else None
