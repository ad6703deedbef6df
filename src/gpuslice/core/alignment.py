"""Keeping a pod's cards on the NUMA node where kubelet can give it CPUs of its own."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.core.cards import TopologyPolicy
from gpuslice.core.ledger import NodeState
from gpuslice.core.requests import Numa, PodRequest


def is_aligned(node: NodeState, pod: PodRequest) -> bool:
    return bool(
        pod.exclusive_cpus
        and pod.requests
        and pod.numa is not Numa.NONE
        and node.alignment
        and node.alignment.cpus
    )


def within_numa(node: NodeState, numa: int) -> NodeState:
    """A card with no NUMA node is as near to one as to another."""
    return replace(node, cards=tuple(s for s in node.cards if s.card.numa in (numa, None)))


def numa_parts(node: NodeState, pod: PodRequest, when_empty: bool = False) -> Iterator[NodeState]:
    """The cards of each NUMA node that has the pod's CPUs."""
    assert node.alignment is not None
    cpus = node.alignment.cpus if when_empty else node.alignment.free_cpus
    for numa, count in sorted(cpus.items()):
        if count >= pod.exclusive_cpus:
            yield within_numa(node.idle() if when_empty else node, numa)


def must_align(node: NodeState, pod: PodRequest) -> bool:
    assert node.alignment is not None
    return pod.numa is Numa.STRICT or node.alignment.policy is TopologyPolicy.SINGLE_NUMA_NODE
