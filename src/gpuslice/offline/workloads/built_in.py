"""Kubernetes' own workloads, and others of the same shapes."""

from collections.abc import Mapping

from gpuslice.core.model.units import Count
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Pod
from gpuslice.offline.workloads.templates import Made, Role, Shape, Workload, copies, named

_JOB_INDEX = "batch.kubernetes.io/job-completion-index"


def replicated(
    workload: Workload, template: str = "spec.template", replicas: str = "spec.replicas"
) -> Made:
    count = workload.count(replicas, 1)
    return copies(workload.template(workload.read(template, Pod)), workload.name, count)


def daemon_set(workload: Workload) -> Made:
    """One pod, which stands for that of every node."""
    pod = named(workload.template(workload.read("spec.template", Pod)), workload.name)
    return Made([Role(pod, 1)], [pod])


class JobSpec(Shape):
    template: Pod
    parallelism: Count = 1
    completions: int | None = None
    completion_mode: str = ""

    @property
    def at_once(self) -> int:
        if self.completions is None:
            return self.parallelism
        return max(0, min(self.parallelism, self.completions))


def job(workload: Workload, spec: str = "spec", jobs: int = 1) -> Made:
    """`jobs` is the number of such Jobs that run at once."""
    own = workload.read(spec, JobSpec)
    if jobs > 1:
        own.parallelism = own.at_once * jobs
        own.completions = None
    beside = f"{spec.removesuffix('spec')}metadata.annotations"
    return job_pods(workload, own, workload.name, workload.read(beside, dict[str, str], {}))


def scaled_job(workload: Workload) -> Made:
    """KEDA lowers a minimum that is above the maximum."""
    least = workload.count("spec.minReplicaCount", 1)
    jobs = min(least, workload.count("spec.maxReplicaCount", least))
    return job(workload, "spec.jobTargetRef", jobs)


def job_pods(
    workload: Workload,
    spec: JobSpec,
    name: str,
    annotations: Mapping[str, str],
    labels: Mapping[str, str] = {},
) -> Made:
    """The pods of the Job of that name and with those annotations."""
    pod = workload.template(spec.template, "Job", name)
    size = annotations.get(gangs.KAI_JOB_SIZE)
    stamps = {} if size is None or gangs.link_of(pod) else gangs.job_annotations(name, size)
    labels = {**labels, "batch.kubernetes.io/job-name": name, "job-name": name}
    pod = named(pod, name, labels, stamps)

    def member(n: int) -> Pod:
        index = {_JOB_INDEX: str(n)} if spec.completion_mode == "Indexed" else {}
        return named(pod, f"{name}-{n}", index, index)

    return Made([Role(pod, spec.at_once)], map(member, range(spec.at_once)))


def rollout(workload: Workload) -> Made:
    """Argo's may take its template from a Deployment."""
    if not (name := workload.read("spec.workloadRef.name", str, "")):
        return replicated(workload)
    source = workload.uses(workload.read("spec.workloadRef.kind", str, "Deployment"), name)
    if source is None:
        workload.assume(f"its template is in {name}, which is not in the files")
        return Made([], [])
    pod = workload.template(source.read("spec.template", Pod))
    if workload.read("spec.workloadRef.scaleDown", str, "") in ("onsuccess", "progressively"):
        source.is_replaced = True
    return copies(pod, workload.name, workload.count("spec.replicas", 1))
