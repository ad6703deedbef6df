"""What the kernel knows about a card's place in the machine."""

import os
from pathlib import Path

ROOT_VARIABLE = "GPUSLICE_SYSFS"


def device_folder(root: Path, bus_id: str) -> Path:
    """NVML writes 00000000:3B:00.0 where sysfs has 0000:3b:00.0."""
    domain, _, rest = bus_id.lower().partition(":")
    return root / "bus/pci/devices" / f"{int(domain, 16):04x}:{rest}"


def numa_node(bus_id: str) -> int | None:
    root = Path(os.environ.get(ROOT_VARIABLE, "/sys"))
    try:
        node = int((device_folder(root, bus_id) / "numa_node").read_text())
    except (OSError, ValueError):
        return None
    return node if node >= 0 else None
