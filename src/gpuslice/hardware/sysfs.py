"""What the kernel knows about a card's place in the machine."""

import os
import re
from pathlib import Path

from gpuslice.files.warnings import warn_once

ROOT_VARIABLE = "GPUSLICE_SYSFS"
PROC_VARIABLE = "GPUSLICE_PROCFS"
DEV_VARIABLE = "GPUSLICE_DEVFS"

_BUS_ID = re.compile(r"([0-9a-f]{1,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_ROOT_COMPLEX = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")
_RANGE = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")


def root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/sys"))


def proc_root() -> Path:
    return Path(os.environ.get(PROC_VARIABLE, "/proc"))


def dev_root() -> Path:
    return Path(os.environ.get(DEV_VARIABLE, "/dev"))


def device_folder(sysfs: Path, bus_id: str) -> Path:
    """A card's folder in sysfs, which has 0000:3b:00.0 where NVML writes 00000000:3B:00.0."""
    match = _BUS_ID.fullmatch(bus_id.lower())
    name = f"{int(match[1], 16):04x}:{match[2]}" if match else "unknown"
    return sysfs / "bus/pci/devices" / name


def attribute(path: Path, form: str) -> str | None:
    """A sysfs file's text. None if it is missing or, with a warning, does not match `form`."""
    try:
        with path.open("rb") as file:
            text = file.read(4096).decode(errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        warn_once(f"{path} cannot be read, so it is taken as unknown: {error.strerror}")
        return None
    if not re.fullmatch(form, text, re.ASCII):
        warn_once(f"{path} holds {text[:40]!r}, so it is taken as unknown")
        return None
    return text


def numa_node(device: Path) -> int | None:
    text = attribute(device / "numa_node", r"-1|\d{1,4}")
    return None if text is None or text == "-1" else int(text)


def pcie_root(device: Path) -> str:
    """The root complex, such as pci0000:3a. The device's folder is a link to its place below it."""
    parts = Path(os.path.realpath(device)).parts
    return next((part for part in parts if _ROOT_COMPLEX.fullmatch(part)), "")


def hosts_vgpus(device: Path) -> bool:
    return any(
        os.access(each / "mdev_supported_types", os.F_OK) for each in (device, device / "virtfn0")
    )


def cpus_by_numa() -> dict[int, set[int]]:
    found = {}
    for folder in root().glob("devices/system/node/node[0-9]*"):
        text = attribute(folder / "cpulist", rf"|{_RANGE.pattern}(,{_RANGE.pattern})*")
        if text is not None and folder.name[4:].isdecimal():
            found[int(folder.name[4:])] = cpus_in(text)
    return found


def cpus_in(text: str) -> set[int]:
    """The CPUs in a list such as `0-3,8`."""
    ranges = (range(int(low), int(high or low) + 1) for low, high in _RANGE.findall(text))
    return {cpu for each in ranges for cpu in each}
