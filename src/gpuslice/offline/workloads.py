"""The pods and PodGroups that each kind of workload's controller would create.

To add a kind, write its shape and a function from that to `Made`, and list them in `WORKLOADS`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import Count
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Metadata, Owner, Pod
from gpuslice.kube.pod_groups import CoschedulingGroup, PodGroup, PodGroupSpec, VolcanoGroup

_JOB_INDEX = "batch.kubernetes.io/job-completion-index"
# An operator's own flags decide whether it makes PodGroups, so a manifest only hints at that.
_GROUPS_OF = {"volcano": VolcanoGroup, "scheduler-plugins-scheduler": CoschedulingGroup}
_SCHEDULER_OF = {kind: name for name, kind in _GROUPS_OF.items()}


class Made(NamedTuple):
    """It is iterated only once its size has been found to be within the limits."""

    size: int
    pods: Iterable[Pod]
    groups: Iterable[PodGroup] = ()


class _Shape(Struct, rename="camel", kw_only=True):
    pass


class Workload(_Shape, kw_only=True):
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def name(self) -> str:
        return (self.metadata.name or self.metadata.generate_name).rstrip("-")

    def template(self, pod: Pod, kind: str, name: str = "") -> Pod:
        """The pod in this workload's namespace, owned by the object of that kind and name."""
        if not self.name:
            raise InputError("metadata.name is missing")
        if not pod.spec.containers:
            raise InputError(f"{self.name} has no spec.containers")
        owners = [Owner(kind, name or self.name, controller=True)]
        metadata = replace(pod.metadata, namespace=self.metadata.namespace, owner_references=owners)
        return Pod(metadata, pod.spec)

    def group(self, kind: type[PodGroup], name: str, size: int, timeout: Any = None) -> PodGroup:
        spec = PodGroupSpec(min_member=size, schedule_timeout_seconds=timeout)
        return kind(Metadata(name=name, namespace=self.metadata.namespace), spec)


def _named(
    pod: Pod, name: str, labels: Mapping[str, str] = {}, annotations: Mapping[str, str] = {}
) -> Pod:
    old = pod.metadata
    labels = {**old.labels, **labels} if labels else old.labels
    annotations = {**old.annotations, **annotations} if annotations else old.annotations
    return Pod(replace(old, name=name, labels=labels, annotations=annotations), pod.spec)


def _in_group(pod: Pod, group: PodGroup | None) -> Pod:
    if group is None:
        return pod
    if isinstance(group, VolcanoGroup):
        return _named(pod, pod.name, annotations={gangs.VOLCANO_GROUP: group.metadata.name})
    return _named(pod, pod.name, {gangs.COSCHEDULING_GROUP: group.metadata.name})


# Kubernetes' own


class _ReplicatedSpec(_Shape):
    template: Pod
    replicas: Count = 1


class _Replicated(Workload):
    spec: _ReplicatedSpec


def _replicas(kind: str, workload: _Replicated) -> Made:
    pod, count = workload.template(workload.spec.template, kind), workload.spec.replicas
    return Made(count, (_named(pod, f"{workload.name}-{n}") for n in range(count)))


def _daemon_set(workload: _Replicated) -> Made:
    """One pod, which stands for that of every node."""
    return Made(0, [_named(workload.template(workload.spec.template, "DaemonSet"), workload.name)])


class _JobSpec(_Shape):
    template: Pod
    parallelism: Count = 1
    completions: int | None = None
    completion_mode: str = ""

    @property
    def at_once(self) -> int:
        if self.completions is None:
            return self.parallelism
        return max(0, min(self.parallelism, self.completions))


class _Job(Workload):
    spec: _JobSpec


def _job(job: _Job, labels: Mapping[str, str] = {}) -> Made:
    pod, name = job.template(job.spec.template, "Job"), job.name
    size = job.metadata.annotations.get(gangs.KAI_JOB_SIZE)
    stamps = {} if size is None or gangs.link_of(pod) else gangs.job_annotations(name, size)
    labels = {**labels, "batch.kubernetes.io/job-name": name, "job-name": name}
    pod = _named(pod, name, labels, stamps)

    def member(n: int) -> Pod:
        index = {_JOB_INDEX: str(n)} if job.spec.completion_mode == "Indexed" else {}
        return _named(pod, f"{name}-{n}", index, index)

    return Made(job.spec.at_once, map(member, range(job.spec.at_once)))


class _CronJobSpec(_Shape):
    job_template: _Job


class _CronJob(Workload):
    spec: _CronJobSpec


def _job_from(template: _Job, name: str, namespace: str) -> _Job:
    return replace(template, metadata=replace(template.metadata, name=name, namespace=namespace))


def _cron_job(cron: _CronJob) -> Made:
    return _job(_job_from(cron.spec.job_template, cron.name, cron.metadata.namespace))


# JobSet


class _ReplicatedJob(_Shape):
    name: str
    template: _Job
    replicas: Count = 1


class _JobSetSpec(_Shape):
    replicated_jobs: list[_ReplicatedJob]


class _JobSet(Workload):
    spec: _JobSetSpec


def _job_set(job_set: _JobSet) -> Made:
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
                yield from _job(_job_from(template, name, job_set.metadata.namespace), labels).pods

    return Made(sum(each.replicas * each.template.spec.at_once for each in parts), pods())


# Kubeflow's training operator


class _SchedulingPolicy(_Shape):
    min_available: Count | None = None
    schedule_timeout_seconds: Count | None = None


class _RunPolicy(_Shape):
    scheduling_policy: _SchedulingPolicy | None = None


class _PyTorchSpec(_Shape):
    pytorch_replica_specs: dict[str, _ReplicatedSpec]
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)


class _PyTorchJob(Workload):
    spec: _PyTorchSpec


def _pytorch_job(job: _PyTorchJob) -> Made:
    roles, policy = job.spec.pytorch_replica_specs, job.spec.run_policy.scheduling_policy
    count = sum(each.replicas for each in roles.values())
    kind, group = _hinted(each.template for each in roles.values()), None
    if kind or policy:
        policy = policy or _SchedulingPolicy()
        size = count if policy.min_available is None else policy.min_available
        timeout = None if kind is VolcanoGroup else policy.schedule_timeout_seconds
        group = job.group(kind or CoschedulingGroup, job.name, size, timeout)

    def pods() -> Iterator[Pod]:
        for role, part in roles.items():
            pod = _in_group(job.template(part.template, "PyTorchJob"), group)
            for n in range(part.replicas):
                labels = {
                    "training.kubeflow.org/job-name": job.name,
                    "training.kubeflow.org/replica-type": role.lower(),
                    "training.kubeflow.org/replica-index": str(n),
                }
                yield _named(pod, f"{job.name}-{role.lower()}-{n}", labels)

    return Made(count, pods(), [group] if group else [])


def _hinted(templates: Iterable[Pod]) -> type[PodGroup] | None:
    return next(
        filter(None, (_GROUPS_OF.get(each.spec.scheduler_name) for each in templates)), None
    )


# KubeRay


class _RayHead(_Shape):
    template: Pod


class _RayWorkers(_Shape):
    group_name: str
    template: Pod
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Count = 1
    suspend: bool = False

    def pods_for(self, replicas: int) -> int:
        within = min(max(replicas, self.min_replicas), self.max_replicas)
        return 0 if self.suspend else within * self.num_of_hosts


class _RaySpec(_Shape):
    head_group_spec: _RayHead
    worker_group_specs: list[_RayWorkers] = []
    enable_in_tree_autoscaling: bool = False


class _RayCluster(Workload):
    spec: _RaySpec


def _ray_cluster(ray: _RayCluster) -> Made:
    head, workers = ray.spec.head_group_spec.template, ray.spec.worker_group_specs
    count = 1 + sum(each.pods_for(each.replicas) for each in workers)
    own, group = ray.metadata.labels, None
    if own.get("ray.io/scheduler-name") == "volcano" or "volcano.sh/queue-name" in own:
        least = 1 + sum(each.pods_for(0) for each in workers)
        size = least if ray.spec.enable_in_tree_autoscaling else count
        group = ray.group(VolcanoGroup, f"ray-{ray.name}-pg", size)
    elif "ray.io/gang-scheduling-enabled" in own:
        group = ray.group(CoschedulingGroup, ray.name, count)

    def template(pod: Pod, role: str, part: str) -> Pod:
        pod = _in_group(ray.template(pod, "RayCluster"), group)
        if group:
            pod.spec = replace(pod.spec, scheduler_name=_SCHEDULER_OF[type(group)])
        labels = {gangs.RAY_CLUSTER: ray.name, "ray.io/node-type": role, "ray.io/group": part}
        return _named(pod, f"{ray.name}-{role}", labels)

    def pods() -> Iterator[Pod]:
        yield template(head, "head", "headgroup")
        for part in workers:
            pod = template(part.template, "worker", part.group_name)
            for n in range(part.pods_for(part.replicas)):
                yield _named(pod, f"{ray.name}-{part.group_name}-worker-{n}")

    return Made(count, pods(), [group] if group else [])


# LeaderWorkerSet


class _LeaderAndWorkers(_Shape):
    worker_template: Pod
    leader_template: Pod | None = None
    size: Annotated[int, Meta(ge=1)] = 1


class _LeaderWorkerSpec(_Shape):
    leader_worker_template: _LeaderAndWorkers
    replicas: Count = 1
    startup_policy: str = "LeaderCreated"


class _LeaderWorkerSet(Workload):
    spec: _LeaderWorkerSpec


def _leader_worker_set(lws: _LeaderWorkerSet) -> Made:
    """Its pods have no revision, which is a hash that only the controller can compute."""
    spec, each = lws.spec, lws.spec.leader_worker_template
    leader, worker = each.leader_template or each.worker_template, each.worker_template

    def group(index: int) -> PodGroup | None:
        if _hinted([leader, worker]) is not VolcanoGroup:
            return None
        size = 1 if spec.startup_policy == "LeaderReady" else each.size
        return lws.group(VolcanoGroup, f"{lws.name}-{index}", size)

    def pods(index: int) -> Iterator[Pod]:
        name, own = f"{lws.name}-{index}", group(index)
        labels = {gangs.LWS_NAME: lws.name, gangs.LWS_GROUP: str(index)}
        size = {"leaderworkerset.sigs.k8s.io/size": str(each.size)}
        pod = _in_group(lws.template(leader, "StatefulSet"), own)
        yield _named(pod, name, labels | {gangs.LWS_WORKER: "0"}, size)
        pod = _in_group(lws.template(worker, "StatefulSet", name), own)
        for n in range(1, each.size):
            yield _named(pod, f"{name}-{n}", labels | {gangs.LWS_WORKER: str(n)}, size)

    indexes = range(spec.replicas)
    groups = filter(None, map(group, indexes))
    return Made(spec.replicas * each.size, chain.from_iterable(map(pods, indexes)), groups)


# By kind, which for a custom resource has its API group before it.
WORKLOADS: dict[str, tuple[type[Workload], Callable[[Any], Made]]] = {
    **{
        kind: (_Replicated, partial(_replicas, kind))
        for kind in ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")
    },
    "DaemonSet": (_Replicated, _daemon_set),
    "Job": (_Job, _job),
    "CronJob": (_CronJob, _cron_job),
    "jobset.x-k8s.io/JobSet": (_JobSet, _job_set),
    "kubeflow.org/PyTorchJob": (_PyTorchJob, _pytorch_job),
    "ray.io/RayCluster": (_RayCluster, _ray_cluster),
    "leaderworkerset.x-k8s.io/LeaderWorkerSet": (_LeaderWorkerSet, _leader_worker_set),
}
