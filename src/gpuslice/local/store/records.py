"""What is stored of a job. Other users write these too, so every number is bounded."""

import os
import pwd
from functools import lru_cache
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from msgspec import Meta, Struct

from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import MOST_CARDS, CardFilter, Numa, PodRequest, Request, Role
from gpuslice.core.model.resizes import Progress as ResizeProgress
from gpuslice.core.model.resizes import reached
from gpuslice.core.model.sizes import Size, size_of
from gpuslice.local.job.linux import status_fields
from gpuslice.local.job.processes import start_ticks

RUN_PREFIX = "gpuslice-run-"
ID_DIGITS = 6
MOST_NAME = 100
MOST_SECONDS = 366 * 86400

Outcome = Literal["exited", "cancelled", "timed-out", "lost"]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Name = Annotated[str, Meta(max_length=1024)]
_Number = Annotated[int, Meta(ge=0, le=1 << 62)]


class Process(Struct, frozen=True):
    pid: _Number
    ticks: _Number | None
    namespace: _Number

    @classmethod
    def own(cls) -> Self:
        return cls(os.getpid(), start_ticks(os.getpid()), pid_namespace())

    def state(self) -> bytes | None:
        """Its letter in /proc. None if it has ended or we cannot see it."""
        fields = status_fields(self.pid) if self.namespace == pid_namespace() else []
        return fields[0] if fields and int(fields[19]) == self.ticks else None


@lru_cache
def pid_namespace() -> int:
    return Path("/proc/self/ns/pid").stat().st_ino


class CardUse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uuid: Name
    index: _Number
    model: Name
    part: Annotated[float, Meta(ge=0, le=1)]  # of the card, as booked
    peak_mib: _Number | None = None
    used_seconds: Seconds = 0.0  # card-seconds, within the `measured_seconds` of the job's life
    measured_seconds: Seconds = 0.0


class Wish(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that decides where a job fits."""

    cards: Annotated[int, Meta(ge=1, le=MOST_CARDS)] = 1
    memory_mib: _Number | None = None
    memory_percent: Annotated[int, Meta(ge=1, le=100)] | None = None
    compute: Annotated[int, Meta(ge=0, le=100)] = 0
    numa: Numa = Numa.PREFER
    policy: Literal["fastest", "best-fit", "least-waste", "first-fit", "spread"] = "fastest"
    seconds: Annotated[int, Meta(ge=1, le=MOST_SECONDS)] | None = None
    uuids: Annotated[tuple[Name, ...], Meta(max_length=256)] = ()  # the cards that it can use
    far: Annotated[tuple[Name, ...], Meta(max_length=256)] = ()  # those near none of its CPUs
    role: Role = Role.APP

    def request(self, program: str) -> Request:
        return Request(
            container=program,
            role=self.role,
            cards=self.cards,
            memory_mib=self.memory_mib,
            memory_percent=self.memory_percent,
            compute=self.compute,
        )

    def pod(self, program: str) -> PodRequest:
        far = self.far if self.numa is Numa.STRICT else ()
        accepted = CardFilter(uuids=self.uuids, exclude_uuids=far)
        return PodRequest(requests=(self.request(program),), filter=accepted, numa=self.numa)


class Resize(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job's last resize. Its grants are what is booked, and cover `limit`."""

    original: Size
    limit: Size
    wanted: Size
    # Of growth that waits: its place in the queue, and the reason.
    turn: int = 0
    asked: Seconds = 0.0
    why: Name = ""
    # The process that has this token sees it through, and last looked then.
    token: Name = ""
    followed: Seconds = 0.0
    # Until its grants last changed, it had booked these parts of its cards on average.
    changed: Seconds = 0.0
    earlier: Annotated[
        tuple[Annotated[float, Meta(ge=0, le=1)], ...], Meta(max_length=MOST_CARDS)
    ] = ()


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Name | None = None
    program: Name
    wish: Wish
    burst: bool = False
    process: Process  # `run`
    planner: Name = ""
    on_terminal: bool = False
    submitted: Seconds
    # Once it has its cards.
    started: Seconds | None = None
    mark: _Number | None = None
    cards: tuple[CardUse, ...] = ()
    resize: Resize | None = None

    def mean_parts(self, until: float) -> dict[str, float]:
        """The part of each card that it has booked, on average over its life so far."""
        parts, resize = {card.uuid: card.part for card in self.cards}, self.resize
        if resize and self.started and resize.changed > self.started:
            weight = (resize.changed - self.started) / (max(until, resize.changed) - self.started)
            for uuid, earlier in zip(parts, resize.earlier, strict=False):
                parts[uuid] = min(1.0, weight * earlier + (1 - weight) * parts[uuid])
        return parts


class RunRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Without grants it is in the queue. The first release wrote `wanted`, and no `job`."""

    VERSION: ClassVar[int] = 1
    turn: int
    owner: str
    wanted: tuple[str, ...] = ()
    grants: Grants = ()
    job: Job | None = None


class Progress(Struct, frozen=True, kw_only=True):
    """What a job's keeper has measured so far."""

    VERSION: ClassVar[int] = 1
    keeper: Process
    at: Seconds
    cards: tuple[CardUse, ...] = ()


class Run(Struct, frozen=True, kw_only=True):
    """A live job. Its user is its folder's owner, which nobody can forge."""

    key: str
    uid: int
    record: RunRecord
    since: float  # when it joined the queue or got its cards
    pids: set[int] = set()  # on the cards
    stopped: bool = False  # for one in the queue, as after Ctrl-Z
    command: str | None = None  # only for its owner

    @property
    def id(self) -> str:
        return id_of(self.key)

    @property
    def program(self) -> str:
        job = self.record.job
        return job.program if job else self.record.owner.rpartition(" (pid ")[0][:MOST_NAME]

    @property
    def resized(self) -> ResizeProgress | None:
        job, grants = self.record.job, self.record.grants
        if not (job and job.resize and grants):
            return None
        return reached(job.resize.limit, size_of(grants), job.resize.wanted, job.resize.why)

    @property
    def label(self) -> str:
        """How it is named among others."""
        name = self.record.job and self.record.job.name
        what = name or " ".join([self.program, *(self.command or "").split(" ", 1)[1:]])
        return f"{self.id} {user_name(self.uid)}: {what[:59] + '…' if len(what) > 60 else what}"


def id_of(key: str) -> str:
    return key.removeprefix(RUN_PREFIX)[:ID_DIGITS]


@lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return as_text(pwd.getpwuid(uid).pw_name)
    except KeyError:  # a container's user has only a number here
        return str(uid)


def as_text(word: str) -> str:
    """A word from the command line or the system, which need not be UTF-8."""
    return os.fsencode(word).decode(errors="backslashreplace")
