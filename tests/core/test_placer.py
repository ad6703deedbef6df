"""The index must give the answers that looking at every node gives."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from gpuslice.core import placer as placer_module
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Alignment, TopologyPolicy
from gpuslice.core.model.grants import grant_for
from gpuslice.core.model.quotas import Allowance, Metered
from gpuslice.core.model.requests import CpuWish, Numa, PodRequest, Request, Role
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import place, placements, regrant
from gpuslice.core.placing.policies import POLICIES, BestFit, FirstFit
from gpuslice.core.refusals import scan
from gpuslice.core.refusals.wording import explain
from tests.builders import linked_node, mig_node, node
from tests.core.worlds import PAIRS, booking_of, some_node, some_pod


def wants(mib=None, **fields):
    return PodRequest(requests=(Request(container="c", memory_mib=mib, **fields),))


def events(seed, policy):
    """Yields each pod before it is placed, while pods and nodes come and go."""
    chance = random.Random(seed)
    nodes = [some_node(chance, f"n{at}") for at in range(14)]
    ledger = Ledger(nodes)
    placer, booked = Placer(ledger, policy), []
    for step in range(260):
        pod = some_pod(chance, nodes)
        among = {each.name for each in chance.sample(nodes, chance.choice([1, 9]))}
        among = among if chance.random() < 0.2 else None
        placer.learn(pod)
        states = [each for each in ledger.states() if among is None or each.name in among]
        yield placer, pod, among, states
        if found := placer.place(pod, among):
            oddity = chance.choice([{"waiting": True}, {"cards_unknown": True}, *[{}] * 30])
            ledger.book(str(step), booking_of(pod, found, **oddity))
            booked.append(str(step))
        if booked and chance.random() < 0.3:
            ledger.release(booked.pop(chance.randrange(len(booked))))
        if chance.random() < 0.02:
            ledger.remove_node(chance.choice(nodes).name)
        elif chance.random() < 0.04:
            ledger.set_node(some_node(chance, chance.choice(nodes).name))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", POLICIES)
def test_a_pod_is_placed_exactly_if_it_fits_and_with_the_best_topology(name, seed):
    outcomes = Counter()
    for placer, pod, among, states in events(seed, POLICIES[name]):
        possible = list(placements(states, pod, FirstFit()))
        found = placer.place(pod, among)
        assert placer.fitting(pod, among) == [each.node for each in possible]
        assert (found is None) == (not possible)
        outcomes[found is None] += 1
        if found:
            state = next(each for each in states if each.name == found.node)
            assert regrant(state, pod, found.grants) == found.grants
            if len(pod.requests) == 1:
                assert found.topology == min(each.topology for each in possible)
    assert min(outcomes[True], outcomes[False]) > 30


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["best-fit", "first-fit", "spread"])
def test_the_plain_policies_choose_what_they_would_on_a_look_at_every_node(name, seed):
    for placer, pod, among, states in events(seed, POLICIES[name]):
        found, expected = placer.place(pod, among), place(states, pod, POLICIES[name])
        assert (found and (found.node, found.grants)) == (
            expected and (expected.node, expected.grants)
        )


def test_best_fit_is_exact_for_an_instance_among_more_nodes_than_it_compares():
    chance = random.Random(0)
    ledger = Ledger(mig_node("dynamic", "dynamic", name=f"n{at}") for at in range(40))
    placer = Placer(ledger, BestFit())
    for step in range(200):
        pod = wants(chance.choice([4000, 4000, 9000, 19000]), mig=True)
        found, expected = placer.place(pod), place(ledger.states(), pod, BestFit())
        assert (found.node, found.grants) == (expected.node, expected.grants)
        # Elsewhere, so that the nodes come to differ.
        if scattered := place(chance.sample(ledger.states(), 1), pod, BestFit()):
            ledger.book(str(step), booking_of(pod, scattered))
        ledger.release(str(chance.randrange(step + 1)))


def test_best_fit_compares_more_nodes_than_rank_first_by_one_container():
    nodes = [node(8000 + at, 30000, name=f"n{at}") for at in range(10)] + [
        node(8100, 7000, name="z")
    ]
    two = (Request(container="a", memory_mib=8000), Request(container="b", memory_mib=7000))
    assert Placer(Ledger(nodes), BestFit()).place(PodRequest(requests=two)).node == "z"


def test_a_node_that_aligns_cpus_does_not_speak_for_its_twin_that_does_not():
    free = linked_node(PAIRS, (0, 0, 1, 1), name="z")
    full = Alignment(policy=TopologyPolicy.SINGLE_NUMA_NODE, cpus={0: 8}, free_cpus={0: 0})
    aligned = [replace(free, name=name, alignment=full) for name in "ab"]
    pod = replace(wants(1000), cpu_wishes=(CpuWish(4, Role.APP, True),))
    assert Placer(Ledger([*aligned, free]), BestFit()).fitting(pod) == ["z"]


def test_a_quota_is_measured_against_a_card_of_known_size_if_there_is_one():
    ledger = Ledger([node(None, name="a"), node(46000, name="b"), node(47000, name="c")])
    pod = replace(wants(), allowances=(Allowance("quota q", Metered.MEMORY, 5000, 0),))
    assert "it needs 46000 MiB" in Placer(ledger, BestFit()).explain("p", pod)


def test_the_index_rounds_but_the_last_word_does_not():
    placer = Placer(Ledger([replace(node(16000), host_memory_mib=1 << 24)]), BestFit())
    assert placer.place(replace(wants(1000), host_memory_mib=1 << 24))
    assert placer.place(replace(wants(1000), host_memory_mib=(1 << 24) + 1)) is None


@pytest.mark.parametrize("numa", [Numa.PREFER, Numa.STRICT])
def test_nodes_whose_free_cards_are_apart_are_not_searched_one_by_one(monkeypatch, numa):
    nodes = [linked_node(PAIRS, (0, 0, 1, 1), name=f"n{at}") for at in range(100)]
    ledger = Ledger(nodes)
    for at, each in enumerate(nodes):
        grants = tuple(grant_for(wants().requests[0], card) for card in each.cards[1:3])
        ledger.book(each.name, Booking(owner="p", node=each.name, grants=grants))
        ledger.set_node(replace(each, cpu_milli=1000 + at))
    monkeypatch.setattr(placer_module, "place", searches := Mock(wraps=place))
    found = Placer(ledger, BestFit()).place(replace(wants(cards=2), numa=numa))
    assert (bool(found), searches.call_count) == ((True, 1) if numa is Numa.PREFER else (False, 0))


@pytest.mark.parametrize("seed", range(8))
def test_a_refusal_reads_as_it_would_on_a_look_at_every_node(seed):
    for placer, pod, among, states in events(seed, BestFit()):
        if placer.place(pod, among) is None:
            assert placer.explain("p", pod, among) == explain("p", pod, states)


@pytest.mark.parametrize("name", POLICIES)
def test_a_node_that_is_not_admitted_is_passed_over_and_others_are_not_asked_about(name):
    placer = Placer(Ledger(node(16000, name=f"n{at}") for at in range(50)), POLICIES[name])
    placer.learn(wants(1000))
    asked = []

    def admits(name):
        asked.append(name)
        return name == "n2"

    assert placer.place(wants(1000), admits=admits).node == "n2"
    assert asked == ["n0", "n1", "n2"]
    assert placer.place(wants(1000), {"n1", "n3"}, admits) is None
    assert placer.fitting(wants(1000), admits=admits) == ["n2"]


def test_a_pod_may_name_its_own_policy():
    ledger = Ledger([node(16000, name="a"), node(8000, name="b"), node(24000, name="c")])
    placer = Placer(ledger, POLICIES["spread"])
    chosen = {name: placer.place(replace(wants(1000), policy=name)).node for name in POLICIES}
    assert chosen == {"first-fit": "a", "best-fit": "b", "least-waste": "b", "spread": "c"}


def test_topology_counts_before_the_policy_however_many_nodes_rank_higher():
    apart = [linked_node(["X SYS", "SYS X"], (0, 1), name=f"n{at}") for at in range(40)]
    apart = [replace(each, cpu_milli=1000 + at) for at, each in enumerate(apart)]
    placer = Placer(Ledger([*apart, linked_node(PAIRS, (0, 0, 1, 1), name="z")]), BestFit())
    assert placer.place(wants(cards=2)).node == "z"


@pytest.mark.parametrize("pod", [wants(4000), wants(cards=2), wants(4000, mig=True)])
def test_neither_a_placement_nor_a_refusal_looks_at_every_node(monkeypatch, pod):
    nodes = [node(16000, 16000, name=f"n{at}") for at in range(300)]
    ledger = Ledger([*nodes, *(mig_node("dynamic", name=f"m{at}") for at in range(300))])
    placer = Placer(ledger, POLICIES["least-waste"])
    placer.learn(pod)
    too_large = replace(pod, requests=(replace(pod.requests[0], memory_mib=90000),))
    placer.explain("p", too_large)

    looks = []
    for owner, function in ((ledger, "state"), (placer_module, "place"), (scan, "misfit")):
        looks.append(Mock(wraps=getattr(owner, function)))
        monkeypatch.setattr(owner, function, looks[-1])
    found = placer.place(pod)
    ledger.book("p", Booking(owner="p", node=found.node, grants=found.grants))
    assert placer.place(too_large) is None
    assert "Of 900 cards" in placer.explain("p", too_large)
    assert 0 < sum(each.call_count for each in looks) < 20


def test_a_ledger_with_no_nodes_or_no_cards_refuses():
    for nodes, reason in (
        ([], "There are no nodes"),
        ([node(name=n) for n in "abc"], "no card on"),
    ):
        placer = Placer(Ledger(nodes), POLICIES["least-waste"])
        placer.learn(wants(1000))
        assert placer.place(wants(1000)) is None
        assert reason in placer.explain("p", wants(1000))
