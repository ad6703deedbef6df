"""Loading NVML from a driver that is not installed where the dynamic loader looks.

That is so in a pod, unless NVIDIA's runtime has put the driver into it.
"""

import ctypes
import os
import platform
from functools import cache
from pathlib import Path

from gpuslice.core.model.errors import InputError

ROOT_VARIABLE = "GPUSLICE_DRIVER_ROOT"
_NVML = "libnvidia-ml.so.1"
_MULTIARCH = f"{platform.machine()}-linux-gnu"
_FOLDERS = ("usr/lib64", f"usr/lib/{_MULTIARCH}", "lib64", f"lib/{_MULTIARCH}", "usr/lib")
_MOST_LINKS = 8


def load_nvml() -> None:
    """Loads NVML from the driver root, if one is set. nvidia-ml-py then finds it by its name."""
    if root := os.environ.get(ROOT_VARIABLE):
        _load(Path(root))


@cache
def _load(root: Path) -> None:
    for folder in _FOLDERS:
        path = root / folder / _NVML
        try:
            for _ in range(_MOST_LINKS):  # an absolute link means a path under the root
                if path.is_symlink():
                    target = path.readlink()
                    path = (root if target.is_absolute() else path.parent) / str(target).lstrip("/")
            if path.is_file():
                ctypes.CDLL(str(path))
                return
        except OSError as error:
            raise InputError(f"{path} cannot be loaded: {error}") from error
    raise InputError(
        f"there is no {_NVML} under {root}; install the driver, or correct {ROOT_VARIABLE}, which "
        "is the chart's agent.driverRoot"
    )
