"""How far a pod's resize has got, from the pod alone."""

from msgspec.structs import replace

from gpuslice.cluster.holdings import unanswered_order, usable_assignment
from gpuslice.cluster.resizing.rights import NotResizable, has_wish, resizable, wish_in
from gpuslice.core.model.resizes import Progress, Stage, reached, refused
from gpuslice.kube.annotations import RESIZE, read_order
from gpuslice.kube.objects import Pod


def progress(pod: Pod) -> Progress | None:
    """None for a pod that nobody has resized, or that is ending."""
    if not (has_wish(pod) or RESIZE in pod.metadata.annotations):
        return None
    if pod.finished or pod.metadata.deletion_timestamp:
        return None
    try:
        found = resizable(pod, {})
        wanted = wish_in(pod.metadata.annotations, found.original)
    except NotResizable as error:
        if not has_wish(pod):
            return None
        return refused(error)
    assignment, order = usable_assignment(pod), read_order(pod)
    assert assignment is not None
    limit = assignment.resized.limit if assignment.resized else found.original
    now, is_ordered = reached(limit, found.booked, wanted), unanswered_order(pod, assignment)
    if is_ordered or (wanted != limit and (order is None or order.wanted != wanted)):
        who = "the agent on its node" if is_ordered else "the scheduler"
        said = f"is to have {wanted.describe()}, once {who} has answered"
        return replace(now, stage=Stage.PENDING, message=said)
    if order is None or wanted == limit:
        return now
    if order.since:
        return reached(limit, found.booked, wanted, order.why)
    return replace(now, stage=Stage.REFUSED, message=refused(order.why).message)
