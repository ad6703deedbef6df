"""The `requests.` keys of a quota count every pod by what it is granted."""

import pytest
from msgspec.structs import replace

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.scheduler.webhook.mutate import Rules
from tests.builders import container, kube_node, manifest, mig_node, node
from tests.cluster import dra
from tests.cluster.test_quotas import limited
from tests.dialects.others import (
    admitted,
    aliyun,
    created,
    hami,
    kai,
    nvidia,
    quota,
    tencent,
    written,
)
from tests.dialects.test_asking import plan
from tests.scheduler.test_queue import direct, names, start

CARDS = "requests.nvidia.com/gpu"
MEMORY, PERCENT, COMPUTE, SLOTS = (
    f"requests.gpuslice.io/{name}" for name in ("memory", "memory-percent", "compute", "gpu")
)
INIT_AND_APPS = manifest("p", 1024, container("y", 1024), init=[container("x", 4096, gpu=2)])
SIDECAR = manifest("p", 1, init=[container("s", 1, sidecar=True), container("x", 1, gpu=2)])


@pytest.mark.parametrize(
    ("key", "raw", "enough", "short", "needs"),
    [
        (CARDS, manifest("p", container(gpu=2)), 2, "1999m", "2 cards"),
        (CARDS, nvidia("p"), 1, "999m", "1 card"),
        (CARDS, manifest("p", 2048), "250m", "249m", "0.25 cards"),
        (CARDS, manifest("p", 1), "1m", 0, "0.001 cards"),
        (CARDS, manifest("p", container(memory=1024, compute=60)), 0.6, 0.599, "0.6 cards"),
        (CARDS, manifest("p", container(gpu=1), init=[container("x", gpu=1)]), 1, 0.9, "1 card"),
        (CARDS, hami("p", percent=75, cards=2), 1.5, 1, "1.5 cards"),
        (CARDS, hami("p", 100, cores=100), 1, 0.9, "1 card"),
        (CARDS, kai("p", fraction=0.5), 0.5, 0.4, "0.5 cards"),
        (CARDS, tencent("p", 10, 16), 0.5, 0.4, "0.5 cards"),
        (CARDS, aliyun("p", 4), 0.5, 0.4, "0.5 cards"),
        (MEMORY, nvidia("p", 2), "16Gi", "16383Mi", "16384 MiB"),
        (MEMORY, manifest("p", container(memory=4096, gpu=2)), "8Gi", "4Gi", "8192 MiB"),
        (PERCENT, nvidia("p", 2), 200, 199, "200% of a card's memory"),
        (PERCENT, hami("p", 1024, cores=50), 13, 12, "12.5% of a card's memory"),
        (COMPUTE, nvidia("p"), 100, 99, "100% compute"),
        (SLOTS, kai("p", fraction=0.1), 1, 0, "1 slot"),
        (SLOTS, INIT_AND_APPS, 2, 1.5, "2 slots"),
        (SLOTS, SIDECAR, 3, 2, "3 slots"),
    ],
)
def test_a_pod_of_any_dialect_counts_for_what_it_is_granted(key, raw, enough, short, needs):
    assert limited({key: enough}).filter(created(raw)) == ["a"]
    scheduler = limited({key: short})
    assert scheduler.filter(created(raw)) == []
    assert f"{key} in ResourceQuota default/gpus allows" in scheduler.reason
    assert f"it needs {needs}." in scheduler.reason
    assert scheduler.filter(created(raw, namespace="other")) == ["a"]


def test_shares_that_fill_a_card_count_as_one_and_no_more_fits():
    scheduler = limited({CARDS: 1}, node(7000, 7000))
    for n in range(7):
        scheduler.run(created(manifest(f"p{n}", 1000)))
    assert scheduler.filter(created(manifest("more", 1))) == []
    assert "allows 1 card; 1 card is granted, and it needs 0.001 cards." in scheduler.reason


@pytest.mark.parametrize("layout", [["4g.20gb", "3g.20gb"], ["7g.40gb"], ["1g.10gb"] * 4])
def test_instances_that_fill_a_card_count_as_one(layout):
    scheduler = limited({CARDS: 1}, mig_node("dynamic", "dynamic"))
    for profile in layout:
        scheduler.run(created(written("p", {f"nvidia.com/mig-{profile}": 1})))
    assert scheduler.filter(created(written("more", {"nvidia.com/mig-1g.5gb": 1}))) == []
    assert "1 card is granted, and it needs 0.125 cards." in scheduler.reason


def test_a_refusal_names_the_least_that_would_do_even_on_cards_that_are_far_apart():
    apart = node(8000, 8000)
    apart = replace(apart, cards=tuple(replace(each, numa=each.index) for each in apart.cards))
    machines = apart, node(20000, 40000, name="b", numa=0)
    scheduler = limited({MEMORY: "1Gi"}, *machines)
    assert scheduler.filter(created(nvidia("p", 2))) == []
    assert "it needs 16000 MiB." in scheduler.reason
    assert limited({MEMORY: "16000Mi"}, *machines).filter(created(nvidia("p", 2))) == ["a"]


def test_a_card_of_unknown_size_counts_as_one():
    scheduler = limited({CARDS: 1}, node(None, None))
    assert [scheduler.filter(created(nvidia(name))) for name in "pq"] == [["a"], []]


@pytest.mark.parametrize(
    "machines",
    [
        [node(8000, 40000, 16000)],
        [node(8000), node(40000, name="b"), node(16000, name="c"), node(8000, name="d")],
    ],
)
def test_a_share_goes_to_a_card_of_which_it_is_a_small_enough_part(machines):
    scheduler = limited({CARDS: "300m"}, *machines)
    scheduler.run(created(manifest("p", 8000)))
    assert scheduler.booked()[:3] == [0, 8000, 0]
    assert scheduler.filter(created(manifest("q", 6000))) == []
    assert "0.2 cards are granted, and it needs 0.15 cards." in scheduler.reason


def test_a_small_card_is_given_beside_a_large_one_where_two_small_ones_would_be_too_much():
    machines = [node(8000, 40000, name=name) for name in "abc"]
    pair = manifest("p", container(memory=4000, gpu=2))
    assert limited({CARDS: "600m"}, *machines).filter(created(pair)) == ["a"]
    assert limited({CARDS: "599m"}, *machines).filter(created(pair)) == []


def test_a_share_counts_as_a_whole_card_until_its_card_is_known():
    old = limited({}, machine := node(8000))
    early = old.run(created(manifest("early", 2000)))
    scheduler = limited({CARDS: 1}, node(8000, name="b"))
    scheduler.see(early, direct("waits", 6000))
    assert scheduler.bind_direct() == []
    # The quota's room is of use on another node than the one that has changed.
    arrived = kube_node(machine)
    arrived.spec.unschedulable = True
    scheduler.see_node(arrived)
    assert [each.spec.node_name for each in scheduler.bind_direct()] == ["b"]


@pytest.mark.parametrize(("priority", "placed"), [(9, ["next"]), (5, []), (1, [])])
def test_room_that_is_promised_counts_only_against_pods_that_are_no_more_important(
    priority, placed
):
    scheduler = limited({MEMORY: "8000Mi"}, node(8000), node(4000, name="b"))
    victim = direct("victim", 8000)
    victim.metadata.namespace = "other"
    start(scheduler, victim)
    scheduler.see(direct("promised", 8000, priority=5))
    assert scheduler.evicting() == ["victim"]
    scheduler.see(direct("next", 4000, priority=priority))
    assert names(scheduler.bind_direct()) == placed


def test_plan_knows_these_quotas():
    halves = [kai(f"half{n}", fraction=0.5) for n in range(3)]
    outcomes = plan(quota({CARDS: 1}), manifest("two", container(gpu=2)), *halves)
    assert [each["status"] for each in outcomes] == ["waiting", "placed", "placed", "waiting"]
    assert f"{CARDS} in ResourceQuota default/gpus allows 1 card" in outcomes[0]["reason"]
    assert plan(quota({MEMORY: "8Gi"}), nvidia("whole", 2))[0]["status"] == "waiting"


@pytest.mark.parametrize(
    ("hard", "words"), [({MEMORY: 8000}, "write 8000Mi"), ({CARDS: "two"}, "is not a quantity")]
)
def test_a_value_that_cannot_be_read_holds_the_pods_and_says_so(hard, words):
    scheduler = limited(hard)
    assert scheduler.filter(created(manifest("p", 1))) == []
    assert f"is unusable: {next(iter(hard))}: " in scheduler.reason
    assert words in scheduler.reason


def test_another_scheduler_is_refused_unless_kubernetes_sees_all_that_the_quota_counts():
    def rules(hard):
        return Rules("gpuslice", quotas=limited(hard).reservations.cluster.quotas)

    raw = manifest("p", container(gpu=2), schedulerName="volcano")
    with pytest.raises(InvalidRequest, match=r"volcano, .* GPU quota"):
        admitted(raw, rules({CARDS: 1, SLOTS: 4}))
    kept, _ = admitted(raw, rules({SLOTS: 4, "requests.cpu": 8}))
    assert kept["spec"]["schedulerName"] == "volcano"


def test_kubernetes_does_not_count_a_claim_as_a_slot_so_another_scheduler_is_refused():
    rules = Rules("gpuslice", quotas=limited({SLOTS: 4}).reservations.cluster.quotas)
    rules.claims.see_claim(dra.typed(dra.claim("c", dra.request())))
    with pytest.raises(InvalidRequest, match=r"volcano, .* GPU quota"):
        admitted(dra.user("p", "c", schedulerName="volcano"), rules)
