"""Kubeflow's first generation: jobs with a number of pods for each role, and notebooks."""

from collections.abc import Iterator

from gpuslice.core.model.units import Count
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import CoschedulingGroup, VolcanoGroup
from gpuslice.offline.workloads.templates import (
    Made,
    Role,
    Shape,
    Workload,
    copies,
    hinted_kind,
    in_group,
    is_grouped,
    named,
    shaped,
)


class _Replicas(Shape):
    template: Pod
    replicas: Count | None = None


class _SchedulingPolicy(Shape):
    min_available: Count | None = None
    schedule_timeout_seconds: Count | None = None


def training_job(job: Workload, roles: str, workers: int = 1) -> Made:
    """`workers` is how many there are of those if the job does not say."""
    by_name: dict[str, Role] = {}
    for name, fields in job.read(roles, dict[str, object]).items():
        part = shaped(fields, _Replicas, f"{roles}.{name}")
        usual = workers if name.lower() == "worker" else 1
        size = usual if part.replicas is None else part.replicas
        by_name[name] = Role(job.template(part.template), size)
    policy = job.read("spec.runPolicy.schedulingPolicy", _SchedulingPolicy, None)
    templates = [each.template for each in by_name.values()]
    kind, group = hinted_kind(templates), None
    if (kind or policy) and not is_grouped(templates):
        policy, count = policy or _SchedulingPolicy(), sum(e.size for e in by_name.values())
        size = count if policy.min_available is None else policy.min_available
        timeout = None if kind is VolcanoGroup else policy.schedule_timeout_seconds
        group = job.group(kind or CoschedulingGroup, job.name, size, timeout)

    def pods() -> Iterator[Pod]:
        for name, role in by_name.items():
            pod = in_group(role.template, group)
            for n in range(role.size):
                labels = {
                    "training.kubeflow.org/job-name": job.name,
                    "training.kubeflow.org/replica-type": name.lower(),
                    "training.kubeflow.org/replica-index": str(n),
                }
                yield named(pod, f"{job.name}-{name.lower()}-{n}", labels)

    return Made(list(by_name.values()), pods(), [group] if group else [])


def notebook(workload: Workload) -> Made:
    """Its pod has the Notebook's own labels and annotations."""
    own = workload.metadata
    annotations = {
        key: value
        for key, value in own.annotations.items()
        if "kubectl" not in key and "notebook" not in key
    }
    pod = named(workload.read("spec.template", Pod), workload.name, own.labels, annotations)
    count = 0 if "kubeflow-resource-stopped" in own.annotations else 1
    return copies(workload.template(pod), workload.name, count)
