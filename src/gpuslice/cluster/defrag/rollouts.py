"""Workloads that run pods of several templates, as told by the labels of their controllers.

An evicted pod of theirs may come back with another size, or not at all.
"""

from collections import defaultdict
from collections.abc import Iterable

from gpuslice.kube.objects import Pod

# Of a Deployment, of Argo's Rollout, and of a StatefulSet or a CloneSet.
_REVISIONS = "pod-template-hash", "rollouts-pod-template-hash", "controller-revision-hash"


def rolling_out(pods: Iterable[Pod]) -> set[str]:
    """The UIDs of all pods of such workloads."""
    workloads = defaultdict[tuple[str, str, str], list[tuple[str, str]]](list)
    for pod in pods:
        labels, owner = pod.metadata.labels, pod.controller
        if owner and (revision := next((labels[key] for key in _REVISIONS if key in labels), "")):
            # A ReplicaSet has the name of its Deployment and then the revision.
            workload = pod.namespace, owner.kind, owner.name.removesuffix(f"-{revision}")
            workloads[workload].append((pod.metadata.uid, revision))
    mixed = (each for each in workloads.values() if len({revision for _, revision in each}) > 1)
    return {uid for members in mixed for uid, _ in members}
