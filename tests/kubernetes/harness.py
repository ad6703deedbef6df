"""The extender and its books on a fake clock, with Bindings kept in a list."""

import asyncio

import msgspec

from gpuslice.core.policies import BestFit
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, STEERED, Steered
from gpuslice.kube.objects import Lease, Metadata
from gpuslice.scheduler.books import Books
from gpuslice.scheduler.extender import Extender, Refused
from gpuslice.scheduler.steering import Steerer
from tests.builders import kube_node


def copied(pod):
    return msgspec.json.decode(msgspec.json.encode(pod), type=type(pod))


def bound(pod, node, assignment=None):
    pod = copied(pod)
    pod.spec.node_name = node
    if assignment is not None:
        pod.metadata.annotations[ASSIGNMENT] = stored.encode(assignment)
    return pod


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
        self.books = Books(lambda: self.now, self.roomier.add)
        self.extender = Extender(
            self.books, lambda n: n not in self.silent, BestFit(), self._send, self.steerer
        )
        for node in nodes:
            self.books.see_node(kube_node(node))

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

    def filter(self, pod):
        try:
            return self.extender.filter(pod, self.names)
        except Refused as refusal:
            self.reason = str(refusal)
            return []

    def bind(self, pod, node):
        asyncio.run(self.extender.bind(pod.metadata.uid, node))
        return self.sent[-1]

    def run(self, pod):
        """Filter, bind and the watch event."""
        placed = self.bind(pod, self.filter(pod)[0])
        self.books.see_pod(placed)
        return placed

    def wait(self, seconds):
        self.now += seconds
        self.books.expire()

    def booked(self):
        return [c.booked.memory_mib for state in self.books.ledger.states() for c in state.cards]
