"""Cards and MIG instances as DRA devices: their names, attributes and capacities."""

import re
from collections.abc import Iterable, Mapping

from gpuslice.core.model import units
from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.grants import Grant, grant_for, instance_grant
from gpuslice.core.model.mig import Instance, places, slices_of
from gpuslice.core.model.requests import Request, Role
from gpuslice.core.model.units import Quantity
from gpuslice.dialects.labels import family_of
from gpuslice.kube.claims import NVIDIA_DRIVER, Capacity, Device, RequestPolicy

MEMORY = "memory"
COMPUTE = "compute"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"

_LONGEST_VALUE = 64  # the API server refuses a whole slice for a longer one
_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?")


def devices_of(card: Card, shares: bool = False) -> list[Device]:
    """The card, or in MIG mode its instances and the places for more.

    `shares` is for a cluster with consumable capacity, where several claims may have one card.
    """
    if not card.mig:
        return [device_of(card, None, shares)]
    return [device_of(card, each) for each in instances_on(card) if not each.unusable]


def device_of(card: Card, instance: Instance | None, shares: bool = False) -> Device:
    attributes = {}
    for name, value in _attributes(card, instance).items():
        attributes[name] = attributes[f"{NVIDIA_DRIVER}/{name}"] = value
    if card.pcie_root:
        attributes[PCIE_ROOT] = {"string": card.pcie_root}
    bookable = instance.memory_mib if instance else card.bookable_mib
    # Selectors that were written for NVIDIA's driver compare with the size on the box.
    total = instance.memory_mib if instance else card.total_mib
    shares = shares and bookable is not None
    optional = RequestPolicy(default="0") if shares else None
    capacity = {COMPUTE: Capacity(str(instance.compute if instance else FULL_COMPUTE), optional)}
    if bookable is not None and total is not None:
        capacity[MEMORY] = Capacity(memory_quantity(bookable))
        capacity[f"{NVIDIA_DRIVER}/{MEMORY}"] = Capacity(memory_quantity(total), optional)
    return Device(
        name=_name(card.index, instance),
        attributes=attributes,
        capacity=capacity,
        allow_multiple_allocations=shares,
    )


def instances_on(card: Card) -> list[Instance]:
    """Those that it has, and those that it could make beside them."""
    taken = slices_of(card.instances)
    possible = (place for profile in card.profiles for place in places(profile))
    return [*card.instances, *(place for place in possible if not place.slices & taken)]


def device_name(grant: Grant) -> str:
    return _name(grant.index, grant.mig)


def grant_of(
    name: str,
    cards: Iterable[Card],
    consumed: Mapping[str, Quantity] | None = None,
    container: str = "",
    role: Role = Role.APP,
) -> Grant | None:
    """What an allocation of that device holds, or None if the node has no such device.

    Raises InputError for a capacity that is no quantity.
    """
    request = Request(container=container, role=role)
    for card in cards:
        if name == _name(card.index, None):
            return grant_for(_consuming(request, card, consumed or {}), card)
        for instance in instances_on(card):
            if name == _name(card.index, instance):
                return instance_grant(request, card, instance)
    return None


def memory_quantity(mib: int) -> str:
    """As the API server spells it, so that what is read back equals what was written."""
    if not mib:
        return "0"
    return f"{mib}Mi" if mib % 1024 else f"{mib // 1024}Gi"


def _consuming(whole: Request, card: Card, consumed: Mapping[str, Quantity]) -> Request:
    memory = -(-units.parse_quantity(consumed.get(MEMORY, 0)) // units.MIB)
    if not memory or memory >= (card.bookable_mib or 0):
        return whole
    compute = min(FULL_COMPUTE, -(-units.parse_quantity(consumed.get(COMPUTE, 0)) // 1))
    return Request(container=whole.container, role=whole.role, memory_mib=memory, compute=compute)


def _name(index: int, instance: Instance | None) -> str:
    if instance is None:
        return f"gpu-{index}"
    # One card can have both 1g.24gb+me and 1g.24gb-me.
    words = re.findall(r"[a-z0-9]+", instance.profile.lower().replace("-", ".no."))
    return "-".join([f"gpu-{index}-mig", *words, str(instance.start)])


def _attributes(card: Card, instance: Instance | None) -> dict[str, dict[str, str]]:
    family = (family_of(card.capability) or "") if card.capability else ""
    strings = {
        "type": "gpu",
        "uuid": card.uuid,
        "productName": "" if card.model == "unknown" else card.model,
        "brand": card.brand,
        "architecture": family.replace("-", " ").title(),
    }
    if instance is not None:
        uuid = instance.devices[0] if instance.devices else ""
        strings |= {"type": "mig", "uuid": uuid, "parentUUID": card.uuid}
        strings["profile"] = instance.profile
    found = {
        name: {"string": text}
        for name, text in strings.items()
        if 0 < len(text.encode()) <= _LONGEST_VALUE
    }
    versions = {
        "cudaComputeCapability": ".".join(map(str, card.capability or ())),
        "driverVersion": card.driver,
        "cudaDriverVersion": card.cuda,
    }
    for name, text in versions.items():
        # A semantic version has three numbers and no leading zeros, unlike 535.104.05.
        if match := _VERSION.fullmatch(text):
            found[name] = {"version": ".".join(str(int(part or 0)) for part in match.groups())}
    return found
