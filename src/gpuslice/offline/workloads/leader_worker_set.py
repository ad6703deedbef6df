"""A LeaderWorkerSet: copies of a group of one leader and its workers."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated

from msgspec import Meta

from gpuslice.core.model.units import Count
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import PodGroup, VolcanoGroup
from gpuslice.offline.workloads.templates import (
    Made,
    Role,
    Shape,
    Workload,
    hinted_kind,
    in_group,
    is_grouped,
    named,
)


class LeaderAndWorkers(Shape):
    worker_template: Pod
    leader_template: Pod | None = None
    size: Annotated[int, Meta(ge=1)] = 1


class LeaderWorkerSpec(Shape):
    leader_worker_template: LeaderAndWorkers
    replicas: Count = 1
    startup_policy: str = "LeaderCreated"


def leader_worker_set(lws: Workload) -> Made:
    return leaders_and_workers(lws, lws.read("spec", LeaderWorkerSpec), lws.name)


def leaders_and_workers(workload: Workload, spec: LeaderWorkerSpec, set_name: str) -> Made:
    """Its pods have no revision, which is a hash that only the controller can compute."""
    each = spec.leader_worker_template
    worker = workload.template(each.worker_template, "StatefulSet", set_name)
    leader = workload.template(each.leader_template or worker, "StatefulSet", set_name)

    def group(index: int) -> PodGroup | None:
        if hinted_kind([leader, worker]) is not VolcanoGroup or is_grouped([leader, worker]):
            return None
        size = 1 if spec.startup_policy == "LeaderReady" else each.size
        return workload.group(VolcanoGroup, f"{set_name}-{index}", size)

    def pods(index: int) -> Iterator[Pod]:
        name, own = f"{set_name}-{index}", group(index)
        labels = {gangs.LWS_NAME: set_name, gangs.LWS_GROUP: str(index)}
        size = {"leaderworkerset.sigs.k8s.io/size": str(each.size)}
        yield named(in_group(leader, own), name, labels | {gangs.LWS_WORKER: "0"}, size)
        pod = in_group(workload.template(worker, "StatefulSet", name), own)
        for n in range(1, each.size):
            yield named(pod, f"{name}-{n}", labels | {gangs.LWS_WORKER: str(n)}, size)

    indexes = range(spec.replicas)
    roles = [Role(leader, spec.replicas), Role(worker, spec.replicas * (each.size - 1))]
    return Made(roles, chain.from_iterable(map(pods, indexes)), filter(None, map(group, indexes)))
