"""Quotas count what is granted, in the scheduler and in `plan`."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.kube.annotations import Lingering, read_assignment
from gpuslice.kube.objects import KubeNode, ResourceQuota
from gpuslice.scheduler.refusals import Refused
from gpuslice.scheduler.webhook.mutate import Rules
from tests.agent.test_guard import Agent
from tests.builders import cards, container, kube_node, manifest, node
from tests.dialects.others import (
    admitted,
    aliyun,
    by_tencent,
    created,
    hami,
    kai,
    nvidia,
    quota,
    tencent,
    their_node,
    typed,
)
from tests.dialects.test_asking import plan
from tests.scheduler.harness import Scheduler

MEMORY, COMPUTE = "limits.gpuslice.io/memory", "limits.gpuslice.io/compute"


def limited(hard, *nodes, **options):
    scheduler = Scheduler(*(nodes or [node(8192, 8192)]))
    scheduler.reservations.cluster.quotas.see(
        msgspec.convert(quota(hard, **options), ResourceQuota)
    )
    return scheduler


def test_hami_1393_two_cards_of_2048_are_charged_4096():
    scheduler = limited({"limits.nvidia.com/gpumem": "4096"})
    scheduler.run(created(hami("two", 2048, cards=2)))
    assert scheduler.filter(created(hami("more", 1))) == []
    assert (
        "limits.nvidia.com/gpumem in ResourceQuota default/gpus allows 4096 MiB; 4096 MiB is "
        "granted, and it needs 1 MiB."
    ) in scheduler.reason
    two = hami("two", 2048, cards=2)
    outcomes = plan(two, hami("more", 1), quota({"limits.nvidia.com/gpumem": 4096}))
    assert [each["status"] for each in outcomes] == ["placed", "waiting"]
    assert plan(quota({"limits.nvidia.com/gpumem": 4095}), two)[0]["status"] == "waiting"


@pytest.mark.parametrize("key", [MEMORY, "limits.nvidia.com/gpumem"])
@pytest.mark.parametrize(
    "raw",
    [
        manifest("p", container(gpu=1)),
        manifest("p", container(memory_percent=100)),
        manifest("p", container(memory=4096, gpu=2)),
        manifest("p", container("x", 4096), container("y", 4096)),
        manifest("p", 100, init=[container("first", 8192)]),
        nvidia("p"),
        hami("p", percent=50, cards=2),
        kai("p", fraction=0.5, cards=2),
        tencent("p", 100),
        aliyun("p", 8),
    ],
)
def test_there_is_no_way_round_a_memory_quota(key, raw):
    unit = "Mi" if key == MEMORY else ""
    assert limited({key: f"8192{unit}"}).filter(created(raw)) == ["a"]
    short = limited({key: f"8191{unit}"})
    assert short.filter(created(raw)) == []
    assert "it needs 8192 MiB" in short.reason
    assert short.filter(created(raw, namespace="other")) == ["a"]


@pytest.mark.parametrize("key", [COMPUTE, "limits.nvidia.com/gpucores"])
@pytest.mark.parametrize("raw", [hami("p", 100, cards=2, cores=50), nvidia("p")])
def test_compute_counts_on_each_card_and_a_whole_card_for_all_of_it(key, raw):
    assert limited({key: 100}).filter(created(raw)) == ["a"]
    assert limited({key: 99}).filter(created(raw)) == []


def test_a_percentage_goes_to_a_card_on_which_the_quota_allows_it():
    scheduler = limited({MEMORY: "5Gi"}, node(40000, 8000))
    scheduler.run(created(hami("fills", 19000), namespace="other"))
    scheduler.run(created(hami("half", percent=50)))
    assert scheduler.booked() == [19000, 4000]


def test_a_card_of_unknown_size_is_not_given_under_a_memory_quota():
    scheduler = limited({MEMORY: "1Ti"}, node(None))
    assert scheduler.filter(created(nvidia("p"))) == []
    assert "size of the cards" in scheduler.reason


def test_a_burst_cannot_pass_the_quota_between_filter_and_bind():
    scheduler = limited({MEMORY: "3000Mi"})
    assert [scheduler.filter(created(hami(f"p{n}", 1000))) for n in range(4)] == [["a"]] * 3 + [[]]

    scheduler = limited({MEMORY: "1000Mi"})
    soft = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}
    first, second = (created(hami(name, 1000, **soft)) for name in "pq")
    assert (scheduler.filter(first), scheduler.filter(second)) == (["a"], [])
    scheduler.bind(first, "a")
    with pytest.raises(Refused, match="ResourceQuota"):
        scheduler.bind(second, "a")


def test_a_release_on_one_node_wakes_a_pod_that_fits_on_another():
    scheduler = limited({MEMORY: "8000Mi"}, node(4000), node(8000, name="b"))
    holder = scheduler.run(created(hami("holder", 4000)))
    waiting = created(hami("waiting", 8000))
    assert (holder.spec.node_name, scheduler.filter(waiting)) == ("a", [])
    holder.status.phase = "Succeeded"
    scheduler.reservations.see_pod(holder)
    assert scheduler.woken() == [waiting]


def test_pods_that_another_system_placed_count_even_on_its_own_nodes():
    scheduler = limited({MEMORY: "8Gi"})
    capacity = {"tencent.com/vcuda-core": 200, "tencent.com/vcuda-memory": 118}
    scheduler.reservations.see_node(msgspec.convert(their_node("old", capacity), KubeNode))
    scheduler.reservations.see_pod(typed(by_tencent(tencent("known", 10, 16), 1, node="old")))
    scheduler.reservations.see_pod(typed(by_tencent(tencent("unknown", 10, 8), "", node="old")))
    scheduler.reservations.see_pod(typed(by_tencent(tencent("garbled", 10, 4), "x", node="old")))
    assert scheduler.filter(created(hami("p", 1025))) == []
    assert "7168 MiB is granted" in scheduler.reason


def test_a_deleted_pod_counts_while_its_processes_live():
    scheduler = limited({MEMORY: "1000Mi"}, machine := node(8000), scopes=["NotTerminating"])
    gone = scheduler.run(created(hami("gone", 1000)))
    lingering = Lingering(
        uid=gone.metadata.uid, pod=gone.full_name, grants=read_assignment(gone).grants
    )
    scheduler.reservations.forget_pod(gone)
    scheduler.reservations.see_node(kube_node(machine, [lingering]))
    scheduler.wait(10)
    assert scheduler.filter(created(hami("p", 1))) == []


def test_a_scoped_quota_covers_and_counts_only_its_pods():
    low = {"scopeName": "PriorityClass", "operator": "In", "values": ["low"]}
    scheduler = limited({MEMORY: "1000Mi"}, scopeSelector={"matchExpressions": [low]})
    scheduler.run(created(hami("high", 2000, priorityClassName="high")))
    scheduler.run(created(hami("low", 1000, priorityClassName="low")))
    assert scheduler.filter(created(hami("lower", 1, priorityClassName="low"))) == []
    scheduler = limited({MEMORY: "0"}, scopes=["NotTerminating"])
    assert scheduler.filter(created(hami("job", 1, activeDeadlineSeconds=60))) == ["a"]
    assert scheduler.filter(created(hami("server", 1))) == []


@pytest.mark.parametrize(
    ("hard", "words"),
    [({MEMORY: "16k"}, "write 16000Mi"), ({"limits.nvidia.com/gpumem": "16Gi"}, "write 16384")],
)
def test_a_quota_in_the_wrong_unit_holds_its_pods_and_says_so(hard, words):
    scheduler = limited(hard)
    assert scheduler.filter(created(hami("p", 1))) == []
    assert "ResourceQuota default/gpus is unusable" in scheduler.reason
    assert words in scheduler.reason


def test_another_scheduler_is_no_way_round():
    rules = Rules("gpuslice", quotas=limited({MEMORY: "1Gi"}).reservations.cluster.quotas)
    with pytest.raises(InvalidRequest, match=r"volcano, .* GPU quota"):
        admitted(nvidia("p", schedulerName="volcano"), rules)
    with pytest.raises(InvalidRequest, match="has not read the GPU quotas"):
        admitted(nvidia("p", schedulerName="volcano"), Rules("gpuslice", is_ready=bool))


def test_the_agent_does_not_move_a_percentage_to_a_larger_card(tmp_path):
    scheduler = limited({MEMORY: "5000Mi"}, node(8000, 40000))
    agent = Agent(tmp_path, 8000, 40000)
    agent.guard.cards = (cards(8000, unmanaged_mib=7000)[0], agent.guard.cards[1])
    assert agent.state(agent.see(scheduler.run(created(hami("p", percent=50))))) == ([0], True)


_WISHES = st.one_of(
    st.builds(hami, st.just("p"), st.integers(1, 9000), cards=st.integers(1, 2)),
    st.builds(hami, st.just("p"), percent=st.integers(1, 100), cores=st.integers(0, 100)),
    st.builds(kai, st.just("p"), fraction=st.sampled_from([0.1, 0.5, 0.875])),
    st.builds(tencent, st.just("p"), st.sampled_from([10, 60, 100]), st.integers(1, 32)),
    st.builds(aliyun, st.just("p"), st.integers(1, 8)),
    st.builds(nvidia, st.just("p"), st.integers(1, 2)),
)


@given(st.lists(_WISHES | st.none(), max_size=25), st.integers(0, 30000), st.integers(0, 300))
def test_no_mix_of_dialects_passes_a_quota_or_oversells_a_card(steps, memory, compute):
    """None ends the oldest pod. The sums come from the Bindings, and not from the ledger."""
    machines = node(8192, 8192, reserved_mib=400), node(16384, name="b")
    bookable = {card.uuid: card.bookable_mib for each in machines for card in each.cards}
    scheduler = limited({MEMORY: f"{memory}Mi", COMPUTE: compute}, *machines)
    live = []
    for raw in steps:
        if raw is None and live:
            live[0].status.phase = "Succeeded"
            scheduler.reservations.see_pod(live.pop(0))
        elif raw is not None and scheduler.filter(pod := created(raw)):
            live.append(scheduler.run(pod))
        grants = [grant for each in live for grant in read_assignment(each).grants]
        assert sum(grant.memory_mib for grant in grants) <= memory
        assert sum(100 if grant.whole else grant.compute for grant in grants) <= compute
        for uuid, room in bookable.items():
            assert sum(grant.memory_mib for grant in grants if grant.uuid == uuid) <= room
