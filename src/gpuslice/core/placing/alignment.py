"""Keeping a pod's cards on the NUMA node where kubelet can give it CPUs of its own."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec.structs import replace

from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.cards import Alignment, TopologyPolicy
from gpuslice.core.model.requests import CpuWish, Numa, PodRequest, Role, peak_cpus


def pinning(node: NodeState, pod: PodRequest) -> Alignment | None:
    """The node's alignment, if its kubelet would pin any of the pod's CPUs by NUMA node."""
    return node.alignment if pod.cpu_wishes and node.alignment and node.alignment.cpus else None


def must_align(alignment: Alignment, pod: PodRequest) -> bool:
    if pod.numa is Numa.NONE:
        return False
    return pod.numa is Numa.STRICT or alignment.policy is TopologyPolicy.SINGLE_NUMA_NODE


def within_numa(node: NodeState, numa: int) -> NodeState:
    """The node with only the cards of that NUMA node, and those that have none."""
    return replace(node, cards=tuple(s for s in node.cards if s.card.numa in (numa, None)))


def numa_parts(node: NodeState, alignment: Alignment, pod: PodRequest) -> Iterator[NodeState]:
    """The cards of each NUMA node that kubelet could be steered to."""
    for numa in sorted(alignment.cpus):
        if gets_cpus(alignment, pod.cpu_wishes, numa):
            yield within_numa(node, numa)


def gets_cpus(alignment: Alignment, wishes: Sequence[CpuWish], steered_to: int | None) -> bool:
    """Whether kubelet would admit a pod whose slots are on that NUMA node, or on none.

    It gives each container the lowest NUMA node that has room, and that has the CPUs which the
    pod's init containers leave for reuse. So an init container without cards can decide for all.
    """
    if steered_to is None and alignment.policy is TopologyPolicy.BEST_EFFORT:
        return True
    if alignment.pod_scope:
        wishes = [CpuWish(peak_cpus(wishes), Role.APP, has_cards=True)]
    free, reusable = dict(alignment.free_cpus), dict[int, int]()
    for wish in wishes:
        room = {numa: count + reusable.get(numa, 0) for numa, count in sorted(free.items())}
        order = sorted(room, key=lambda numa: (not reusable.get(numa), room[numa] < wish.count))
        chosen = order[:1]
        if wish.has_cards and steered_to is not None:
            chosen = [steered_to] if steered_to in room else []
        elif (
            alignment.policy is not TopologyPolicy.SINGLE_NUMA_NODE
            and (width := _width(alignment, wish)) > 1
        ):
            chosen = sorted(room, key=lambda numa: (not reusable.get(numa), -room[numa]))[:width]
        elsewhere = any(count for numa, count in reusable.items() if numa not in chosen)
        if elsewhere or sum(room[numa] for numa in chosen) < wish.count:
            return False
        wanted = wish.count
        for numa in chosen:
            taken = min(wanted, max(room[numa], 0))
            reused = min(taken, reusable.get(numa, 0))
            wanted -= taken
            free[numa] -= taken - reused
            reusable[numa] = (
                reusable.get(numa, 0) - reused + (taken if wish.role is Role.INIT else 0)
            )
    return True


def _width(alignment: Alignment, wish: CpuWish) -> int:
    """The fewest NUMA nodes that have so many CPUs. kubelet prefers no more than that."""
    totals = accumulate(sorted(alignment.cpus.values(), reverse=True))
    return 1 + sum(total < wish.count for total in totals)
