"""The names of NVIDIA's devices, from the PCI ID database."""

import re
from pathlib import Path

USUAL_PLACES = (Path("/usr/share/misc/pci.ids"), Path("/usr/share/hwdata/pci.ids"))
_DEVICE = re.compile(r"\t([0-9a-f]{4}) +(.*)")


def read_names(path: Path) -> dict[str, str]:
    """The names of NVIDIA's devices in a pci.ids file, by device ID."""
    names = {}
    ours = False
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        if line[:1].isalnum():
            ours = line.startswith("10de ")
        elif ours and (match := _DEVICE.fullmatch(line)):
            names[match[1]] = match[2].strip()
    return names


def as_resource(name: str) -> str:
    """`GA106 [RTX A2000 12GB]` gives `GA106_RTX_A2000_12GB`, as in NVIDIA's KubeVirt plugin."""
    return re.sub(r"[^A-Z0-9_]", "", re.sub(r"[/.]|\s+", "_", name.upper()))
