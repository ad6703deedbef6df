"""What `top` and the web page show. The field names are public. Unknown is None."""

import enum
from collections.abc import Iterable

from msgspec import Struct

from gpuslice.cluster.outages.closed_nodes import NodeClosed
from gpuslice.cluster.team_figures import TeamView
from gpuslice.core.model.resizes import Progress
from gpuslice.core.refusals.told import Place
from gpuslice.local.unlimited import UnlimitedProcess


class TenantState(enum.StrEnum):
    BOOKED = "booked"
    LINGERING = "lingering"  # its pod is deleted, and its processes are not gone yet
    TRESPASSING = "trespassing"  # it uses a card that it was not given


class TenantView(Struct, kw_only=True):
    """One container on one card. `booked_mib` adds up to the card's."""

    owner: str  # a pod as namespace/name, or a run
    namespace: str | None
    container: str
    role: str
    system: str
    state: TenantState
    whole: bool
    mig: list[str]
    limit_mib: int | None
    booked_mib: int | None  # less than its limit for an init container, which reuses room
    used_mib: int | None = None
    peak_mib: int | None = None
    booked_compute: int = 0
    used_compute: int | None = None
    peak_compute: int | None = None
    refused_allocations: int | None = None
    measured_seconds: int | None = None
    idle_seconds: int | None = None
    idle: bool = False  # that is long enough for it to be flagged
    suggested_mib: int | None = None
    resize_command: str | None = None  # for a shell. It applies that size.
    resize: Progress | None = None  # while one is not done

    @property
    def over_limit(self) -> bool:
        """Not what it held before a cut, which is still booked."""
        most = max(self.limit_mib or 0, self.booked_mib or 0)
        return self.limit_mib is not None and (self.used_mib or 0) > most


class KeptView(Struct, kw_only=True):
    """A part of a card that the scheduler keeps for a waiting pod. Others may still be on it."""

    owner: str
    node: str
    card: int
    memory_mib: int | None
    hold: bool  # it waits for pods to finish, and evicts none


class CardView(Struct, kw_only=True):
    node: str
    index: int
    uuid: str | None
    model: str
    numa: int | None
    mig: str | None
    total_mib: int | None
    bookable_mib: int | None
    booked_mib: int | None
    free_mib: int | None  # negative if oversold, 0 if out of service, and None while in doubt
    unmanaged_mib: int
    used_mib: int | None  # by every process, ours or not
    booked_compute: int
    used_compute: int | None
    oversold: bool
    fault: str | None
    cordoned: bool
    node_closed: NodeClosed | None = None  # why its node takes no new pods
    agent_silent: bool
    in_doubt: bool = False  # a pod whose cards are not known may have this one
    tenants: list[TenantView]
    unlimited: list[UnlimitedProcess] = []  # known on one machine only
    kept: list[KeptView] = []

    @property
    def out_of_service(self) -> bool:
        """Whether it takes no new pods, so that none of its memory is free."""
        return self.fault is not None or self.cordoned or self.node_closed is not None

    @property
    def idle_out_of_service_mib(self) -> int:
        """The bookable memory that is neither booked nor free."""
        unbooked = (self.bookable_mib or 0) - (self.booked_mib or 0)
        return max(unbooked, 0) if self.out_of_service else 0


class Turn(Struct, kw_only=True):
    """How a pod stands in the scheduler's queue."""

    position: int | None = None  # from 1, and None if it is not in the queue
    priority: int | None = None
    gang: str | None = None
    victims: list[str] = []  # the pods that are or would be evicted for it
    waits_for: list[str] = []  # the others that must leave the room that it is to get
    kept: list[KeptView] = []  # only what the scheduler has noted on the pod


class WaitingView(Struct, kw_only=True):
    owner: str
    namespace: str | None
    seconds: int | None
    reason: str
    places: list[Place] = []  # the cards and nodes that the reason names
    # These are a Turn's.
    position: int | None = None
    priority: int | None = None
    gang: str | None = None
    victims: list[str] = []
    waits_for: list[str] = []
    kept: list[KeptView] = []


def in_queue_order(waiting: Iterable[WaitingView]) -> list[WaitingView]:
    return sorted(waiting, key=lambda each: (each.position is None, each.position or 0))


class Overview(Struct, kw_only=True):
    source: str
    at: str | None  # when the facts are from, in RFC 3339
    out_of_date: str | None = None  # why nothing newer is known
    in_doubt: bool = False  # something may be booked that no card shows
    cards: list[CardView]
    waiting: list[WaitingView]  # the longest wait first
    queue_by_team: bool = False  # a position is then within the team's own queue
    teams: list[TeamView] = []
    notes: list[str]
