"""How this machine's cards are connected, in the words of `nvidia-smi topo -m`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pynvml

from gpuslice.core.placing.links import SELF, UNKNOWN
from gpuslice.hardware.driver.nvml_calls import dispensable, listed, optional

_SWITCH = "switch"
_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PIX",  # two chips on one board
    pynvml.NVML_TOPOLOGY_SINGLE: "PIX",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PXB",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "PHB",
    pynvml.NVML_TOPOLOGY_NODE: "NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYS",
}


def read_links(handles: Mapping[int, Any], bus_ids: Mapping[int, str]) -> dict[int, str]:
    """Each card's row of links, by index. Cards of which nothing is known are left out."""
    if len(handles) < 2:
        return {}
    ends = {
        index: dispensable(f"the NVLinks of card {index}", _far_ends, handle) or Counter()
        for index, handle in handles.items()
    }

    def link(a: int, b: int) -> str:
        if a == b:
            return SELF
        if b not in handles:
            return UNKNOWN
        direct = max(ends[a][bus_ids.get(b, "")], ends[b][bus_ids.get(a, "")])
        if count := direct + min(ends[a][_SWITCH], ends[b][_SWITCH]):
            return f"NV{count}"
        what = f"the way between cards {min(a, b)} and {max(a, b)}"
        level = dispensable(
            what, pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b]
        )
        return _PATHS.get(level, UNKNOWN)

    rows = {a: [link(a, b) for b in range(max(handles) + 1)] for a in handles}
    return {a: " ".join(row) for a, row in rows.items() if set(row) - {SELF, UNKNOWN}}


def _far_ends(handle: Any) -> Counter[str]:
    """How many active links lead to each bus ID, and to a switch."""
    ends: Counter[str] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not listed(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends[_SWITCH] += 1
        elif pci := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends[pci.busId.lower()] += 1
    return ends
