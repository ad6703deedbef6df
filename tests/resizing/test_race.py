"""Resizes race allocations, arrivals, preemption and kills. The judge is inside the containers.

Each container is namespaces and a cgroup, with the real limiter, and never stops allocating.
"""

import random
from collections import Counter

import pytest

from gpuslice.core.model.cards import Node
from gpuslice.kube.api import ApiError
from tests.builders import node
from tests.native.conftest import bench, on  # noqa: F401
from tests.resizing.world import World

CARD_MIB = 8000
SIZES = (600, 1000, 1600, 2400, 3600, 5000)
HAMMER = """
import threading
held, turn, draw = [], threading.Lock(), random.Random(%d)
keeps = False
def hammer():
    while True:
        with turn:
            if held and not keeps and draw.random() < 0.2:
                free(held.pop(draw.randrange(len(held))))
            elif (pointer := alloc(draw.choice([2, 64, 400, 900]) * MIB)) > 0:
                held.append(pointer)
        time.sleep(0.002)
def fill():
    global keeps
    with turn:
        keeps = not keeps
        for power in range(13, 0, -1):
            while (pointer := alloc(MIB << power)) > 0:
                held.append(pointer)
        return info()
def empty():
    with turn:
        while held:
            free(held.pop())
retain()
threading.Thread(target=hammer, daemon=True).start()
"""


class Race:
    def __init__(self, containers, world, seed):
        self.containers, self.world, self.chance = containers, world, random.Random(seed)
        self.running, self.seen, self.sizes = {}, Counter(), {}
        self.names = (f"p{number}" for number in range(10**6))

    def on_start(self, record):
        container = self.containers.of_record(record)
        self.running[record.pod.partition("/")[2]] = container, self._process_in(container)

    def _process_in(self, container):
        process = container.start()
        process(f"exec({HAMMER % self.chance.randrange(1000)!r}, globals())")
        return process

    def judge(self):
        """No limit changes meanwhile, and what is above one only falls, so these add up."""
        views = {name: process("nvml()[:2]") for name, (_, process) in self.running.items()}
        assert sum(max(view) for view in views.values()) <= CARD_MIB, views
        for name, (used, total) in views.items():
            before, self.sizes[name] = self.sizes.get(name, total), total
            self.seen.update(grown=total > before, cut=total < before, above=used > total)

    def fill(self):
        for _, process in self.running.values():
            used, total = process("fill()")
            assert used > total - 2, "the card does not have what was promised"

    def arrive(self):
        if len(self.world.pods) < 6:
            priority = self.chance.randrange(3)
            self.world.create(next(self.names), self.chance.choice(SIZES[:4]), priority=priority)

    def wish(self):
        if names := sorted(self.running.keys() & self.world.pods.keys()):
            self.world.wish(self.chance.choice(names), self.chance.choice([*SIZES, None]))

    def start(self):
        for record in self.world.start_containers():
            self.on_start(record)

    def kill(self):
        """A process dies in the middle of whatever it does, and another takes its place."""
        if self.running:
            container, process = self.running[name := self.chance.choice(sorted(self.running))]
            container.kill(process)
            self.running[name] = container, self._process_in(container)

    def delete(self):
        """By force, so its processes live on."""
        if self.world.pods:
            name = self.chance.choice(sorted(self.world.pods))
            if name in self.running:
                self.world.lingering.add(self.world.pods[name].metadata.uid)
            self.world.end(name)

    def reap(self):
        world = self.world
        for name in [*world.evicted, *(self.running.keys() - world.pods.keys())]:
            if name in self.running:
                container, _ = self.running.pop(name)
                container.end()
                world.lingering.discard(container.record.uid)
            if name in world.pods:
                world.end(name)

    def lose_answer(self):
        self.world.failure = ApiError("no answer"), self.chance.random() < 0.5
        self.world.scheduler_acts()
        self.world.failure = None

    def run(self, steps):
        world = self.world
        moves = {
            world.scheduler_hears: 40,
            world.agent_hears: 40,
            world.scheduler_acts: 15,
            world.agent_acts: 15,
            world.agent_publishes: 10,
            self.start: 8,
            self.wish: 5,
            self.arrive: 3,
            self.reap: 2,
            self.fill: 2,
            self.lose_answer: 2,
            lambda: world.wait(2): 3,
            self.delete: 0.4,
            self.kill: 0.3,
            world.restart_agent: 0.5,
            world.restart_scheduler: 0.5,
        }
        for move in self.chance.choices([*moves], [*moves.values()], k=steps):
            move()
            if move in (world.agent_acts, self.start, self.fill):
                self.judge()

    def settle(self):
        for _ in range(3):
            self.reap()
            for name, (_, process) in self.running.items():
                self.world.wish(name, SIZES[0])
                process("empty()")
            self.world.wait(20)
            self.world.rest(on_start=self.on_start)


@pytest.mark.parametrize(
    ("seed", "steps"),
    [(0, 1000), *(pytest.param(seed, 4000, marks=pytest.mark.long) for seed in range(1, 9))],
)
def test_no_card_is_ever_oversold(on, tmp_path, monkeypatch, seed, steps):  # noqa: F811
    containers = on("580.65.06")
    containers.bench.use(node(CARD_MIB))
    machine = Node("a", containers.bench.machine.cards)
    world = World(machine, tmp_path, monkeypatch, lambda: containers.host("nvml()")[2])
    race = Race(containers, world, seed)
    try:
        race.run(steps)
        # When a cut is met depends on the processes, so the same seed does not go the same way.
        for _ in range(30):
            if not all([*race.seen.values(), world.evicted]):
                race.run(300)
        race.settle()
        race.judge()
        race.fill()
        booked = [grant.memory_mib for r in world.guard.records.values() for grant in r.grants]
        assert world.scheduler.booked() == [sum(booked)]
        print(seed, dict(race.seen), len(world.evicted), "evicted")
        assert all([*race.seen.values(), world.evicted]), race.seen
    finally:
        for container, _ in race.running.values():
            container.end()
        world.close()
