"""What the scheduler knows of a pod that it has yet to bind."""

from dataclasses import dataclass, field

import msgspec

from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.ordinary import OTHER_CLAIMS, minds_claims, unusual_field
from gpuslice.cluster.queued import QueuedPod, Surroundings
from gpuslice.cluster.resizing.growth import Growth
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.queueing.waiters import Promise
from gpuslice.dialects import native
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.annotations import KEPT_ROOM, RETRY
from gpuslice.kube.objects import Pod


@dataclass(slots=True)
class Unbound:
    pod: Pod
    seen_at: float
    is_direct: bool  # we bind it by ourselves, and kube-scheduler never sees it
    queued: QueuedPod | None = None
    flaw: str = ""  # why it cannot be queued
    is_paused: bool = False  # until kube-scheduler asks again, or a failed Binding is due again
    tried: bool = False  # kube-scheduler has asked us about it
    verdict: str | None = None  # the message of its PodScheduled condition
    confirmed: Promise | None = None  # one whose victims may be evicted
    noted: str | None = None  # the last promise that we wrote on it
    to_evict: list[str] = field(default_factory=list)  # its victims that we have yet to delete
    failures: int = 0
    link: str = ""  # the gang that it names

    @property
    def uid(self) -> str:
        """Its key in the queue and the ledger."""
        return self.queued.key if self.queued else self.pod.metadata.uid

    @property
    def is_growth(self) -> bool:
        """The pod is running, and only more room for it waits."""
        return isinstance(self.queued, Growth)

    def asks_the_same(self, pod: Pod) -> bool:
        return _asks(pod) == _asks(self.pod)

    def read(self, surroundings: Surroundings, now: float) -> QueuedPod:
        """The pod for the cycle, in the place that it had. Raises InvalidRequest."""
        pod, before = self.pod, self.queued
        queued = QueuedPod.of(self.uid, pod, surroundings, now, before.offered if before else None)
        if queued.request.requests and not takes_slots(pod):
            raise InvalidRequest(f"it has no {native.GPU} limit; is the webhook installed?")
        # The webhook has checked that, but the pod may have gone round it or been changed since.
        ours = {*surroundings.cluster.claims.ours(pod)} if pod.spec.resource_claims else set()
        unusual = None if minds_claims(pod) or queued.awaits else _needs_kube_scheduler(pod, ours)
        if unusual and (self.is_direct or unusual == OTHER_CLAIMS):
            raise InvalidRequest(
                f"it has {unusual}, which takes kube-scheduler; create it again without the "
                f"schedulerName {pod.spec.scheduler_name}"
            )
        if before is not None:
            queued.order = before.order
        return queued


def _asks(pod: Pod) -> object:
    """All of a pod that decides where it goes."""
    annotations = pod.metadata.annotations
    own = {key: text for key, text in annotations.items() if key not in (KEPT_ROOM, RETRY)}
    return pod.spec, pod.metadata.labels, own


def _needs_kube_scheduler(pod: Pod, our_claims: set[str]) -> str | None:
    """A field that we cannot honour. Preferences may be added to a gated pod, and bind nothing."""
    spec = msgspec.to_builtins(pod.spec)
    for kind in spec.get("affinity", {}).values():
        kind.pop("preferredDuringSchedulingIgnoredDuringExecution", None)
    return unusual_field(
        spec, our_claims | {native.DELIVERY_CLAIM} if delivery_claim(pod) else our_claims
    )
