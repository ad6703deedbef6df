"""Choosing cards for kube-scheduler: filter, prioritize and bind.

kube-scheduler filters the next pod before it has bound the last, so `filter` reserves room on one
node. Only a pod with soft preferences gets every node that fits, and its reservation in `bind`.
"""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence, Set
from contextlib import suppress

from gpuslice.cluster.holdings import takes_slots
from gpuslice.core.ledger.ledger import Booking
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.dialects import native
from gpuslice.kube.annotations import Assignment, Steer
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.chooser import Chooser, Reason, Refused
from gpuslice.scheduler.frontends.nominator import Nominator
from gpuslice.scheduler.numa_handshake import NotSteered, Steerer, steer_for
from gpuslice.scheduler.queue import Queue, QueuedPod
from gpuslice.scheduler.reservations import Reservations, Stage

log = logging.getLogger(__name__)

# kube-scheduler multiplies by ten. Twenty points break ties and lose to any stated preference.
_BEST_SCORE = 2

SendBinding = Callable[[Pod, str, Assignment | None], Awaitable[None]]


class Extender:
    def __init__(
        self,
        reservations: Reservations,
        chooser: Chooser,
        nominator: Nominator,
        send_binding: SendBinding,
        steerer: Steerer,
    ) -> None:
        self._reservations = reservations
        self._chooser = chooser
        self._nominator = nominator
        self._send_binding = send_binding
        self._steerer = steerer
        self._unbound = Queue()

    def filter(self, pod: Pod, names: Sequence[str]) -> list[str]:
        """The nodes that kube-scheduler may choose from. Raises Refused if there are none."""
        with self._reservations.rebooking():
            return self._filter(pod, names)

    def _filter(self, pod: Pod, names: Sequence[str]) -> list[str]:
        uid, offered = pod.metadata.uid, set(names)
        if self._reservations.cluster.is_bound(uid):
            raise Refused(Reason.OUTDATED, f"pod {pod.full_name} is bound already")
        self._unbound.stop_waiting(uid)
        unbound = self._unbound.see(pod, self._reservations.clock())
        unbound.tried = True
        if node := self._nominator.note_filter(unbound, offered):
            return [node]
        if not unbound.request().requests:
            return list(names)
        if not takes_slots(pod):
            raise InvalidRequest(f"it has no {native.GPU} limit; is the webhook installed?")
        self._chooser.learn(unbound)
        try:
            return self._nodes_for(unbound, offered)
        except Refused:
            self._unbound.wait(unbound)
            raise

    def _nodes_for(self, unbound: QueuedPod, offered: Set[str]) -> list[str]:
        reservation = self._reservations.reservation_of(unbound.uid)
        if reservation is not None and reservation.sent:
            # The earlier Binding may yet take effect, so only the same one may be sent again.
            node = reservation.booking.node
            if node in offered:
                return [node]
            raise Refused(
                Reason.OUTDATED, f"pod {unbound.pod.full_name} may be bound to {node} already"
            )
        self._reservations.withdraw(unbound.uid)

        if unbound.pod.has_soft_preferences:
            with self._nominator.lifted(unbound, offered):
                if nodes := self._chooser.fitting(unbound, offered):
                    return nodes
        booking = self._choose(unbound, offered)
        self._reservations.reserve(unbound.uid, booking, Stage.CHOSEN)
        return [booking.node]

    def _choose(self, unbound: QueuedPod, offered: Set[str]) -> Booking:
        booking = self._chooser.choose(unbound, offered)
        booking = booking or self._nominator.make_way(unbound, offered)
        if booking is None:
            raise self._chooser.refusal(unbound, offered)
        return booking

    def prioritize(self, pod: Pod, names: Sequence[str]) -> dict[str, int]:
        """A score for the policy's best node. The nodes that it leaves out score 0."""
        unbound = self._unbound.get(pod.metadata.uid) or QueuedPod(pod, self._reservations.clock())
        best = self._chooser.choose(unbound, set(names))
        return {best.node: _BEST_SCORE} if best else {}

    async def bind(self, uid: str, node: str) -> None:
        unbound = self._unbound.get(uid)
        if unbound is None:
            raise Refused(Reason.OUTDATED, f"the pod with UID {uid} is not waiting to be bound")
        unbound.tried = True
        self._nominator.forget(uid)  # only `filter` may keep a nomination
        pod = unbound.pod
        if not takes_slots(pod):
            await self._send_binding(pod, node, None)
            return

        earlier = self._reservations.reservation_of(uid)
        sent_before = earlier is not None and earlier.sent
        if earlier is not None and sent_before and earlier.booking.node != node:
            raise Refused(
                Reason.OUTDATED,
                f"pod {pod.full_name} may be bound to {earlier.booking.node} already",
            )
        is_live = node in self._chooser.live_agents()
        if earlier is not None and earlier.booking.node == node and is_live:
            booking = earlier.booking
        elif sent_before:
            raise Refused(Reason.AGENT_SILENT, f"the gpuslice agent on {node} is not answering")
        else:
            self._reservations.withdraw(uid)
            booking = self._choose(unbound, {node})

        if not sent_before:
            self._reservations.reserve(uid, booking, Stage.CHOSEN)
        try:
            async with self._steerer.steered(node, self._steer(unbound, booking)):
                await self._send(pod, booking, sent_before)
        except NotSteered as reason:
            raise Refused(
                Reason.NOT_STEERED, f"pod {pod.full_name} is tried again, because {reason}"
            ) from reason
        finally:
            if (
                (left := self._reservations.reservation_of(uid))
                and left.booking is booking
                and not left.sent
            ):
                self._reservations.withdraw(uid)
        cards = ", ".join(grant.describe() for grant in booking.grants)
        log.info("bound pod %s to %s: %s", pod.full_name, node, cards)

    def _steer(self, unbound: QueuedPod, booking: Booking) -> Steer | None:
        node = self._reservations.ledger.node(booking.node)
        if node is None or node.alignment is None:
            return None
        state = self._reservations.ledger.state(node.name)
        return steer_for(state, unbound.uid, unbound.request(), booking.grants)

    async def _send(self, pod: Pod, booking: Booking, sent_before: bool) -> None:
        uid = pod.metadata.uid
        reservation = self._reservations.reservation_of(uid)
        if reservation is None or reservation.booking is not booking:
            raise Refused(
                Reason.OUTDATED, f"pod {pod.full_name} lost its place while it waited to be bound"
            )
        self._reservations.reserve(uid, booking, Stage.BINDING)
        try:
            await self._send_binding(pod, booking.node, Assignment(uid=uid, grants=booking.grants))
        except ApiError as error:
            # A conflict may mean that an earlier Binding of ours has taken effect.
            if error.refused and not sent_before:
                self._reservations.withdraw(uid)
            else:
                self._reservations.advance(uid, Stage.UNSURE)
            raise
        self._reservations.advance(uid, Stage.BOUND)

    def see_unbound(self, pod: Pod, standing_by: bool = False) -> None:
        """Queues an unbound pod. A standby gets no filter calls, so its policy learns here."""
        unbound = self._unbound.see(pod, self._reservations.clock())
        self._nominator.see(unbound)
        if standing_by and takes_slots(pod):
            with suppress(InvalidRequest):
                self._chooser.learn(unbound)

    def see_listed_unbound(self, pod: Pod) -> None:
        """Queues a pod from a full list as waiting: it may have been refused before a restart."""
        is_new = self._unbound.get(pod.metadata.uid) is None
        unbound = self._unbound.see(pod, self._reservations.clock())
        self._nominator.see(unbound)
        if is_new and takes_slots(pod):
            self._unbound.wait(unbound)

    def end_list(self, uids: Set[str], asked_at: float) -> None:
        for uid in self._unbound.missing_from(uids, asked_at):
            self.forget_pod(uid)
        self._unbound.wait_all_tried()  # in case a wake-up was lost

    def forget_pod(self, uid: str) -> None:
        self._unbound.forget(uid)
        self._nominator.forget(uid)

    def take_waiters_that_fit(self, names: Iterable[str], eased: Collection[str] = ()) -> list[Pod]:
        """Takes the waiting pods that now fit on these nodes. One refused again waits again.

        Pods of the `eased` namespaces may have waited for their quota, and so fit on any node.
        """
        roomier = set(names)
        fitting: list[QueuedPod] = []
        for alike in self._unbound.waiting_alike():
            first = next(iter(alike.values()))
            among = None if first.pod.namespace in eased else roomier
            if among is not None and not among:
                continue
            with suppress(InvalidRequest, Refused), self._nominator.lifted(first, roomier, True):
                if self._chooser.has_cards_for(first, among):
                    fitting += alike.values()
        for unbound in fitting:
            self._unbound.stop_waiting(unbound.uid)
        return [unbound.pod for unbound in fitting]

    def count_waiting(self) -> int:
        return self._unbound.count_waiting()

    def keep_waiting(self, pod: Pod) -> None:
        if unbound := self._unbound.get(pod.metadata.uid):
            self._unbound.wait(unbound)
