"""Kubernetes' own workloads."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpuslice.core.model.units import Count
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Pod
from gpuslice.offline.workloads.templates import (
    Made,
    Shape,
    Workload,
    named,
)

_JOB_INDEX = "batch.kubernetes.io/job-completion-index"


class ReplicatedSpec(Shape):
    template: Pod
    replicas: Count = 1


class Replicated(Workload):
    spec: ReplicatedSpec


def replicas(kind: str, workload: Replicated) -> Made:
    pod, count = workload.template(workload.spec.template, kind), workload.spec.replicas
    return Made(count, (named(pod, f"{workload.name}-{n}") for n in range(count)))


def daemon_set(workload: Replicated) -> Made:
    """One pod, which stands for that of every node."""
    return Made(0, [named(workload.template(workload.spec.template, "DaemonSet"), workload.name)])


class _JobSpec(Shape):
    template: Pod
    parallelism: Count = 1
    completions: int | None = None
    completion_mode: str = ""

    @property
    def at_once(self) -> int:
        if self.completions is None:
            return self.parallelism
        return max(0, min(self.parallelism, self.completions))


class Job(Workload):
    spec: _JobSpec


def job_pods(job: Job, labels: Mapping[str, str] = {}) -> Made:
    pod, name = job.template(job.spec.template, "Job"), job.name
    size = job.metadata.annotations.get(gangs.KAI_JOB_SIZE)
    stamps = {} if size is None or gangs.link_of(pod) else gangs.job_annotations(name, size)
    labels = {**labels, "batch.kubernetes.io/job-name": name, "job-name": name}
    pod = named(pod, name, labels, stamps)

    def member(n: int) -> Pod:
        index = {_JOB_INDEX: str(n)} if job.spec.completion_mode == "Indexed" else {}
        return named(pod, f"{name}-{n}", index, index)

    return Made(job.spec.at_once, map(member, range(job.spec.at_once)))


class _CronJobSpec(Shape):
    job_template: Job


class CronJob(Workload):
    spec: _CronJobSpec


def job_from(template: Job, name: str, namespace: str) -> Job:
    return replace(template, metadata=replace(template.metadata, name=name, namespace=namespace))


def cron_job(cron: CronJob) -> Made:
    return job_pods(job_from(cron.spec.job_template, cron.name, cron.metadata.namespace))
