"""The running pods that want another size, and the order that each should have.

What needs no more room is ordered at once. Growth goes through the queue, whose reservation stands
until the watch shows the order. Nothing here calls the API server.
"""

from collections.abc import Set
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.cluster.holdings import unanswered_order, usable_assignment
from gpuslice.cluster.resizing.growth import Growth, growth_key
from gpuslice.cluster.resizing.rights import (
    NotResizable,
    Resizable,
    has_wish,
    misspelt_wish,
    resizable,
    wish_in,
)
from gpuslice.core.model.sizes import Size
from gpuslice.kube.annotations import RESIZE, ResizeOrder, read_order
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.reservations import Stage

# Mostly an agent refuses because a deleted pod's processes live, and it is about to say so.
_AFTER_REFUSAL_SECONDS = 3.0


@dataclass(slots=True)
class Wish:
    pod: Pod
    found: Resizable | None = None
    wanted: Size | None = None
    why_not: str = ""  # why it is refused
    agents_refusal: str = ""
    refused_serial: int = 0
    resume_at: float = 0.0
    told: object = None  # what its last event was about
    misspelt: str | None = None  # as it was last told
    # Each write names the version that it was judged on, so any later one shows its outcome.
    written_on: str | None = None


class Wishes:
    def __init__(self, queue: PodQueue) -> None:
        self.by_uid: dict[str, Wish] = {}
        self._queue = queue
        self._reservations = queue.reservations

    def see(self, pod: Pod) -> None:
        """Call after the pod is booked, since its growth's reservation may end here."""
        uid = pod.metadata.uid
        is_concerned = RESIZE in pod.metadata.annotations or has_wish(pod) or misspelt_wish(pod)
        if is_concerned and pod.spec.node_name and not pod.finished:
            self.by_uid.setdefault(uid, Wish(pod)).pod = pod
            self.review(uid)
        elif uid in self.by_uid:
            self.forget(uid)

    def forget(self, uid: str) -> None:
        if self.by_uid.pop(uid, None):
            self._leave_queue(uid)

    def keep_only(self, uids: Set[str]) -> Set[str]:
        """Returns those with the keys of their growths, which a list does not have."""
        for uid in self.by_uid.keys() - uids:
            self.forget(uid)
        return uids | set(map(growth_key, self.by_uid)) if self.by_uid else uids

    def review_all(self, namespace: str | None = None) -> None:
        for uid, wish in list(self.by_uid.items()):
            if namespace in (None, wish.pod.namespace):
                self.review(uid)

    def review(self, uid: str) -> None:
        """Brings the pod's place in the queue up to date."""
        wish, key = self.by_uid[uid], growth_key(uid)
        self._queue.work.resize.add(uid)
        if wish.written_on == wish.pod.metadata.resource_version:
            return
        wish.written_on = None
        self._read(wish)
        found, wanted, before = wish.found, wish.wanted, self.growth_of(uid)
        if found is None or wanted is None or wish.why_not or found.booked.covers(wanted):
            self._leave_queue(uid)
        elif before and (before.wanted, before.grants) == (wanted, found.grants):
            before.pod = self._queue.pods[key].pod = wish.pod
            if (reservation := self._reservations.reservation_of(key)) and reservation.sent:
                self._reservations.advance(key, Stage.CHOSEN)  # another write came first
        else:
            self._leave_queue(uid)
            order = read_order(wish.pod)
            since = order.since if order and order.wanted == wanted else 0
            since = since or int(self._reservations.time_of_day())
            growth = Growth.to(wanted, wish.pod, found.grants, self._queue.surroundings, since)
            self._queue.see_growth(growth, self._reservations.clock() < wish.resume_at)
        unbound = self._queue.pods.get(key)
        if unbound and unbound.is_paused and self._reservations.clock() >= wish.resume_at:
            self._queue.pause(unbound, False)

    def growth_of(self, uid: str) -> Growth | None:
        unbound = self._queue.pods.get(growth_key(uid))
        return unbound.queued if unbound and isinstance(unbound.queued, Growth) else None

    def due_order(self, uid: str) -> ResizeOrder | None:
        """What the pod's order should say now, if it can have one."""
        wish, key = self.by_uid[uid], growth_key(uid)
        found, wanted, growth = wish.found, wish.wanted, self.growth_of(uid)
        if found is None or wanted is None:
            return None
        last = read_order(wish.pod) or ResizeOrder(uid=uid, size=found.limit, kept=found.booked)
        order = replace(last, wanted=None, since=0, why="")
        if wish.why_not:
            return replace(order, wanted=wanted, why=wish.why_not)
        if growth is not None:
            order = replace(order, wanted=wanted, since=int(growth.arrival))
        size = wanted if self._reservations.reservation_of(key) else wanted & found.booked
        if size != found.limit:
            order = replace(order, serial=last.serial + 1, size=size, kept=found.booked | size)
        if growth is None or size == wanted:
            return order
        unbound, cycle = self._queue.pods[key], self._queue.cycle
        if unbound.is_paused:
            return replace(order, why=f"its agent has refused, since {wish.agents_refusal}.")
        return replace(order, why=growth.why_waiting(cycle))

    def _read(self, wish: Wish) -> None:
        pod, namespaces = wish.pod, self._reservations.cluster.anti_affinity
        try:
            wish.found = found = resizable(pod, namespaces.labels_of(pod.namespace))
            wish.wanted = wish_in(pod.metadata.annotations, found.original)
        except NotResizable as error:
            wish.found, wish.wanted, wish.why_not = None, None, str(error)
            return
        wish.why_not = found.why_not(wish.wanted) or ""
        assignment = usable_assignment(pod)
        answer = assignment.resized if assignment else None
        is_new = answer and answer.refusal and answer.serial != wish.refused_serial
        if assignment and answer and is_new and not unanswered_order(pod, assignment):
            wish.agents_refusal, wish.refused_serial = answer.refusal, answer.serial
            wish.resume_at = self._reservations.clock() + _AFTER_REFUSAL_SECONDS

    def _leave_queue(self, uid: str) -> None:
        if (key := growth_key(uid)) in self._queue.pods:
            self._queue.forget(key)
            self._reservations.withdraw(key)
