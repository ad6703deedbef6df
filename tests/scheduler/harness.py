"""The extender and its books on a fake clock, with Bindings kept in a list."""

import asyncio

import msgspec

from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import BestFit
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, STEERED, Steered
from gpuslice.kube.objects import Lease, Metadata
from gpuslice.scheduler.chooser import Chooser, Refused
from gpuslice.scheduler.frontends.extender import Extender
from gpuslice.scheduler.frontends.nominator import Nominator
from gpuslice.scheduler.numa_handshake import Steerer
from gpuslice.scheduler.reservations import Reservations
from tests.builders import kube_node


def copied(pod):
    return msgspec.json.decode(msgspec.json.encode(pod), type=type(pod))


def bound(pod, node, assignment=None):
    pod = copied(pod)
    pod.spec.node_name = node
    if assignment is not None:
        pod.metadata.annotations[ASSIGNMENT] = stored.encode(assignment)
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
    def __init__(self, *nodes, patience=60):
        self.now = 0.0
        self.names = [node.name for node in nodes]
        self.silent = set()
        self.roomier = set()
        self.sent = []
        self.failure = None
        self.steers = []
        self.steerer = Steerer(self._ask, patience)
        self.reservations = Reservations(lambda: self.now, self.roomier.add)
        self.placer = Recording(self.reservations.ledger, BestFit())
        chooser = Chooser(
            self.reservations,
            self.placer,
            lambda: self.reservations.cluster.nodes.keys() - self.silent,
        )
        self.nominator = Nominator(self.reservations, chooser, lambda: None)
        self.extender = Extender(
            self.reservations, chooser, self.nominator, self._send, self.steerer
        )
        for node in nodes:
            self.see_node(kube_node(node))

    def see_node(self, node):
        self.reservations.see_node(node)
        self.nominator.eligibility.see_node(node, None)

    def list_pods(self, pods, asked_at):
        pods = list(pods)
        self.reservations.see_listed(pods)
        self.reservations.end_list({pod.metadata.uid for pod in pods}, asked_at)

    async def _ask(self, node, steer):
        self.steers.append(steer)
        if answer := self.answer(steer):
            annotations = {STEERED: stored.encode(answer)}
            self.steerer.see(Lease(Metadata(name=node, annotations=annotations)))

    def answer(self, steer):
        return Steered(ticket=steer.ticket, uid=steer.uid, numa=steer.numa)

    async def _send(self, pod, node, assignment):
        self.sent.append(bound(pod, node, assignment))
        if self.failure:
            raise self.failure

    def nominate(self):
        """Every write that is due, as the pod's name and the node."""
        return {each.pod.name: node for each, node in iter(self.nominator.next_write, None)}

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
        self.reservations.see_pod(placed)
        return placed

    def wait(self, seconds):
        self.now += seconds
        self.reservations.expire()
        self.nominator.expire()

    def booked(self):
        return [
            c.booked.memory_mib for state in self.reservations.ledger.states() for c in state.cards
        ]
