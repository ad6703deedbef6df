"""The driver's own memory limits, which driver 615 and later keep for cgroups of version 2."""

from itertools import accumulate
from operator import truediv
from pathlib import Path

import pynvml

from gpuslice.core.model.errors import InputError

# The driver counts in dmem from Linux 6.14 on, and in misc before.
_CONTROLLERS = ("dmem", "misc")


def root() -> Path | None:
    mounts = (line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines())
    return next((Path(each[1].decode()) for each in mounts if each[2] == b"cgroup2"), None)


def enable_controllers(top: Path, cgroup: Path) -> None:
    """Enables the driver's controllers from `top` down, since each parent must hand them on."""
    offered = (top / "cgroup.controllers").read_text().split()
    for parent in accumulate(cgroup.relative_to(top).parts[:-1], truediv, initial=top):
        control = parent / "cgroup.subtree_control"
        enabled = control.read_text().split()
        if missing := [name for name in _CONTROLLERS if name in offered and name not in enabled]:
            control.write_text(" ".join(f"+{name}" for name in missing))


def set_limit(uuid: str, cgroup: Path, limit_bytes: int | None) -> None:
    """Sets a cgroup's limit on a card, or resets it for None. Call inside an NVML session."""
    if not hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"):
        raise InputError("the installed nvidia-ml-py is too old to set it")
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t()
    limits.nameSpace = bytes(cgroup)
    # A soft limit reserves memory, and would stay reserved if the cgroup went before we reset it.
    limits.softLimit = 0
    limits.hardLimit = pynvml.NVML_DEVICE_MEMORY_LIMIT_MAX if limit_bytes is None else limit_bytes
    try:
        pynvml.nvmlDeviceSetMemoryLimits_v1(pynvml.nvmlDeviceGetHandleByUUID(uuid), limits)
    except pynvml.NVMLError as error:
        raise InputError(str(error)) from error
