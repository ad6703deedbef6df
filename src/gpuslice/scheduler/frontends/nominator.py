"""Choosing nodes for queued pods before kube-scheduler gets to them.

kube-scheduler tries a pod's `status.nominatedNodeName` first, and if that node passes it looks at
no other. A nomination is only a hint. Its room is reserved so that the next one goes elsewhere, but
`filter` keeps that reservation only if nothing that it was checked against has changed.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress

from gpuslice.cluster.eligibility import Eligibility
from gpuslice.cluster.holdings import takes_slots
from gpuslice.core.ledger.ledger import Booking
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.dialects import native
from gpuslice.dialects.pods import FOREIGN_PREFIXES
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.chooser import Chooser, Refused
from gpuslice.scheduler.queue import QueuedPod
from gpuslice.scheduler.reservations import Reservations, Stage

# kube-scheduler would reach the first few pods before a write did. So a short queue costs nothing.
LEAD = 16
WINDOW = 128
LIFETIME_SECONDS = 10.0
SHUN_SECONDS = 30.0
MOST_CLEARINGS = 5

_COUNTED = ("cpu", "memory", native.PREFIX, *FOREIGN_PREFIXES)


class Nominator:
    def __init__(
        self, reservations: Reservations, chooser: Chooser, on_work: Callable[[], None]
    ) -> None:
        """`on_work` is called when `next_write` may have something."""
        self.eligibility = Eligibility()
        self._reservations = reservations
        self._chooser = chooser
        self._on_work = on_work
        # Pods that kube-scheduler has yet to try, and its order: by priority, then by arrival.
        self._queued: dict[str, QueuedPod] = {}
        self._order: list[tuple[int, int, str]] = []
        self._arrivals = itertools.count()
        # The front of its queue, which we have been through, with the time of that.
        self._ahead: OrderedDict[str, tuple[QueuedPod, float]] = OrderedDict()
        self._unbooked: dict[str, QueuedPod] = {}  # of those
        self._stale: dict[str, QueuedPod] = {}
        self._shunned: dict[str, float] = {}
        self._last_filter = float("-inf")

    def see(self, unbound: QueuedPod) -> None:
        pod, uid = unbound.pod, unbound.uid
        if pod.spec.scheduling_gates or not takes_slots(pod):
            return
        if unbound.tried or pod.found_unschedulable or pod.metadata.deletion_timestamp:
            self._give_up(uid)
        elif not (unbound.passed_over or uid in self._queued or uid in self._ahead):
            self._queued[uid] = unbound
            heapq.heappush(self._order, (-pod.spec.priority, next(self._arrivals), uid))
        self.check(unbound)

    def check(self, unbound: QueuedPod) -> None:
        """Has a nomination with no reservation cleared, or kube-scheduler keeps its CPU free."""
        if unbound.pod.status.nominated_node_name and not self._reservations.reservation_of(
            unbound.uid
        ):
            self._stale[unbound.uid] = unbound
            self._on_work()

    def forget(self, uid: str) -> None:
        self._give_up(uid)
        self._stale.pop(uid, None)

    def note_filter(self, unbound: QueuedPod, offered: Set[str]) -> str | None:
        """Ends the pod's nomination as it is filtered. Returns its node if that still holds."""
        uid, kept = unbound.uid, None
        reservation = self._reservations.reservation_of(uid)
        self._last_filter = self._reservations.clock()
        if reservation and reservation.stage is Stage.NOMINATED:
            node = reservation.booking.node
            if node not in offered:
                # kube-scheduler knows something about that node that we do not.
                self._shunned[node] = self._last_filter + SHUN_SECONDS
            elif self._still_holds(unbound, node):
                self._reservations.advance(uid, Stage.CHOSEN)
                kept = node
        self._give_up(uid)
        if self._queued:
            self._on_work()
        return kept

    def _still_holds(self, unbound: QueuedPod, node: str) -> bool:
        return (
            unbound.nominated_in is self._reservations.calm(node)
            and node in self._chooser.live_agents()
            and not self._reservations.cluster.quotas.limits(
                unbound.pod.namespace
            )  # other nodes count there
        )

    @contextmanager
    def lifted(
        self, unbound: QueuedPod, nodes: Set[str], is_retry: bool = False
    ) -> Iterator[list[tuple[QueuedPod, Booking]]]:
        """Withdraws, for the block, nominations that the pod outranks on `nodes` or its quota.

        A pod that has been refused before goes ahead only of lower priorities, since lifting costs
        too much for every retry. It is woken if a nomination comes to nothing.
        """
        reservations, pod = self._reservations, unbound.pod
        limited = pod.namespace if reservations.cluster.quotas.limits(pod.namespace) else None
        is_retry |= pod.found_unschedulable
        lifted = [
            (other, reservation.booking)
            for uid, (other, _) in self._ahead.items()
            if not is_retry or other.pod.spec.priority < pod.spec.priority
            if (reservation := reservations.reservation_of(uid))
            and reservation.stage is Stage.NOMINATED
            if reservation.booking.node in nodes or reservation.booking.namespace == limited
        ]
        with reservations.rebooking():
            for other, _ in lifted:
                reservations.withdraw(other.uid)
            try:
                yield lifted
            finally:
                for other, booking in lifted:
                    reservations.reserve(other.uid, booking, Stage.NOMINATED)

    def make_way(self, unbound: QueuedPod, offered: Set[str]) -> Booking | None:
        """A place for a pod that only nominations keep out. Those in its way are dropped."""
        with self.lifted(unbound, offered) as lifted:
            found = self._chooser.choose(unbound, offered) if lifted else None
        if found:
            limited = (
                found.namespace
                if self._reservations.cluster.quotas.limits(found.namespace)
                else None
            )
            for other, booking in lifted:
                if booking.node == found.node or booking.namespace == limited:
                    self.drop(other)
        return found

    def pods_ahead(self) -> int:
        return len(self._ahead)

    def drop(self, unbound: QueuedPod) -> None:
        self._give_up(unbound.uid)
        unbound.passed_over = True
        self.check(unbound)

    def expire(self) -> None:
        now = self._reservations.clock()
        while self._ahead:
            unbound, since = next(iter(self._ahead.values()))
            if now - since <= LIFETIME_SECONDS:
                break
            self.drop(unbound)
        self._shunned = {node: until for node, until in self._shunned.items() if until > now}

    def next_write(self) -> tuple[QueuedPod, str | None] | None:
        """The next pod and the node to nominate for it. A node of None clears its nomination."""
        while self._stale:
            uid, unbound = self._stale.popitem()
            is_stale = (
                unbound.pod.status.nominated_node_name
                and not self._reservations.reservation_of(uid)
            )
            if is_stale and unbound.clearings < MOST_CLEARINGS:
                unbound.clearings += 1
                return unbound, None
        now = self._reservations.clock()
        # Nothing is reserved ahead of a kube-scheduler that is not running.
        while self._queued and len(self._ahead) < WINDOW and now - self._last_filter < 1:
            if (uid := heapq.heappop(self._order)[2]) not in self._queued:
                continue
            unbound = self._queued.pop(uid)
            self._ahead[uid] = unbound, now
            self._unbooked[uid] = unbound
            if len(self._ahead) > LEAD and (node := self._book_in_turn()):
                return unbound, node
        return None

    def _book_in_turn(self) -> str | None:
        """Reserves room for the queued pods in order, and returns the last one's node.

        kube-scheduler keeps a nominated pod's CPU from earlier pods too, so those come first, and
        none is nominated behind a pod whose node we cannot foresee.
        """
        node = None
        while self._unbooked:
            uid, unbound = next(iter(self._unbooked.items()))
            if not _is_foreseeable(unbound.pod):
                return None
            del self._unbooked[uid]
            node = self._book(unbound)
        return node

    def _book(self, unbound: QueuedPod) -> str | None:
        if self._reservations.reservation_of(unbound.uid):
            return None
        if not self.eligibility.is_usual(unbound.pod):
            return None
        allowed = self.eligibility.candidates(unbound.pod).names.keys()
        with suppress(InvalidRequest, Refused):
            self._chooser.learn(unbound)
            if booking := self._chooser.foresee(unbound, allowed, self._shunned.keys()):
                self._reservations.reserve(unbound.uid, booking, Stage.NOMINATED)
                unbound.nominated_in = self._reservations.calm(booking.node)
                return booking.node
        return None

    def _is_nominated(self, uid: str) -> bool:
        reservation = self._reservations.reservation_of(uid)
        return reservation is not None and reservation.stage is Stage.NOMINATED

    def _give_up(self, uid: str) -> None:
        self._queued.pop(uid, None)
        self._ahead.pop(uid, None)
        self._unbooked.pop(uid, None)
        if len(self._order) > 2 * len(self._queued) + WINDOW:
            self._order = sorted(each for each in self._order if each[2] in self._queued)
        if self._is_nominated(uid):
            self._reservations.withdraw(uid)


def _is_foreseeable(pod: Pod) -> bool:
    """Whether only things that we count decide the pod's node, so that it may be nominated.

    Two pods nominated for a node's one port or last NIC would each be kept off it by the other.
    """
    spec, affinity = pod.spec, pod.spec.affinity
    if pod.has_soft_preferences or spec.topology_spread_constraints or spec.resource_claims:
        return False
    if affinity.pod_affinity.required or affinity.pod_anti_affinity.required:
        return False
    if any(volume.persistent_volume_claim or volume.ephemeral for volume in spec.volumes):
        return False
    return all(
        all(key.startswith(_COUNTED) for key in container.resources.limits)
        and all(key.startswith(_COUNTED) for key in container.resources.requests)
        and not any(port.host_port for port in container.ports)
        for container, _ in pod.containers()
    )
