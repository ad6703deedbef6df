"""The scheduler's decisions on a fake clock, with Bindings kept in a list."""

import asyncio

import msgspec

from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.queueing.rules import Rules
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, CLAIMED, GANG_BOUND, STEERED, Steered
from gpuslice.kube.objects import Lease, Metadata
from gpuslice.scheduler.binder import Binder
from gpuslice.scheduler.frontends.extender import Extender
from gpuslice.scheduler.numa_handshake import Steerer
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.refusals import Refusals, Refused
from gpuslice.scheduler.reservations import Reservations
from tests.builders import kube_node


def copied(pod):
    return msgspec.json.decode(msgspec.json.encode(pod), type=type(pod))


def bound(pod, node, assignment=None):
    pod = copied(pod)
    pod.spec.node_name = node
    if assignment is not None:
        pod.metadata.annotations[ASSIGNMENT] = stored.encode(assignment)
    else:  # the Binding stores what claims asked for only with an assignment
        pod.metadata.annotations.pop(CLAIMED, None)
    return pod


class Recording(Placer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.learned = []
        self.asked = []

    def learn(self, pod):
        self.learned.append(pod)
        super().learn(pod)

    def place(self, pod, *arguments):
        self.asked.append(pod)
        return super().place(pod, *arguments)


class Scheduler:
    def __init__(self, *nodes, patience=60, rules=None):
        self.now = 0.0
        self.names = [node.name for node in nodes]
        self.silent = set()
        self.sent = []
        self.failure = None
        self.steers = []
        self.steerer = Steerer(self._ask, patience)
        self.reservations = Reservations(lambda: self.now, lambda: self.now)
        self.placer = Recording(self.reservations.ledger, BestFit())
        self.queue = PodQueue(
            self.reservations,
            self.placer,
            lambda: self.reservations.cluster.kubelets.keys() - self.silent,
            rules or Rules(),
        )
        self.binder = Binder(self.reservations, self._send, self.steerer, self._allocate)
        self.refusals = Refusals(self.queue)
        self.extender = Extender(self.queue, self.binder, self.refusals)
        for node in nodes:
            self.see_node(kube_node(node))

    def see_node(self, node):
        self.reservations.see_node(node)

    def see(self, *pods):
        """What the watch does with each."""
        for pod in pods:
            self.reservations.see_pod(pod)
            self._queue_or_forget(pod)

    def _queue_or_forget(self, pod):
        if pod.spec.node_name or pod.finished:
            self.queue.forget(pod.metadata.uid)
        else:
            self.queue.see(pod, pod.spec.scheduler_name == "gpuslice-direct")

    def delete(self, pod):
        self.reservations.forget_pod(pod)
        self.queue.forget(pod.metadata.uid)

    def finish(self, pod):
        pod.status.phase = "Succeeded"
        self.see(pod)

    def list_pods(self, pods, asked_at):
        pods = list(pods)
        self.reservations.see_listed(pods)
        for pod in pods:
            self._queue_or_forget(pod)
        self.reservations.end_list(uids := {pod.metadata.uid for pod in pods}, asked_at)
        self.queue.end_list(uids, asked_at)

    async def _ask(self, node, steer):
        self.steers.append(steer)
        if answer := self.answer(steer):
            annotations = {STEERED: stored.encode(answer)}
            self.steerer.see(Lease(Metadata(name=node, annotations=annotations)))

    def answer(self, steer):
        return Steered(ticket=steer.ticket, uid=steer.uid, numa=steer.numa)

    async def _allocate(self, pod, booking):
        """Claims are written in tests/control_plane."""

    async def _send(self, pod, node, assignment, gang):
        self.sent.append(bound(pod, node, assignment))
        if gang:
            self.sent[-1].metadata.annotations[GANG_BOUND] = str(gang.size)
        if self.failure:
            raise self.failure

    def decide(self):
        while self.queue.step():
            pass

    def woken(self):
        """The pods that kube-scheduler is now asked to try again."""
        self.decide()
        return [self.queue.pods[uid].pod for uid in iter(self.queue.work.wake.take, None)]

    def bind_direct(self):
        """Binds the ordinary pods whose turn it is, and returns them as the watch shows them."""
        self.decide()
        placed = []
        for uid in iter(self.queue.work.bind.take, None):
            if reservation := self.reservations.reservation_of(uid):
                asyncio.run(self.binder.bind(self.queue.pods[uid].queued, reservation))
                placed.append(self.sent[-1])
        self.see(*placed)
        return placed

    def evicting(self):
        """The names of the pods that are to be deleted."""
        self.decide()
        uids = (uid for each in self.queue.pods.values() for uid in each.to_evict)
        return sorted(self.reservations.ledger.booking(uid).owner.split("/")[1] for uid in uids)

    def filter(self, pod, names=None):
        try:
            return self.extender.filter(pod, names or self.names)
        except Refused as refusal:
            self.reason = str(refusal)
            return []

    def bind(self, pod, node):
        asyncio.run(self.extender.bind(pod.metadata.uid, node))
        return self.sent[-1]

    def run(self, pod):
        """Filter, bind and the watch event."""
        placed = self.bind(pod, self.filter(pod)[0])
        self.see(placed)
        return placed

    def wait(self, seconds):
        self.now += seconds
        self.queue.expire()

    def booked(self):
        return [
            c.booked.memory_mib for state in self.reservations.ledger.states() for c in state.cards
        ]
