"""Placing pods one after another on a snapshot, with the scheduler's own ledger and placement."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from typing import Literal

from msgspec import Struct, json
from msgspec.structs import replace

from gpuslice.cluster.holdings import booking_for
from gpuslice.cluster.kubelets import AGENT_SILENT, would_fail
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.core.ledger.ledger import Ledger, NodeState
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import Policy
from gpuslice.dialects import labels
from gpuslice.dialects.pods import pod_request
from gpuslice.dialects.switches import Switches
from gpuslice.kube import resources
from gpuslice.kube.objects import Pod
from gpuslice.kube.selectors import unselected, untolerated
from gpuslice.offline.cluster import Cluster
from gpuslice.offline.manifests import PodTemplate, with_suffix

# The nodes that a pod may go to, in order, and how many it may not for each reason.
_Candidates = tuple[dict[str, None], Counter[str]]
_MOST_KNOWN = 256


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
        self._kubelets = list(set(cluster.kubelets.values()))
        self._known_candidates: dict[bytes, _Candidates] = {}
        self._switches = switches
        # A node from any other file has just the labels that its agent would set.
        self._card_labels = {
            name: labels.node_labels(node.cards)
            for name, node in cluster.nodes.items()
            if name not in cluster.kube_nodes
        }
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
        """Those that the webhook would add."""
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
        """Books nothing."""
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

    def candidates(self, pod: Pod, with_silent: bool = False) -> _Candidates:
        """Worked out once for all pods that choose nodes in the same way."""
        spec = pod.spec
        failures = [would_fail(kubelet, pod) for kubelet in self._kubelets]
        required = spec.affinity.node_affinity.required
        key = json.encode(
            (spec.node_name, spec.node_selector, required, spec.tolerations, failures, with_silent)
        )
        if key not in self._known_candidates:
            if len(self._known_candidates) == _MOST_KNOWN:
                self._known_candidates.clear()
            self._known_candidates[key] = self._find_candidates(pod, with_silent)
        return self._known_candidates[key]

    def _find_candidates(self, pod: Pod, with_silent: bool) -> _Candidates:
        pinned = pod.spec.node_name
        names: dict[str, None] = {}
        skipped: Counter[str] = Counter()
        for name in [pinned] if pinned else self._cluster.nodes:
            if why := self._ruled_out(pod, name):
                skipped[why] += 1
            elif name in self._silent and not with_silent:
                skipped[AGENT_SILENT] += 1
            else:
                names[name] = None
        return names, skipped

    def _ruled_out(self, pod: Pod, name: str) -> str | None:
        node, kubelet = self._cluster.kube_nodes.get(name), self._cluster.kubelets.get(name)
        if node is None:
            return unselected(pod, name, self._card_labels.get(name, {}), only=labels.is_ours)
        return (
            unselected(pod, name, node.metadata.labels)
            or untolerated(pod, node, bool(pod.spec.node_name))
            or (None if kubelet is None else would_fail(kubelet, pod))
        )


def _with_host_resources(request: PodRequest, pod: Pod) -> PodRequest:
    return replace(
        request, cpu_milli=resources.cpu_milli(pod), host_memory_mib=resources.host_memory_mib(pod)
    )
