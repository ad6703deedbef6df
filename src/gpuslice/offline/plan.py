"""Placing pods one after another on a snapshot, with the scheduler's own ledger and placement."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.errors import InvalidRequest
from gpuslice.core.grants import Grants
from gpuslice.core.ledger import Booking, Ledger, NodeState
from gpuslice.core.placement import place
from gpuslice.core.policies import Policy
from gpuslice.core.refusals import explain
from gpuslice.core.requests import PodRequest
from gpuslice.dialects import native
from gpuslice.dialects.foreign import foreign_field
from gpuslice.kube import resources
from gpuslice.kube.objects import Pod
from gpuslice.offline.cluster import Cluster
from gpuslice.offline.manifests import PodTemplate, with_suffix
from gpuslice.offline.selectors import ruled_out


class Outcome(Struct, frozen=True):
    pod: Pod
    status: Literal["placed", "waiting", "invalid"]
    node: str | None = None
    reason: str | None = None
    grants: Grants = ()


def plan(
    cluster: Cluster, templates: Iterable[PodTemplate], policy: Policy
) -> tuple[list[Outcome], list[NodeState]]:
    ledger = Ledger(cluster.nodes.values(), cluster.bookings)
    outcomes = []
    for number, pod in enumerate(_pods(cluster, templates)):
        try:
            request = _request(pod)
        except InvalidRequest as error:
            outcomes.append(Outcome(pod, "invalid", reason=f"pod {pod.full_name}: {error}"))
            continue
        outcome = _place(cluster, ledger, pod, request, policy)
        outcomes.append(outcome)
        if outcome.node is not None:
            booking = Booking(
                owner=pod.full_name,
                node=outcome.node,
                grants=outcome.grants,
                cpu_milli=request.cpu_milli,
                host_memory_mib=request.host_memory_mib,
            )
            ledger.book(f"planned {number}", booking)
    return outcomes, ledger.states()


def _pods(cluster: Cluster, templates: Iterable[PodTemplate]) -> Iterator[Pod]:
    for template in templates:
        if not template.on_every_node:
            yield template.pod
            continue
        for name in _candidates(cluster, template.pod)[0]:
            pod = with_suffix(template.pod, name)
            yield replace(pod, spec=replace(pod.spec, node_name=name))


def _request(pod: Pod) -> PodRequest:
    if key := foreign_field(pod):
        raise InvalidRequest(
            f"{key} is not supported yet; ask with {native.GPU} or {native.MEMORY}"
        )
    return replace(
        native.pod_request(pod),
        cpu_milli=resources.cpu_milli(pod),
        host_memory_mib=resources.host_memory_mib(pod),
    )


def _place(
    cluster: Cluster, ledger: Ledger, pod: Pod, request: PodRequest, policy: Policy
) -> Outcome:
    subject = f"pod {pod.full_name}"
    if pod.spec.node_name and pod.spec.node_name not in cluster.nodes:
        reason = f"{subject} names the node {pod.spec.node_name}, which is not in the cluster."
        return Outcome(pod, "waiting", reason=reason)
    names, skipped = _candidates(cluster, pod)
    nodes = [ledger.state(name) for name in names]
    if placement := place(nodes, request, policy):
        return Outcome(pod, "placed", placement.node, grants=placement.grants)
    return Outcome(pod, "waiting", reason=explain(subject, request, nodes, skipped))


def _candidates(cluster: Cluster, pod: Pod) -> tuple[list[str], Counter[str]]:
    pinned = pod.spec.node_name
    names = []
    skipped: Counter[str] = Counter()
    for name in [pinned] if pinned else cluster.nodes:
        kube_node = cluster.kube_nodes.get(name)
        if why := kube_node and ruled_out(pod, kube_node, bool(pinned)):
            skipped[why] += 1
        else:
            names.append(name)
    return names, skipped
