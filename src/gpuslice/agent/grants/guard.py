"""The second guard: what each pod on this node may have, whatever its annotation says.

The scheduler proposes cards. The amounts always come from the pod's own limits, and are checked
against everything else the agent has granted. A pod that does not fit now is admitted but waits.
"""

import logging
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from gpuslice.agent.grants.claims import ClaimPods, carriers, with_carriers
from gpuslice.agent.grants.foreign_pods import ForeignPods
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.agent.grants.room import elsewhere, no_room, with_no_larger_cards
from gpuslice.agent.grants.tenants import Tenants
from gpuslice.cluster.holdings import takes_slots, usable_assignment
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking, NodeState
from gpuslice.core.model.cards import Alignment, Card, Node
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import Numa, PodRequest
from gpuslice.core.placing.alignment import must_align, pinning, within_numa
from gpuslice.core.placing.one_node import regrant
from gpuslice.core.placing.policies import Policy
from gpuslice.core.refusals.wording import explain
from gpuslice.dialects.delivery import by_claim, delivery_claim
from gpuslice.dialects.pods import container_requests, pod_request
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, Assignment, Inventory, Lingering
from gpuslice.kube.objects import Pod, epoch_seconds

log = logging.getLogger(__name__)


class Refusal(Exception):
    """Why a container cannot have its cards. kubelet shows the message on the pod."""


class Guard:
    def __init__(self, node: str, store: RecordStore, policy: Policy) -> None:
        self.cards: tuple[Card, ...] = ()
        self.alignment: Alignment | None = None
        self.records = {record.uid: record for record in store.load()}
        self.pods: dict[str, Pod] = {}  # those that take slots and have not finished
        self.foreign_pods = ForeignPods(node)
        self.claim_pods = ClaimPods()
        self.tenants = Tenants(self.records, self.pods, self.claim_pods)
        self.node = node
        self._store = store
        self._policy = policy
        self._ended: dict[str, float | None] = {}  # with the time, if the pod tells it

    def list_pods(self, pods: Iterable[Pod]) -> None:
        self.pods.clear()
        self._ended = {}
        listed = set()
        for pod in pods:
            listed.add(pod.metadata.uid)
            self.see_pod(pod)
        for uid in self.foreign_pods.by_uid.keys() - listed:
            self._see_foreign_off(uid)
        for uid in self.claim_pods.by_uid.keys() - listed:
            self.claim_pods.forget(uid)

    def see_pod(self, pod: Pod) -> None:
        if pod.finished:
            self.forget_pod(pod)
        elif pod.metadata.uid not in self._ended:
            self.claim_pods.see(pod)
            if takes_slots(pod):
                self.pods[pod.metadata.uid] = pod
            else:
                self.foreign_pods.see(pod)

    def forget_pod(self, pod: Pod) -> None:
        # Remembered, because a direct read can tell us before the watch has caught up.
        self._ended[pod.metadata.uid] = _finished_at(pod)
        self.pods.pop(pod.metadata.uid, None)
        self.claim_pods.forget(pod.metadata.uid)
        self._see_foreign_off(pod.metadata.uid)

    def has_ended(self, uid: str) -> bool:
        return uid in self._ended

    def finished_at(self, uid: str) -> float | None:
        return self._ended.get(uid)

    def recover(self, published: Iterable[Lingering]) -> None:
        """Rebuilds what a wiped disk lost. Call once, after the first list."""
        for each in published:
            if each.uid not in self.records and each.uid not in self.pods:
                self._save(Record(uid=each.uid, pod=each.pod, grants=each.grants, recovered=True))
        for uid, pod in self.pods.items():
            if uid not in self.records and (assignment := usable_assignment(pod)):
                record = Record(
                    uid=uid,
                    pod=pod.full_name,
                    grants=assignment.grants,
                    waiting=not (pod.started or assignment.resized),
                    resized=assignment.resized,
                    recovered=True,
                )
                self._save(with_carriers(record, pod))

    def departed(self) -> set[str]:
        """The records that a pod has left. They keep its room until its processes have ended."""
        return self.tenants.departed()

    def known(self) -> set[str]:
        """The UIDs of the pods whose processes may be on the cards."""
        return {*self.tenants.by_pod(), *self.foreign_pods.by_uid}

    def settle(self, gone: Collection[str] = ()) -> None:
        """Frees the room of departed pods whose processes are `gone`, and gives it to those that
        wait or are new."""
        for uid, record in list(self.records.items()):
            if (settled := self.tenants.settled(record, uid in gone)) is None:
                log.info("released the cards of pod %s", self.records.pop(uid).pod)
                self._store.remove(uid)
            elif settled != record:
                self._save(settled)
        for record in [record for record in self.records.values() if record.waiting]:
            self._try_to_grant(record)
        for uid, pod in self.pods.items():
            # kubelet admits a pod with a claim before it asks us.
            if uid not in self.records and not (pod.started if by_claim(pod) else pod.admitted):
                try:
                    self.record_for(pod)
                except Refusal:
                    continue  # kubelet is told why when it asks

    def lingering(self) -> tuple[Lingering, ...]:
        return self.tenants.lingering()

    def bookings(self) -> dict[str, Booking]:
        """The bookings by UID: of foreign pods, and of our pods unless they are held."""
        granted = (record for record in self.records.values() if not record.waiting)
        ours = {record.uid: record.booking(self.node) for record in granted}
        return self.foreign_pods.bookings(self.cards) | ours

    def inventory(self) -> Inventory:
        return Inventory(
            cards=self.cards,
            lingering=self.lingering(),
            located=self.foreign_pods.located,
            held_resources=self.foreign_pods.held_resources,
            alignment=self.alignment,
        )

    def record_for(self, pod: Pod) -> Record:
        if pod.metadata.uid not in self.records:
            grants, waiting = self._decide(pod)
            record = Record(uid=pod.metadata.uid, pod=pod.full_name, grants=grants, waiting=waiting)
            record = replace(record, limits_inode=None if pod.started else 0)
            self._save(with_carriers(record, pod))
        return self.records[pod.metadata.uid]

    def adopt(self, record: Record) -> None:
        """Grants what a claim's allocation names, if there is room or its pods are running."""
        if not record.recovered and (why := no_room(self._granted(), record.grants)):
            raise Refusal(f"the claim waits for what it is allocated, since {why}")
        self._save(self.tenants.settled(record, False) or record)

    def unprepare(self, namespace: str, claim: str) -> None:
        # kubelet may tell us of a pod's end before the watch does.
        if (record := self.tenants.carrying(namespace, claim)) and not record.delivery:
            record = replace(record, unprepared=record.unprepared | {claim})
            self._save(self.tenants.settled(record, False) or record)

    def prepare_again(self, record: Record, claim: str) -> None:
        if claim in record.unprepared:
            self._save(replace(record, unprepared=record.unprepared - {claim}))

    def keep_near(self, pod: Pod, numa: int) -> None:
        """Moves the pod's cards, if they may move, to the NUMA node of its CPUs."""
        record = self.record_for(pod)
        if record.slots or pod.admitted:
            return  # kubelet has been told its cards
        request = _request(pod)
        alignment = pinning(NodeState(self.node, (), alignment=self.alignment), request)
        near = {card.uuid for card in self.cards if card.numa in (numa, None)}
        if not alignment or request.numa is Numa.NONE or all(g.uuid in near for g in record.grants):
            return
        del self.records[record.uid]
        try:
            grants, waiting = self._decide(pod, numa)
        except Refusal:
            grants, waiting = (), True
        finally:
            self.records[record.uid] = record
        if grants and (must_align(alignment, request) or not waiting):
            self._save(replace(record, grants=grants, waiting=waiting))
        else:
            log.warning("pod %s has its CPUs on NUMA node %d, and its cards not", record.pod, numa)

    def note_slots(
        self, uid: str, slots: dict[str, frozenset[str]], sharers: Collection[str] = ()
    ) -> None:
        """Records the pod's slots, and takes them from every other record but the `sharers`'."""
        given = frozenset().union(*slots.values())
        for other in list(self.records.values()):
            kept = {name: ids for name, ids in other.slots.items() if not ids & given}
            shares = other.pod in sharers and other.uid in self.pods
            if other.uid != uid and kept != other.slots and not shares:
                self._save(replace(other, slots=kept))
        self._save(replace(self.records[uid], slots=slots))

    def keep_only(self, record: Record, slots: dict[str, frozenset[str]]) -> None:
        if slots != record.slots:
            self._save(replace(record, slots=slots))

    def update(self, record: Record) -> None:
        self._save(record)

    def no_room_for(self, more: Grants) -> str | None:
        return no_room(self._granted(), more)

    def why_waiting(self, record: Record) -> str:
        request = self._limits_of(record)
        node = self._granted()
        chosen = {grant.uuid for grant in record.grants}
        cards = tuple(state for state in node.cards if state.card.uuid in chosen)
        if len(cards) < len(chosen):
            return f"pod {record.pod} waits for a card that is missing from {self.node}."
        indexes = ", ".join(str(state.card.index) for state in cards)
        reason = explain(f"pod {record.pod}", request, [replace(node, cards=cards)])
        return f"{reason} It is tied to card {indexes} and starts when there is room."

    def _see_foreign_off(self, uid: str) -> None:
        """Keeps a departed foreign pod's cards booked until its processes end, like our own."""
        booking = self.foreign_pods.remove(uid, self.cards)
        if booking and booking.grants and not (booking.cards_unknown or booking.instances_unknown):
            record = Record(uid=uid, pod=booking.owner, grants=booking.grants, recovered=True)
            self.records[uid] = record

    def _decide(self, pod: Pod, numa: int | None = None) -> tuple[Grants, bool]:
        def state(counts: Callable[[Record], bool]) -> NodeState:
            return self._state(counts) if numa is None else within_numa(self._state(counts), numa)

        request = _request(pod)
        assignment = usable_assignment(pod)
        proposed = assignment.grants if assignment else ()
        if grants := regrant(state(lambda other: not other.waiting), request, proposed):
            return grants, False
        # The scheduler often hears of a pod's end before its last process has gone.
        staying = state(lambda other: not other.waiting and bool(self.tenants.pods_of(other)))
        if grants := regrant(staying, request, proposed):
            return grants, True
        if carriers(pod) and not delivery_claim(pod):
            if not proposed:
                raise Refusal(f"pod {pod.full_name} has no usable {ASSIGNMENT}; create it again")
            return proposed, True  # its claim's allocation names these cards
        node = with_no_larger_cards(state(lambda _: True), request, proposed)
        if found := elsewhere(node, request, self._policy):
            return found
        if not {grant.uuid for grant in proposed} <= {card.uuid for card in self.cards}:
            return proposed, True  # NVML may have failed just once
        raise Refusal(
            f"{explain(f'pod {pod.full_name}', request, [node.idle()])} That is with nothing else "
            f"counted, so it cannot run on {self.node}."
        )

    def _try_to_grant(self, record: Record) -> None:
        try:
            request = self._limits_of(record)
        except Refusal:
            return  # PreStartContainer will say why
        if grants := regrant(self._granted(), request, record.grants):
            self._save(replace(record, grants=grants, waiting=False))

    def _limits_of(self, record: Record) -> PodRequest:
        """The pod's request without the annotations that choose cards, as its cards are fixed."""
        try:
            return PodRequest(requests=container_requests(self.pods[record.uid]))
        except InvalidRequest as error:
            raise Refusal(f"pod {record.pod}: {error}") from error

    def _granted(self) -> NodeState:
        return self._state(lambda other: not other.waiting)

    def _state(self, counts: Callable[[Record], bool]) -> NodeState:
        ledger = Ledger([Node(self.node, self.cards)], self.foreign_pods.bookings(self.cards))
        for record in filter(counts, self.records.values()):
            ledger.book(record.uid, record.booking(self.node))
        for uid, pod in self.pods.items():
            if pod.started and uid not in self.records:
                ledger.book(uid, Booking(owner=pod.full_name, node=self.node, cards_unknown=True))
        return ledger.state(self.node)

    def _save(self, record: Record) -> None:
        before = self.records.get(record.uid)
        self._store.save(record)
        self.records[record.uid] = record
        if before is None or (before.waiting, before.grants) != (record.waiting, record.grants):
            cards = ", ".join(grant.describe() for grant in record.grants)
            log.info("pod %s %s %s", record.pod, "waits for" if record.waiting else "has", cards)


def _request(pod: Pod) -> PodRequest:
    try:
        stored.refuse_if_newer(
            pod.metadata.annotations.get(ASSIGNMENT), Assignment, f"its {ASSIGNMENT}"
        )
        return pod_request(pod)
    except (InvalidRequest, stored.NewerFormat) as error:
        raise Refusal(f"pod {pod.full_name}: {error}") from error


def _finished_at(pod: Pod) -> float | None:
    statuses = pod.status.init_container_statuses + pod.status.container_statuses
    ends = [epoch_seconds(e.state.terminated.finished_at) for e in statuses if e.state.terminated]
    return max(filter(None, ends), default=None) if pod.finished else None
