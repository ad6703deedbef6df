"""Placing pods one after another on a snapshot, with the scheduler's own ledger and placement."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.eligibility import Candidates, Eligibility
from gpuslice.cluster.holdings import booking_for
from gpuslice.cluster.kubelets import AGENT_SILENT
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.core.ledger.ledger import Ledger, NodeState
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import Policy
from gpuslice.dialects.pods import pod_request
from gpuslice.dialects.switches import Switches
from gpuslice.kube import resources
from gpuslice.kube.objects import Pod
from gpuslice.offline.cluster import Cluster
from gpuslice.offline.manifests import PodTemplate, with_suffix


class Outcome(Struct, frozen=True):
    pod: Pod
    status: Literal["placed", "waiting", "invalid"]
    node: str | None = None
    reason: str | None = None
    grants: Grants = ()
    lacks_room: bool = False  # it waits because placement found nothing


def plan(
    cluster: Cluster, templates: Iterable[PodTemplate], policy: Policy, switches: Switches
) -> tuple[list[Outcome], list[NodeState]]:
    planner = Planner(cluster, policy, switches)
    outcomes = [planner.add(pod, f"planned {n}") for n, pod in enumerate(planner.pods(templates))]
    return outcomes, planner.ledger.states()


class Planner:
    def __init__(
        self, cluster: Cluster, policy: Policy, switches: Switches, silent: Set[str] = frozenset()
    ) -> None:
        """`silent` are the nodes whose agent is known not to answer."""
        self._silent = silent
        self.ledger = Ledger(cluster.nodes.values(), cluster.bookings)
        self._cluster = cluster
        self.placer = Placer(self.ledger, policy)
        self._switches = switches
        self._eligibility = Eligibility()
        for name, node in cluster.nodes.items():
            if name in cluster.kube_nodes:
                self._eligibility.see_node(cluster.kube_nodes[name], cluster.kubelets.get(name))
            else:
                self._eligibility.see_machine(node)
        for pod in cluster.running_sample.kept:
            with suppress(InvalidRequest):
                self.placer.learn(_with_host_resources(pod_request(pod), pod))

    def pods(self, templates: Iterable[PodTemplate]) -> Iterator[Pod]:
        for template in templates:
            pod = self._with_tolerations(template.pod)
            if not template.on_every_node:
                yield pod
                continue
            for name in self.candidates(template.pod)[0]:
                yield replace(with_suffix(pod, name), spec=replace(pod.spec, node_name=name))

    def _with_tolerations(self, pod: Pod) -> Pod:
        """The pod with the tolerations that the webhook would add."""
        with suppress(InvalidRequest):
            if (added := self._switches.tolerations_for(pod)) and pod_request(pod).requests:
                tolerations = [*pod.spec.tolerations, *added]
                return replace(pod, spec=replace(pod.spec, tolerations=tolerations))
        return pod

    def add(self, pod: Pod, key: str, subject: str | None = None) -> Outcome:
        outcome = self.judge(pod, subject or f"pod {pod.full_name}")
        if outcome.node is not None:
            booking = replace(
                booking_for(pod, outcome.node, outcome.grants),
                cpu_milli=resources.cpu_milli(pod),
                host_memory_mib=resources.host_memory_mib(pod),
            )
            self.ledger.book(key, booking)
        return outcome

    def judge(self, pod: Pod, subject: str) -> Outcome:
        """Where the pod would go, or why it would not, without booking anything."""
        try:
            if system := self._switches.left_to(pod):
                reason = f"{subject} is left to another system, since it is {system}'s."
                return Outcome(pod, "waiting", reason=reason)
            request = self.request(pod)
        except InvalidRequest as error:
            return Outcome(pod, "invalid", reason=f"{subject}: {error}")
        except UnreadableQuota as error:
            return Outcome(pod, "waiting", reason=f"{subject} waits because {error}")
        if pod.spec.node_name and pod.spec.node_name not in self._cluster.nodes:
            reason = f"{subject} names the node {pod.spec.node_name}, which is not in the cluster."
            return Outcome(pod, "waiting", reason=reason)
        names, skipped = self.candidates(pod)
        among = names if skipped or pod.spec.node_name else None
        self.placer.learn(request)
        if (placement := self.placer.place(request, among)) is None:
            reason = self.placer.explain(subject, request, among, skipped)
            return Outcome(pod, "waiting", reason=reason, lacks_room=True)
        return Outcome(pod, "placed", placement.node, grants=placement.grants)

    def request(self, pod: Pod) -> PodRequest:
        request = _with_host_resources(pod_request(self._switches.stamped(pod)), pod)
        if not request.requests:
            return request
        return replace(request, allowances=self._cluster.quotas.allowances(pod, self.ledger))

    def candidates(self, pod: Pod, with_silent: bool = False) -> Candidates:
        found = self._eligibility.candidates(pod)
        if with_silent or not (silent := found.names.keys() & self._silent):
            return found
        names = found.names.copy()
        for name in silent:
            del names[name]
        return Candidates(names, found.skipped + Counter({AGENT_SILENT: len(silent)}))


def _with_host_resources(request: PodRequest, pod: Pod) -> PodRequest:
    cpu_milli, host_memory_mib = resources.exact_host_needs(pod)
    return replace(request, cpu_milli=cpu_milli, host_memory_mib=host_memory_mib)
