"""Each thing that the default policy weighs, in a case where best fit chooses otherwise."""

import random
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.support import mixes, openb
from gpuslice.core.index import room_index
from gpuslice.core.index.table import ROOM, Ask
from gpuslice.core.least_waste import recent_requests
from gpuslice.core.least_waste.cost import Learned
from gpuslice.core.least_waste.tables import LEAVING, STAYING, Learner
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.cards import Node
from gpuslice.core.model.requests import CardFilter, PodRequest, Request
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import DEFAULT_POLICY, BestFit, FirstFit, policy_named
from gpuslice.offline.replay import Replay
from tests.builders import cards, node
from tests.core.worlds import booking_of, some_node, some_pod

DEFAULT = policy_named(DEFAULT_POLICY)


def wants(mib=None, cpus=0, host_mib=0, models=(), **fields):
    return PodRequest(
        requests=(Request(container="c", memory_mib=mib, **fields),),
        filter=CardFilter(models=models),
        cpu_milli=1000 * cpus,
        host_memory_mib=host_mib,
    )


def holding(nodes, *pods_on_nodes):
    ledger = Ledger(nodes)
    for number, (name, pod) in enumerate(pods_on_nodes):
        ledger.book(str(number), booking_of(pod, place([ledger.state(name)], pod, FirstFit())))
    return ledger


def choices(ledger, pod, seen):
    """Of best fit, and of the default policy once it has seen those pods."""
    placer = Placer(ledger, DEFAULT)
    for each in [*seen, pod]:
        placer.learn(each)
    return place(ledger.states(), pod, BestFit()).node, placer.place(pod).node


def two_holes():
    nodes = [node(16000, name="a"), node(16000, name="b")]
    return holding(nodes, ("a", wants(9000)), ("b", wants(6000)))


def test_it_leaves_a_hole_that_the_usual_requests_fill():
    assert choices(two_holes(), wants(3000), [wants(7000)] * 200) == ("a", "b")
    assert choices(two_holes(), wants(3000), [wants(10000)] * 200) == ("a", "a")


def test_it_forgets_an_old_mix():
    old = [wants(7000)] * 3 * recent_requests.REMEMBERED
    assert (
        choices(two_holes(), wants(3000), old + [wants(10000)] * recent_requests.REMEMBERED)[1]
        == "a"
    )


def test_it_goes_on_learning_after_its_first_placement():
    placer = Placer(two_holes(), DEFAULT)
    assert placer.place(wants(3000)).node == "a"
    placer.learn(wants(10000))
    assert placer.place(wants(3000)).node == "a"
    for _ in range(recent_requests.REMEMBERED):
        placer.learn(wants(7000))
    assert placer.place(wants(3000)).node == "b"


@pytest.mark.parametrize(
    ("scarce", "plenty", "need"),
    [
        ({"cpu_milli": 16000}, {"cpu_milli": 64000}, {"cpus": 8}),
        ({"host_memory_mib": 16000}, {"host_memory_mib": 64000}, {"host_mib": 8000}),
    ],
)
def test_it_does_not_strand_cards_on_a_node_that_runs_out(scarce, plenty, need):
    ledger = Ledger(
        [
            Node("a", cards(16000, 16000, node="a"), **scarce),
            Node("b", cards(16000, 16000, node="b"), **plenty),
        ]
    )
    usual, hungry = wants(**need), wants(**{key: 2 * value for key, value in need.items()})
    assert choices(ledger, hungry, [usual] * 50) == ("a", "b")
    assert choices(ledger, replace(hungry, requests=()), [usual] * 50) == ("a", "b")


def test_a_pod_that_no_node_could_take_teaches_it_nothing():
    nodes = [
        Node(name, cards(16000, 16000, node=name), cpu)
        for name, cpu in (("a", 16000), ("b", 64000))
    ]
    seen = [*[wants(cpus=8)] * 50, wants(1000, cpus=10**9)]
    assert choices(Ledger(nodes), wants(cpus=16), seen) == ("a", "b")


def test_it_keeps_a_large_hole_for_the_requests_that_have_few_such():
    nodes = [node(80000, name="a"), node(80000, name="b"), node(*[80000] * 8, name="c")]
    crumbs = [("c", wants(72000))] * 8
    ledger = holding(nodes, ("a", wants(40000)), ("b", wants(30000)), *crumbs)
    seen = [wants(40000), wants(40000), *(wants(mib) for mib in range(1000, 9000, 1000))]
    assert choices(ledger, wants(9000), seen * 20) == ("a", "b")


def test_its_tables_are_made_again_seldom_but_also_when_pods_only_leave():
    nodes = [node(*[16000] * 8, name=f"n{at}") for at in range(100)]
    ledger = holding(nodes, *((f"n{at}", wants(1000)) for at in range(100)))
    index = room_index.RoomIndex(ledger)
    index.catch_up()
    learner, made = Learner(index, ledger.turnover), []
    for _ in range(500):
        learner.learn(wants(1000))
        made.append(learner.tables())
    assert 10 < len(set(map(id, made))) < 20
    for key in range(100):
        ledger.release(str(key))
    index.catch_up()
    assert learner.tables() is not made[-1]


def test_it_does_not_strand_memory_on_a_card_whose_compute_runs_out():
    nodes = [node(16000, name="a"), node(16000, name="b")]
    ledger = holding(nodes, ("a", wants(8000, compute=50)), ("b", wants(4000)))
    assert choices(ledger, wants(2000, compute=50), [wants(2000, compute=10)] * 50) == ("a", "b")


def test_it_keeps_other_pods_off_a_model_that_some_insist_on():
    ledger = Ledger(
        [node(16000, name="t4", model="Tesla T4"), *(node(16000, name=name) for name in "abc")]
    )
    assert choices(ledger, wants(), [wants(models=("T4",))] * 20) == ("t4", "a")


def test_it_keeps_a_node_for_the_pods_that_only_it_can_take():
    small = Node("small", cards(16000, 16000, node="s"), cpu_milli=64000)
    large = Node("large", cards(16000, 16000, node="l"), cpu_milli=100000)
    seen = [wants(cards=2, cpus=80), *[wants(cpus=1)] * 9]
    assert choices(Ledger([large, small]), wants(cpus=1), seen) == ("large", "small")


def test_with_nothing_to_go_by_it_is_best_fit():
    assert Placer(two_holes(), DEFAULT).place(wants(3000)).node == "a"
    placer = Placer(two_holes(), DEFAULT)
    for useless in (wants(99000), wants(4000, mig=True), wants(models=("H100",)), PodRequest()):
        placer.learn(useless)
    assert placer.place(wants(3000)).node == "a"


def test_it_notices_when_pods_leave_and_when_they_stop():
    ledger = Ledger(node(*[80000] * 8, name=f"n{at}") for at in range(4))
    index = room_index.RoomIndex(ledger)
    learner, pod = Learner(index, ledger.turnover), wants(1000)

    def weights_after(steps):
        for leaves, comes in steps:
            ledger.release(str(leaves))
            index.catch_up()
            ledger.book(str(comes), booking_of(pod, place(ledger.states(), pod, FirstFit())))
            index.catch_up()
            learner.learn(pod)
            tables = learner.tables()
        return tables.weights

    assert weights_after((None, at) for at in range(40)) == STAYING
    assert weights_after((at % 40, at % 40) for at in range(120)) == STAYING  # they only move
    assert weights_after((at, at + 40) for at in range(160)).waste == LEAVING.waste
    assert weights_after((None, at) for at in range(200, 1100)).waste > 0.9 * STAYING.waste


@pytest.mark.parametrize("seed", range(3))
def test_a_bucket_costs_what_its_node_does(seed):
    """The costs are written twice: for the index with numpy, and for one node without."""
    chance = random.Random(seed)
    nodes = [some_node(chance, f"n{at}") for at in range(25)]
    ledger = Ledger(nodes)
    index = room_index.RoomIndex(ledger)
    learner, compared = Learner(index, ledger.turnover), 0
    for step in range(120):
        learner.learn(some_pod(chance, nodes))
        pod = wants(chance.choice([1000, 6000]), 2, 9000, compute=chance.choice([0, 30]))
        index.catch_up()
        if (tables := learner.tables()) is None:
            continue
        needs = index.kinds.needs(pod.requests[0], pod.filter, ())
        ask = Ask(2000, 9000, needs, 1, pod.requests[0].compute)
        (found, table), policy = index.table.matching(ask), Learned(tables, index, pod)
        (costs,) = policy.ranking(table, table[ROOM] - pod.requests[0].memory_mib, ask)
        for bucket, cost in zip(found, costs, strict=True):
            group, card = index.owners[bucket]
            state = ledger.state(index.names[group.members[0]])
            there = place([replace(state, cards=state.cards[card : card + 1])], pod, FirstFit())
            assert policy.node_cost(state, there.grants)[0] == pytest.approx(cost, abs=0.51)
            compared += 1
        if len(found) and step % 2:
            ledger.book(str(step), booking_of(pod, there))
    assert compared > 1000


def test_every_table_is_finite_whatever_was_asked_for():
    nodes = [node(1, name="a"), node(1 << 40, name="b"), node(None, name="c"), node(name="d")]
    index = room_index.RoomIndex(Ledger(nodes))
    learner = Learner(index, Ledger().turnover)
    for pod in (wants(1, cpus=1 << 50), wants(1 << 60), wants(cards=16), wants(5, compute=100)):
        learner.learn(pod)
    index.catch_up()
    with np.errstate(all="raise"):
        tables = learner.tables()
    for table in (tables.useful, tables.card_penalty, tables.cpu.lost, tables.compute.lost):
        assert np.isfinite(table).all()


def test_it_beats_best_fit_where_compute_is_booked_too():
    nodes = mixes.cluster("with compute", 60, seed=1)
    trace = mixes.trace("with compute", nodes, seed=1, load=130, leaving=False)
    ours, best_fit = (
        Replay(nodes, partial(Placer, policy=each)).timed(trace).peak
        for each in (DEFAULT, BestFit())
    )
    assert ours > best_fit + 2


@pytest.mark.skipif(not openb.NODE_LIST.exists(), reason="the openb trace is absent")
def test_one_seed_of_the_openb_trace():
    result = Replay(openb.nodes(), partial(Placer, policy=DEFAULT)).fill(openb.pods("default"), 0)
    assert result.allocated >= 96.2
    assert result.multi_card_refused_early == 0
