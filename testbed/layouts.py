"""The nodes that a test cluster can have. Their cards are in cards.yaml."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class NodeLayout:
    handover: str
    driver: str = "580.65.06"
    agent_flags: tuple[str, ...] = ()
    # Two faked NUMA nodes, the static CPU manager and the policy single-numa-node.
    aligns_numa: bool = False
    # Kubernetes' feature gates, which the control plane then has too.
    gates: tuple[str, ...] = ()
    kubelet_dir: str = "/var/lib/kubelet"


Layout = dict[str, NodeLayout]

SHARING: Layout = {
    "n1": NodeLayout(handover="cdi", agent_flags=("--burst",)),
    # Its driver shows containers no usage, so its limiters depend on the agent.
    "n2": NodeLayout(
        handover="env",
        driver="550.54.15",
        agent_flags=("--evict-over-limit", "--over-limit-grace=3"),
    ),
}
# The chart's default hand-over everywhere, so that every pod can get its cards by claim.
CLAIMING: Layout = {
    name: replace(each, handover="cdi", gates=("DRAConsumableCapacity",))
    for name, each in SHARING.items()
}
TOPOLOGY: Layout = {
    "n3": NodeLayout(
        handover="cdi",
        aligns_numa=True,
        agent_flags=(
            "--dynamic-mig=2",
            "--recovery=4",
            "--passthrough",
            "--passthrough-name=20b0=A100",
        ),
    )
}
