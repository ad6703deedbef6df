"""Gangs in the cycle: all or nothing, close together, and evicted whole."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuslice.core.model.gangs import Gang
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.queueing.closeness import closest_first
from gpuslice.core.queueing.gangs import LEADER_SECONDS
from gpuslice.core.queueing.holds import HoldRules
from tests.builders import node
from tests.core.cycles import GRACE, World


def nodes(*cards):
    return [node(*[8000] * count, name=f"n{at}") for at, count in enumerate(cards)]


def nodes_of(world, keys):
    return Counter(world.ledger.booking(key).node for key in keys)


def test_two_gangs_do_not_each_take_half():
    world = World(*nodes(2, 2))
    for number in range(3):
        for name in "ab":
            world.arrive(f"{name}{number}", gang=Gang(name, 3))
            placed = world.run()
            assert placed == (["a0", "a1", "a2"] if (name, number) == ("a", 2) else [])
    world.end("a0")
    assert (world.run(), world.ledger.holders) == ([], 2)
    world.end("a1")
    assert world.run() == ["b0", "b1", "b2"]


def test_a_gang_that_does_not_fit_keeps_nothing_from_the_pods_behind_it():
    world = World(*nodes(2))
    world.gang("a", 3)
    world.arrive("lone")
    assert world.run() == ["lone"]


def test_members_beyond_the_minimum_start_as_room_allows():
    world = World(*nodes(3))
    world.start("holder")
    world.gang("a", 4, size=2)
    assert world.run() == ["a0", "a1"]
    world.end("holder")
    assert world.run() == ["a2"]


def test_a_member_without_a_card_counts_and_joins_the_others():
    world = World(*nodes(1, 2))
    world.gang("a", 2, size=3)
    assert world.run() == []
    world.arrive("launcher", PodRequest(cpu_milli=100), gang=Gang("a", 3))
    assert nodes_of(world, world.run()) == {"n1": 3}


def test_a_leader_that_is_still_alone_goes_ahead_and_its_workers_come_together():
    world = World(*nodes(3))
    world.arrive("leader", gang=Gang("a", 3, leader_first=True))
    assert (world.run(), world.cycle.wakes_at()) == ([], LEADER_SECONDS)
    world.now = LEADER_SECONDS
    assert world.run() == ["leader"]
    world.arrive("a1", gang=Gang("a", 3))
    assert world.run() == []
    world.arrive("a2", gang=Gang("a", 3))
    assert world.run() == ["a1", "a2"]


@pytest.mark.parametrize(
    ("members", "wanted"),
    [(2, {"n1": 2}), (4, {"n2": 4}), (9, {"n3": 8, "n0": 1}), (11, {"n3": 8, "n2": 3})],
)
def test_a_gang_takes_the_fewest_and_tightest_nodes(members, wanted):
    world = World(*nodes(1, 2, 4, 8))
    world.gang("a", members)
    assert nodes_of(world, world.run()) == wanted


@pytest.mark.parametrize(
    ("members", "taken", "wanted"),
    [
        (16, [], {"2b1", "2b2"}),
        (24, [], {"2b1", "2b2", "2c1"}),
        (8, ["1a2"], {"1a2", "1a3"}),
        (32, [], {"2b1", "2b2", "2c1", "1a1"}),
    ],
)
def test_then_it_keeps_to_one_rack_or_else_one_block(members, taken, wanted):
    seats = {"1a1": 8, "1a2": 4, "1a3": 4, "2c1": 8, "2b1": 8, "2b2": 8}

    def labels_of(name):
        return {"block": name[0], "rack": name[:2]}

    order = closest_first(seats, members, taken, ["rack", "block"], labels_of)
    assert (set(order[: len(wanted)]), sorted(order)) == (wanted, sorted(seats))


def test_a_gang_preempts_only_if_all_of_it_would_fit_and_then_only_once():
    world = World(*nodes(2, 2))
    world.start("top", priority=20)
    for number in range(3):
        world.start(f"low{number}")
    world.gang("large", 4, priority=10)
    assert (world.run(), world.evicted) == ([], [])
    members = world.gang("a", 2, priority=10)
    world.arrive("later")
    assert (world.run(), len(world.evicted)) == ([], 2)
    world.end(world.evicted[0])
    assert (world.run(), len(world.evicted)) == ([], 2)
    world.end_victims()
    assert (world.run(), world.cycle.promises) == (members, {})


def test_a_gang_gives_all_its_room_up_with_a_member_that_it_needs():
    world = World(*nodes(2))
    world.start("low")
    world.gang("a", 2, priority=10)
    world.arrive("later")
    assert (world.run(), len(world.cycle.promises)) == ([], 2)
    world.cycle.remove("a1")
    assert (world.run(), world.cycle.promises) == (["later"], {})


@pytest.mark.parametrize(("size", "victims"), [(4, 4), (3, 1)])
def test_a_gang_is_evicted_whole_unless_it_keeps_its_minimum(size, victims):
    world = World(*nodes(2, 2))
    world.gang("a", 4, size=size)
    world.run()
    world.arrive("high", priority=10)
    assert (world.run(), len(world.evicted)) == ([], victims)


def test_a_lone_pod_is_a_cheaper_victim_than_a_gang_on_any_node():
    world = World(*nodes(*[1] * 21))
    world.start("lone")
    world.now += 1
    world.gang("a", 20)
    world.run()
    world.arrive("high", priority=10)
    assert (world.run(), world.evicted) == ([], ["lone"])


def test_a_gang_with_a_more_important_member_is_not_broken():
    world = World(*nodes(1, 1))
    world.arrive("a0", gang=Gang("a", 2))
    world.arrive("a1", priority=20, gang=Gang("a", 2))
    world.run()
    world.arrive("high", priority=10)
    assert (world.run(), world.evicted) == ([], [])


def test_a_gang_that_small_pods_keep_passing_gets_room_held():
    world = World(*nodes(2, 2), holds=HoldRules())
    running = [f"small{number}" for number in range(4)]
    for key in running:
        world.start(key)
    members = world.gang("a", 3)
    for number in range(4, 40):
        world.now += 60
        world.arrive(f"small{number}")
        world.end(running.pop(0))
        running += world.run()
        if members[0] in running:
            break
    assert set(members) <= set(running)


@pytest.mark.parametrize("seed", range(10))
def test_twenty_gangs_all_finish_and_none_runs_in_part(seed):
    chance = random.Random(seed)
    world, left, ends = World(*nodes(4, 4, 2, 2), holds=HoldRules()), {}, {}

    def queue(name):
        size, wants, priority = left[name]
        world.gang(f"{name}-{world.now}-", size, wants, priority)

    for number in range(20):
        wants, priority = chance.choice([None, None, 3000]), chance.choice([0, 0, 10])
        left[f"g{number}"] = chance.randint(2, 12), wants, priority
        world.now += chance.choice([0, 1])
        queue(f"g{number}")
        ends.update(dict.fromkeys(world.run(), world.now + 100))
    while left and world.now < 20_000:
        world.now += GRACE
        ended = [key for key, at in ends.items() if at <= world.now or key in world.evicted]
        for key in ended:
            world.end(key)
            del ends[key]
        for name, is_evicted in {key.split("-")[0]: key in world.evicted for key in ended}.items():
            queue(name) if is_evicted else left.pop(name)
        ends.update(dict.fromkeys(world.run(), world.now + 100))
        running = Counter(key.split("-")[0] for key in ends if key not in world.evicted)
        assert all(count == left[name][0] for name, count in running.items())
        assert not any(card.oversold for state in world.ledger.states() for card in state.cards)
    assert not left


def test_leaders_go_ahead_only_while_there_is_room_for_their_workers():
    world = World(*nodes(2))
    for name in "ab":
        world.arrive(name, priority=10, gang=Gang(name, 2, leader_first=True))
    world.now = LEADER_SECONDS
    assert world.run() == ["a"]
    world.start("worker", gang=Gang("a", 2))
    world.arrive("c", priority=20, gang=Gang("c", 3, leader_first=True))
    world.now += LEADER_SECONDS
    assert (world.run(), world.evicted) == ([], [])


def test_pods_of_a_group_that_lets_one_run_alone_preempt_each_other():
    world = World(*nodes(1))
    world.start("low", gang=Gang("a", 1))
    world.arrive("high", priority=10)
    high = world.cycle.queue.get("high")
    high.booking = replace(high.booking, standing=replace(high.booking.standing, gang="a"))
    assert (world.run(), world.evicted) == ([], ["low"])
