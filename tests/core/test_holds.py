"""Room that is held for a pod which smaller ones of its priority keep passing."""

import pytest

from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.queueing.holds import HoldRules
from tests.builders import node
from tests.core.cycles import World

BOTH_CARDS = PodRequest(requests=(Request(container="c", cards=2),))


def held(world):
    return {key: each.placement.node for key, each in world.cycle.promises.items()}


@pytest.mark.parametrize("holds", [HoldRules(), None])
def test_a_stream_of_shares_starves_a_whole_card_pod_only_without_holds(holds):
    world, running, started = World(node(8000), holds=holds), [], []
    for minute in range(60):
        world.now = 60 * minute
        world.arrive(f"small{minute}", 1000)
        if minute == 1:
            world.arrive("large")
        if minute > 2 and running:
            world.end(running.pop(0))
        running += (placed := world.run())
        started += placed
    assert ("large" in started, world.evicted) == (holds is not None, [])


def passed_over(*large):
    """Three nodes of two cards, each with one share."""
    world = World(*(node(8000, 8000, name=name) for name in "abc"), holds=HoldRules())
    for name in "abc":
        world.start(f"on-{name}", 7000)
        world.start(f"filler-{name}", 7000)
    for name in "abc":
        world.end(f"filler-{name}")
    for key in large:
        world.arrive(key, BOTH_CARDS)
    world.run()
    world.now += 1
    world.start("passer", 500)
    world.end("passer")
    world.now += 300
    world.run()
    return world


def test_holds_take_a_bounded_part_of_the_cards_and_the_rest_serves_others():
    world = passed_over("first", "second")
    assert list(held(world)) == ["first"]
    assert world.start("share", 4000)[0] != held(world)["first"]


def test_a_hold_is_not_lost_to_waiting_shares_when_it_is_renewed_or_handed_on():
    world = passed_over("first", "second")
    for number in range(3):
        world.arrive(f"share{number}", 8000)
    assert world.run() == ["share0", "share1"]
    drained = held(world)["first"]
    world.now += HoldRules().renew_seconds
    assert (world.run(), held(world)["first"]) == ([], drained)
    world.cycle.remove("first")
    assert (world.run(), held(world)["second"]) == ([], drained)


def test_nothing_is_held_where_all_the_room_comes_free_at_once():
    world = World(node(8000, 8000), node(2000, name="b"), holds=HoldRules())
    world.start("running", BOTH_CARDS)
    world.arrive("large", BOTH_CARDS)
    world.start("passer", 500)
    world.now += 3000
    assert (world.run(), held(world)) == ([], {})
