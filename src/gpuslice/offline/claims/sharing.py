"""Pods that share a claim in a forecast: one is placed, and then the others follow it."""

from collections import defaultdict

from msgspec.structs import replace

from gpuslice.cluster.claims.index import Claims
from gpuslice.cluster.holdings import key_of
from gpuslice.cluster.queued import QueuedPod
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.queueing.cycle import Cycle
from gpuslice.core.queueing.waiters import Waiter
from gpuslice.kube.annotations import CLAIMED, read_claimed
from gpuslice.kube.claims import Consumer
from gpuslice.kube.objects import Pod


def unpinned(pod: Pod) -> Pod:
    """To the index a `nodeName` means bound. A manifest's only says where the pod may go."""
    return replace(pod, spec=replace(pod.spec, node_name="")) if pod.spec.node_name else pod


class Sharing:
    """Tells the index of claims what the forecast does, as the watch of pods would."""

    def __init__(self, claims: Claims, cycle: Cycle) -> None:
        self._claims, self._cycle = claims, cycle
        self._placed: dict[str, Pod] = {}
        self._followers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)  # by claim
        self._due: dict[str, None] = {}
        self.flaws: dict[str, str] = {}  # of the pods that a later one has made invalid, by key

    def resolved(self, pod: Pod) -> Pod:
        """Raises InvalidRequest."""
        if not (pod.spec.resource_claims or CLAIMED in pod.metadata.annotations):
            return pod
        found = replace(self._claims.resolved(unpinned(pod)), spec=pod.spec)
        named, claimed = pod.spec.node_name, pod.spec.node_name and read_claimed(found)
        if claimed and claimed.joins not in ("", named):
            raise InvalidRequest(
                f"it names the node {named}, but shares a claim whose cards are on {claimed.joins}"
            )
        return found

    def note_new(self, pod: Pod, awaits: bool = False) -> None:
        """One that only awaits its turn is kept from the index, or each would wake all the rest."""
        if not _has_named_claim(pod):
            return
        if not awaits:
            self._claims.see_pod(unpinned(pod))
            return
        for name in pod.claim_names().values():
            self._followers[pod.namespace, name][key_of(pod)] = None

    def note_waiting(self, waiter: Waiter) -> None:
        if isinstance(waiter, QueuedPod) and _has_named_claim(waiter.pod):
            self.note_gone(waiter.key)
            self.note_new(waiter.pod)

    def note_placed(self, waiter: Waiter, booking: Booking) -> None:
        if not (isinstance(waiter, QueuedPod) and _has_named_claim(pod := waiter.pod)):
            return
        self._placed[waiter.key] = pod
        self._claims.see_pod(replace(pod, spec=replace(pod.spec, node_name=booking.node)))
        self._reserve(waiter.key, pod, [Consumer("pods", pod.name, waiter.key)])

    def note_gone(self, key: str) -> None:
        self._claims.forget_pod(key)
        if pod := self._placed.pop(key, None):
            self._reserve(key, pod, [])

    def catch_up(self, now: float) -> bool:
        """Queues anew the pods whose turn has changed. True if the cycle has to run again."""
        self._due |= dict.fromkeys(map(key_of, self._claims.take_changed()))
        for key in list(self._due):
            del self._due[key]
            queued = self._cycle.queue.get(key)
            if isinstance(queued, QueuedPod) and self._update(queued, now):
                queued.offer(queued.offered)
                self._cycle.remove(key)
                self._cycle.add(queued)
                if not queued.awaits:  # one at a time, since it may take the claim's last place
                    self.note_new(queued.pod)
                    return True
        return False

    def _update(self, queued: QueuedPod, now: float) -> bool:
        try:
            if (pod := self.resolved(queued.pod)) == queued.pod and queued.key not in self.flaws:
                return False
            fresh = QueuedPod.of(queued.key, pod, queued.surroundings, now, None)
        except InvalidRequest as error:
            self.flaws[queued.key] = queued.awaits = str(error)
        else:
            self.flaws.pop(queued.key, None)
            queued.pod, queued.request, queued.awaits = pod, fresh.request, fresh.awaits
        return True

    def _reserve(self, key: str, pod: Pod, own: list[Consumer]) -> None:
        """Sets the pod's entry in its claims' `reservedFor`, which has room for only so many."""
        for claim in filter(None, self._claims.ours(pod).values()):
            others = [each for each in claim.status.reserved_for if each.uid != key]
            status = replace(claim.status, reserved_for=others + own)
            self._claims.see_claim(replace(claim, status=status))
            self._due |= self._followers[pod.namespace, claim.metadata.name]


def _has_named_claim(pod: Pod) -> bool:
    """A claim that is yet to be made from a template is shared with nobody."""
    return bool(pod.spec.resource_claims) and any(pod.claim_names().values())
