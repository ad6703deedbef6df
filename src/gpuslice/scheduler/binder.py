"""Binding a pod to the room that is reserved for it, whichever way it came."""

import logging
from collections.abc import Awaitable, Callable

from gpuslice.cluster.queued import QueuedPod
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.gangs import Gang
from gpuslice.dialects.delivery import by_claim
from gpuslice.kube.annotations import Assignment, Steer
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.numa_handshake import NotSteered, Steerer, steer_for
from gpuslice.scheduler.refusals import Reason, Refused
from gpuslice.scheduler.reservations import Reservation, Reservations, Stage

log = logging.getLogger(__name__)

SendBinding = Callable[[Pod, str, Assignment | None, Gang | None], Awaitable[None]]
AllocateClaims = Callable[[Pod, Booking], Awaitable[None]]


class Binder:
    def __init__(
        self,
        reservations: Reservations,
        send: SendBinding,
        steerer: Steerer,
        allocate: AllocateClaims,
    ) -> None:
        self._allocate = allocate
        self._reservations = reservations
        self._send_binding = send
        self._steerer = steerer

    async def bind(self, queued: QueuedPod, reservation: Reservation) -> None:
        """Raises Refused or ApiError. The room is then freed, unless a Binding may take effect."""
        pod, booking = queued.pod, reservation.booking
        if booking.grants and booking.node not in queued.surroundings.serving():
            self._give_up(queued.key, booking)
            raise Refused(
                Reason.AGENT_SILENT, f"the gpuslice agent on {booking.node} is not answering"
            )
        if not reservation.sent:
            self._reservations.advance(queued.key, Stage.CHOSEN)
        try:
            # First, since kubelet would wait for good if we died between the two.
            if pod.spec.resource_claims and not reservation.sent:
                await self._allocate(pod, booking)
            async with self._steerer.steered(booking.node, self._steer(queued, booking)):
                await self._send(queued, booking, reservation.sent)
        except NotSteered as reason:
            raise Refused(
                Reason.NOT_STEERED, f"pod {pod.full_name} is tried again, because {reason}"
            ) from reason
        finally:
            self._give_up(queued.key, booking)
        cards = ", ".join(grant.describe() for grant in booking.grants)
        log.info("bound pod %s to %s: %s", pod.full_name, booking.node, cards or "no card")

    def _give_up(self, uid: str, booking: Booking) -> None:
        left = self._reservations.reservation_of(uid)
        if left is not None and left.booking is booking and not left.sent:
            self._reservations.withdraw(uid)

    def _steer(self, queued: QueuedPod, booking: Booking) -> Steer | None:
        node = self._reservations.ledger.node(booking.node)
        if node is None or node.alignment is None or not booking.grants or by_claim(queued.pod):
            return None
        state = self._reservations.ledger.state(node.name)
        return steer_for(state, queued.key, queued.request, booking.grants)

    async def _send(self, queued: QueuedPod, booking: Booking, sent_before: bool) -> None:
        pod, uid = queued.pod, queued.key
        reservation = self._reservations.reservation_of(uid)
        if reservation is None or reservation.booking is not booking:
            raise Refused(
                Reason.OUTDATED, f"pod {pod.full_name} lost its place while it waited to be bound"
            )
        self._reservations.advance(uid, Stage.BINDING)
        assignment = Assignment(uid=uid, grants=booking.grants) if booking.grants else None
        try:
            await self._send_binding(pod, booking.node, assignment, queued.gang)
        except ApiError as error:
            # A conflict may mean that an earlier Binding of ours has taken effect.
            if error.refused and not sent_before:
                self._reservations.withdraw(uid)
            else:
                self._reservations.advance(uid, Stage.UNSURE)
            raise
        self._reservations.advance(uid, Stage.BOUND)
