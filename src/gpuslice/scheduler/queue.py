"""The pods that are ours to bind, and those among them that wait for room."""

from collections.abc import Hashable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.kubelets import has_init_share
from gpuslice.cluster.quotas import traits
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.requests import PodRequest
from gpuslice.dialects.pods import foreign_limits, pod_request
from gpuslice.kube.objects import Pod
from gpuslice.kube.resources import host_needs


def sized_request(pod: Pod) -> PodRequest:
    """The pod's request with its CPU and host memory, for the policy. Raises InvalidRequest."""
    cpu_milli, host_memory_mib = host_needs(pod)
    return replace(pod_request(pod), cpu_milli=cpu_milli, host_memory_mib=host_memory_mib)


def cards_only(request: PodRequest) -> PodRequest:
    return replace(request, cpu_milli=0, host_memory_mib=0)


@dataclass(slots=True)
class QueuedPod:
    pod: Pod
    since: float
    learned: bool = False
    tried: bool = False  # kube-scheduler has asked us about it
    # It had its turn to be nominated, and gets no other.
    passed_over: bool = False
    nominated_in: object = None  # the calm of its node, when it was nominated
    clearings: int = 0  # of its nominated node
    _request: PodRequest | None = None

    @property
    def uid(self) -> str:
        return self.pod.metadata.uid

    def request(self) -> PodRequest:
        """The pod's request, parsed once. Raises InvalidRequest."""
        if self._request is None:
            self._request = sized_request(self.pod)
        return self._request

    def update(self, pod: Pod, now: float) -> None:
        if (pod.spec, pod.metadata.annotations) != (self.pod.spec, self.pod.metadata.annotations):
            self._request = self.nominated_in = None
        self.pod, self.since = pod, now


class Queue:
    def __init__(self) -> None:
        self._pods: dict[str, QueuedPod] = {}
        # Replicas wait together, so that new room is tried once for all of them.
        self._waiting: dict[Hashable, dict[str, QueuedPod]] = {}
        self._waits_as: dict[str, Hashable] = {}

    def get(self, uid: str) -> QueuedPod | None:
        return self._pods.get(uid)

    def see(self, pod: Pod, now: float) -> QueuedPod:
        unbound = self._pods.get(pod.metadata.uid)
        if unbound is None:
            unbound = self._pods[pod.metadata.uid] = QueuedPod(pod, now)
        else:
            unbound.update(pod, now)
            if unbound.uid in self._waits_as:
                self.wait(unbound)
        return unbound

    def forget(self, uid: str) -> None:
        self._pods.pop(uid, None)
        self.stop_waiting(uid)

    def missing_from(self, uids: Set[str], asked_at: float) -> list[str]:
        """The queued pods that a full list lacks, except those seen since it was asked for."""
        return [uid for uid in self._pods.keys() - uids if self._pods[uid].since <= asked_at]

    def wait(self, unbound: QueuedPod) -> None:
        self.stop_waiting(unbound.uid)
        with suppress(InvalidRequest):  # no room would help it
            kind = self._waits_as[unbound.uid] = _kind(unbound)
            self._waiting.setdefault(kind, {})[unbound.uid] = unbound

    def wait_all_tried(self) -> None:
        for unbound in self._pods.values():
            tried = unbound.tried or unbound.pod.found_unschedulable
            if tried and unbound.uid not in self._waits_as and takes_slots(unbound.pod):
                self.wait(unbound)

    def stop_waiting(self, uid: str) -> None:
        if (kind := self._waits_as.pop(uid, None)) is not None:
            del self._waiting[kind][uid]
            if not self._waiting[kind]:
                del self._waiting[kind]

    def count_waiting(self) -> int:
        return len(self._waits_as)

    def waiting_alike(self) -> Iterator[dict[str, QueuedPod]]:
        """The waiting pods by UID, in groups of which either all fit or none does."""
        return iter(list(self._waiting.values()))


def _kind(unbound: QueuedPod) -> Hashable:
    """All that decides where a pod fits: its request, its quotas, and the kubelets that fail it."""
    pod = unbound.pod
    return (
        cards_only(unbound.request()),
        (pod.namespace, traits(pod), pod.spec.priority),
        (frozenset(foreign_limits(pod)), has_init_share(pod)),
    )
