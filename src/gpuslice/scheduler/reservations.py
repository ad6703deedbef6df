"""The scheduler's ledger: the cluster's state, and the room that we have reserved on top of it.

A pod's booking comes from the first of these that exists:

1. the cluster's state, in which it is bound, or deleted while its processes live;
2. our reservation, made before its Binding and kept until the watch shows that;
3. its last booking, for a moment after a forced delete, until its agent can publish (1).

The last bound pod of a claim keeps its booking after its end, for as long as a pod that joins
the claim has only a reservation, which has no cards.
"""

import enum
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.cluster.eligibility import Eligibility
from gpuslice.cluster.holdings import on_host
from gpuslice.cluster.state import ClusterState
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.kube.resources import host_needs

log = logging.getLogger(__name__)

FORCED_DELETE_SECONDS = 3.0


class Stage(enum.Enum):
    ELSEWHERE = enum.auto()  # another scheduler has nominated the node for its pod
    OFFERED = enum.auto()  # it is the pod's turn, and kube-scheduler has yet to ask
    CHOSEN = enum.auto()
    MOUNTING = enum.auto()  # chosen too, and kube-scheduler may first be binding its volumes
    GATHERING = enum.auto()  # the rest of its gang may have yet to come
    BINDING = enum.auto()
    BOUND = enum.auto()
    UNSURE = enum.auto()  # the API server did not say whether the Binding took effect


# An unsure Binding outlasts the API server's own one-minute timeout.
# kube-scheduler waits ten minutes for volumes.
_LIFETIME_SECONDS = {
    Stage.OFFERED: 15,
    Stage.CHOSEN: 30,
    Stage.MOUNTING: 630,
    Stage.GATHERING: 60,
    Stage.UNSURE: 90,
}


@dataclass(frozen=True)
class Reservation:
    booking: Booking
    stage: Stage
    since: float

    @property
    def sent(self) -> bool:
        """Whether a Binding has gone out, and so may take or have taken effect."""
        return self.stage in (Stage.BINDING, Stage.BOUND, Stage.UNSURE)


class Reservations:
    def __init__(self, clock: Callable[[], float], time_of_day: Callable[[], float]) -> None:
        self.ledger = Ledger()
        self.cluster = ClusterState(on_booking=self._refresh)
        self.eligibility = Eligibility()
        self.clock = clock
        self.time_of_day = time_of_day
        self.on_room: Callable[[str], None] = lambda _: None  # a node may have more room
        self.on_withdrawn: Callable[[str], None] = lambda _: (
            None
        )  # an unbound pod has lost its room
        self._by_pod: dict[str, Reservation] = {}
        # These two are in the order in which their entries run out.
        self._expiring = {stage: OrderedDict[str, float]() for stage in _LIFETIME_SECONDS}
        self._leaving: OrderedDict[str, tuple[Booking, float]] = OrderedDict()
        self._handing_over: dict[str, Booking] = {}
        self._evicting: set[str] = set()
        self._listed_foreign_on: set[str] = set()
        self._listed_finished: dict[str, Pod] = {}
        self._eased: set[str] = set()

    def see_node(self, kube_node: KubeNode) -> None:
        name, cluster = kube_node.metadata.name, self.cluster
        if error := cluster.see_node(kube_node):
            log.warning("nothing is placed on node %s: %s", name, error)
        node, kubelet = cluster.nodes[name], cluster.kubelets.get(name)
        if kubelet is None:  # it may still take a pod that wants no card
            node = replace(node, cards=())
        if has_changed := node != self.ledger.node(name):
            self.ease(self.ledger.set_node(node))
        if self.eligibility.labels_of(name) != kube_node.metadata.labels:
            self._lift_terms(name)
        if self.eligibility.see_node(kube_node, kubelet) or has_changed:
            self.on_room(name)

    def forget_node(self, name: str) -> None:
        self.cluster.forget_node(name)
        self.ledger.remove_node(name)
        self.eligibility.forget_node(name)
        self._lift_terms(name)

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
        self.cluster.finished_members.keep_only(uids)
        self.cluster.claims.keep_only_pods(uids)
        while self._listed_foreign_on:
            self.cluster.book_foreign(self._listed_foreign_on.pop())

    def see_pod(self, pod: Pod) -> None:
        if self._note_pod(pod):
            self.cluster.book_foreign(pod.spec.node_name)

    def forget_pod(self, pod: Pod) -> None:
        self.see_pod(pod)
        self._drop(pod.metadata.uid)
        self.cluster.finished_members.forget(pod.metadata.uid)

    def ease(self, namespaces: Iterable[str]) -> None:
        self._eased.update(namespaces)

    def take_eased(self) -> set[str]:
        """The namespaces whose quotas may allow more than at the last call."""
        eased, self._eased = self._eased, set()
        return eased

    def see_elsewhere(self, pod: Pod) -> None:
        """Keeps clear of the CPU and the like that another scheduler has promised to its pod."""
        uid, node = pod.metadata.uid, pod.status.nominated_node_name
        if not node:
            self.withdraw(uid)
            return
        booking = on_host(pod, host_needs(pod))
        standing = replace(booking.standing, promised=True)
        self.reserve(uid, replace(booking, node=node, standing=standing), Stage.ELSEWHERE)
        self.cluster.anti_affinity.learn(pod)

    def mark_evicted(self, uid: str, is_evicted: bool) -> None:
        """Counts a victim as terminating before the watch shows that, or takes that back."""
        if is_evicted and self.ledger.booking(uid):
            self._evicting.add(uid)
        else:
            self._evicting.discard(uid)
        self.cluster.claims.mark_evicted(uid, uid in self._evicting)
        self._refresh(uid)

    def unsent(self) -> list[str]:
        chosen = (uids for stage, uids in self._expiring.items() if stage is not Stage.UNSURE)
        return [uid for uids in chosen for uid in uids]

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
        if self._take(uid) is not None:
            self._refresh(uid)
            self.on_withdrawn(uid)

    def expire(self) -> list[str]:
        """Ends what has run out. Returns the pods whose reservations that were."""
        now, expired = self.clock(), []
        for stage, made_at in self._expiring.items():
            while made_at and now - next(iter(made_at.values())) > _LIFETIME_SECONDS[stage]:
                expired.append(next(iter(made_at)))
                self.withdraw(expired[-1])
        while self._leaving and now - next(iter(self._leaving.values()))[1] > FORCED_DELETE_SECONDS:
            self._refresh(self._leaving.popitem(last=False)[0])
        return expired

    def _lift_terms(self, node: str) -> None:
        """The anti-affinity of its pods covers other nodes now, or none."""
        if any(each.standing.repels for each in self.ledger.bookings_on(node).values()):
            self.cluster.anti_affinity.has_eased = True

    def _take(self, uid: str) -> Reservation | None:
        reservation = self._by_pod.pop(uid, None)
        if reservation is not None and reservation.stage in self._expiring:
            del self._expiring[reservation.stage][uid]
        return reservation

    def _note_pod(self, pod: Pod) -> bool:
        if pod.spec.node_name or pod.finished:
            self._take(pod.metadata.uid)
        self.cluster.claims.see_pod(pod)
        return self.cluster.see_pod(pod)

    def _drop(self, uid: str) -> None:
        """Forgets a deleted pod. If it still held cards it was forced, and keeps them a moment."""
        reservation = self._take(uid)
        self.cluster.claims.forget_pod(uid)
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
        if before is not None and before.standing.shares:
            if not reservation and self._is_being_joined(uid, before):
                booking = self._handing_over[uid] = before
            else:
                self._handing_over.pop(uid, None)
        if booking is None:
            self._evicting.discard(uid)
            self.ledger.release(uid)
        else:
            is_gone = not (reservation or self.cluster.is_bound(uid))
            if booking.standing.leaves_at is None and (is_gone or uid in self._evicting):
                leaves_at = (before and before.standing.leaves_at) or self.time_of_day()
                booking = replace(booking, standing=replace(booking.standing, leaves_at=leaves_at))
            if booking != before:
                self.ledger.book(uid, booking)
        if before is None and booking and booking.standing.gang and not reservation:
            self.on_room(booking.node)  # another scheduler has bound a member, so fewer are needed
        if before is not None and _frees_room(before, booking):
            self.on_room(before.node)
            if before.grants and self.cluster.quotas.limits(before.namespace):
                self._eased.add(before.namespace)
        if self._handing_over and (either := booking or before):
            for key, each in list(self._handing_over.items()):
                if each.node == either.node and not self._is_being_joined(key, each):
                    self._handing_over.pop(key, None)
                    self._refresh(key)

    def _is_being_joined(self, uid: str, booking: Booking) -> bool:
        """Whether the pod has ended, and only reservations stand for one of its claims."""
        if not booking.grants or self.cluster.is_bound(uid):
            return False
        for claim in booking.standing.shares:
            pods = self.ledger.members.sharing(booking.node, claim)
            is_joined = any(key in self._by_pod and not each.grants for key, each in pods.items())
            if is_joined and not any(map(self.cluster.is_bound, pods)):
                return True
        return False


def _frees_room(before: Booking, after: Booking | None) -> bool:
    return after is None or replace(after, standing=before.standing) != before


def _has_cards(booking: Booking) -> bool:
    return bool(booking.grants or booking.cards_unknown or booking.instances_unknown)
