"""What the checks of a node are told about the agent and its cards."""

import os
from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.model.cards import Card, TopologyPolicy

# kubelet's --root-dir moves all its folders but this one.
_DEVICE_PLUGINS = Path("/var/lib/kubelet/device-plugins")


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """How the agent is run, and what the caller has from NVML. Folders are the host's paths."""

    cards: tuple[Card, ...] = ()
    driver: int = 0  # its major version, or 0 if that is not known
    cdi_kind: str | None  # None for the other handovers
    by_devices: bool = False  # the handover that needs nothing of the runtime
    cdi_dirs: tuple[Path, ...]
    kubelet_dir: Path
    device_plugin_dir: Path | None = None
    host_root: Path = Path("/")
    topology_policy: TopologyPolicy | None = None  # None reads it from kubelet

    @property
    def plugin_folder(self) -> Path:
        """Where kubelet registers device plugins. Some hosts link the usual path to its root."""
        if self.device_plugin_dir:
            return self.device_plugin_dir
        in_root = self.kubelet_dir / _DEVICE_PLUGINS.name
        is_there = os.path.isdir(f"{self.host_root}/{in_root}")  # noqa: PTH112
        return in_root if is_there else _DEVICE_PLUGINS
