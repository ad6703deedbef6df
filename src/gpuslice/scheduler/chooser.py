"""Where a pod can go, given the ledger, its quotas, and which agents and kubelets would take it.

The policy weighs CPU and host memory, but kube-scheduler decides whether a node has enough. Our
count of them may lag behind its own, so it never rules out a node that kube-scheduler offers.
"""

import enum
from collections import Counter
from collections.abc import Callable, Set

from msgspec.structs import replace

from gpuslice.cluster.holdings import booking_for
from gpuslice.cluster.kubelets import AGENT_SILENT, would_fail
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.core.ledger.ledger import Booking
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import Placement
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.queue import QueuedPod, cards_only
from gpuslice.scheduler.reservations import Reservations


class Reason(enum.StrEnum):
    """Why a pod was refused. The values are those of a metric's label."""

    NO_ROOM = enum.auto()
    QUOTA = enum.auto()
    AGENT_SILENT = enum.auto()
    NO_NODE = enum.auto()  # none of those offered has an agent and a kubelet that would take it
    NOT_STEERED = enum.auto()
    OUTDATED = enum.auto()  # the pod is gone or bound, or its reservation has run out
    INVALID = enum.auto()
    NOT_READY = enum.auto()


class Refused(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Chooser:
    """Finds a pod a place. Raises InvalidRequest for a bad pod, and Refused for a bad quota."""

    def __init__(
        self, reservations: Reservations, placer: Placer, live_agents: Callable[[], Set[str]]
    ) -> None:
        self._reservations = reservations
        self._placer = placer
        self.live_agents = live_agents

    def learn(self, unbound: QueuedPod) -> None:
        if not unbound.learned:
            self._placer.learn(unbound.request())
            unbound.learned = True

    def choose(self, unbound: QueuedPod, offered: Set[str]) -> Booking | None:
        """The best place among nodes that kube-scheduler found to have the CPU and host memory."""
        request = self._under_quotas(unbound)
        found = self._place(unbound.pod, request, offered)
        if found is None and (request.cpu_milli or request.host_memory_mib):
            found = self._place(unbound.pod, cards_only(request), offered)
        return None if found is None else _booking(unbound, found)

    def foresee(self, unbound: QueuedPod, among: Set[str], but: Set[str]) -> Booking | None:
        """The best place for a nomination, among nodes that kube-scheduler has yet to check."""
        found = self._place(unbound.pod, self._under_quotas(unbound), among, but)
        return None if found is None else _booking(unbound, found)

    def has_cards_for(self, unbound: QueuedPod, among: Set[str] | None) -> bool:
        return self._place(unbound.pod, cards_only(self._under_quotas(unbound)), among) is not None

    def fitting(self, unbound: QueuedPod, offered: Set[str]) -> list[str]:
        request = cards_only(self._under_quotas(unbound))
        return self._placer.fitting(request, self._open_nodes(unbound.pod, offered)[0])

    def refusal(self, unbound: QueuedPod, offered: Set[str]) -> Refused:
        pod, request = unbound.pod, cards_only(self._under_quotas(unbound))
        nodes, skipped = self._open_nodes(pod, offered)
        message = self._placer.explain(f"pod {pod.full_name}", request, nodes, skipped)
        if not nodes:
            reason = Reason.AGENT_SILENT if skipped[AGENT_SILENT] else Reason.NO_NODE
        elif request.allowances and self._placer.place(replace(request, allowances=()), nodes):
            reason = Reason.QUOTA
        else:
            reason = Reason.NO_ROOM
        return Refused(reason, message)

    def _place(
        self, pod: Pod, request: PodRequest, among: Set[str] | None, but: Set[str] = frozenset()
    ) -> Placement | None:
        live, kubelets = self.live_agents(), self._reservations.cluster.kubelets

        def admits(name: str) -> bool:
            return name in live and name not in but and not would_fail(kubelets[name], pod)

        return self._placer.place(request, among, admits)

    def _under_quotas(self, unbound: QueuedPod) -> PodRequest:
        request, pod = unbound.request(), unbound.pod
        try:
            allowances = self._reservations.cluster.quotas.allowances(
                pod, self._reservations.ledger
            )
        except UnreadableQuota as error:
            raise Refused(Reason.QUOTA, f"pod {pod.full_name} waits because {error}") from error
        return replace(request, allowances=allowances) if allowances else request

    def _open_nodes(self, pod: Pod, offered: Set[str]) -> tuple[Set[str], Counter[str]]:
        """The offered nodes that would take the pod, and a count of the others by reason. It works
        on whole sets, as there may be thousands."""
        known = self._reservations.cluster.kubelets.keys() & offered
        nodes = known & self.live_agents()
        skipped = Counter[str]()
        skipped[AGENT_SILENT] = len(known) - len(nodes)
        skipped["with no readable gpuslice inventory"] = len(offered) - len(known)
        for kubelet, names in self._reservations.cluster.nodes_by_kubelet.items():
            if why := would_fail(kubelet, pod):
                skipped[why] += len(nodes & names)
                nodes -= names
        return nodes, +skipped


def _booking(unbound: QueuedPod, placement: Placement) -> Booking:
    request = unbound.request()
    return replace(
        booking_for(unbound.pod, placement.node, placement.grants),
        cpu_milli=request.cpu_milli,
        host_memory_mib=request.host_memory_mib,
    )
