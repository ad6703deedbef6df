"""The records of KAI 0.18, Volcano and Koordinator in a dump, and on a node that we take over."""

import pytest

from gpuslice.agent.grants.foreign_pods import ForeignPods
from gpuslice.cluster.state import ClusterState
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.offline.audit import audit
from gpuslice.offline.saved.reading import read_cluster
from gpuslice.scheduler.webhook.mutate import Rules
from tests.builders import cards, kube_node, node
from tests.conftest import in_process
from tests.dialects.others import (
    admitted,
    by_kai,
    by_koordinator,
    by_volcano,
    kai_container,
    koordinator,
    nvidia,
    running,
    their_node,
    typed,
    volcano,
    written,
)

REGISTER = "volcano.sh/node-vgpu-register"
LABELS = {"count": 2, "memory": 15109, "product": "Tesla-T4"}
OLD_VOLCANO = {"volcano.sh/gpu-number": "2", "volcano.sh/gpu-memory": "30218"}
TOTALS = {"koordinator.sh/gpu-core": "200", "koordinator.sh/gpu-memory": "30218Mi"}


def volcano_node(size=15109, health="true", **options):
    card = "GPU-{},10,{},NVIDIA-Tesla T4,{},hami-core:"
    register = card.format("x", size, "true") + card.format("y", size, health)
    return their_node(annotations={REGISTER: register}, **options)


def device(*listed):
    devices = [
        {"type": "gpu", "id": f"GPU-{minor}", "minor": minor, "health": health}
        | {"resources": {"koordinator.sh/gpu-memory": f"{mib}Mi"}}
        for minor, mib, health in listed
    ]
    return {
        "apiVersion": "scheduling.koordinator.sh/v1alpha1",
        "kind": "Device",
        "metadata": {"name": "a"},
        "spec": {"devices": [*devices, {"type": "rdma", "minor": 0, "health": True}]},
    }


@pytest.fixture
def dump(file):
    return lambda *items: file({"apiVersion": "v1", "kind": "List", "items": list(items)})


@pytest.fixture
def booked(dump):
    def read(*items):
        found = audit(read_cluster([dump(*items)], for_audit=True))
        assert not found.unknown
        return [(each.state.card.total_mib, each.state.booked.memory_mib) for each in found.cards]

    return read


HOLDERS = {
    "kai": (
        their_node(capacity={"nvidia.com/gpu": "2"}, labels=LABELS),
        lambda name, at: by_kai(
            kai_container(name, request="1Gi", limit="8000Mi", given=f"GPU-{at}"), f"g{at}"
        ),
    ),
    "volcano": (
        volcano_node(),
        lambda name, at: by_volcano(
            volcano(name, vgpu_memory=8000), f"GPU-{'xy'[at]},NVIDIA,8000,0:"
        ),
    ),
    "volcano with a memory factor": (
        volcano_node(1510, labels=LABELS),
        lambda name, at: by_volcano(
            volcano(name, vgpu_memory=800), f"GPU-{'xy'[at]},NVIDIA,800,0:"
        ),
    ),
    "early volcano": (
        their_node(capacity=OLD_VOLCANO),
        lambda name, at: by_volcano(volcano(name, gpu_memory=8000), at),
    ),
    "koordinator": (
        their_node(capacity=TOTALS),
        lambda name, at: by_koordinator(koordinator(name, gpu_memory="8000Mi"), at, 8000, 52),
    ),
}


@pytest.mark.parametrize("system", HOLDERS)
def test_audit_finds_an_oversold_card(dump, booked, system):
    machine, holder = HOLDERS[system]
    apart = machine, holder("p", 0), holder("q", 1)
    assert [mib for _, mib in booked(*apart)] == [8000, 8000]
    assert in_process("audit", "--cluster", dump(*apart)).returncode == 0
    result = in_process("audit", "--cluster", dump(*apart, holder("r", 1)))
    assert (result.returncode, "Oversold: 1 of 2 cards" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    "items",
    [
        [volcano_node(health="false")],
        [their_node(capacity=OLD_VOLCANO, annotations={"volcano.sh/gpu-unhealthy-ids": "1"})],
        [
            their_node(
                capacity={"koordinator.sh/gpu-core": "100", "koordinator.sh/gpu-memory": "15109Mi"},
                labels=LABELS,
            )
        ],
        [device((0, 15109, True), (1, 15109, False)), their_node(capacity=TOTALS)],
        [their_node(capacity={"nvidia.com/gpu": "2"}), device((0, 15109, False), (1, 15109, True))],
    ],
)
def test_an_unhealthy_card_is_not_free(dump, file, items):
    for count, status in ((1, 0), (2, 1)):
        pod = file(written("p", {"gpuslice.io/gpu": count}), "pod.json")
        assert in_process("plan", "--cluster", dump(*items), pod).returncode == status


def test_koordinators_device_gives_each_cards_size_and_number(booked):
    machine = their_node(capacity=TOTALS), device((4, 15109, True), (6, 23034, True))
    halves = (by_koordinator(koordinator(name, gpu=50), 4, 7554.5, 50) for name in "pq")
    whole = by_koordinator(nvidia("r", schedulerName="koord-scheduler"), 6, 23034, 100)
    assert booked(*machine, *halves, whole) == [(15109, 15108), (23034, 23034)]


def test_koordinators_shares_beside_nvidias_plugin(booked):
    machine = their_node(capacity=TOTALS | {"nvidia.com/gpu": "2"}, labels=LABELS)
    share = by_koordinator(koordinator("p", gpu=20), 0, 3021, 20)
    assert booked(machine, running(nvidia("q")), share) == [(15109, 3021), (15109, 15109)]


def test_volcanos_memory_factor_counts_after_a_takeover():
    machine, (_, second) = kube_node(node(8000, 8000)), cards(8000, 8000)
    machine.metadata.annotations[REGISTER] = volcano_node(800)["metadata"]["annotations"][REGISTER]
    old = typed(by_volcano(volcano("old", vgpu_memory=512), f"{second.uuid},NVIDIA,512,0:"))
    state = ClusterState()
    state.see_pod(old)
    state.see_node(machine)
    pods = ForeignPods("a")
    pods.kube_node = lambda: machine
    pods.see(old)
    for bookings in (state.bookings, pods.bookings(cards(8000, 8000))):
        assert [(g.index, g.memory_mib) for g in bookings[old.metadata.uid].grants] == [(1, 5120)]


def test_both_cards_are_booked_where_koordinator_and_nvidias_plugin_chose_differently():
    pods, both = ForeignPods("a"), cards(8000, 8000)
    old = typed(by_koordinator(nvidia("old"), 1, 8000, 100))
    pods.see(old)
    pods.see_devices({"default/old": {"main": {"nvidia.com/gpu": frozenset({both[0].uuid})}}})
    assert {each.index for each in pods.bookings(both)[old.metadata.uid].grants} == {0, 1}


@pytest.mark.parametrize(
    "raw", [volcano("p", vgpu_memory=4096), koordinator("p", gpu_memory="4Gi")]
)
def test_plan_says_how_to_opt_in(dump, file, raw):
    command = "plan", "--cluster", dump(volcano_node()), file(raw, "pod.json")
    left = in_process(*command, "--dialects", "all")
    assert (left.returncode, "--dialects all," in " ".join(left.stdout.split())) == (1, True)
    served = in_process(*command, "--dialects", "volcano,koordinator")
    assert (served.returncode, "4096" in served.stdout) == (0, True)
    assert "scheduler" not in served.stdout


def test_cards_that_may_differ_from_their_mean_size_are_unsure(dump):
    def statuses(*items):
        found = audit(read_cluster([dump(*items)], for_audit=True))
        return {each.status for each in found.cards}

    machine = their_node(capacity=TOTALS)
    assert statuses(machine) == {"unsure"}
    assert statuses(machine, device((0, 7184, True), (1, 23034, True))) == {"ok"}
    assert statuses(their_node(capacity=TOTALS, labels=LABELS)) == {"ok"}


@pytest.mark.parametrize("raw", [volcano("p", vgpu_number=1), koordinator("p", gpu=100)])
def test_a_tenant_cannot_pose_as_their_pod_on_a_node_of_ours(raw):
    def on(name):
        return {**raw, "spec": {**raw["spec"], "nodeName": name}}

    rules = Rules("gpuslice")
    rules.ways.cluster.see_node(kube_node(node(8000)))
    with pytest.raises(InvalidRequest, match="remove nodeName"):
        admitted(on("a"), rules)
    assert admitted(on("theirs"), rules) == (on("theirs"), [])
    assert admitted(raw, rules) == (raw, [])


def test_a_misplaced_limit_of_theirs_takes_no_pod_past_the_webhook():
    with pytest.raises(InvalidRequest, match="written as an annotation"):
        admitted(nvidia("p", annotations={"volcano.sh/vgpu-number": "1"}, nodeName="a"))


@pytest.mark.parametrize(
    "key", ["nvidia.com/priority", "volcano.sh/vgpu-cores", "volcano.sh/vgpu-memory-percentage"]
)
def test_a_limit_that_gets_no_card_alone_makes_no_record_count(booked, key):
    forged = {"4pd.io/vgpu-ids-new": "GPU-x,NVIDIA,9000,0:"}
    holder = running(written("p", {key: 1}), annotations=forged)
    assert booked(volcano_node(), holder) == [(15109, 0), (15109, 0)]
