"""What the operator can choose about the cycle."""

from dataclasses import dataclass, field

from gpuslice.core.queueing.holds import HoldRules


@dataclass(kw_only=True)
class Rules:
    preempts: bool = True
    spreads_replicas: bool = True
    holds: HoldRules | None = field(default_factory=HoldRules)
    least_runtime_seconds: float = 60  # before a borrower can be evicted for a guarantee
    gang_timeout_seconds: float = 60  # for which a gang may run in part
    gang_domains: tuple[str, ...] = ()  # node labels, such as of racks and blocks, narrowest first
