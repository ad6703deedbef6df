"""What `run` hands to the bare interpreter that takes its place, and what starts a job."""

from typing import TypedDict


class Start(TypedDict):
    """The job has its cards."""

    variables: dict[str, str]
    numa_nodes: list[int]  # with `cpus`, where to keep the command; empty for anywhere
    cpus: list[int]


class Ticket(TypedDict):
    id: str
    folder: str
    planner_lock: str
    program: str
    arguments: list[str]
    environment: dict[str, str]
    blocked_signals: list[int]
    strict_numa: bool
    seconds: int | None
    start: Start | None  # None while it must wait
    # Descriptors.
    lock: int
    listener: int
    marks: list[int]
