"""KubeRay's RayCluster, which is one head and groups of workers, and the kinds that make one."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.core.model.units import Count
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Container, Pod, PodSpec, Resources
from gpuslice.kube.pod_groups import CoschedulingGroup, VolcanoGroup
from gpuslice.offline.objects.requests import Sign
from gpuslice.offline.workloads.templates import (
    SCHEDULER_OF,
    Made,
    Role,
    Shape,
    Workload,
    copies,
    in_group,
    named,
    together,
)

_SUBMITTER = Container("ray-job-submitter", Resources(requests={"cpu": "500m", "memory": "200Mi"}))


class _RayHead(Shape):
    template: Pod


class _RayWorkers(Shape):
    template: Pod
    group_name: str = ""
    replicas: Count = 0
    min_replicas: Count = 0
    max_replicas: Count = 2**31 - 1
    num_of_hosts: Count = 1
    suspend: bool = False

    def pods_for(self, replicas: int) -> int:
        within = min(max(replicas, self.min_replicas), self.max_replicas)
        return 0 if self.suspend else within * self.num_of_hosts


class _RaySpec(Shape):
    head_group_spec: _RayHead | None = None
    worker_group_specs: tuple[_RayWorkers, ...] = ()
    enable_in_tree_autoscaling: bool = False


def cluster(ray: Workload, spec: str = "spec") -> Made:
    own = ray.read(spec, _RaySpec, _RaySpec())
    heads, workers = [own.head_group_spec] if own.head_group_spec else [], own.worker_group_specs
    count = len(heads) + sum(each.pods_for(each.replicas) for each in workers)
    _note_logical_cards(ray)
    labels, group = ray.metadata.labels, None
    if labels.get("ray.io/scheduler-name") == "volcano" or "volcano.sh/queue-name" in labels:
        least = len(heads) + sum(each.pods_for(0) for each in workers)
        size = least if own.enable_in_tree_autoscaling else count
        group = ray.group(VolcanoGroup, f"ray-{ray.name}-pg", size)
    elif "ray.io/gang-scheduling-enabled" in labels:
        group = ray.group(CoschedulingGroup, ray.name, count)

    def template(pod: Pod, role: str, part: str) -> Pod:
        pod = in_group(ray.template(pod, "RayCluster"), group)
        if group:
            pod.spec = replace(pod.spec, scheduler_name=SCHEDULER_OF[type(group)])
        labels = {gangs.RAY_CLUSTER: ray.name, "ray.io/node-type": role, "ray.io/group": part}
        return named(pod, f"{ray.name}-{role}", labels)

    def parts() -> Iterator[Made]:
        for head in heads:
            pod = template(head.template, "head", "headgroup")
            yield Made([Role(pod, 1)], [pod])
        for at, part in enumerate(workers):
            name = part.group_name or f"group{at}"
            pod = template(part.template, "worker", name)
            yield copies(pod, f"{ray.name}-{name}-worker", part.pods_for(part.replicas))

    return together(parts())._replace(groups=[group] if group else [])


def _note_logical_cards(ray: Workload) -> None:
    """A group can tell Ray that it has cards, which asks Kubernetes for none."""
    hints = (
        each for each in ray.requests if each.sign is Sign.HINT and "template" not in each.path
    )
    logical = [each for each in hints if each.path[-1:] in (("rayStartParams",), ("resources",))]
    ray.files.note_read(each.mark for each in logical)
    if logical and logical == ray.requests:
        ray.assume(f"{logical[0].key} in {logical[0].where} is for Ray alone, and books no card")


def job(ray: Workload) -> Made:
    """With `clusterSelector` it has no cluster of its own."""
    parts = [cluster(ray, "spec.rayClusterSpec")]
    if ray.read("spec.submissionMode", str, "K8sJobMode") == "K8sJobMode":
        pod = ray.read("spec.submitterPodTemplate", Pod, Pod(spec=PodSpec([_SUBMITTER])))
        parts.append(copies(ray.template(pod, "Job"), f"{ray.name}-submitter", 1))
    return together(parts)
