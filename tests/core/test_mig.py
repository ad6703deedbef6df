import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import mig_packing
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Node
from gpuslice.core.model.grants import answers, charge
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placing.one_node import place, regrant
from gpuslice.core.placing.policies import BestFit
from gpuslice.dialects.pods import pod_request
from tests.builders import asking, container, mig_node, node, pod
from tests.core.desk import Desk

MIG = {"gpuslice.io/isolation": "mig"}

# NVIDIA's tables, written out apart from gpuslice's: memory slices, starts, and most at once.
SHAPES = [
    (1, "0123456", 7),
    (1, "0123456", 1),
    (2, "0246", 4),
    (2, "024", 3),
    (4, "04", 2),
    (4, "0", 1),
    (8, "0", 1),
]
A30 = [(1, "0123", 4), (1, "0123", 1), (2, "02", 2), (4, "0", 1)]
MODELS = {
    ("A30", 24576): ("1g.6gb 1g.6gb+me 2g.12gb 4g.24gb", "5952 5952 11968 24000", A30),
    ("A100-SXM4-40GB", 40960): (
        "1g.5gb 1g.5gb+me 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
        "4864 4864 9856 9856 19968 19968 40192",
        SHAPES,
    ),
    ("A100 80GB PCIe", 81920): (
        "1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
        "9728 9728 19968 19968 40192 40192 80384",
        SHAPES,
    ),
    ("H100 80GB HBM3", 81559): (
        "1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
        "9984 9984 20096 20096 40448 40448 81152",
        SHAPES,
    ),
    ("H200", 143771): (
        "1g.18gb 1g.18gb+me 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
        "16384 16384 33024 33024 71168 71168 143360",
        SHAPES,
    ),
}


def named(profile, count=1, name="main"):
    return asking({f"nvidia.com/mig-{profile.replace('+', '.')}": count}, name)


def got(desk, *containers, **options):
    if desk.add(*containers, **{"annotations": MIG, **options}) is None:
        return None
    return [f"{g.mig.profile}@{g.index}.{g.mig.start}" for g in desk.last.grants]


@pytest.mark.parametrize(("model", "size"), MODELS)
def test_from_every_legal_layout_a_request_gets_a_legal_place_exactly_if_there_is_one(model, size):
    """Departures can leave any layout, so the walk takes every legal step and not only ours."""
    names, sizes, shapes = MODELS[model, size]
    table = dict(zip(names.split(), zip(map(int, sizes.split()), shapes, strict=True), strict=True))
    machine = mig_node("dynamic", model=f"NVIDIA {model}", size=size)
    requests = {
        name: PodRequest(requests=(Request(container="c", mig=True, profile=name),))
        for name in table
    }
    empty = Ledger([machine]).state("a")
    first = {
        name: place([empty], request, BestFit()).grants[0] for name, request in requests.items()
    }

    def grant(name, start):
        return replace(first[name], mig=replace(first[name].mig, start=start))

    seen, waiting = set(), [frozenset()]
    while waiting:
        layout = waiting.pop()
        taken = [at for name, start in layout for at in range(start, start + table[name][1][0])]
        bookings = {
            str(each): Booking(owner="p", node="a", grants=(grant(*each),)) for each in layout
        }
        state = Ledger([machine], bookings).state("a")
        assert not state.cards[0].oversold
        for name, (memory, (slices, starts, most)) in table.items():
            legal = {s for s in map(int, starts) if set(range(s, s + slices)).isdisjoint(taken)}
            legal = legal if sum(other == name for other, _ in layout) < most else set()
            found = place([state], requests[name], BestFit())
            assert bool(found) == bool(legal), (layout, name)
            if found:
                (new,) = found.grants
                assert (new.mig.start in legal, new.mig.size, new.memory_mib) == (
                    True,
                    slices,
                    memory,
                )
            assert legal == {
                s for s in range(8) if regrant(state, requests[name], (grant(name, s),))
            }
            more = {layout | {(name, start)} for start in legal} - seen
            seen |= more
            waiting += more
    assert len(seen) > (50 if model == "A30" else 2000)


@pytest.mark.parametrize(
    ("profiles", "fit"),
    [
        ("1g.5gb 4g.20gb", [True, True]),
        ("3g.20gb 4g.20gb", [True, True]),
        ("1g.5gb 2g.10gb 4g.20gb", [True, True, True]),
        ("3g.20gb 3g.20gb 1g.5gb", [True, True, False]),
    ],
)
def test_on_an_empty_a100_early_instances_leave_room_for_later_ones(profiles, fit):
    desk = Desk(mig_node("dynamic"))
    assert [bool(got(desk, named(profile))) for profile in profiles.split()] == fit


@pytest.mark.parametrize(
    ("limits", "profile"),
    [
        ({"memory": 4864}, "1g.5gb"),
        ({"memory": 4865}, "1g.10gb"),
        ({"memory": "5Gi"}, "1g.10gb"),
        ({"memory": 9856, "compute": 15}, "2g.10gb"),
        ({"memory": 100, "compute": 43}, "4g.20gb"),
        ({"memory": 9857}, "3g.20gb"),
        ({"memory_percent": 25}, "1g.10gb"),
        ({"memory_percent": 26}, "3g.20gb"),
        ({"memory_percent": 100}, "7g.40gb"),
        ({"gpu": 1}, "7g.40gb"),
    ],
)
def test_the_smallest_profile_with_enough_memory_and_compute(limits, profile):
    assert got(Desk(mig_node("dynamic")), container(**limits))[0].startswith(f"{profile}@")


def test_hamis_mig_mode_takes_a_cards_total_for_all_of_it():
    desk, mode = Desk(node(40960, name="b"), mig_node("dynamic")), {"nvidia.com/vgpu-mode": "mig"}
    assert got(desk, asking({"nvidia.com/gpumem": 40960}), annotations=mode) == ["7g.40gb@0.0"]


def test_fixed_instances_go_by_their_real_memory_and_the_smallest_first():
    desk = Desk(mig_node(["3g.20gb", "1g.5gb", "2g.10gb"]))
    assert desk.ledger.state("a").cards[0].card.bookable_mib == 19968 + 4864 + 9856
    assert got(desk, container(memory="20Gi")) is None
    assert "The instances here are 3g.20gb (19968 MiB), 2g.10gb (9856 MiB), 1g.5gb" in desk.reason
    assert [got(desk, 100)[0][:2] for _ in range(3)] == ["1g", "2g", "3g"]
    assert got(desk, 100) is None
    assert desk.reason == (
        "p wants 1 MIG instance with 100 MiB. No instance is free. Of 1 card: 1 with no such "
        "instance free."
    )


def test_a_refusal_gives_the_figure_that_is_in_the_way():
    desk = Desk(mig_node(["3g.20gb"]))
    assert got(desk, container(memory=100, compute=50)) is None
    assert "The instances here are 3g.20gb (19968 MiB, 42% compute)." in desk.reason
    desk = Desk(mig_node("dynamic"))
    assert got(desk, named("1g.5gb+me", 2)) is None
    assert "The most such instances on one node is 1 (a)." in desk.reason
    assert (bool(got(desk, 100)), got(desk, 30000)) == (True, None)
    assert "The largest that is free is 4g.20gb (19968 MiB), on a, card 0." in desk.reason


@pytest.mark.parametrize(
    ("init", "app", "booked"), [(1000, 30000, 40192), (30000, 4000, 40192), (1000, 15000, 19968)]
)
def test_an_init_container_and_an_app_share_the_instance_that_the_larger_needs(init, app, booked):
    desk, first = Desk(mig_node("dynamic")), [container("first", init)]
    empty = desk.ledger.state("a")
    assert (len(set(got(desk, app, init=first))), desk.booked()) == (1, [booked])
    grants = desk.last.grants
    assert regrant(empty, pod_request(pod("p", app, init=first, annotations=MIG)), grants) == grants
    small = pod_request(pod("p", 100, init=[container("first", 100)], annotations=MIG))
    assert regrant(empty, small, grants) is None


def test_the_largest_instances_are_placed_first_whichever_container_asks():
    apps = named("2g.10gb", 3, "a"), named("1g.5gb", 2, "b")
    assert got(Desk(mig_node("dynamic", "dynamic")), *apps, init=[named("3g.20gb", 2, "first")])
    # Taken as they come, a small one would be at slice 0, the only place for the large.
    small, large = named("1g.5gb", 3, "small"), named("4g.20gb", 1, "large")
    for containers in ((small, large), (large, small)):
        found = sorted(got(Desk(mig_node("dynamic")), *containers))
        assert found == ["1g.5gb@0.4", "1g.5gb@0.5", "1g.5gb@0.6", "4g.20gb@0.0"]


def test_the_smallest_instance_is_taken_on_any_node():
    desk = Desk(mig_node(["3g.20gb"]), mig_node(["3g.20gb", "1g.5gb"], name="b"))
    assert (got(desk, 100)[0][:2], desk.last.node) == ("1g", "b")


def test_kai_422_a_card_with_one_instance_is_counted_once():
    desk = Desk(mig_node(["7g.40gb"]))
    assert desk.add(container(gpu=1)) is None
    assert "A card in MIG mode serves only pods that ask for MIG instances." in desk.reason
    assert [got(desk, named("7g.40gb")) for _ in range(2)] == [["7g.40gb@0.0"], None]
    assert desk.booked() == [40192]


@pytest.mark.parametrize("layout", ["dynamic", ["1g.5gb"] * 3])
def test_hami_2724_two_instances_of_a_one_card_node_are_both_on_that_card(layout):
    desk = Desk(mig_node(layout))
    assert len(set(got(desk, container(memory=4000, gpu=2)))) == 2
    assert got(desk, named("1g.5gb", 6)) is None
    assert "The most such instances on one node is" in desk.reason


def test_several_instances_leave_room_as_one_does_and_keep_to_a_numa_node():
    two = mig_node("dynamic", "dynamic")
    desk = Desk(Node("a", tuple(replace(card, numa=card.index) for card in two.cards)))
    assert sorted(got(desk, named("1g.5gb", 3))) == ["1g.5gb@0.4", "1g.5gb@0.5", "1g.5gb@0.6"]
    assert {each[7] for each in got(desk, named("1g.5gb", 5))} == {"1"}
    assert got(desk, named("1g.5gb", 5), annotations={"gpuslice.io/numa": "strict"}) is None
    assert len(got(desk, named("1g.5gb", 5))) == 5
    assert got(Desk(mig_node("dynamic")), named("1g.5gb+me", 2)) is None


def test_an_init_container_borrows_an_apps_instance_and_never_a_sidecars():
    desk = Desk(mig_node("dynamic"))
    first, app = got(desk, 9000, init=[container("first", 9000)])
    assert (first, desk.booked(), charge(desk.last.grants).memory_mib) == (app, [9856], 9856)
    desk = Desk(mig_node("dynamic"))
    side, first = got(
        desk, container(), init=[container("side", 100, sidecar=True), container("first", 100)]
    )
    assert (side != first, desk.booked()) == (True, [2 * 4864])
    assert len(set(got(desk, container("a", 100), container("b", 100)))) == 2


def test_the_mode_is_for_each_card_and_an_operators_instance_on_a_dynamic_card_is_kept():
    (dynamic,), (fixed,) = mig_node("dynamic").cards, mig_node(["4g.20gb"]).cards
    plain = replace(node(16000).cards[0], index=1)
    desk = Desk(Node("a", (replace(dynamic, instances=fixed.instances), plain)))
    assert desk.add(1000) == [1]
    assert got(desk, named("7g.40gb")) is None
    assert [got(desk, named("3g.20gb")) for _ in range(2)] == [["3g.20gb@0.4"], None]
    assert got(desk, 100) == ["4g.20gb@0.0"]
    assert desk.last.grants[0].mig.devices == fixed.instances[0].devices


def test_an_instance_that_a_stranger_uses_is_not_given():
    (card,) = mig_node(["3g.20gb"]).cards
    desk = Desk(Node("a", (replace(card, instances=(replace(card.instances[0], unusable=True),)),)))
    assert got(desk, 100) is None
    assert desk.ledger.state("a").cards[0].free_mib == 0


def test_an_assignment_cannot_claim_more_or_other_than_the_card_has():
    state = Ledger([mig_node("dynamic")]).state("a")
    request = pod_request(pod("p", 100, annotations=MIG))
    (good,) = place([state], request, BestFit()).grants
    (large,) = place([state], pod_request(pod("p", 9000, annotations=MIG)), BestFit()).grants
    assert regrant(state, request, (good,)) == (good,)
    for bad in (
        large,
        replace(good, mig=None),
        replace(good, mig=replace(good.mig, devices=("x",))),
    ):
        assert regrant(state, request, (bad,)) is None
    assert not answers((replace(good, memory_mib=1),), request.requests)
    assert not answers((good,), pod_request(pod("p", 4864, container())).requests)
    twice = {key: Booking(owner=key, node="a", grants=(good,)) for key in "pq"}
    assert Ledger([mig_node("dynamic")], twice).state("a").cards[0].oversold


@given(
    st.lists(
        st.tuples(st.sampled_from([100, 5000, 10000, 30000]), st.integers(1, 3), st.booleans()),
        max_size=25,
    )
)
def test_no_mix_of_arrivals_and_departures_gives_a_slice_twice(steps):
    desk, live = Desk(mig_node("dynamic", ["2g.10gb", "3g.20gb", "1g.5gb"])), {}
    for memory, count, leaves in steps:
        if got(desk, container(memory=memory, gpu=count)):
            live[desk.key] = desk.last.grants
            assert [grant.memory_mib >= memory for grant in desk.last.grants] == [True] * count
        slices = [
            (g.index, g.mig.start + n)
            for own in live.values()
            for g in own
            for n in range(g.mig.size)
        ]
        assert len(slices) == len(set(slices))
        if leaves and live:
            desk.ledger.release(key := next(iter(live)))
            del live[key]


def test_a_short_run_of_the_benchmark_puts_us_between_the_simple_ways_and_repacking():
    requests = mig_packing.arrivals(mig_packing.MIXES["large"], seed=0, count=2000)
    ours, lowest, highest, bound = (
        mig_packing.accepted_percent(new(), requests) for new in mig_packing.PACKERS.values()
    )
    assert max(lowest, highest) < ours < bound


def test_among_nodes_an_instance_goes_where_it_rules_out_least():
    desk = Desk(mig_node("dynamic"), mig_node("dynamic", "dynamic", name="b"))
    assert got(
        desk,
        named("3g.20gb"),
        annotations={"gpuslice.io/cards": desk.ledger.node("b").cards[1].uuid},
    )
    assert (got(desk, named("4g.20gb")), desk.last.node) == (["4g.20gb@1.0"], "b")


def test_the_media_engines_go_only_to_a_pod_that_names_them():
    (card,) = mig_node("dynamic").cards
    assert got(Desk(Node("a", (replace(card, profiles=card.profiles[::-1]),))), 100) == [
        "1g.5gb@0.6"
    ]


def test_the_tenant_limit_and_a_held_pods_place_count_for_instances_too():
    (card,) = mig_node("dynamic").cards
    desk = Desk(Node("a", (replace(card, max_tenants=2),)))
    assert got(desk, 100) == ["1g.5gb@0.6"]
    desk.ledger.book(desk.key, replace(desk.last, waiting=True))
    assert [got(desk, 100) for _ in range(2)] == [["1g.5gb@0.4"], None]


def test_an_assignment_is_not_honoured_over_an_operators_instance_or_below_the_request():
    (card,), request = mig_node("dynamic").cards, pod_request(pod("p", 100, annotations=MIG))
    grants = place(Ledger([Node("a", (card,))]).states(), request, BestFit()).grants
    filled = replace(card, instances=mig_node(["7g.40gb"]).cards[0].instances)
    assert regrant(Ledger([Node("a", (filled,))]).state("a"), request, grants) is None
    for more in (container(memory=5000), container(memory=100, compute=15)):
        assert not answers(grants, pod_request(pod("p", more, annotations=MIG)).requests)
