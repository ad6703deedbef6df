"""An autoscaler in the files keeps its workload's replicas between two bounds."""

from collections.abc import Sequence

from gpuslice.offline.workloads.templates import Fields, Workload

# The paths of the least and the most replicas.
AUTOSCALERS = {
    "HorizontalPodAutoscaler": ("spec.minReplicas", "spec.maxReplicas"),
    "keda.sh/ScaledObject": ("spec.minReplicaCount", "spec.maxReplicaCount"),
}


def scale(autoscaler: Workload, objects: Sequence[Workload]) -> None:
    """One that may scale to zero is planned with the replica that its first request would start."""
    least, most = (autoscaler.count(path, 0) for path in AUTOSCALERS[autoscaler.kind])
    kind = autoscaler.read("spec.scaleTargetRef.kind", str, "Deployment")
    wanted = (autoscaler.namespace, kind, autoscaler.read("spec.scaleTargetRef.name", str, ""))
    for target in (e for e in objects if (e.namespace, e.short_kind, e.metadata.name) == wanted):
        written = target.count("spec.replicas", 1)
        count = max(1, least, min(written, most or written))
        target.body["spec"] = target.read("spec", Fields, {}) | {"replicas": count}
        if count != written:
            target.assume(f"its autoscaler {autoscaler.name} makes its replicas {count}")
