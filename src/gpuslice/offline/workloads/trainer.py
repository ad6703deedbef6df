"""Kubeflow Trainer's TrainJob: its runtime's JobSet, with the job's own numbers put in."""

from collections.abc import Iterator
from typing import Any

from msgspec import field

from gpuslice.core.model.units import Count
from gpuslice.kube.pod_groups import CoschedulingGroup, PodGroup, VolcanoGroup
from gpuslice.offline.workloads.jobset import ReplicatedJob, replicated_jobs
from gpuslice.offline.workloads.templates import Fields, Made, Shape, Workload, in_group, shaped

_GROUP = "trainer.kubeflow.org/"
_STEP = _GROUP + "trainjob-ancestor-step"
_NODE = "node"  # the name of the training Job, and of its container
_JOBS = "spec.template.spec.replicatedJobs"


class _Target(Shape):
    name: str


class _Override(Shape):
    target_jobs: list[_Target] = field(default_factory=list)


def train_job(job: Workload) -> Made:
    kind = job.read("spec.runtimeRef.kind", str, "ClusterTrainingRuntime")
    name = job.read("spec.runtimeRef.name", str, "")
    runtime = job.uses(_GROUP + kind, name)
    if runtime is None:
        job.assume(f"the runtime {name} is not in the files, so only spec.trainer is planned")

    def policy(path: str, shape: Any, default: Any) -> Any:
        return runtime.read(f"spec.{path}", shape, default) if runtime else default

    bare = [_patch(_NODE, {"spec": {"containers": [{"name": _NODE}]}})]
    jobs = runtime.read(_JOBS, list[Fields]) if runtime else bare
    written = shaped(jobs, list[ReplicatedJob], _JOBS)
    trainers = [e.name for e in written if e.template.metadata.labels.get(_STEP) == "trainer"]
    trainers = trainers or [_NODE]
    nodes = job.count("spec.trainer.numNodes", policy("mlPolicy.numNodes", Count, 1))
    sizes = dict.fromkeys(trainers, nodes)
    if policy("mlPolicy.mpi", Fields, None) is not None:  # the trainer is then the launcher
        sizes = {_NODE: nodes}
        if policy("mlPolicy.mpi.runLauncherAsNode", bool, False):
            sizes, trainers = {_NODE: max(1, nodes - 1)}, [*trainers, _NODE]
        else:
            trainers = [_NODE]

    names = [each.name for each in written]
    main = {"name": _NODE, "resources": job.read("spec.trainer.resourcesPerNode", Fields, {})}
    patches = [_patch(each, {"spec": {"containers": [main]}}) for each in dict.fromkeys(trainers)]
    for patch in (*_overrides(job), *patches):
        if patch.get("name") in names:
            jobs = job.files.merged(jobs, [patch])
    parts = shaped(jobs, list[ReplicatedJob], _JOBS)
    for part in parts:
        if part.name in sizes:
            part.template.spec.parallelism, part.template.spec.completions = sizes[part.name], None
    made, group = replicated_jobs(job, parts), None
    for key, system in (("coscheduling", CoschedulingGroup), ("volcano", VolcanoGroup)):
        if policy(f"podGroupPolicy.{key}", Fields, None) is not None:
            timeout = policy(f"podGroupPolicy.{key}.scheduleTimeoutSeconds", Count, None)
            group = job.group(system, job.name, made.size, timeout)
    groups: list[PodGroup] = [group] if group else []
    return Made(made.roles, (in_group(pod, group) for pod in made.pods), groups, False)


def _patch(job: str, pod: Fields) -> Fields:
    return {"name": job, "template": {"spec": {"template": pod}}}


def _overrides(job: Workload) -> Iterator[Fields]:
    """Each release has had its own way to change the runtime's pods."""
    for key in ("podSpecOverrides", "podTemplateOverrides"):
        for each in job.read(f"spec.{key}", list[Fields], []):
            for target in shaped(each, _Override, f"spec.{key}").target_jobs:
                yield _patch(target.name, {"spec": each} if key == "podSpecOverrides" else each)
    for patch in job.read("spec.runtimePatches", list[Fields], []):
        each = patch
        for key in ("trainingRuntimeSpec", "template", "spec"):
            each = shaped(each.get(key, {}), Fields, f"spec.runtimePatches: {key}")
        yield from shaped(each.get("replicatedJobs", []), list[Fields], "spec.runtimePatches")
