"""A JobSet, which is several Jobs."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.core.model.units import Count
from gpuslice.kube.objects import Pod
from gpuslice.offline.workloads.built_in import Job, job_from, job_pods
from gpuslice.offline.workloads.templates import (
    Made,
    Shape,
    Workload,
)


class _ReplicatedJob(Shape):
    name: str
    template: Job
    replicas: Count = 1


class _JobSetSpec(Shape):
    replicated_jobs: list[_ReplicatedJob]


class JobSet(Workload):
    spec: _JobSetSpec


def job_set_pods(job_set: JobSet) -> Made:
    parts = [each for each in job_set.spec.replicated_jobs if each.template.spec.at_once]

    def pods() -> Iterator[Pod]:
        for part in parts:
            job_set.template(part.template.spec.template, "JobSet")
            mode = part.template.spec.completion_mode or "Indexed"
            template = replace(
                part.template, spec=replace(part.template.spec, completion_mode=mode)
            )
            for n in range(part.replicas):
                name = f"{job_set.name}-{part.name}-{n}"
                labels = {
                    "jobset.sigs.k8s.io/jobset-name": job_set.name,
                    "jobset.sigs.k8s.io/replicatedjob-name": part.name,
                    "jobset.sigs.k8s.io/job-index": str(n),
                }
                job = job_from(template, name, job_set.metadata.namespace)
                yield from job_pods(job, labels).pods

    return Made(sum(each.replicas * each.template.spec.at_once for each in parts), pods())
