"""Nodes that take no new pods, whatever room their cards have."""

import enum

from msgspec.structs import replace

from gpuslice.kube.objects import KubeNode, Taint
from gpuslice.kube.selectors import CORDON, SOFT

_CORDONS = (
    CORDON.key,
    # The autoscalers set these on a node that they drain.
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",  # before Karpenter 1.0
)
# Kubernetes sets these for a node's conditions. Other taints, a pod may well tolerate.
_CONDITIONS = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
_TAINTS_BY_READY = {
    "False": "node.kubernetes.io/not-ready",
    "Unknown": "node.kubernetes.io/unreachable",
}


class NodeClosed(enum.StrEnum):
    """The value completes "the node is ...", and is public."""

    CORDONED = "cordoned"
    NOT_READY = "not ready"


def why_closed(node: KubeNode) -> NodeClosed | None:
    keys = [taint.key for taint in node.spec.taints if taint.effect != SOFT]
    if any(key.startswith(_CONDITIONS) and key != CORDON.key for key in keys):
        return NodeClosed.NOT_READY
    if node.spec.unschedulable or any(key in _CORDONS for key in keys):
        return NodeClosed.CORDONED
    return None


def with_ready_taint(node: KubeNode) -> KubeNode:
    """The node with the taint that Kubernetes is about to set, if it is not ready."""
    ready = node.status.ready
    key = ready and _TAINTS_BY_READY.get(str(ready.status))
    if not key or (taint := Taint(key, "NoSchedule")) in node.spec.taints:
        return node
    return replace(node, spec=replace(node.spec, taints=[*node.spec.taints, taint]))
