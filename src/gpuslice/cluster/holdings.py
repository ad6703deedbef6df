"""What a pod of ours holds on its node."""

from msgspec.structs import replace

from gpuslice.cluster.quotas import traits
from gpuslice.core.ledger.ledger import Booking
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants, answers
from gpuslice.core.model.requests import peak_cpus
from gpuslice.core.model.units import is_zero
from gpuslice.dialects import native
from gpuslice.dialects.pods import container_requests
from gpuslice.kube.annotations import Assignment, read_assignment
from gpuslice.kube.objects import Pod
from gpuslice.kube.resources import cpu_wishes


def takes_slots(pod: Pod) -> bool:
    """Whether kubelet asks our agent about this pod. If not, it has no card from us."""
    return any(
        not is_zero(container.resources.limits.get(native.GPU, 0))
        for container, _ in pod.containers()
    )


def usable_assignment(pod: Pod) -> Assignment | None:
    """The pod's assignment, unless it is unreadable, another pod's, or not what the pod asked."""
    try:
        assignment = read_assignment(pod)
        requests = container_requests(pod)
    except InputError:
        return None
    if assignment is None or assignment.uid != pod.metadata.uid:
        return None
    return assignment if answers(assignment.grants, requests) else None


def holding(pod: Pod) -> Booking | None:
    """The booking of a bound pod of ours. It lasts until the pod has finished or is gone."""
    node = pod.spec.node_name
    if not node or pod.finished or not takes_slots(pod):
        return None
    assignment = usable_assignment(pod)
    if assignment is None:
        return replace(booking_for(pod, node, ()), cards_unknown=True)
    return replace(booking_for(pod, node, assignment.grants), waiting=assignment.waiting)


def booking_for(pod: Pod, node: str, grants: Grants) -> Booking:
    return Booking(
        owner=pod.full_name,
        node=node,
        grants=grants,
        namespace=pod.namespace,
        traits=traits(pod),
        exclusive_cpus=peak_cpus(cpu_wishes(pod)),
    )
