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
        return switches.replaces(named)
    size = groups.size_of(link.name)
    is_served = nvidia.DIALECT.name in switches.served_in(pod.namespace)
    if not is_served or size == 1 or groups.has_gpus(link.name) is False:
        return False
    if named in switches.taken_from:
        return True
    # Kueue's and Kubernetes' own groups are made for kube-scheduler, and many have no GPU at all.
    return named in DEFAULT_SCHEDULERS and size is not None and link.kind is not KubernetesGroup
