"""The scheduler's ledger, derived from nodes and pods and from its own recent reservations.

A pod's booking comes from the first of these that exists:

1. the pod, bound and not finished, whichever system placed it;
2. its node's inventory, which lists deleted pods whose processes live;
3. our reservation, made ahead of `filter`, in it or in `bind`, and not yet seen on the watch;
4. its last booking, for a moment after a forced delete, until the agent can publish (2).

Our pods' bookings have their CPU and host memory. Any other pod has a booking for those alone.
"""

import enum
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.cluster.foreign.bookings import holdings
from gpuslice.cluster.foreign.nodes import NodeCards, our_cards, recorded_cards
from gpuslice.cluster.foreign.pods import ForeignPod, foreign_pod
from gpuslice.cluster.holdings import holding
from gpuslice.cluster.kubelets import Kubelet, kubelet_of
from gpuslice.cluster.quotas import Quotas
from gpuslice.core.ledger.ledger import Booking, Ledger
from gpuslice.core.model.cards import Node
from gpuslice.files.stored import UnreadableRecord
from gpuslice.kube.annotations import read_inventory
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.kube.resources import host_needs, host_offer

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
        """A Binding has gone out, and may take or have taken effect."""
        return self.stage not in (Stage.NOMINATED, Stage.CHOSEN)


class Reservations:
    def __init__(self, clock: Callable[[], float], on_room: Callable[[str], None]) -> None:
        """`on_room` is told of each node that may have more room than before."""
        self.ledger = Ledger()
        self.quotas = Quotas()
        self.kubelets: dict[str, Kubelet] = {}
        self.nodes_by_kubelet: dict[Kubelet, set[str]] = {}
        self.clock = clock
        self._on_room = on_room
        self._bound: dict[str, Booking] = {}
        self._lingering: dict[str, Booking] = {}
        self._lingering_on: dict[str, set[str]] = {}
        self._by_pod: dict[str, Reservation] = {}
        # These two are in the order in which their entries run out.
        self._expiring = {stage: OrderedDict[str, float]() for stage in _LIFETIME_SECONDS}
        self._leaving: OrderedDict[str, tuple[Booking, float]] = OrderedDict()
        self._others: set[str] = set()
        self._cards: dict[str, NodeCards] = {}
        self._foreign_pods: dict[str, dict[str, ForeignPod]] = {}
        self._listed_foreign_on: set[str] = set()
        self._listed_finished: dict[str, Pod] = {}
        self._eased: set[str] = set()
        self._before_rebooking: dict[str, Booking] | None = None
        self._calm: dict[str, object] = {}

    def nodes(self) -> Set[str]:
        return self._cards.keys()

    def see_node(self, kube_node: KubeNode) -> None:
        name = kube_node.metadata.name
        try:
            inventory = read_inventory(kube_node)
        except UnreadableRecord as error:
            log.warning("nothing is placed on node %s: %s", name, error)
            inventory = None
        # Pods on another system's node count too, against their quotas.
        cards = recorded_cards(kube_node) if inventory is None else our_cards(inventory)
        if cards != self._cards.get(name):
            self._cards[name] = cards
            self._book_foreign(name)
        if inventory is None:
            self._close_node(name)
            return
        node = Node(name, inventory.cards, *host_offer(kube_node), inventory.alignment)
        kubelet = kubelet_of(kube_node, inventory)
        if (node, kubelet) != (self.ledger.node(name), self.kubelets.get(name)):
            self.ledger.set_node(node)
            self._set_kubelet(name, kubelet)
            self._calm.pop(name, None)
            self._on_room(name)
        self._set_lingering(name, {each.uid: each.booking(name) for each in inventory.lingering})

    def forget_node(self, name: str) -> None:
        self._cards.pop(name, None)
        self._close_node(name)

    def see_listed(self, pods: Iterable[Pod]) -> None:
        """Part of a list. Its foreign pods are booked at the end, once a node. Room is freed
        only then, as a later page may show who has taken it."""
        for pod in pods:
            if pod.finished and pod.metadata.uid in self._bound:
                self._listed_finished[pod.metadata.uid] = pod
            elif self._note_pod(pod):
                self._listed_foreign_on.add(pod.spec.node_name)

    def end_list(self, uids: Set[str], asked_at: float) -> None:
        while self._listed_finished:
            if self._note_pod(pod := self._listed_finished.popitem()[1]):
                self._listed_foreign_on.add(pod.spec.node_name)
        # A reservation made since the list was asked for may be for a pod too new to be in it.
        reserved = {
            uid for uid, reservation in self._by_pod.items() if reservation.since < asked_at
        }
        for known in (self._bound, self._others, reserved):
            for uid in [uid for uid in known if uid not in uids]:
                self._drop(uid)
        while self._listed_foreign_on:
            node = self._listed_foreign_on.pop()
            # A list that broke off may have shown foreign pods that were never booked, and are gone.
            for uid in [uid for uid in self._foreign_pods.get(node, ()) if uid not in uids]:
                self._forget_foreign(node, uid)
            self._book_foreign(node)

    def see_pod(self, pod: Pod) -> None:
        if self._note_pod(pod):
            self._book_foreign(pod.spec.node_name)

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
        """The same token for as long as only our own reservations have taken room on the node."""
        return self._calm.setdefault(node, object())

    def is_bound(self, uid: str) -> bool:
        return uid in self._bound

    def reservation_of(self, uid: str) -> Reservation | None:
        return self._by_pod.get(uid)

    def reserve(self, uid: str, booking: Booking, stage: Stage) -> None:
        self._take(uid)
        reservation = self._by_pod[uid] = Reservation(booking, stage, self.clock())
        if stage in self._expiring:
            self._expiring[stage][uid] = reservation.since
        self._refresh(uid)

    def advance(self, uid: str, stage: Stage) -> None:
        """Does nothing if the watch has overtaken the reservation meanwhile."""
        if reservation := self._by_pod.get(uid):
            self.reserve(uid, reservation.booking, stage)

    def withdraw(self, uid: str) -> None:
        self._take(uid)
        self._refresh(uid)

    @contextmanager
    def rebooking(self) -> Iterator[None]:
        """A booking that is withdrawn in here and made again has freed no room. Do not await."""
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

    def _set_kubelet(self, name: str, kubelet: Kubelet | None) -> None:
        if (before := self.kubelets.pop(name, None)) is not None:
            self.nodes_by_kubelet[before].remove(name)
            if not self.nodes_by_kubelet[before]:
                del self.nodes_by_kubelet[before]
        if kubelet is not None:
            self.kubelets[name] = kubelet
            self.nodes_by_kubelet.setdefault(kubelet, set()).add(name)

    def _close_node(self, name: str) -> None:
        self.ledger.remove_node(name)
        self._calm.pop(name, None)
        self._set_kubelet(name, None)
        self._set_lingering(name, {})
        del self._lingering_on[name]

    def _note_pod(self, pod: Pod) -> bool:
        """Whether its node's foreign pods have changed. They are booked together, as one may locate
        another."""
        uid, node = pod.metadata.uid, pod.spec.node_name
        if not node and not pod.finished:
            return False
        self._take(uid)
        booking = holding(pod)
        self._count_other(uid, None if booking or pod.finished else pod)
        if booking is None and (found := foreign_pod(pod)):
            foreign_pods = self._foreign_pods.setdefault(node, {})
            before, foreign_pods[uid] = foreign_pods.get(uid), found
            return found != before or uid not in self._bound
        if booking is not None:
            self._bound[uid] = _with_host_needs(booking, pod)
        else:
            self._bound.pop(uid, None)
        self._refresh(uid)
        return self._forget_foreign(node, uid)

    def _count_other(self, uid: str, pod: Pod | None) -> None:
        """Its CPU and host memory rule out no node, so their release wakes nobody."""
        key = f"host/{uid}"
        booking = pod and _with_host_needs(Booking(owner="", node=pod.spec.node_name), pod)
        if booking and (booking.cpu_milli or booking.host_memory_mib):
            self._others.add(uid)
            if booking != self.ledger.booking(key):
                self.ledger.book(key, booking)
        elif uid in self._others:
            self._others.remove(uid)
            self.ledger.release(key)

    def _forget_foreign(self, node: str, uid: str) -> bool:
        foreign_pods = self._foreign_pods.get(node, {})
        was_foreign = foreign_pods.pop(uid, None) is not None
        if was_foreign and not foreign_pods:
            del self._foreign_pods[node]
        return was_foreign

    def _book_foreign(self, node: str) -> None:
        cards = self._cards.get(node) or NodeCards()
        for uid, held in holdings(node, cards, self._foreign_pods.get(node, {})).items():
            self._bound[uid] = held.booking
            self._refresh(uid)

    def _drop(self, uid: str) -> None:
        """kubelet finishes a pod before deleting it, so one that still holds cards was forced."""
        self._count_other(uid, None)
        reservation = self._take(uid)
        booking = self._bound.pop(uid, None)
        if booking is not None and self._forget_foreign(booking.node, uid):
            self._book_foreign(booking.node)
        if booking is None and reservation is not None and reservation.sent:
            booking = reservation.booking
        if booking is not None and uid not in self._lingering:
            self._leaving[uid] = (booking, self.clock())
            self._leaving.move_to_end(uid)
        self._refresh(uid)

    def _set_lingering(self, node: str, bookings: dict[str, Booking]) -> None:
        before = self._lingering_on.get(node, set())
        self._lingering_on[node] = set(bookings)
        for uid in before | set(bookings):
            if uid in bookings:
                self._lingering[uid] = bookings[uid]
                self._leaving.pop(uid, None)
            else:
                self._lingering.pop(uid, None)
            self._refresh(uid)

    def _refresh(self, uid: str) -> None:
        booking = self._bound.get(uid) or self._lingering.get(uid)
        if booking is None and uid in self._by_pod:
            booking = self._by_pod[uid].booking
        if booking is None and uid in self._leaving:
            booking = self._leaving[uid][0]
        before = self.ledger.booking(uid)
        if booking == before:
            return
        if booking is None:
            self.ledger.release(uid)
        else:
            self.ledger.book(uid, booking)
            if uid not in self._by_pod or self._by_pod[uid].booking is not booking:
                self._calm.pop(booking.node, None)
        if before is not None and self._before_rebooking is not None:
            self._before_rebooking.setdefault(uid, before)
        elif before is not None:
            self._note_freed(before)

    def _note_freed(self, booking: Booking) -> None:
        self._on_room(booking.node)
        if self.quotas.limits(booking.namespace):
            self._eased.add(booking.namespace)


def _with_host_needs(booking: Booking, pod: Pod) -> Booking:
    cpu_milli, host_memory_mib = host_needs(pod)
    return replace(booking, cpu_milli=cpu_milli, host_memory_mib=host_memory_mib)
