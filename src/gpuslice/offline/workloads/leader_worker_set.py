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
    Shape,
    Workload,
    hinted_kind,
    in_group,
    is_grouped,
    named,
)


class _LeaderAndWorkers(Shape):
    worker_template: Pod
    leader_template: Pod | None = None
    size: Annotated[int, Meta(ge=1)] = 1


class _LeaderWorkerSpec(Shape):
    leader_worker_template: _LeaderAndWorkers
    replicas: Count = 1
    startup_policy: str = "LeaderCreated"


class LeaderWorkerSet(Workload):
    spec: _LeaderWorkerSpec


def leader_worker_set(lws: LeaderWorkerSet) -> Made:
    """Its pods have no revision, which is a hash that only the controller can compute."""
    spec, each = lws.spec, lws.spec.leader_worker_template
    leader, worker = each.leader_template or each.worker_template, each.worker_template

    def group(index: int) -> PodGroup | None:
        if hinted_kind([leader, worker]) is not VolcanoGroup or is_grouped([leader, worker]):
            return None
        size = 1 if spec.startup_policy == "LeaderReady" else each.size
        return lws.group(VolcanoGroup, f"{lws.name}-{index}", size)

    def pods(index: int) -> Iterator[Pod]:
        name, own = f"{lws.name}-{index}", group(index)
        labels = {gangs.LWS_NAME: lws.name, gangs.LWS_GROUP: str(index)}
        size = {"leaderworkerset.sigs.k8s.io/size": str(each.size)}
        pod = in_group(lws.template(leader, "StatefulSet"), own)
        yield named(pod, name, labels | {gangs.LWS_WORKER: "0"}, size)
        pod = in_group(lws.template(worker, "StatefulSet", name), own)
        for n in range(1, each.size):
            yield named(pod, f"{name}-{n}", labels | {gangs.LWS_WORKER: str(n)}, size)

    indexes = range(spec.replicas)
    groups = filter(None, map(group, indexes))
    return Made(spec.replicas * each.size, chain.from_iterable(map(pods, indexes)), groups)
