"""On 5,000 nodes: choosing victims, placing a pod beside 10,000 waiting ones, and placing a gang.

Run: .venv/bin/python -m benchmarks.queue_speed
"""

import gc
import random
import sys
from dataclasses import dataclass
from itertools import count
from statistics import fmean, quantiles
from time import process_time

from msgspec.structs import replace

from benchmarks.support.verdicts import Verdicts
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.gangs import Gang
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import DEFAULT_POLICY, BestFit, policy_named
from gpuslice.core.preemption.on_node import preempt_on
from gpuslice.core.preemption.victims import Budgets, Preemptor
from gpuslice.core.queueing.cycle import Cycle, Placed
from gpuslice.core.queueing.rules import Rules
from gpuslice.core.queueing.waiters import Promise, Waiter

NODES, WAITING, SAMPLES, GANG = 5000, 10_000, 1000, 512
_CARD_MIB = 46068
_PRIORITIES = (0, 0, 0, 10, 100, 1000)
_POD = (("pods", 1),)


def some_request(chance: random.Random) -> PodRequest:
    """Two in three are shares of any size, and the rest take 1 to 8 whole cards."""
    request = Request(container="main", cards=chance.choice([1, 1, 1, 1, 2, 2, 4, 8]))
    if chance.random() < 2 / 3:
        mib, compute = chance.randrange(4000, 32000), chance.choice([0, 0, 25, 50])
        request = Request(container="main", memory_mib=mib, compute=compute)
    cpu_milli = request.cards * chance.choice([1000, 2000, 4000, 8000])
    return PodRequest(requests=(request,), cpu_milli=cpu_milli, host_memory_mib=4 * cpu_milli)


class FullCluster:
    def __init__(self, priorities: tuple[int, ...]) -> None:
        self.chance, self.numbers = random.Random(1), count()
        self.ledger = Ledger(map(_node, range(NODES)))
        self.running: list[Waiter] = []
        for name in list(self.ledger.names()):
            misses = 0
            while misses < 12:
                pod = self.waiter(some_request(self.chance), self.chance.choice(priorities))
                if found := place([self.ledger.state(name)], pod.request, BestFit()):
                    self.ledger.book(pod.key, pod.booked(found))
                    self.running.append(pod)
                misses += found is None
        self.placer = Placer(self.ledger, policy_named(DEFAULT_POLICY))
        for pod in self.running[:4000]:
            self.placer.learn(pod.request)
        self.placer.catch_up()
        self.cycle = Cycle(self.ledger, self.placer, Rules(holds=None))
        gc.freeze()  # as the scheduler does once it has its lists

    def waiter(self, request: PodRequest, priority: int) -> Waiter:
        key = f"pod-{next(self.numbers)}"
        booking = Booking(
            owner=key,
            node="",
            cpu_milli=request.cpu_milli,
            host_memory_mib=request.host_memory_mib,
            others=_POD,
            standing=Standing(priority=priority, started=self.chance.uniform(1, 1e6)),
        )
        return Waiter(key=key, request=request, booking=booking, arrival=0)

    def end(self, key: str) -> None:
        if booking := self.ledger.booking(key):
            self.ledger.release(key)
            self.cycle.note_room(booking.node)


def _node(number: int) -> Node:
    cards = tuple(
        Card(index=at, uuid=f"{number}/{at}", model="L40S", total_mib=_CARD_MIB, numa=at // 4)
        for at in range(8)
    )
    return Node(f"n{number}", cards, 96_000, 768 * 1024, others={"pods": 110})


def choosing_victims(verdicts: Verdicts) -> None:
    """Each sample is a whole step: the try without victims, the search, and keeping the room."""
    world = FullCluster(_PRIORITIES)
    seconds: list[float] = []
    while len(seconds) <= SAMPLES:
        pod = world.waiter(some_request(world.chance), world.chance.choice([5, 50, 500, 5000]))
        world.cycle.add(pod)
        start = process_time()
        (decision,) = world.cycle.step(0)
        if isinstance(decision, Promise):
            seconds.append(process_time() - start)
            for key in decision.victims:
                world.end(key)
        list(world.cycle.run(0))
        world.cycle.remove(pod.key)
    first, *seconds = seconds
    preemptor = Preemptor(request=pod.request, others=_POD, priority=pod.priority, now=0)
    start = process_time()
    for name in world.ledger.names():
        preempt_on(world.ledger, name, preemptor, Budgets())
    scan, p99 = process_time() - start, quantiles(seconds, n=100)[-1]
    print(
        f"victims among {len(world.running)} pods; a search of every node takes {scan:.1f} s\n"
        f"  mean {fmean(seconds) * 1e3:.1f} ms ({fmean(seconds) / scan:.4f}x)\n"
        f"  p99 {p99 * 1e3:.1f} ms; {verdicts.of(p99 <= 0.01, '10 ms')}\n"
        f"  the first, which makes the table, {first:.1f} s",
        flush=True,
    )


def placing_beside_a_queue(verdicts: Verdicts) -> None:
    """A pod ends, and one like it comes. Nearly all the waiting pods ask for different things."""
    world, means = FullCluster((0,)), []
    cycle, chance = world.cycle, world.chance
    for waiting in (0, WAITING):
        while len(cycle.queue) < waiting:
            request = some_request(chance)
            cycle.add(world.waiter(replace(request, cpu_milli=chance.randrange(500, 8000)), 0))
            list(cycle.run(0))
        seconds, placed = 0.0, 0
        while placed < 2 * SAMPLES:
            old = world.running.pop(chance.randrange(len(world.running)))
            world.end(old.key)
            start = process_time()
            cycle.add(world.waiter(old.request, 0))
            placed += sum(isinstance(each, Placed) for each in cycle.run(0))
            seconds += process_time() - start
        means.append(seconds / placed)
    ratio = means[1] / means[0]
    print(
        f"a placement takes {means[0] * 1e6:.0f} µs, and {means[1] * 1e6:.0f} µs beside "
        f"{len(cycle.queue)} waiting pods ({ratio:.2f}x); {verdicts.of(ratio < 2, 'under 2x')}"
    )


@dataclass(slots=True, eq=False, kw_only=True)
class Member(Waiter):
    def labels_of(self, node: str) -> dict[str, str]:
        number = int(node[1:])
        return {"rack": str(number // 16), "block": str(number // 256)}


def placing_a_gang(verdicts: Verdicts) -> None:
    """From the first member's arrival to the last one's booking, with a step after each arrival."""
    world = FullCluster((0,))
    world.cycle.rules.gang_domains = "rack", "block"
    for old in world.running:  # a third of the nodes are emptied, and the others in part
        held = world.ledger.booking(old.key)
        if (held and int(held.node[1:]) % 3 == 0) or world.chance.random() < 0.3:
            world.end(old.key)
    world.placer.catch_up()
    card = Request(container="main")
    shapes = {
        "8 cards": replace(card, cards=8),
        "1 card": card,
        "10 GiB": replace(card, memory_mib=10240),
    }
    for name, shape in shapes.items():
        request = PodRequest(requests=(shape,), cpu_milli=2000)
        seconds = []
        for gang in (None, Gang(name, GANG)):
            start, placed = process_time(), []
            for _ in range(GANG):
                pod = world.waiter(request, 0)
                standing = Standing(gang=name, gang_size=GANG) if gang else Standing()
                booking = replace(pod.booking, standing=standing)
                world.cycle.add(
                    Member(key=pod.key, request=request, booking=booking, arrival=0, gang=gang)
                )
                placed += [each.booking for each in world.cycle.run(0) if isinstance(each, Placed)]
            seconds.append(process_time() - start)
            for each in placed:
                world.end(each.owner)
            world.placer.catch_up()
        print(
            f"a gang of {len(placed)} pods of {name} takes {seconds[1]:.2f} s "
            f"({seconds[1] / seconds[0]:.1f}x as many lone pods), on "
            f"{len({each.node for each in placed})} nodes; "
            f"{verdicts.of(seconds[1] < 1 and len(placed) == GANG, 'under 1 s')}"
        )


def main() -> int:
    verdicts = Verdicts()
    choosing_victims(verdicts)
    placing_beside_a_queue(verdicts)
    placing_a_gang(verdicts)
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main() > 0)
