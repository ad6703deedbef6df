"""How far a pod's resize has got, from the pod alone."""

import enum

from msgspec import Struct

from gpuslice.cluster.holdings import unanswered_order, usable_assignment
from gpuslice.cluster.resizing.rights import NotResizable, has_wish, resizable, wish_in
from gpuslice.core.model.sizes import Size
from gpuslice.kube.annotations import RESIZE, read_order
from gpuslice.kube.objects import Pod


class Stage(enum.StrEnum):
    DONE = enum.auto()
    PENDING = enum.auto()  # the scheduler or the agent has yet to answer
    WAITING = enum.auto()
    SHRINKING = enum.auto()  # the cut holds, but the container is still above it
    REFUSED = enum.auto()


class Progress(Struct, frozen=True, kw_only=True):
    stage: Stage
    message: str  # it follows the pod's name
    limit: Size | None = None  # what its container is held to
    booked: Size | None = None
    wanted: Size | None = None

    @property
    def sentence(self) -> str:
        return self.message.removesuffix(".") + "."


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
        return Progress(stage=Stage.REFUSED, message=f"cannot be resized, because {error}")
    assignment, order = usable_assignment(pod), read_order(pod)
    assert assignment is not None
    limit = assignment.resized.limit if assignment.resized else found.original
    asked, booked = wanted.describe(), found.booked

    def at(stage: Stage, message: str) -> Progress:
        return Progress(stage=stage, message=message, limit=limit, booked=booked, wanted=wanted)

    if unanswered_order(pod, assignment):
        return at(Stage.PENDING, f"is to have {asked}, once the agent on its node has answered")
    if wanted == limit == booked:
        return at(Stage.DONE, f"has {asked}")
    if wanted == limit:
        kept = f"{booked.memory_mib} MiB stay booked until it uses no more than that"
        return at(Stage.SHRINKING, f"is held to {asked}; {kept}")
    if order is None or order.wanted != wanted:
        return at(Stage.PENDING, f"is to have {asked}, once the scheduler has answered")
    if order.since:
        return at(Stage.WAITING, f"has {limit.describe()} and waits for {asked}: {order.why}")
    return at(Stage.REFUSED, f"cannot be resized, because {order.why}")
