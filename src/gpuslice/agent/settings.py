"""How `gpuslice agent` was started."""

from dataclasses import dataclass
from pathlib import Path

from gpuslice.agent.backstop import Eviction
from gpuslice.agent.survey import CardSettings
from gpuslice.agent.ways import Way
from gpuslice.core.cards import TopologyPolicy
from gpuslice.core.policies import Policy
from gpuslice.kube.listening import Address


@dataclass(frozen=True, kw_only=True)
class Settings:
    node: str
    way: Way
    cdi_dirs: tuple[Path, ...]
    cards: CardSettings
    state_dir: Path
    kubelet_dir: Path
    host_root: Path
    topology_policy: TopologyPolicy | None  # None reads it from kubelet
    policy: Policy
    namespace: str
    burst: bool
    over_limit_grace_seconds: int
    evict_over_limit: Eviction
    evict_by_mark: bool
    watchdog_seconds: int
    node_labels: bool
    passthrough: dict[str, str] | None  # the names of PCI device IDs, if it is on
    metrics_address: Address | None
