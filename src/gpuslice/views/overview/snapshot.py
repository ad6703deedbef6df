"""What is known of a cluster or a machine at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from gpuslice.core.model.units import is_zero
from gpuslice.core.model.usage import NodeUsage
from gpuslice.dialects import native
from gpuslice.files.stored import UnreadableRecord
from gpuslice.kube.annotations import read_node_usage
from gpuslice.kube.objects import Lease
from gpuslice.local.state import Run
from gpuslice.local.unlimited import UnlimitedProcess
from gpuslice.offline.cluster import Cluster, some


@dataclass
class Snapshot:
    source: str
    cluster: Cluster
    at: datetime | None  # a file need not say when it was saved
    usage: dict[str, NodeUsage] = field(default_factory=dict)  # by node
    silent: set[str] = field(default_factory=set)  # nodes whose agent is known not to answer
    queue: list[Run] = field(default_factory=list)  # on one machine
    unlimited: list[UnlimitedProcess] = field(default_factory=list)  # likewise
    namespace: str = "default"  # where a manifest that names none would go
    out_of_date: str | None = None
    notes: list[str] = field(default_factory=list)

    def hear(self, heartbeats: Iterable[tuple[Lease, float]]) -> None:
        """Takes the agents' Leases, each with its age. A silent agent's usage is not believed."""
        cluster = self.cluster
        fresh = {
            lease.metadata.name: lease
            for lease, age in heartbeats
            if lease.spec.holder_identity and age < lease.spec.lease_duration_seconds
        }
        unreadable, mute = [], []
        for name in cluster.kubelets:
            slots = cluster.kube_nodes[name].status.allocatable.get(native.GPU, 0)
            if name not in fresh or is_zero(slots):
                self.silent.add(name)
                continue
            try:
                if usage := read_node_usage(fresh[name]):
                    self.usage[name] = usage
                else:
                    mute.append(name)
            except UnreadableRecord as error:
                unreadable.append((name, error))
        if self.silent:
            self.notes.append(
                f"The agent on {some(sorted(self.silent))} is not answering, so usage there is not "
                "known and no pod is placed there."
            )
        if mute:
            self.notes.append(f"The agent on {some(mute)} reports no usage; upgrade it.")
        if unreadable:
            names = some([name for name, _ in unreadable])
            self.notes.append(f"Usage on {names} is not known: {unreadable[0][1]}.")
