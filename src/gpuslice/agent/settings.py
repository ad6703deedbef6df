"""How `gpuslice agent` was started."""

from dataclasses import dataclass
from pathlib import Path

from gpuslice.agent.cards.inventory import CardSettings
from gpuslice.agent.container.injection import Injection
from gpuslice.agent.usage.over_limit import Eviction
from gpuslice.core.model.cards import TopologyPolicy
from gpuslice.core.placing.policies import Policy
from gpuslice.kube.listening import Address


@dataclass(frozen=True, kw_only=True)
class Settings:
    node: str
    injection: Injection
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
