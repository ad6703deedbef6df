"""The queue's order, preemption and spreading."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import BestFit, Spread
from gpuslice.core.preemption.on_node import preempt_on
from gpuslice.core.preemption.victims import Budgets, Preemptor
from gpuslice.core.queueing.promises import SETTLE_SECONDS
from tests.builders import node
from tests.core.cycles import GRACE, World
from tests.core.worlds import some_node, some_pod


def test_the_order_is_priority_then_arrival_with_a_jobs_pods_together():
    world = World(node(8000), preempts=False)
    world.start("holder")
    for key, options in {
        "a1": {"job": "a", "index": 1},
        "b0": {"job": "b", "index": 0},
        "lone": {},
        "a0": {"job": "a", "index": 0},
        "urgent": {"priority": 1},
        "b1": {"job": "b", "index": 1},
    }.items():
        world.now += 1
        world.arrive(key, **options)
    world.now += 100
    world.arrive("a2", job="a", index=2)
    wanted = ["urgent", "a0", "a1", "b0", "b1", "lone", "a2"]
    queue = world.cycle.queue
    assert [(each.key, queue.position(each)[0]) for each in queue] == list(
        zip(wanted, range(1, 8), strict=True)
    )
    order = ["holder"]
    for _ in wanted:
        world.end(order[-1])
        order += world.run()
    assert order[1:] == wanted


def test_a_release_is_not_tried_for_pods_that_it_cannot_serve():
    world = World(node(8000))
    world.start("stays", 6000), world.start("ends", 2000)
    for number in range(500):
        world.arrive(f"large{number}", 3000 + number)
        world.arrive(f"small{number}", 1500 + number)
    assert world.run() == []
    world.end("ends")
    world.tries = 0
    assert (world.run(), world.tries) == (["small0"], 1)


def test_a_preemptors_room_goes_to_nobody_else_and_there_is_no_second_round():
    world = World(node(8000, 8000))
    for number in range(4):
        world.now += 1
        world.start(f"low{number}", 4000)
    world.arrive("high", priority=10)
    world.arrive("queued", 4000)
    assert (world.run(), world.evicted) == ([], ["low2", "low3"])
    world.end("low2")
    world.now += GRACE
    assert (world.run(), len(world.evicted)) == ([], 2)
    world.end("low3")
    assert (world.run(), world.cycle.promises) == (["high"], {})


def test_a_preemptor_takes_room_that_appears_elsewhere_and_its_own_goes_to_the_next():
    world = World(node(8000), node(8000, name="b"))
    world.start("low"), world.start("fixed", priority=10)
    world.arrive("high", priority=10), world.arrive("queued")
    assert (world.run(), world.evicted) == ([], ["low"])
    world.end("fixed")
    assert world.run() == ["high"]
    world.end("low")
    assert world.run() == ["queued"]


def test_a_more_important_pod_takes_over_kept_room_and_evicts_nobody_more():
    world = World(node(8000))
    world.start("low")
    world.arrive("middle", priority=5)
    world.run()
    world.arrive("top", priority=10)
    assert (world.run(), world.evicted, list(world.cycle.promises)) == ([], ["low"], ["top"])
    world.end("low")
    assert world.run() == ["top"]


def test_two_preemptors_share_one_victim_if_its_room_serves_both():
    world = World(node(8000, 8000))
    world.start("old")
    world.now += 1
    world.start("young")
    world.arrive("first", 4000, priority=10), world.arrive("second", 4000, priority=10)
    assert (world.run(), world.evicted) == ([], ["young"])
    world.end("young")
    assert world.run() == ["first", "second"]


def test_a_pod_that_never_preempts_goes_first_and_evicts_nobody():
    world = World(node(8000))
    world.start("holder")
    world.arrive("low"), world.arrive("polite", priority=10, preempts=False)
    assert (world.run(), world.evicted) == ([], [])
    world.end("holder")
    assert world.run() == ["polite"]


def test_a_pod_preempts_once_the_pod_that_it_could_not_evict_has_ended():
    world = World(node(8000))
    world.start("peer", 4000, priority=10), world.start("low", 4000)
    world.arrive("high", priority=10)
    assert (world.run(), world.evicted) == ([], [])
    world.end("peer")
    assert (world.run(), world.evicted) == ([], ["low"])


def test_a_victim_that_is_stuck_is_given_up_on():
    world = World(node(8000, 8000))
    world.start("first"), world.start("second")
    world.arrive("high", priority=10)
    for world.now, victims in ((0, 1), (GRACE + 110, 1), (GRACE + 130, 1), (GRACE + 145, 2)):
        world.run()
        assert len(world.evicted) == victims


@pytest.mark.parametrize("replicas", [2, 3, 4, 7, 12])
@pytest.mark.parametrize("names", ["a", "abc"])
def test_no_node_or_else_no_card_has_over_half_of_the_replicas_and_they_pack(replicas, names):
    world = World(*(node(*[80000] * 3, name=name) for name in names))
    cards = Counter(world.start(f"r{n}", 1000, workload="w") for n in range(replicas))
    assert sorted(cards.values()) == [replicas // 2, -(-replicas // 2)]
    assert len({name for name, _ in cards}) == min(2, len(names))


@pytest.mark.parametrize(
    ("sizes", "rules"), [((8000, 500), {}), ((8000, 8000), {"spreads_replicas": False})]
)
def test_replicas_share_a_card_if_no_other_has_room_or_if_that_is_asked(sizes, rules):
    world = World(node(*sizes), **rules)
    assert {world.start(f"r{n}", 1000, workload="w") for n in range(3)} == {("a", 0)}


def test_the_spread_policy_uses_every_card_before_it_uses_one_twice():
    world = World(node(15000, 15000), node(22000, 45000, name="b"), policy=Spread())
    assert len({world.start(f"p{n}", 4096) for n in range(4)}) == 4


@pytest.mark.parametrize("seed", range(12))
def test_at_rest_no_pod_waits_that_could_start_or_preempt_and_nothing_is_oversold(seed):
    chance = random.Random(seed)
    nodes = [some_node(chance, f"n{at}") for at in range(6)]
    world, running, seen = World(*nodes), [], Counter()
    ledger, cycle = world.ledger, world.cycle
    kinds = [replace(some_pod(chance, nodes), cpu_wishes=()) for _ in range(25)]
    for number in range(250):
        world.now += chance.choice([0, 1, SETTLE_SECONDS])
        priority, preempts = chance.choice([0, 0, 5, 10]), chance.random() < 0.8
        world.arrive(f"p{number}", chance.choice(kinds), priority, preempts=preempts)
        for key in list(running):
            leaves_at = ledger.booking(key).standing.leaves_at
            if chance.random() < 0.02 or (leaves_at or float("inf")) <= world.now:
                running.remove(key)
                world.end(key)
        if len(cycle.queue) > 20:
            cycle.remove(chance.choice(list(cycle.queue)).key)
        running += world.run()
        assert not any(card.oversold for state in ledger.states() for card in state.cards)
        for waiter in [each for each in cycle.queue if each.key not in cycle.promises]:
            assert place(ledger.states(), waiter.request, BestFit()) is None
            if number % 10 == 0 and waiter.priority:
                pod = Preemptor(
                    request=waiter.request,
                    others=(),
                    priority=waiter.priority,
                    now=world.now,
                    evicts=waiter.preempts,
                )
                # A way that waits for a terminating pod is tried once that pod has gone.
                ways = [preempt_on(ledger, each.name, pod, Budgets()) for each in nodes]
                assert not [way for way in ways if way and not way.leaving]
        seen.update(waited=len(cycle.queue) > 0, kept=len(cycle.promises))
    for waiter in list(cycle.queue):
        cycle.remove(waiter.key)
    assert not any(card.queued.tenants for state in ledger.states() for card in state.cards)
    assert min(seen["waited"], seen["kept"], len(world.evicted)) > 0
