"""KubeRay's RayCluster: one head, and groups of workers."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuslice.core.model.units import Count
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import CoschedulingGroup, VolcanoGroup
from gpuslice.offline.workloads.templates import (
    SCHEDULER_OF,
    Made,
    Shape,
    Workload,
    in_group,
    named,
)


class _RayHead(Shape):
    template: Pod


class _RayWorkers(Shape):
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


class _RaySpec(Shape):
    head_group_spec: _RayHead
    worker_group_specs: tuple[_RayWorkers, ...] = ()
    enable_in_tree_autoscaling: bool = False


class RayCluster(Workload):
    spec: _RaySpec


def ray_cluster(ray: RayCluster) -> Made:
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
        pod = in_group(ray.template(pod, "RayCluster"), group)
        if group:
            pod.spec = replace(pod.spec, scheduler_name=SCHEDULER_OF[type(group)])
        labels = {gangs.RAY_CLUSTER: ray.name, "ray.io/node-type": role, "ray.io/group": part}
        return named(pod, f"{ray.name}-{role}", labels)

    def pods() -> Iterator[Pod]:
        yield template(head, "head", "headgroup")
        for part in workers:
            pod = template(part.template, "worker", part.group_name)
            for n in range(part.pods_for(part.replicas)):
                yield named(pod, f"{ray.name}-{part.group_name}-worker-{n}")

    return Made(count, pods(), [group] if group else [])
