"""The PyTorchJob of Kubeflow's training operator."""

from collections.abc import Iterator

from msgspec import field

from gpuslice.core.model.units import Count
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import CoschedulingGroup, VolcanoGroup
from gpuslice.offline.workloads.built_in import ReplicatedSpec
from gpuslice.offline.workloads.templates import (
    Made,
    Shape,
    Workload,
    hinted_kind,
    in_group,
    is_grouped,
    named,
)


class _SchedulingPolicy(Shape):
    min_available: Count | None = None
    schedule_timeout_seconds: Count | None = None


class _RunPolicy(Shape):
    scheduling_policy: _SchedulingPolicy | None = None


class _PyTorchSpec(Shape):
    pytorch_replica_specs: dict[str, ReplicatedSpec]
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)


class PyTorchJob(Workload):
    spec: _PyTorchSpec


def pytorch_job(job: PyTorchJob) -> Made:
    roles, policy = job.spec.pytorch_replica_specs, job.spec.run_policy.scheduling_policy
    count = sum(each.replicas for each in roles.values())
    templates = [each.template for each in roles.values()]
    kind, group = hinted_kind(templates), None
    if (kind or policy) and not is_grouped(templates):
        policy = policy or _SchedulingPolicy()
        size = count if policy.min_available is None else policy.min_available
        timeout = None if kind is VolcanoGroup else policy.schedule_timeout_seconds
        group = job.group(kind or CoschedulingGroup, job.name, size, timeout)

    def pods() -> Iterator[Pod]:
        for role, part in roles.items():
            pod = in_group(job.template(part.template, "PyTorchJob"), group)
            for n in range(part.replicas):
                labels = {
                    "training.kubeflow.org/job-name": job.name,
                    "training.kubeflow.org/replica-type": role.lower(),
                    "training.kubeflow.org/replica-index": str(n),
                }
                yield named(pod, f"{job.name}-{role.lower()}-{n}", labels)

    return Made(count, pods(), [group] if group else [])
