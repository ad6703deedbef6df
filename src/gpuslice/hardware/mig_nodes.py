"""The device nodes through which a process may use a MIG instance."""

import re
from typing import NamedTuple

from gpuslice.core.model.errors import InputError
from gpuslice.hardware import sysfs
from gpuslice.hardware.driver.nvml_mig import Access

_CARD_MAJOR = 195


class DeviceNode(NamedTuple):
    path: str
    major: int
    minor: int


def device_nodes(card_minor: int, access: Access) -> list[DeviceNode]:
    major = _number("devices", r"^ *(\d+) nvidia-caps$", "nvidia-caps")
    instance = f"gpu{card_minor}/gi{access.instance_id}"
    nodes = [DeviceNode(f"/dev/nvidia{card_minor}", _CARD_MAJOR, card_minor)]
    for name in (f"{instance}/access", f"{instance}/ci{access.compute_id}/access"):
        minor = _number("driver/nvidia-caps/mig-minors", rf"^{name} (\d+)$", name)
        nodes.append(DeviceNode(f"/dev/nvidia-caps/nvidia-cap{minor}", major, minor))
    return nodes


def _number(file: str, line: str, name: str) -> int:
    path = sysfs.proc_root() / file
    if match := re.search(line, path.read_text(errors="replace"), re.MULTILINE | re.ASCII):
        return int(match[1])
    raise InputError(f"{path} has no line for {name}")
