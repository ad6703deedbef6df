"""Cards and mediated vGPUs that can be passed through to a virtual machine, from sysfs."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from gpuslice.files.warnings import warn_once
from gpuslice.hardware import sysfs

_NVIDIA = "0x10de"
_DRIVERS = ("vfio-pci", "nvgrace_gpu_vfio_pci")
_DISPLAY_CLASS = "0x03"  # which leaves out audio, USB and NVSwitch functions
# A group can be opened only while none of its devices has any other driver.
_HARMLESS_DRIVERS = (*_DRIVERS, "pci-stub", "pcieport", None)


class VfioDevice(Struct, frozen=True, kw_only=True):
    id: str  # a PCI address, or a mediated device's UUID
    mediated: bool
    kind: str  # the PCI device ID, or the name of the mediated device's type
    nodes: tuple[str, ...]  # the device files that a machine needs, under /dev
    numa: int | None
    fault: str | None


def find_devices(host_root: Path = Path("/")) -> list[VfioDevice]:
    """A container's own /dev lacks the files of devices that were bound after its start."""
    dev = Path(f"{host_root}/{sysfs.dev_root()}")
    return [*_cards(dev), *_mediated(dev)]


def _cards(dev: Path) -> Iterator[VfioDevice]:
    for folder in _entries(sysfs.root() / "bus/pci/devices"):
        if _target(folder / "driver") not in _DRIVERS:
            continue
        kind = _card_kind(folder)
        if kind is None:
            warn_once(
                f"{folder.name} is not offered, since its vendor, device or class is not known"
            )
        elif kind and (group := _group(folder)) and _is_first_card(folder):
            yield VfioDevice(
                id=folder.name,
                mediated=False,
                kind=kind,
                nodes=(nodes := _nodes(dev, folder, group)),
                numa=sysfs.numa_node(folder),
                fault=_missing_node(nodes, group) or _busy_neighbour(folder),
            )


def _card_kind(folder: Path) -> str | None:
    """A PCI device's ID. Empty if it is not a card of NVIDIA's, and None if that is not known."""
    vendor, kind, device_class = (
        sysfs.attribute(folder / name, "0x[0-9a-f]{4,6}") for name in ("vendor", "device", "class")
    )
    if vendor is None or kind is None or device_class is None:
        return None
    return kind[2:] if vendor == _NVIDIA and device_class.startswith(_DISPLAY_CLASS) else ""


def _is_first_card(folder: Path) -> bool:
    """Whether it is its IOMMU group's first card by address. A group goes to one machine only."""
    for member in _entries(folder / "iommu_group/devices"):
        if member.name < folder.name and _card_kind(member) != "":
            warn_once(
                f"{folder.name} is not offered, since its IOMMU group goes with {member.name}"
            )
            return False
    return True


def _mediated(dev: Path) -> Iterator[VfioDevice]:
    for link in _entries(sysfs.root() / "bus/mdev/devices"):
        parent = Path(os.path.realpath(link)).parent
        if sysfs.attribute(parent / "vendor", "0x[0-9a-f]{4}") != _NVIDIA:
            continue
        if (kind := sysfs.attribute(link / "mdev_type/name", "[ -~]+")) is None:
            warn_once(f"{link.name} is not offered, since the name of its type is not known")
        elif group := _group(link):
            yield VfioDevice(
                id=link.name,
                mediated=True,
                kind=kind,
                nodes=(nodes := _nodes(dev, link, group)),
                numa=sysfs.numa_node(parent),
                fault=_missing_node(nodes, group),
            )


def _group(folder: Path) -> str | None:
    group = _target(folder / "iommu_group")
    if group is None or not (group.isascii() and group.isdigit()):
        warn_once(f"{folder.name} is not offered, since it has no IOMMU group")
        return None
    return group


def _nodes(dev: Path, folder: Path, group: str) -> tuple[str, ...]:
    """Those of VFIO's groups and those of IOMMUFD. A kernel has either or both, and QEMU picks."""
    interfaces = [("vfio/vfio", f"vfio/{group}")]
    interfaces += [("iommu", f"vfio/devices/{own.name}") for own in _entries(folder / "vfio-dev")]
    return tuple(
        name
        for names in interfaces
        if all(os.access(dev / name, os.F_OK) for name in names)
        for name in names
    )


def _missing_node(nodes: tuple[str, ...], group: str) -> str | None:
    return None if nodes else f"/dev/vfio/{group} or /dev/vfio/vfio is missing"


def _busy_neighbour(folder: Path) -> str | None:
    for member in _entries(folder / "iommu_group/devices"):
        if (driver := _target(member / "driver")) not in _HARMLESS_DRIVERS:
            return f"{member.name} is in its IOMMU group, and is bound to {driver}"
    return None


def _target(link: Path) -> str | None:
    try:
        return link.readlink().name
    except OSError:
        return None


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []
    except OSError as error:
        warn_once(f"{folder} cannot be listed: {error.strerror}")
        return []
