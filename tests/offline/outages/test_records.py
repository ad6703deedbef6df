"""Cards and nodes that a cluster's records say are out of service."""

import json

import pytest

from tests.conftest import in_process
from tests.dialects.others import aliyun, by_aliyun, by_hami, hami, nvidia, running, written
from tests.offline.outages.conftest import column, gpu_node, report

T4 = {"product": "Tesla-T4", "memory": 15360}
REGISTER, HANDSHAKE = "hami.io/node-nvidia-register", "hami.io/node-handshake"
COMMANDS = ("plan", "audit", "top", "show-gpus")


def out(path):
    return [fault is not None for fault in column(path, "fault")]


def colons(*healths, numa="0,"):
    return "".join(f"GPU-{n},10,15360,100,NVIDIA-T4,{numa}{h}:" for n, h in enumerate(healths))


def as_json(*healths):
    cards = ({"id": f"GPU-{n}", "devmem": 15360} | h for n, h in enumerate(healths))
    return json.dumps(list(cards))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_shows_a_withheld_card_with_nothing_free(dump, command):
    path = dump(gpu_node(3, 2, T4))
    assert column(path, "free_mib", command) == [15360, 15360, 0]
    assert "only 2 of 3 cards" in column(path, "fault", command)[2]


@pytest.mark.parametrize(
    ("capacity", "allocatable", "labels", "healthy"),
    [
        (4, 4, {}, 4),
        (4, 0, {}, 0),
        (0, 0, {"count": 4}, 0),
        (3, 3, {"count": 4}, 3),
        (3, 2, {"count": 4}, 2),
        ({}, {}, {"count": 4}, 4),
        (4, {}, {}, 4),
        (20, 15, {"replicas": 5}, 3),
        (20, 19, {"replicas": 5}, 3),
        (15, 15, {"count": 4, "replicas": 5}, 3),
        (20, 10, {"count": 4}, 2),
        (
            {"nvidia.com/gpu": 0, "nvidia.com/gpu.shared": 8},
            {"nvidia.com/gpu": 0, "nvidia.com/gpu.shared": 6},
            {"count": 4, "replicas": 2},
            3,
        ),
    ],
)
def test_how_many_of_four_cards_kubelet_offers(dump, capacity, allocatable, labels, healthy):
    path = dump(gpu_node(capacity, allocatable, T4 | labels))
    assert out(path) == [False] * healthy + [True] * (4 - healthy)


@pytest.mark.parametrize("held", range(5))
def test_as_many_cards_are_free_as_kube_scheduler_sees(dump, placed, held):
    path = dump(gpu_node(4, 3, T4), *(running(nvidia(f"old{n}")) for n in range(held)))
    assert placed(path, *(nvidia(f"new{n}") for n in range(4))) == max(0, 3 - held)
    assert set(column(path, "status")) == {"ok"}


def test_the_card_that_is_out_is_not_one_with_a_pod(dump):
    capacity = {"aliyun.com/gpu-count": 2, "aliyun.com/gpu-mem": 30}
    node = gpu_node(capacity, capacity | {"aliyun.com/gpu-mem": 15})
    assert out(dump(node, by_aliyun(aliyun("p", 2), 1))) == [True, False]
    node = gpu_node(20, 10, annotations={REGISTER: colons("true", "true")})
    assert out(dump(node, by_hami(hami("p", 9), "GPU-1,NVIDIA,9,0:;"))) == [True, False]
    cores = {"tencent.com/vcuda-core": 200, "tencent.com/vcuda-memory": 120}
    assert out(dump(gpu_node(cores, cores | {"tencent.com/vcuda-core": 100}))) == [False, True]


@pytest.mark.parametrize("replicas", [1, 3])
def test_withheld_mig_instances(dump, placed, replicas):
    key = "nvidia.com/mig-1g.5gb"
    labels = {"product": "A100-SXM4-40GB", "memory": 40960, "count": 1, f"{key}.replicas": replicas}
    node = gpu_node({key: 7 * replicas}, {key: 5 * replicas}, labels)
    wanted = [written(f"p{n}", {key: 1}) for n in range(7)]
    assert placed(dump(node), *wanted) == 5
    assert any("withholds MIG" in note for note in report("audit", dump(node))["notes"])
    crowded = dump(node, *(running(written(f"old{n}", {key: 1})) for n in range(6)))
    assert placed(crowded, *wanted) == 0
    assert column(crowded, "status") == ["ok" if replicas == 1 else "unsure"]


@pytest.mark.parametrize(
    "register",
    [
        colons("false", "true"),
        colons("false", "true", numa=""),
        as_json({}, {"health": True}),
        as_json({"health": False}, {"health": True}),
    ],
)
@pytest.mark.parametrize("allocatable", [20, 10])
def test_hamis_health_flag_counts_once(dump, register, allocatable):
    assert out(dump(gpu_node(20, allocatable, annotations={REGISTER: register}))) == [True, False]


def test_hamis_cordon_and_the_way_to_lift_it(dump, file):
    annotations = {REGISTER: colons("true", "true"), "hami.io/device-cordon": " GPU-1 ,,GPU-9"}
    path = dump(gpu_node(20, annotations=annotations))
    assert column(path, "cordoned") == [False, True]
    (told,) = report("explain", path, file(nvidia("p", 2), "p.json"))["pods"]
    assert "Take GPU-1 out of the annotation hami.io/device-cordon of a." in told["changes"]


@pytest.mark.parametrize(
    ("register", "handshake", "is_out"),
    [
        (colons("true"), "Reported 2026-03-02 09:00:00.1 +0000 UTC", False),
        (colons("true"), "Requesting_2026-03-02 09:59:30", False),
        (colons("true"), "Requesting_2026-03-02 09:58:00", True),
        (colons("true"), "Requesting_2026.03.02 09:58:00", True),
        (colons("true"), "Requesting_2026.13.02 09:58:00", False),
        (colons("true"), "Deleted_2026-03-02 09:59:59", True),
        (as_json({"health": True}), "Requesting_2026-01-01 00:00:00", False),
    ],
)
def test_hamis_handshake(dump, register, handshake, is_out):
    ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": "2026-03-02T10:00:00Z"}
    node = gpu_node(10, annotations={REGISTER: register, HANDSHAKE: handshake}, conditions=[ready])
    assert out(dump(node)) == [is_out]


def tainted(key, effect="NoSchedule"):
    return gpu_node(1, labels=T4) | {"spec": {"taints": [{"key": key, "effect": effect}]}}


@pytest.mark.parametrize(
    ("node", "why"),
    [
        (gpu_node(1, labels=T4) | {"spec": {"unschedulable": True}}, "cordoned"),
        (tainted("node.kubernetes.io/unschedulable"), "cordoned"),
        (tainted("karpenter.sh/disrupted"), "cordoned"),
        (tainted("karpenter.sh/disruption"), "cordoned"),
        (tainted("node.kubernetes.io/unreachable", "NoExecute"), "not ready"),
        (gpu_node(1, labels=T4, conditions=[{"type": "Ready", "status": False}]), "not ready"),
        (gpu_node(1, labels=T4, conditions=[{"type": "Ready", "status": "Unknown"}]), "not ready"),
    ],
)
def test_a_closed_node_has_nothing_free(dump, placed, node, why):
    path = dump(node, tainted("nvidia.com/gpu") | {"metadata": node["metadata"] | {"name": "b"}})
    for command in COMMANDS:
        assert column(path, "node_closed", command) == [why, None]
        assert column(path, "free_mib", command) == [0, 15360]
    assert placed(path, nvidia("p")) == 0
    top = in_process("top", "--cluster", path).stdout
    assert f"15360 more out of service, 1 on a node that is {why}." in top
    problems = in_process("audit", "--cluster", path, "--problems").stdout
    assert [line.split()[::7] for line in problems.splitlines() if "T4" in line] == [["a", "out"]]
    assert f"Node a is {why}." in problems


def test_replay_leaves_out_what_is_out_of_service(dump, file):
    closed = gpu_node(4, labels=T4, name="b") | {"spec": {"unschedulable": True}}
    trace = file("name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1,1,1,500\n", "trace.csv")
    done = in_process("replay", trace, "--cluster", dump(gpu_node(3, 2, T4), closed), "-o", "json")
    assert (json.loads(done.stdout)["cards"], "left out: 5" in done.stderr) == (2, True)
