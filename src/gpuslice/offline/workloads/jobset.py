"""A JobSet, which is several Jobs."""

from collections.abc import Iterator, Sequence

from msgspec import field

from gpuslice.core.model.units import Count
from gpuslice.kube.objects import Metadata, Pod
from gpuslice.offline.workloads.built_in import JobSpec, job_pods
from gpuslice.offline.workloads.templates import Made, Role, Shape, Workload


class _Job(Shape):
    spec: JobSpec
    metadata: Metadata = field(default_factory=Metadata)


class ReplicatedJob(Shape):
    name: str
    template: _Job
    replicas: Count = 1


def job_set(workload: Workload) -> Made:
    return replicated_jobs(workload, workload.read("spec.replicatedJobs", list[ReplicatedJob]))


def replicated_jobs(workload: Workload, parts: Sequence[ReplicatedJob]) -> Made:
    def pods() -> Iterator[Pod]:
        for part in parts:
            spec, annotations = part.template.spec, part.template.metadata.annotations
            spec.completion_mode = spec.completion_mode or "Indexed"
            for n in range(part.replicas if spec.at_once else 0):
                labels = {
                    "jobset.sigs.k8s.io/jobset-name": workload.name,
                    "jobset.sigs.k8s.io/replicatedjob-name": part.name,
                    "jobset.sigs.k8s.io/job-index": str(n),
                }
                name = f"{workload.name}-{part.name}-{n}"
                yield from job_pods(workload, spec, name, annotations, labels).pods

    jobs = ((part.template.spec, part.replicas) for part in parts)
    return Made([Role(workload.template(e.template), n * e.at_once) for e, n in jobs], pods())
