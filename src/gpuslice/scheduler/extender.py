"""Choosing cards for kube-scheduler: filter, prioritize and bind.

kube-scheduler filters the next pod before it has bound the last, so `filter` books and names one
node. Only a pod with soft preferences gets every node that fits, and is booked in `bind`.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.core.errors import InvalidRequest
from gpuslice.core.ledger import Booking, NodeState
from gpuslice.core.placement import place, placements
from gpuslice.core.policies import Policy
from gpuslice.core.refusals import explain
from gpuslice.core.requests import PodRequest
from gpuslice.dialects import native
from gpuslice.dialects.holdings import booking_for, takes_slots
from gpuslice.dialects.kubelets import would_fail
from gpuslice.dialects.pods import pod_request
from gpuslice.dialects.quotas import UnreadableQuota
from gpuslice.kube.annotations import Assignment, Steer
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.books import Books, Stage
from gpuslice.scheduler.steering import NotSteered, Steerer, steer_for

log = logging.getLogger(__name__)

# kube-scheduler multiplies by ten. Twenty points break ties and lose to any stated preference.
_BEST_SCORE = 2

SendBinding = Callable[[Pod, str, Assignment | None], Awaitable[None]]


class Refused(Exception):
    pass


@dataclass
class _Unbound:
    pod: Pod
    since: float
    waits_for_room: bool


class Extender:
    def __init__(
        self,
        books: Books,
        agent_is_live: Callable[[str], bool],
        policy: Policy,
        send_binding: SendBinding,
        steerer: Steerer,
    ) -> None:
        self._books = books
        self._agent_is_live = agent_is_live
        self._policy = policy
        self._send_binding = send_binding
        self._steerer = steerer
        self._unbound: dict[str, _Unbound] = {}

    def filter(self, pod: Pod, names: Sequence[str]) -> list[str]:
        """The nodes that kube-scheduler may choose from. Raises Refused if there are none."""
        uid = pod.metadata.uid
        if self._books.is_bound(uid):
            raise Refused(f"pod {pod.full_name} is bound already")
        unbound = self._unbound[uid] = _Unbound(pod, self._books.clock(), False)
        request = pod_request(pod)
        if not request.requests:
            return list(names)
        if not takes_slots(pod):
            raise InvalidRequest(f"it has no {native.GPU} limit; is the webhook installed?")

        promise = self._books.promise_for(uid)
        if promise is not None and promise.sent:
            # The earlier Binding may yet take effect, so only the same one may be sent again.
            if promise.booking.node in names:
                return [promise.booking.node]
            unbound.waits_for_room = True
            raise Refused(f"pod {pod.full_name} may be bound to {promise.booking.node} already")
        self._books.withdraw(uid)

        unbound.waits_for_room = True
        request = self._under_quotas(pod, request)
        nodes, skipped = self._open_nodes(pod, names)
        fitting = []
        if _has_soft_preferences(pod):
            fitting = [found.node for found in placements(nodes, request, self._policy)]
        elif placement := place(nodes, request, self._policy):
            booking = booking_for(pod, placement.node, placement.grants)
            self._books.promise(uid, booking, Stage.CHOSEN)
            fitting = [placement.node]
        if fitting:
            unbound.waits_for_room = False
            return fitting
        raise Refused(explain(f"pod {pod.full_name}", request, nodes, skipped))

    def prioritize(self, pod: Pod, names: Sequence[str]) -> dict[str, int]:
        best = place(self._open_nodes(pod, names)[0], self._request(pod), self._policy)
        return {name: _BEST_SCORE if best and best.node == name else 0 for name in names}

    async def bind(self, uid: str, node: str) -> None:
        unbound = self._unbound.get(uid)
        if unbound is None:
            raise Refused(f"the pod with UID {uid} is not waiting to be bound")
        pod = unbound.pod
        if not takes_slots(pod):
            await self._send_binding(pod, node, None)
            return

        earlier = self._books.promise_for(uid)
        sent_before = earlier is not None and earlier.sent
        if earlier is not None and sent_before and earlier.booking.node != node:
            raise Refused(f"pod {pod.full_name} may be bound to {earlier.booking.node} already")
        if earlier is not None and earlier.booking.node == node and self._agent_is_live(node):
            booking = earlier.booking
        elif sent_before:
            raise Refused(f"the gpuslice agent on {node} is not answering")
        else:
            self._books.withdraw(uid)
            booking = self._book_on(pod, node)

        if not sent_before:
            self._books.promise(uid, booking, Stage.CHOSEN)
        try:
            async with self._steerer.steered(node, self._steer(pod, booking)):
                await self._send(pod, booking, sent_before)
        except NotSteered as reason:
            raise Refused(f"pod {pod.full_name} is tried again, because {reason}") from reason
        finally:
            if (left := self._books.promise_for(uid)) and left.booking is booking and not left.sent:
                self._books.withdraw(uid)
        cards = ", ".join(grant.describe() for grant in booking.grants)
        log.info("bound pod %s to %s: %s", pod.full_name, node, cards)

    def _steer(self, pod: Pod, booking: Booking) -> Steer | None:
        node = self._books.ledger.node(booking.node)
        if node is None or node.alignment is None:
            return None
        state = self._books.ledger.state(node.name)
        return steer_for(state, pod.metadata.uid, pod_request(pod), booking.grants)

    async def _send(self, pod: Pod, booking: Booking, sent_before: bool) -> None:
        uid = pod.metadata.uid
        promise = self._books.promise_for(uid)
        if promise is None or promise.booking is not booking:
            raise Refused(f"pod {pod.full_name} lost its place while it waited to be bound")
        self._books.promise(uid, booking, Stage.BINDING)
        try:
            await self._send_binding(pod, booking.node, Assignment(uid=uid, grants=booking.grants))
        except ApiError as error:
            # A conflict may mean that an earlier Binding of ours has taken effect.
            if error.refused and not sent_before:
                self._books.withdraw(uid)
            else:
                self._books.advance(uid, Stage.UNSURE)
            raise
        self._books.advance(uid, Stage.BOUND)

    def list_pods(self, pods: Iterable[Pod], scheduler_name: str, asked_at: float) -> None:
        """A pod refused before a restart or a gap in the watch is still waiting for us."""
        listed = {
            pod.metadata.uid: _Unbound(pod, asked_at, waits_for_room=takes_slots(pod))
            for pod in pods
            if not pod.spec.node_name and pod.spec.scheduler_name == scheduler_name
        }
        newer = {uid: each for uid, each in self._unbound.items() if each.since > asked_at}
        self._unbound = listed | newer

    def forget_pod(self, pod: Pod) -> None:
        self._unbound.pop(pod.metadata.uid, None)

    def take_waiters_that_fit(
        self, names: Collection[str], eased: Collection[str] = ()
    ) -> list[Pod]:
        """Each is returned once: a pod that is refused again waits again.

        Pods of the `eased` namespaces may have waited for their quota, and so fit on any node.
        """
        everywhere = list(self._books.kubelets) if eased else []
        fitting = []
        for unbound in self._unbound.values():
            among = everywhere if unbound.pod.namespace in eased else names
            if unbound.waits_for_room and among and self._fits(unbound.pod, among):
                unbound.waits_for_room = False
                fitting.append(unbound.pod)
        return fitting

    def keep_waiting(self, pod: Pod) -> None:
        if unbound := self._unbound.get(pod.metadata.uid):
            unbound.waits_for_room = True

    def _request(self, pod: Pod) -> PodRequest:
        return self._under_quotas(pod, pod_request(pod))

    def _under_quotas(self, pod: Pod, request: PodRequest) -> PodRequest:
        try:
            allowances = self._books.quotas.allowances(pod, self._books.ledger)
        except UnreadableQuota as error:
            raise Refused(f"pod {pod.full_name} waits because {error}") from error
        return replace(request, allowances=allowances)

    def _fits(self, pod: Pod, names: Iterable[str]) -> bool:
        nodes, _ = self._open_nodes(pod, names)
        try:
            return any(True for _ in placements(nodes, self._request(pod), self._policy))
        except (InvalidRequest, Refused):
            return False

    def _book_on(self, pod: Pod, name: str) -> Booking:
        request = self._request(pod)
        nodes, skipped = self._open_nodes(pod, [name])
        if placement := place(nodes, request, self._policy):
            return booking_for(pod, placement.node, placement.grants)
        raise Refused(explain(f"pod {pod.full_name}", request, nodes, skipped))

    def _open_nodes(self, pod: Pod, names: Iterable[str]) -> tuple[list[NodeState], Counter[str]]:
        nodes = []
        skipped: Counter[str] = Counter()
        for name in names:
            if (kubelet := self._books.kubelets.get(name)) is None:
                skipped["with no readable gpuslice inventory"] += 1
            elif not self._agent_is_live(name):
                skipped["whose gpuslice agent is not answering"] += 1
            elif why := would_fail(kubelet, pod):
                skipped[why] += 1
            else:
                nodes.append(self._books.ledger.state(name))
        return nodes, skipped


def _has_soft_preferences(pod: Pod) -> bool:
    affinity = pod.spec.affinity
    kinds = (affinity.node_affinity, affinity.pod_affinity, affinity.pod_anti_affinity)
    return any(kind.preferred for kind in kinds) or any(
        constraint.when_unsatisfiable == "ScheduleAnyway"
        for constraint in pod.spec.topology_spread_constraints
    )
