"""One device's memory, from a catalog in which each cloud states it in its own way."""

import re

from gpuslice.catalog.machines import as_fraction
from gpuslice.hardware.models import nominal_sizes

# GpuInfo is a Python literal with no fixed shape, and only these two numbers of it are wanted.
_NUMBER = r"""["']\s*:\s*["']?(\d{1,9}(?:\.\d{1,20})?)["']?\s*[,}]"""
_SIZE, _TOTAL = re.compile("SizeInMiB" + _NUMBER), re.compile("TotalGpuMemoryInMiB" + _NUMBER)
_LEAST_MIB = 512


def stated_mib(cloud: str, gpu_info: str, quantity: float) -> int | None:
    """One device's MiB from a row's GpuInfo. Never from the total, since Lambda's is one card's."""
    size, total = _number(_SIZE, gpu_info), _number(_TOTAL, gpu_info)
    if not size:
        return None
    if cloud == "vast" and quantity > 1 and total in (size, None):
        size /= quantity
    return int(size * 1024 if size < _LEAST_MIB else size)  # RunPod and Shadeform give GB


def model_mib(gpu: str, quantity: float) -> int | None:
    """One device's MiB, if the GPU's name settles it."""
    return least_mib(gpu, quantity) if len(nominal_sizes(gpu)) == 1 else None


def least_mib(gpu: str, quantity: float = 1) -> int | None:
    """The least MiB that a device of this name has. A fraction of a card has that fraction."""
    size = min(nominal_sizes(gpu), default=0)
    return min(size, int(size * as_fraction(quantity))) or None


def _number(field: re.Pattern[str], gpu_info: str) -> float | None:
    found = field.search(gpu_info)
    return float(found[1]) if found else None
