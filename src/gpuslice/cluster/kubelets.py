"""Pods that a node's kubelet would fail or never start, though its cards have room.

The webhook leaves a pod's own limits in place. kubelet ignores those that it has never heard of.
"""

from msgspec import Struct

from gpuslice.core.model.requests import Numa
from gpuslice.core.model.units import is_zero
from gpuslice.dialects import native
from gpuslice.dialects.delivery import by_claim
from gpuslice.dialects.pods import FOREIGN_PREFIXES, foreign_limits
from gpuslice.kube.annotations import Inventory
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.kube.resources import cpu_wishes

AGENT_SILENT = "whose gpuslice agent is not answering"
_SHARES = (native.MEMORY, native.PERCENT, *FOREIGN_PREFIXES)


class Kubelet(Struct, frozen=True):
    # Other systems' resources. It would ask their plugin, or find that there are none left.
    knows: frozenset[str] = frozenset()
    # Before 1.31, it overlooks limits that the node does not offer only in app containers.
    checks_init_containers: bool = False
    claims: bool = False  # it can get cards from our agent by claim
    pins_cpus: bool = False  # on the NUMA node of the device plugin's slots
    resizes: bool = False  # our agent there carries out resizes


def kubelet_of(node: KubeNode, inventory: Inventory) -> Kubelet:
    listed = (key for key in node.status.allocatable if key.startswith(FOREIGN_PREFIXES))
    return Kubelet(
        frozenset((*listed, *inventory.held_resources)),
        node.status.node_info.kubelet_version.startswith("v1.30."),
        inventory.claims,
        bool(inventory.alignment and inventory.alignment.cpus),
        inventory.resizes,
    )


def would_fail(kubelet: Kubelet, pod: Pod) -> str | None:
    """Why this kubelet would fail the pod, if at all, in words that complete "2 nodes ..."."""
    if kubelet.knows and (clashing := kubelet.knows & foreign_limits(pod).keys()):
        return f"whose kubelet still has {min(clashing)} from another device plugin"
    if kubelet.checks_init_containers and has_init_share(pod):
        return "whose kubelet 1.30 fails init containers and sidecars with a share"
    if by_claim(pod) and not kubelet.claims:
        return "whose agent cannot hand cards over by claim"
    if kubelet.pins_cpus and insists_on_alignment(pod):
        return "whose kubelet cannot align CPUs with a card that comes by claim"
    return None


def insists_on_alignment(pod: Pod) -> bool:
    numa = pod.metadata.annotations.get(native.NUMA, "")
    return numa.strip().lower() == Numa.STRICT.value and by_claim(pod) and bool(cpu_wishes(pod))


def has_init_share(pod: Pod) -> bool:
    return any(
        key.startswith(_SHARES) and not is_zero(value)
        for each in pod.spec.init_containers
        for key, value in each.resources.limits.items()
    )
