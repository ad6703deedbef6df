"""Whether a pod can be resized, and up to what size. The scheduler and every command ask here."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuslice.cluster.holdings import takes_slots, unanswered_order, usable_assignment
from gpuslice.core.model import units
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.sizes import Size, size_of, sized, why_fixed
from gpuslice.dialects import native
from gpuslice.dialects.delivery import by_claim, delivery_claim
from gpuslice.dialects.fields import number
from gpuslice.kube.annotations import ALLOW_GROWTH
from gpuslice.kube.objects import Pod

_KUEUE = "kueue.x-k8s.io/"
_OLD_LIMITER = (
    "its limiter does not follow changes: an earlier gpuslice started it, or its agent's files "
    "were lost; create the pod again"
)


class NotResizable(InputError):
    """Its message follows "because"."""


@dataclass(frozen=True)
class Resizable:
    """A pod that can be resized. Each size is for each of its cards."""

    original: Size  # what its limits came to
    limit: Size  # what its container is held to, or is about to be
    grants: Grants  # what is booked, which is more while a cut is not yet met
    barred: str  # why it may not grow beyond `ceiling`, or empty if it may

    @property
    def booked(self) -> Size:
        return size_of(self.grants)

    @property
    def ceiling(self) -> Size | None:
        """The largest size that it may ask for, or None if only room and quotas limit that."""
        return self.original | self.limit if self.barred else None

    def why_not(self, size: Size) -> str | None:
        if self.original.compute and not size.compute:
            return f"a compute share of 0 would lift the cap that {native.COMPUTE} sets"
        if self.ceiling is None or self.ceiling.covers(size):
            return None
        return (
            f"{size.describe()} is beyond its limits of {self.original.describe()}"
            f"{' and no compute share' * (size.compute > self.ceiling.compute == 0)}, "
            f"and {self.barred}"
        )


def resizable(pod: Pod, namespace_labels: Mapping[str, str]) -> Resizable:
    """Raises NotResizable."""
    if pod.finished or pod.metadata.deletion_timestamp:
        raise NotResizable("it has ended" if pod.finished else "it is being deleted")
    if not takes_slots(pod):
        raise NotResizable("it has no card from gpuslice")
    if by_claim(pod) and not delivery_claim(pod):
        raise NotResizable("it asks by a ResourceClaim, whose size Kubernetes lets nobody change")
    assignment = usable_assignment(pod) if pod.spec.node_name else None
    if assignment is None or assignment.waiting or not pod.started:
        raise NotResizable("it has not started")
    if why := why_fixed(assignment.grants) or _OLD_LIMITER * assignment.fixed:
        raise NotResizable(why)
    held, resized = size_of(assignment.grants), assignment.resized
    original, limit = (resized.original, resized.limit) if resized else (held, held)
    if order := unanswered_order(pod, assignment):
        limit, held = order.size, held | order.kept
    return Resizable(original, limit, sized(assignment.grants, held), _bar(pod, namespace_labels))


def can_resize(pod: Pod, size_mib: int, namespace_labels: Mapping[str, str]) -> bool:
    """Whether `gpuslice resize --memory` with this size would be accepted."""
    try:
        found = resizable(pod, namespace_labels)
    except NotResizable:
        return False
    return found.why_not(Size(size_mib, found.limit.compute)) is None


def wish_in(annotations: Mapping[str, str], original: Size) -> Size:
    """What is not wished for goes back to the pod's limits. Raises NotResizable."""
    try:
        memory = number(annotations, native.RESIZE_MEMORY, 1, parse=units.requested_mib)
        compute = number(annotations, native.RESIZE_COMPUTE, 0, FULL_COMPUTE)
    except InputError as error:
        raise NotResizable(str(error)) from error
    return Size(memory or original.memory_mib, original.compute if compute is None else compute)


def has_wish(pod: Pod) -> bool:
    annotations = pod.metadata.annotations
    return native.RESIZE_MEMORY in annotations or native.RESIZE_COMPUTE in annotations


def misspelt_wish(pod: Pod) -> str | None:
    """No webhook sees an annotation that is added to a running pod."""
    ours = (key for key in pod.metadata.annotations if key.startswith(native.PREFIX))
    why = next(filter(None, map(native.misspelt_resize, ours)), None)
    return why if why and takes_slots(pod) else None


def is_kueues(pod: Pod) -> bool:
    return any(key.startswith(_KUEUE) for key in (*pod.metadata.labels, *pod.metadata.annotations))


def _bar(pod: Pod, namespace_labels: Mapping[str, str]) -> str:
    if is_kueues(pod):
        return "Kueue has admitted it for no more than those"
    if namespace_labels.get(ALLOW_GROWTH) != "true":
        return f"namespace {pod.namespace} does not have the label {ALLOW_GROWTH}=true"
    return ""
