"""What the checks of a node are told about the agent and its cards."""

from dataclasses import dataclass
from pathlib import Path

from gpuslice.core.model.cards import Card, TopologyPolicy


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """How the agent is run, and what the caller has from NVML. Folders are the host's paths."""

    cards: tuple[Card, ...] = ()
    driver: int = 0  # its major version, or 0 if that is not known
    cdi_kind: str | None  # None for the other handovers
    by_devices: bool = False  # the handover that needs nothing of the runtime
    cdi_dirs: tuple[Path, ...]
    kubelet_dir: Path
    host_root: Path = Path("/")
    topology_policy: TopologyPolicy | None = None  # None reads it from kubelet
