"""The scheduler making moves, with all that can happen meanwhile."""

import asyncio

import pytest

from gpuslice.cluster.defrag.records import REQUEST, State
from gpuslice.cluster.resizing.growth import Growth
from gpuslice.core.defrag.moves import Aim
from gpuslice.core.defrag.rules import DefragRules, long_waiting
from gpuslice.core.model.sizes import Size
from gpuslice.kube.api import ApiError, NoAnswer
from gpuslice.kube.objects import NodeSpec, Taint
from tests.builders import container, node
from tests.defrag.clusters import HOSTNAME, Scattered, one_move_away, replica, set_ready
from tests.defrag.world import World

OPT_IN = {"gpuslice.io/movable": "true"}


@pytest.fixture
def world(monkeypatch):
    made = World(one_move_away(), monkeypatch)
    made.ask()
    return made


@pytest.fixture
def four(monkeypatch):
    """Four replicas on a card each, which two moves would put on two cards."""
    dump = Scattered(node(*[16000] * 4))
    for at in range(4):
        dump.put(f"a{at}", replica(f"web-{at}", 4000))
    return World(dump, monkeypatch)


def once(action):
    todo = [action]
    return lambda: todo and todo.pop()()


def fail(error):
    def failing():
        raise error

    return failing


def test_a_move_is_noted_before_the_eviction_and_leaves_nothing_behind(world):
    noted = []
    world.on_evict = lambda: noted.append(world.record().progress().underway.move.pod)
    progress = world.act()
    assert (progress.state, progress.moves, progress.freed_cards) == (State.DONE, 1, 1)
    assert (noted, world.place_of("web-0b")) == (["default/web-0"], "b0")
    assert progress.last_moves[0].replacement == "default/web-0b"
    assert world.is_clean()
    assert world.act() == progress  # a request is served once


def test_the_reserved_room_goes_to_nobody_else_however_important(world):
    rival = replica("rival", 10000, priority=10**9, nodeSelector={HOSTNAME: "b"})
    rival.spec.preemption_policy = "Never"
    world.on_evict = lambda: world.add(rival)
    assert world.act().state is State.DONE
    assert (world.place_of("web-0b"), world.place_of("rival")) == ("b0", None)


def test_newcomers_keep_off_the_card_that_is_being_emptied_unless_nothing_else_has_room(world):
    world.dump.put("a0", more := replica("web-2", 6000))
    world.add(world.dump.pods[-1])
    spread = {"gpuslice.io/policy": "spread"}
    world.scheduler.queue.cycle.rules.spreads_replicas = False
    world.on_evict = once(lambda: world.add(replica("small", 1000, annotations=spread)))
    assert world.act().moves == 2
    assert (world.place_of("small"), world.place_of(f"{more.name}b")) == ("b0", "b0")


def test_it_plans_again_if_a_newcomer_has_taken_the_card(world):
    world.dump.put("a0", replica("web-2", 6000))
    world.add(world.dump.pods[-1])
    world.scheduler.queue.cycle.rules.spreads_replicas = False
    world.on_evict = once(
        lambda: world.add(replica("new", 5000, kind=None, nodeSelector={HOSTNAME: "a"}))
    )
    progress = world.act()
    assert (world.place_of("new"), len(world.evicted), progress.freed_cards) == ("a0", 1, 0)


def test_moves_are_made_one_at_a_time(four):
    ready = []
    four.on_evict = lambda: ready.append([each.ready for each in four.pods.values()])
    four.ask()
    assert four.act().freed_cards == 2
    assert ready == [[True] * 4] * 2


@pytest.mark.parametrize(
    ("flaw", "words"), [("starts", "not become ready"), ("replaces", "nothing has made")]
)
def test_it_stops_if_no_replacement_becomes_ready_and_then_rests(four, flaw, words):
    setattr(four, flaw, False)
    four.defrag.rules = DefragRules(aim=Aim.CARDS, interval_seconds=0)
    progress = four.act()
    assert (progress.state, words in progress.message) == (State.STOPPED, True)
    assert four.is_clean()
    four.new_leader()
    four.defrag.rules = DefragRules(aim=Aim.CARDS, interval_seconds=0)
    four.act()
    assert len(four.evicted) == 1


def test_a_replacement_whose_place_is_lost_goes_anywhere(world):
    def taint():
        world.dump.nodes["b"].spec = NodeSpec(taints=[Taint("own", "NoSchedule")])
        world.scheduler.see_node(world.dump.nodes["b"])

    world.on_evict = taint
    assert "could not be placed" in world.act().message
    asyncio.run(world.tick())
    assert world.place_of("web-0b") == "a0"


def test_a_replacement_waits_for_its_quota_and_nobody_else_gets_that(world):
    world.dump.quota("default", {"limits.gpuslice.io/memory": "24000Mi"})
    world.scheduler.reservations.cluster.quotas.see(world.dump.quotas[0])
    world.on_evict = lambda: world.add(replica("rival", 4000))
    assert world.act().state is State.DONE
    assert (world.place_of("web-0b"), world.place_of("rival")) == ("b0", None)


def test_it_looks_again_before_each_eviction(four):
    def opt_out():
        for each in four.pods.values():
            each.metadata.annotations["gpuslice.io/movable"] = "false"

    four.on_tick = once(opt_out)
    four.ask()
    assert (four.act().moves, len(four.evicted)) == (1, 1)


def test_the_last_ready_replica_is_not_evicted_on_an_old_plan(world):
    listed, pages = [], world.pages

    def second_look(path, shape):
        if listed:
            set_ready(world.named("web-1"), False)
        listed.append(path)
        return pages(path, shape)

    world.pages = second_look
    assert (world.act().moves, world.evicted) == (0, [])


@pytest.mark.parametrize("status", [429, 403])
def test_a_refused_eviction_stops_it(world, status):
    world.on_evict = fail(ApiError("not now", status))
    progress = world.act()
    assert (progress.state, progress.underway) == (State.STOPPED, None)
    assert "could not be evicted: not now" in progress.message
    assert world.is_clean()


def test_a_scheduler_with_no_right_to_evict_names_the_values_that_give_it(world):
    world.on_evict = fail(ApiError('User "s" cannot create resource "pods/eviction"', 403))
    assert "scheduler.defrag.enabled" in world.act().message


def test_a_withdrawn_request_ends_after_the_move_under_way(four):
    four.ask()
    four.on_evict = lambda: four.data.pop(REQUEST)
    progress = four.act()
    assert (progress.state, progress.moves) == (State.STOPPED, 1)


@pytest.mark.parametrize("ticks", range(8))
def test_a_new_leader_carries_on_at_any_point(world, ticks):
    end, crash = world.time + ticks, fail(NoAnswer("gone"))
    world.on_tick = lambda: world.time >= end and crash()
    world.on_evict = crash if ticks == 0 else world.on_evict
    with pytest.raises(NoAnswer):
        world.act()
    world.on_tick = world.on_evict = lambda: None
    world.new_leader()
    world.add(replica("rival", 10000, nodeSelector={HOSTNAME: "b"}))
    world.scheduler.decide()
    assert world.place_of("rival") is None
    world.remove(world.named("rival"))
    progress = world.act()
    assert (progress.state, progress.moves, progress.freed_cards) == (State.DONE, 1, 1)
    assert (world.evicted, world.place_of("web-0b"), world.is_clean()) == (["web-0"], "b0", True)


def test_a_reservation_ends_by_itself_if_the_api_server_stays_away(world):
    world.on_evict = fail(NoAnswer("gone"))
    with pytest.raises(NoAnswer):
        world.act()
    world.add(replica("rival", 10000, nodeSelector={HOSTNAME: "b"}))
    world.scheduler.wait(700)
    world.scheduler.decide()
    assert world.place_of("rival") == "b0"


def test_room_that_is_made_goes_to_the_named_pod_and_not_to_the_first_in_line(four):
    for name in ("first", "named"):
        four.add(replica(name, container(gpu=1), kind=None))
    four.ask(Aim.POD, pod="default/named")
    assert (four.act().state, len(four.evicted)) == (State.DONE, 1)
    assert (four.place_of("first"), bool(four.place_of("named"))) == (None, True)


def test_a_gang_gets_the_room_that_is_made_for_it(four):
    four.add(replica("first", container(gpu=1), kind=None))
    gang = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}
    for name in ("g-0", "g-1"):
        four.add(replica(name, container(gpu=1), kind="Job", annotations=gang))
    four.ask(Aim.POD, pod="default/g-0")
    assert (four.act().state, len(four.evicted)) == (State.DONE, 2)
    assert [bool(four.place_of(name)) for name in ("first", "g-0", "g-1")] == [False, True, True]


def test_kube_scheduler_is_offered_only_the_reserved_node(monkeypatch):
    wish = {"weight": 1, "preference": {}}
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    world = World(one_move_away(schedulerName="gpuslice", affinity=affinity), monkeypatch)
    offers = []

    def ask():
        for each in [each.pod for each in world.scheduler.queue.pods.values()]:
            offers.append(world.scheduler.filter(each))
            world.on_tick = fail(NoAnswer("enough"))

    world.on_tick = ask
    world.ask()
    with pytest.raises(NoAnswer):
        world.act()
    assert offers == [["b"]]
    # If kube-scheduler never comes for it, the room is still the replacement's.
    world.scheduler.wait(31)
    world.add(replica("rival", 10000, nodeSelector={HOSTNAME: "b"}))
    world.scheduler.decide()
    assert world.place_of("rival") is None


def test_by_itself_it_moves_nothing_unless_switched_on_and_then_only_as_needed(four):
    assert four.act() is None
    four.defrag.rules = DefragRules(aim=Aim.POD, interval_seconds=0)
    four.add(replica("whole", container(gpu=1), kind=None))
    asyncio.run(four.tick())
    assert four.act() is None
    for _ in range(60):
        asyncio.run(four.tick())
    assert (four.act().moves, bool(four.place_of("whole"))) == (1, True)


@pytest.mark.parametrize(("ends_in", "moves"), [(20, 0), (3600, 1), (-3600, 1)])
def test_nobody_is_evicted_for_room_that_a_terminating_pod_soon_leaves(four, ends_in, moves):
    (old := four.named("web-0")).metadata.deletion_timestamp = four.stamp(ends_in)
    four.add(old)
    four.add(replica("whole", container(gpu=1), kind=None))
    four.ask(Aim.POD, pod="default/whole")
    assert (four.act().state, len(four.evicted)) == (State.DONE, moves)


def test_by_itself_it_spares_young_pods_and_keeps_to_its_most_moves(four):
    four.defrag.rules = DefragRules(aim=Aim.CARDS, interval_seconds=0, least_age_seconds=8000)
    assert four.act() is None
    four.defrag.rules = DefragRules(aim=Aim.CARDS, interval_seconds=0, most_moves=1)
    assert [(four.act(), len(four.evicted))[1] for _ in range(4)] == [1, 2, 2, 2]


def test_a_node_that_cannot_be_emptied_is_named(world):
    world.ask(Aim.NODE, nodes=("a", "c"))
    assert world.act().message == "c cannot be emptied of default/web-1"
    assert world.evicted == ["web-0"]


def test_a_siblings_growth_is_not_taken_for_the_replacement(world):
    def grow():
        queue, sibling = world.scheduler.queue, world.named("web-1")
        grants = queue.reservations.ledger.booking(sibling.metadata.uid).grants
        queue.cycle.add(Growth.to(Size(8000, 0), sibling, grants, queue.surroundings, 0))
        assert [each.taker for each in queue.cycle.earmarks] == [""]
        assert list(long_waiting(queue.cycle, world.time)) == []
        raise NoAnswer("enough")

    world.on_evict = grow
    with pytest.raises(NoAnswer):
        world.act()
