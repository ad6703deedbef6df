"""Volcano's Job, whose tasks are always one gang."""

from msgspec.structs import replace

from gpuslice.core.model.units import Count
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import VolcanoGroup
from gpuslice.offline.workloads.templates import Made, Shape, Workload, copies, in_group, together


class _Task(Shape):
    template: Pod
    name: str = ""
    replicas: Count = 0
    min_available: Count | None = None

    @property
    def least(self) -> int:
        return self.replicas if self.min_available is None else self.min_available


class _JobSpec(Shape):
    tasks: list[_Task]
    min_available: Count = 0
    scheduler_name: str = "volcano"
    priority_class_name: str = ""


def volcano_job(job: Workload) -> Made:
    spec = job.read("spec", _JobSpec)
    size = spec.min_available or sum(task.least for task in spec.tasks)
    group, parts = job.group(VolcanoGroup, job.name, size), []
    for at, task in enumerate(spec.tasks):
        name = f"{job.name}-{task.name or f'default{at}'}"
        pod = in_group(job.template(task.template), group)
        pod.spec = replace(
            pod.spec,
            scheduler_name=pod.spec.scheduler_name or spec.scheduler_name,
            priority_class_name=pod.spec.priority_class_name or spec.priority_class_name,
        )
        parts.append(copies(pod, name, task.replicas))
    return together(parts)._replace(groups=[group], assumes_groups=False)
