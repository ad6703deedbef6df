"""The scheduler's ledger: the cluster's state, and the room that we have reserved on top of it.

A pod's booking comes from the first of these that exists:

1. the cluster's state, in which it is bound, or deleted while its processes live;
2. our reservation, made before its Binding and kept until the watch shows that;
3. its last booking, for a moment after a forced delete, until its agent can publish (1).
"""

import enum
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from gpuslice.cluster.state import ClusterState
from gpuslice.core.ledger.ledger import Booking, Ledger
from gpuslice.kube.objects import KubeNode, Pod

log = logging.getLogger(__name__)

FORCED_DELETE_SECONDS = 3.0


class Stage(enum.Enum):
    NOMINATED = enum.auto()  # the nominator ends these
    CHOSEN = enum.auto()
    BINDING = enum.auto()
    BOUND = enum.auto()
    UNSURE = enum.auto()  # the API server did not say whether the Binding took effect


# An unsure Binding outlasts the API server's own one-minute timeout.
_LIFETIME_SECONDS = {Stage.CHOSEN: 30.0, Stage.UNSURE: 90.0}


@dataclass(frozen=True)
class Reservation:
    booking: Booking
    stage: Stage
    since: float

    @property
    def sent(self) -> bool:
        """Whether a Binding has gone out, and so may take or have taken effect."""
        return self.stage not in (Stage.NOMINATED, Stage.CHOSEN)


class Reservations:
    def __init__(self, clock: Callable[[], float], on_room: Callable[[str], None]) -> None:
        """`on_room` is called with each node that may have more room than before."""
        self.ledger = Ledger()
        self.cluster = ClusterState(on_booking=self._refresh)
        self.clock = clock
        self._on_room = on_room
        self._by_pod: dict[str, Reservation] = {}
        # These two are in the order in which their entries run out.
        self._expiring = {stage: OrderedDict[str, float]() for stage in _LIFETIME_SECONDS}
        self._leaving: OrderedDict[str, tuple[Booking, float]] = OrderedDict()
        self._listed_foreign_on: set[str] = set()
        self._listed_finished: dict[str, Pod] = {}
        self._eased: set[str] = set()
        self._before_rebooking: dict[str, Booking] | None = None
        self._calm: dict[str, object] = {}

    def see_node(self, kube_node: KubeNode) -> None:
        name, cluster = kube_node.metadata.name, self.cluster
        before = self.ledger.node(name), cluster.kubelets.get(name)
        if error := cluster.see_node(kube_node):
            log.warning("nothing is placed on node %s: %s", name, error)
        if name not in cluster.kubelets:
            self._close_node(name)
        elif before != (cluster.nodes[name], cluster.kubelets[name]):
            self.ledger.set_node(cluster.nodes[name])
            self._calm.pop(name, None)
            self._on_room(name)

    def forget_node(self, name: str) -> None:
        self.cluster.forget_node(name)
        self._close_node(name)

    def see_listed(self, pods: Iterable[Pod]) -> None:
        """Takes one page of a list. Whatever could free room waits for `end_list`, since a later
        page may show who has taken that room."""
        for pod in pods:
            if pod.finished and self.cluster.is_bound(pod.metadata.uid):
                self._listed_finished[pod.metadata.uid] = pod
            elif self._note_pod(pod):
                self._listed_foreign_on.add(pod.spec.node_name)

    def end_list(self, uids: Set[str], asked_at: float) -> None:
        while self._listed_finished:
            if self._note_pod(pod := self._listed_finished.popitem()[1]):
                self._listed_foreign_on.add(pod.spec.node_name)
        # A reservation made since the list was asked for may be for a pod too new to be in it.
        reserved = {uid for uid, each in self._by_pod.items() if each.since < asked_at}
        for uid in (reserved | self.cluster.pod_keys()) - uids:
            self._drop(uid)
        while self._listed_foreign_on:
            self.cluster.book_foreign(self._listed_foreign_on.pop())

    def see_pod(self, pod: Pod) -> None:
        if self._note_pod(pod):
            self.cluster.book_foreign(pod.spec.node_name)

    def forget_pod(self, pod: Pod) -> None:
        self.see_pod(pod)
        self._drop(pod.metadata.uid)

    def ease(self, namespaces: Iterable[str]) -> None:
        self._eased.update(namespaces)

    def take_eased(self) -> set[str]:
        """The namespaces whose quotas may allow more than at the last call."""
        eased, self._eased = self._eased, set()
        return eased

    def calm(self, node: str) -> object:
        """A token that stays the same while only our own reservations take room on the node."""
        return self._calm.setdefault(node, object())

    def reservation_of(self, uid: str) -> Reservation | None:
        return self._by_pod.get(uid)

    def reserve(self, uid: str, booking: Booking, stage: Stage) -> None:
        self._take(uid)
        reservation = self._by_pod[uid] = Reservation(booking, stage, self.clock())
        if stage in self._expiring:
            self._expiring[stage][uid] = reservation.since
        self._refresh(uid)

    def advance(self, uid: str, stage: Stage) -> None:
        """Moves a reservation to `stage`, unless the watch has overtaken it meanwhile."""
        if reservation := self._by_pod.get(uid):
            self.reserve(uid, reservation.booking, stage)

    def withdraw(self, uid: str) -> None:
        self._take(uid)
        self._refresh(uid)

    @contextmanager
    def rebooking(self) -> Iterator[None]:
        """In this block, a booking that is withdrawn and made again wakes nobody. Do not await."""
        if self._before_rebooking is not None:
            yield
            return
        before: dict[str, Booking] = {}
        self._before_rebooking = before
        try:
            yield
        finally:
            self._before_rebooking = None
            for uid, booking in before.items():
                if booking != self.ledger.booking(uid):
                    self._note_freed(booking)

    def expire(self) -> None:
        now = self.clock()
        for stage, made_at in self._expiring.items():
            while made_at and now - next(iter(made_at.values())) > _LIFETIME_SECONDS[stage]:
                self.withdraw(next(iter(made_at)))
        while self._leaving and now - next(iter(self._leaving.values()))[1] > FORCED_DELETE_SECONDS:
            self._refresh(self._leaving.popitem(last=False)[0])

    def _take(self, uid: str) -> Reservation | None:
        reservation = self._by_pod.pop(uid, None)
        if reservation is not None and reservation.stage in self._expiring:
            del self._expiring[reservation.stage][uid]
        return reservation

    def _close_node(self, name: str) -> None:
        self.ledger.remove_node(name)
        self._calm.pop(name, None)

    def _note_pod(self, pod: Pod) -> bool:
        if pod.spec.node_name or pod.finished:
            self._take(pod.metadata.uid)
        return self.cluster.see_pod(pod)

    def _drop(self, uid: str) -> None:
        """Forgets a deleted pod. If it still held cards it was forced, and keeps them a moment."""
        reservation = self._take(uid)
        booking = self.cluster.bookings[uid] if self.cluster.is_bound(uid) else None
        if booking is None and reservation is not None and reservation.sent:
            booking = reservation.booking
        if booking is not None and _has_cards(booking):
            self._leaving[uid] = (booking, self.clock())
            self._leaving.move_to_end(uid)
        if node := self.cluster.forget_pod(uid):
            self.cluster.book_foreign(node)

    def _refresh(self, uid: str) -> None:
        reservation = self._by_pod.get(uid)
        if booking := self.cluster.bookings.get(uid):
            self._leaving.pop(uid, None)
        elif reservation:
            booking = reservation.booking
        elif uid in self._leaving:
            booking = self._leaving[uid][0]
        before = self.ledger.booking(uid)
        if booking == before:
            return
        if booking is None:
            self.ledger.release(uid)
        else:
            self.ledger.book(uid, booking)
            if _has_cards(booking) and not (reservation and reservation.booking is booking):
                self._calm.pop(booking.node, None)
        # CPU and host memory rule out no node, so their release wakes nobody.
        if before is None or not _has_cards(before):
            return
        if self._before_rebooking is not None:
            self._before_rebooking.setdefault(uid, before)
        else:
            self._note_freed(before)

    def _note_freed(self, booking: Booking) -> None:
        self._on_room(booking.node)
        if self.cluster.quotas.limits(booking.namespace):
            self._eased.add(booking.namespace)


def _has_cards(booking: Booking) -> bool:
    return bool(booking.grants or booking.cards_unknown or booking.instances_unknown)
