"""A cycle on a bare ledger, with time and the pods' ends in the test's hands."""

import itertools

from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.gangs import Gang
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.queueing.cycle import Cycle, Placed
from gpuslice.core.queueing.rules import Rules
from gpuslice.core.queueing.waiters import Promise, Waiter

GRACE = 30


class World:
    def __init__(self, *nodes, policy=None, **rules):
        self.ledger = Ledger(nodes)
        placer = Placer(self.ledger, policy or BestFit())
        self.cycle = Cycle(self.ledger, placer, Rules(**{"holds": None, **rules}))
        self.now, self.evicted, self.tries = 0, [], 0

    def arrive(self, key, wants=None, priority=0, workload="", team="", **fields):
        """`wants` is a request, or MiB of one card, or None for all of it."""
        if not isinstance(wants, PodRequest):
            wants = PodRequest(requests=(Request(container="c", memory_mib=wants),))
        gang = fields.get("gang") or Gang("", 0)
        booking = Booking(
            owner=key,
            namespace=team,
            node="",
            cpu_milli=wants.cpu_milli,
            host_memory_mib=wants.host_memory_mib,
            standing=Standing(
                priority=priority,
                workload=workload,
                started=self.now,
                gang=gang.name,
                gang_size=gang.size,
            ),
        )
        self.cycle.add(Waiter(key=key, request=wants, booking=booking, arrival=self.now, **fields))

    def run(self):
        """The keys of the pods that are placed."""
        placed = []
        for decision in itertools.islice(self.cycle.run(self.now), 10_000):
            self.tries += 1
            if isinstance(decision, Placed):
                placed.append(decision.waiter.key)
                started = replace(decision.booking.standing, started=self.now)
                self.ledger.book(placed[-1], replace(decision.booking, standing=started))
            for key in decision.victims if isinstance(decision, Promise) else ():
                victim = self.ledger.booking(key)
                assert decision.reclaims or victim.standing.priority < decision.waiter.priority
                self.on_eviction(decision, victim)
                leaving = replace(victim.standing, leaves_at=self.now + GRACE)
                self.ledger.book(key, replace(victim, standing=leaving))
                self.evicted.append(key)
        assert not self.cycle.step(self.now), "the cycle does not come to rest"
        return placed

    def on_eviction(self, promise, victim):
        pass

    def gang(self, name, members, *arguments, size=None, **options):
        keys = [f"{name}{number}" for number in range(members)]
        for key in keys:
            self.arrive(key, *arguments, gang=Gang(name, size or members), **options)
        return keys

    def end_victims(self):
        for key in self.evicted:
            if self.ledger.booking(key):
                self.end(key)

    def start(self, key, *arguments, **options):
        self.arrive(key, *arguments, **options)
        assert self.run() == [key]
        booking = self.ledger.booking(key)
        return booking.node, *(grant.index for grant in booking.grants)

    def end(self, key):
        name = self.ledger.booking(key).node
        self.ledger.release(key)
        self.cycle.note_room(name)
