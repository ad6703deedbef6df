"""How far a resize has got, in the same words for a pod and a job. The field names are public."""

import enum

from msgspec import Struct

from gpuslice.core.model.sizes import Size


class Stage(enum.StrEnum):
    DONE = enum.auto()
    PENDING = enum.auto()  # the scheduler or the agent has yet to answer
    WAITING = enum.auto()
    SHRINKING = enum.auto()  # the cut holds, but the workload is still above it
    REFUSED = enum.auto()


class Progress(Struct, frozen=True, kw_only=True):
    stage: Stage
    message: str  # it follows the name of the pod or job
    limit: Size | None = None  # what it is held to
    booked: Size | None = None
    wanted: Size | None = None

    @property
    def sentence(self) -> str:
        return self.message.removesuffix(".") + "."


def reached(limit: Size, booked: Size, wanted: Size, why_waiting: str = "") -> Progress:
    asked = wanted.describe()
    if wanted != limit:
        stage, said = Stage.WAITING, f"has {limit.describe()} and waits for {asked}: {why_waiting}"
    elif limit != booked:
        kept = f"{booked.memory_mib} MiB stay booked until it uses no more than that"
        stage, said = Stage.SHRINKING, f"is held to {asked}; {kept}"
    else:
        stage, said = Stage.DONE, f"has {asked}"
    return Progress(stage=stage, message=said, limit=limit, booked=booked, wanted=wanted)


def refused(why: object) -> Progress:
    return Progress(stage=Stage.REFUSED, message=f"cannot be resized, because {why}")
