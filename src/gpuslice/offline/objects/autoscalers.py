"""An autoscaler in the files keeps its workload's replicas between two bounds."""

from gpuslice.offline.workloads.kinds import WORKLOADS
from gpuslice.offline.workloads.templates import Fields, Workload

# The paths of the least and the most replicas.
AUTOSCALERS = {
    "HorizontalPodAutoscaler": ("spec.minReplicas", "spec.maxReplicas"),
    "keda.sh/ScaledObject": ("spec.minReplicaCount", "spec.maxReplicaCount"),
}


def scale(autoscaler: Workload) -> None:
    """One that may scale to zero is planned with the replica that its first request would start."""
    least, most = (autoscaler.count(path, 0) for path in AUTOSCALERS[autoscaler.kind])
    kind = autoscaler.read("spec.scaleTargetRef.kind", str, "Deployment")
    name = autoscaler.read("spec.scaleTargetRef.name", str, "")
    kinds = (each for each in WORKLOADS if each.rpartition("/")[2] == kind)
    targets = (autoscaler.files.named(each, autoscaler.namespace).get(name) for each in kinds)
    for target in filter(None, targets):
        written = target.count("spec.replicas", 1)
        count = max(1, least, min(written, most or written))
        target.body["spec"] = target.read("spec", Fields, {}) | {"replicas": count}
        if count != written:
            target.assume(f"its autoscaler {autoscaler.name} makes its replicas {count}")
