"""The agent's metrics: each card and each container on it, with the figures that `top` shows.

They are made afresh for each scrape from what the agent knows already, so a container's series end
with its pod, and a scrape asks nothing of NVML or the API server.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from msgspec import structs
from prometheus_client import Metric

from gpuslice.agent.chargeback.accountant import Accountant
from gpuslice.agent.chargeback.series import account_metrics
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.grants.records import Record
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking, CardState
from gpuslice.core.model.cards import FULL_COMPUTE, Card, Node
from gpuslice.core.model.grants import Share, by_card, shares
from gpuslice.core.model.requests import Role
from gpuslice.core.model.units import MIB
from gpuslice.core.model.usage import CardUsage, NodeUsage, TenantUsage
from gpuslice.kube.monitoring import counter, gauge
from gpuslice.kube.objects import Pod

_CARD_LABELS = ("node", "card", "uuid")
_CONTAINER_LABELS = (*_CARD_LABELS, "namespace", "pod", "container")
_NOT_GIVEN = Share(Role.APP, 0, 0, 0, 0, False, ())


@dataclass(frozen=True)
class _CardRow:
    labels: tuple[str, ...]
    state: CardState
    usage: CardUsage

    @property
    def card(self) -> Card:
        return self.state.card


@dataclass(frozen=True)
class _ContainerRow:
    labels: tuple[str, ...]
    share: Share
    usage: TenantUsage


def _bytes(mib: int | None) -> int | None:
    return None if mib is None else mib * MIB


def _ratio(percent: int | None) -> float | None:
    return None if percent is None else percent / FULL_COMPUTE


_CARD_GAUGES: dict[str, tuple[str, Callable[[_CardRow], float | None]]] = {
    "memory_total_bytes": (
        "The card's memory.",
        lambda row: _bytes(row.card.total_mib),
    ),
    "memory_bookable_bytes": (
        "The total, less the driver's reserve, headroom and unmanaged memory.",
        lambda row: _bytes(row.card.bookable_mib),
    ),
    "memory_booked_bytes": (
        "Memory that pods have booked on the card.",
        lambda row: _bytes(row.state.booked_mib),
    ),
    "memory_used_bytes": (
        "Memory in use on the card, by anyone.",
        lambda row: _bytes(row.usage.used_mib),
    ),
    "memory_unmanaged_bytes": (
        "Memory in use that no booking covers.",
        lambda row: _bytes(row.card.unmanaged_mib),
    ),
    "compute_booked_ratio": (
        "The part of the card's time that pods have booked.",
        lambda row: _ratio(row.state.booked.compute),
    ),
    "compute_used_ratio": (
        "The part of the time that the card is busy.",
        lambda row: _ratio(row.usage.compute),
    ),
    "healthy": (
        "1 unless a fault keeps new pods off the card.",
        lambda row: row.card.fault is None,
    ),
    "cordoned": (
        "1 if an operator keeps new pods off the card.",
        lambda row: row.card.cordoned,
    ),
    "oversold": (
        "1 if more memory, compute or MIG slices are booked than the card can give.",
        lambda row: row.state.oversold,
    ),
}

_CONTAINER_GAUGES: dict[str, tuple[str, Callable[[_ContainerRow], float | None]]] = {
    "memory_limit_bytes": (
        "The most that the container may hold; 0 on a card that it was not given.",
        lambda row: _bytes(row.share.limit_mib),
    ),
    "memory_booked_bytes": (
        "The container's part of its pod's booking. These add up to the card's.",
        lambda row: None if row.share.limit_mib is None else _bytes(row.share.booked_mib),
    ),
    "memory_used_bytes": (
        "Memory that the container holds on the card.",
        lambda row: _bytes(row.usage.used_mib),
    ),
    "memory_peak_bytes": (
        "The most that the container has held on the card.",
        lambda row: _bytes(row.usage.peak_mib),
    ),
    "compute_limit_ratio": (
        "The part of the card's time that the container is capped at, if it has a cap.",
        lambda row: _ratio(row.share.compute_limit or None),
    ),
    "compute_booked_ratio": (
        "The container's part of its pod's compute booking. These add up to the card's.",
        lambda row: _ratio(row.share.booked_compute),
    ),
    "compute_used_ratio": (
        "The part of the card's time that the container has had in the last 10 seconds.",
        lambda row: _ratio(row.usage.compute),
    ),
    "idle_seconds": (
        "For how long the container has done nothing on the card, where that is known.",
        lambda row: None if row.share.role is Role.INIT else row.usage.idle_seconds,
    ),
}


class AgentMetrics:
    def __init__(self) -> None:
        self._ready = False
        self._sources: tuple[Guard, Callable[[], NodeUsage], Accountant] | None = None

    def report(self, guard: Guard, usage: Callable[[], NodeUsage], accountant: Accountant) -> None:
        """Starts reporting on cards and containers. Call once the pods and cards have been read."""
        self._ready, self._sources = True, (guard, usage, accountant)

    def report_no_driver(self) -> None:
        """Reports ready with no cards, so that a passthrough-only node holds up no rollout."""
        self._ready = True

    def is_ready(self) -> bool:
        return self._ready

    def collect(self) -> Iterator[Metric]:
        meaning = "1 once the agent has read its pods and cards, or only passes cards through."
        yield gauge("gpuslice_agent_ready", meaning, (), [((), self._ready)])
        if self._sources is None:
            return
        guard, usage, accountant = self._sources
        bookings = guard.bookings()
        measured = usage()
        cards = _card_rows(guard, bookings, measured)
        present = {uid for uid, record in guard.records.items() if guard.tenants.pods_of(record)}
        present |= guard.foreign_pods.by_uid.keys()
        yield from _card_metrics(cards)
        yield from _container_metrics(
            _under_living_pods(_container_rows(cards, bookings, present, guard.records), guard)
        )
        yield _idle_metric(guard, measured.idle_pods)
        yield from account_metrics(guard.node, accountant.show())


def _card_metrics(rows: list[_CardRow]) -> Iterator[Metric]:
    yield gauge(
        "gpuslice_card_info",
        "Always 1. The labels describe the card, and are empty where they do not apply.",
        (*_CARD_LABELS, "model", "numa", "mig"),
        (((*row.labels, *_description(row.card)), 1) for row in rows),
    )
    for name, (meaning, read) in _CARD_GAUGES.items():
        values = ((row.labels, read(row)) for row in rows)
        yield gauge(f"gpuslice_card_{name}", meaning, _CARD_LABELS, values)


def _description(card: Card) -> tuple[str, str, str]:
    return card.model, "" if card.numa is None else str(card.numa), card.mig_kind or ""


def _container_metrics(rows: list[_ContainerRow]) -> Iterator[Metric]:
    for name, (meaning, read) in _CONTAINER_GAUGES.items():
        values = ((row.labels, read(row)) for row in rows)
        yield gauge(f"gpuslice_container_{name}", meaning, _CONTAINER_LABELS, values)
    yield counter(
        "gpuslice_container_refused_allocations_total",
        "Allocations that the limiter refused because they would pass the limit.",
        _CONTAINER_LABELS,
        ((row.labels, row.usage.refused) for row in rows),
    )


def _idle_metric(guard: Guard, seconds: Mapping[str, int]) -> Metric:
    pods = guard.claim_pods.by_uid | guard.pods
    by_name = {(guard.node, pods[uid].namespace, pods[uid].name): n for uid, n in seconds.items()}
    return gauge(
        "gpuslice_pod_idle_seconds",
        "For how long a pod that is flagged as idle has done nothing on any of its cards.",
        ("node", "namespace", "pod"),
        by_name.items(),
    )


def _card_rows(guard: Guard, bookings: Mapping[str, Booking], usage: NodeUsage) -> list[_CardRow]:
    measured = {each.uuid: each for each in usage.cards}
    return [
        _CardRow(
            (guard.node, str(state.card.index), state.card.uuid),
            state,
            measured.get(state.card.uuid) or CardUsage(uuid=state.card.uuid),
        )
        for state in Ledger([Node(guard.node, guard.cards)], bookings).state(guard.node).cards
    ]


def _container_rows(
    cards: list[_CardRow],
    bookings: Mapping[str, Booking],
    present: Container[str],
    records: Mapping[str, Record],
) -> Iterator[_ContainerRow]:
    names = _pod_labels(bookings, present)
    given: dict[str, dict[tuple[str, str], Share]] = defaultdict(dict)
    for uid, booking in bookings.items():
        for uuid, grants in by_card(booking.grants).items():
            for name, share in shares(grants).items():
                given[uuid][uid, name] = _with_limit(share, records.get(uid))
    for row in cards:
        measured = {(each.uid, each.container): each for each in row.usage.tenants}
        holding = [key for key, each in measured.items() if each.used_mib and each.uid in bookings]
        tenants = dict.fromkeys(holding, _NOT_GIVEN) | given[row.card.uuid]
        for (uid, container), share in tenants.items():
            usage = measured.get((uid, container)) or TenantUsage(uid=uid, container=container)
            yield _ContainerRow((*row.labels, *names[uid], container), share, usage)


def _with_limit(share: Share, record: Record | None) -> Share:
    """During a resize, a container's limit may be less than what is booked for it."""
    if record is None or record.resized is None:
        return share
    limit = record.resized.limit
    return structs.replace(share, limit_mib=limit.memory_mib, compute_limit=limit.compute)


def _under_living_pods(rows: Iterable[_ContainerRow], guard: Guard) -> list[_ContainerRow]:
    """Once a shared claim's first pod has ended, its series pass to the oldest that has it."""
    found, pods = list(rows), guard.claim_pods.by_uid
    taken = {row.labels for row in found}
    for at, row in enumerate(found):
        record = guard.records.get(row.usage.uid)
        if record is None or record.uid in pods:
            continue
        if sharers := guard.tenants.sharers_of(record, row.usage.container):
            uid, container = min(sharers, key=lambda each: _seniority(pods[each[0]]))
            labels = (*row.labels[:-2], pods[uid].name, container)
            if labels not in taken:  # a series that came twice would spoil the scrape
                taken.add(labels)
                found[at] = replace(row, labels=labels)
    return found


def _seniority(pod: Pod) -> tuple[bool, str, str]:
    named = pod.metadata
    return bool(named.deletion_timestamp), named.creation_timestamp or "", named.uid


def _pod_labels(
    bookings: Mapping[str, Booking], present: Container[str]
) -> dict[str, tuple[str, str]]:
    """Each UID's namespace and name. A deleted pod whose name has passed on gets its UID added."""
    oldest_first = sorted(bookings, key=lambda uid: uid in present)
    bearers = {bookings[uid].owner: uid for uid in oldest_first}
    labels = {}
    for uid, booking in bookings.items():
        namespace, _, name = booking.owner.rpartition("/")
        labels[uid] = namespace, name if bearers[booking.owner] == uid else f"{name}~{uid}"
    return labels
