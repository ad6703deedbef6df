"""Which gang members without GPUs are ours to place.

One pod does not show whether the rest of its gang has GPUs. A member that we leave counts once its
own scheduler has bound it, which never happens if that one waits for the whole gang too.
"""

from gpuslice.cluster.pod_groups import PodGroups
from gpuslice.dialects import nvidia
from gpuslice.dialects.gangs import Link
from gpuslice.dialects.switches import DEFAULT_SCHEDULERS, Switches
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import KubernetesGroup


def is_taken(pod: Pod, link: Link, switches: Switches, groups: PodGroups) -> bool:
    """For a member that does not name our scheduler."""
    named = pod.spec.scheduler_name
    if link.is_ours:
        return switches.replaces(pod)
    size, asked = groups.size_of(link.name), groups.dialects_of(link.name)
    served = switches.served_in(pod.namespace)
    # A group that asks in an opt-in dialect goes where its GPU pods go.
    needed = {each.name for each in asked or () if each.is_opt_in} or {nvidia.DIALECT.name}
    if not needed <= served or size == 1 or asked == ():
        return False
    if named in switches.taken_from:
        return True
    # Kueue's and Kubernetes' own groups are made for kube-scheduler, and many have no GPU at all.
    return named in DEFAULT_SCHEDULERS and size is not None and link.kind is not KubernetesGroup
