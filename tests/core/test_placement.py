import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuslice.core.model.cards import Node
from gpuslice.core.placing.one_node import place, regrant
from gpuslice.core.placing.policies import BestFit
from gpuslice.dialects.pods import pod_request
from tests.builders import cards, container, node, pod
from tests.core.desk import Desk


@pytest.mark.parametrize(("reserved", "fit"), [(0, 23), (609, 22)])
def test_kai_416_reserved_memory_is_not_sold(reserved, fit):
    desk = Desk(node(46068, reserved_mib=reserved))
    assert sum(desk.add(2000) is not None for _ in range(24)) == fit


def test_gpu_manager_140_node_totals_prove_nothing():
    desk = Desk(node(59 * 256, 59 * 256))
    assert [desk.add(40 * 256), desk.add(40 * 256), desk.add(30 * 256)] == [[0], [1], None]
    assert desk.reason == (
        "p wants 7680 MiB on one card. The most any card has free is 4864 MiB (a, card 0). "
        "Of 2 cards: 2 short of memory."
    )


def test_hami_2558_an_init_container_reuses_the_apps_room():
    desk = Desk(node(16000, 16000))
    assert desk.add(2000, init=[container("first", 8000)]) == [0, 0]
    assert desk.booked() == [8000, 0]


def test_a_sidecar_adds_to_the_app():
    desk = Desk(node(16000))
    desk.add(4000, init=[container("side", 4000, sidecar=True)])
    assert desk.booked() == [8000]


@pytest.mark.parametrize(("order", "booked"), [(1, 9000), (-1, 6000)])
def test_an_init_container_counts_with_the_sidecars_before_it(order, booked):
    desk = Desk(node(16000))
    desk.add(1000, init=[container("side", 3000, sidecar=True), container("first", 6000)][::order])
    assert desk.booked() == [booked]


def test_best_fit_takes_the_tightest_card_of_any_node():
    desk = Desk(node(40000, name="big"), node(16000, 8000, name="small"))
    assert (desk.add(7000), desk.last.node) == ([1], "small")
    assert (desk.add(20000), desk.last.node) == ([0], "big")


def test_whole_cards_are_exclusive_both_ways():
    desk = Desk(node(16000, 16000))
    assert [desk.add(100), desk.add(container(gpu=1)), desk.add(container(gpu=1))] == [
        [0],
        [1],
        None,
    ]
    assert "The emptiest card has 1 tenant with 100 MiB (a, card 0)" in desk.reason
    assert desk.add(15901) is None
    assert "1 short of memory, 1 taken whole" in desk.reason


def test_a_whole_card_serves_an_init_container_and_then_the_app_but_not_two_at_once():
    assert Desk(node(8000)).add(container(gpu=1), init=[container("i", gpu=1)]) == [0, 0]
    desk = Desk(node(8000))
    assert desk.add(container("a", gpu=1), container("b", gpu=1)) is None
    assert "fits alone" in desk.reason
    assert "8000 MiB free" in desk.reason


@pytest.mark.parametrize("limits", [{"gpu": 1}, {"memory_percent": 100}])
@pytest.mark.parametrize(("unmanaged", "booked"), [(300, 15700), (5000, 0)])
def test_a_display_server_does_not_stop_a_whole_card(limits, unmanaged, booked):
    desk = Desk(node(16000, unmanaged_mib=unmanaged))
    desk.add(container(**limits))
    assert desk.booked() == [booked]
    assert booked or "5000 MiB" in desk.reason


def test_percentages_round_down_and_ignore_unmanaged_memory():
    desk = Desk(node(46068, reserved_mib=609, headroom_mib=100, unmanaged_mib=1000))
    desk.add(container(memory_percent=25))
    assert desk.booked() == [11339]


def test_compute_and_tenants_are_booked_per_card():
    desk = Desk(node(16000, max_tenants=2))
    desk.add(container(memory=100, compute=70))
    assert desk.add(container(memory=100, compute=31)) is None
    assert "has 30% compute free" in desk.reason
    assert [desk.add(container(memory=100, compute=30)), desk.add(100)] == [[0], None]
    assert "2 of 2 tenants" in desk.reason


def test_a_card_of_unknown_size_goes_only_whole_and_a_mig_card_not_at_all():
    desk = Desk(Node("a", (cards(None)[0], cards(1, 40960, mig=True)[1])))
    assert desk.add(100) is None
    assert "1 of unknown size, 1 in MIG mode" in desk.reason
    assert [desk.add(container(gpu=1)), desk.add(container(gpu=1))] == [[0], None]
    assert desk.last.grants[0].memory_mib is None


def test_booking_a_key_again_replaces_what_it_held():
    desk = Desk(node(8000))
    desk.add(1000)
    for waiting, booked in ((False, 2000), (False, 2000), (True, 1000)):
        desk.ledger.book("again", replace(desk.last, waiting=waiting))
        assert desk.booked() == [booked]
    assert (desk.add(6001), desk.add(6000)) == (None, [0])


def test_an_oversold_card_shows_its_excess_and_takes_no_more():
    desk = Desk(node(8000))
    desk.add(6000)
    desk.ledger.book("intruder", desk.last)
    assert desk.ledger.state("a").cards[0].free_mib == -4000
    assert desk.add(1) is None


@pytest.mark.parametrize(
    ("annotations", "index"),
    [
        ({"models": "a10"}, 1),
        ({"models": "L4"}, 3),
        ({"models": "H100, l40s"}, 2),
        ({"models": "A100 80GB"}, 0),
        ({"exclude-models": "A100,A10"}, 2),
        ({"models": "A1"}, None),
        ({"cards": cards(1, 1, 1)[2].uuid.upper()}, 2),
        ({"exclude-cards": cards(1)[0].uuid}, 1),
    ],
)
def test_models_match_on_whole_words(annotations, index):
    models = ["NVIDIA A100-SXM4-80GB", "NVIDIA A10", "NVIDIA L40S", "NVIDIA L4"]
    mixed = tuple(replace(c, model=m) for c, m in zip(cards(*[8000] * 4), models, strict=True))
    annotations = {f"gpuslice.io/{key}": value for key, value in annotations.items()}
    found = Desk(Node("a", mixed)).add(100, annotations=annotations)
    assert found == (None if index is None else [index])


@pytest.mark.parametrize(
    ("numa", "count", "found"),
    [("prefer", 2, [1, 2]), ("none", 2, [0, 1]), ("prefer", 3, [0, 1, 2]), ("strict", 3, None)],
)
def test_a_containers_cards_share_a_numa_node(numa, count, found):
    spread = tuple(replace(card, numa=min(card.index, 1)) for card in cards(8000, 8000, 8000))
    desk = Desk(Node("a", spread))
    assert desk.add(container(gpu=count), annotations={"gpuslice.io/numa": numa}) == found
    assert found or "not 3 on one NUMA node" in desk.reason


def test_a_proposal_gives_only_the_choice_of_cards():
    desk = Desk(node(8000, 8000))
    request = pod_request(pod("p", container(memory_percent=10)))
    state = desk.ledger.state("a")
    (grant,) = place([state], request, BestFit()).grants
    elsewhere = replace(grant, uuid=state.cards[1].card.uuid, index=1)
    assert regrant(state, request, (replace(elsewhere, memory_mib=7000),)) == (elsewhere,)
    assert regrant(state, request, (replace(grant, uuid="GPU-other"),)) is None
    assert regrant(state, request, (grant, elsewhere)) is None


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.lists(st.integers(1, 7), min_size=1, max_size=5),
)
def test_containers_are_placed_exactly_when_some_arrangement_fits(sizes, wishes):
    possible = any(
        all(
            sum(w for w, at in zip(wishes, choice, strict=True) if at == card) <= size
            for card, size in enumerate(sizes)
        )
        for choice in itertools.product(range(len(sizes)), repeat=len(wishes))
    )
    desk = Desk(node(*sizes))
    found = desk.add(*(container(f"c{n}", wish) for n, wish in enumerate(wishes)))
    assert (found is not None) == possible
    assert all(booked <= size for booked, size in zip(desk.booked(), sizes, strict=True))
