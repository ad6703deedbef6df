import itertools
import json

import msgspec
import pynvml
import pytest
from msgspec.structs import replace

from gpuslice.cli.app import app
from gpuslice.cli.own_cards import cards_of
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import BestFit
from gpuslice.offline.cluster import Cluster
from tests.builders import asking, kube_node, manifest, mig_node, node
from tests.catalog.conftest import fields, info, put, row, vms
from tests.conftest import CHECKOUT, GPUSLICE, assert_one_clear_error, gpuslice


def placed(cluster, **request):
    states = Ledger(cluster.nodes.values(), cluster.bookings).states()
    return place(states, PodRequest(requests=(Request(container="c", **request),)), BestFit())


NODES = [
    *(
        node(16000, reserved_mib=448, unmanaged_mib=unmanaged, max_tenants=most)
        for unmanaged in (0, 300, 9000, 17000)
        for most in (1, 2, 32)
    ),
    mig_node("dynamic"),
    mig_node(["3g.20gb", "2g.10gb", "1g.5gb"]),
]
REQUESTS = [{}, {"memory_mib": 3000}, {"memory_mib": 9000, "compute": 40}, {"memory_mib": 15552}]


@pytest.mark.parametrize(
    "trouble",
    [None, "fault", "cordoned", "cards_unknown", "instances_unknown", "waiting", "shrunk"],
)
def test_the_largest_share_is_placed_and_one_mib_more_is_not(trouble):
    for made, count in itertools.product(NODES, range(4)):
        for tenants in itertools.product(REQUESTS, repeat=count):
            check_largest_share(made, tenants, trouble)


def check_largest_share(made, tenants, trouble):
    cluster, (card,) = Cluster({"a": made}), made.cards
    for at, request in enumerate(tenants):
        if found := placed(cluster, mig=card.mig, **request):
            waiting = trouble == "waiting"
            booking = Booking(owner="t", node="a", grants=found.grants, waiting=waiting)
            cluster.bookings[str(at)] = booking
    if trouble in ("cards_unknown", "instances_unknown"):
        cluster.bookings["lost"] = Booking(owner="lost", node="a", **{trouble: True})
    changes = {"fault": {"fault": "Xid 79"}, "cordoned": {"cordoned": True}}
    changes["shrunk"] = {"headroom_mib": 8000}
    cluster.nodes["a"] = replace(made, cards=(replace(card, **changes.get(trouble, {})),))

    (own,) = cards_of(cluster).cards
    size = own.largest_share_mib
    assert size >= 0
    assert (size == 0) == (own.obstacle is not None)
    assert size == 0 or placed(cluster, memory_mib=size, mig=card.mig)
    assert not any(placed(cluster, memory_mib=size + 1, mig=mig) for mig in (False, True))


def test_this_machine_gives_no_mig_instance():
    (own,) = cards_of(Cluster({"a": mig_node("dynamic")}), serves_mig=False).cards
    assert (own.largest_share_mib, "MIG" in own.obstacle) == (0, True)


@pytest.fixture
def listed(show, tmp_path):
    """The lines of the first table and its remarks, each with single spaces."""

    def run(document, *arguments):
        (tmp_path / "cluster.json").write_bytes(msgspec.json.encode(document))
        done = show(*arguments, "--cluster", tmp_path / "cluster.json")
        assert done.returncode == 0, done.stderr
        before, found, _ = f"\n{done.stdout}".partition("\nGPU ")
        assert found or arguments
        return [" ".join(line.split()) for line in before.splitlines() if line][1:]

    return run


def machine(*cards):
    return {"nodes": [{"name": "a", "cards": list(cards)}]}


def dump(*items):
    return {"kind": "List", "items": list(items)}


def labelled(name, labels, gpus=None):
    status = {"capacity": {"nvidia.com/gpu": str(gpus)}} if gpus else {}
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status}


def with_agent(name, **spec):
    return msgspec.to_builtins(kube_node(node(16000, name=name))) | {"kind": "Node", "spec": spec}


T4 = {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.memory": "15360"}


def test_eight_cards_in_one_machine_show_one_cards_memory(listed, offered):
    cards = {"model": "NVIDIA H100", "memory": "81559Mi", "reserved": "559Mi", "count": 8}
    assert listed(machine(cards)) == ["NVIDIA H100 8 81559 MiB 648000 MiB 81000 MiB no"]
    assert {each["device_memory_mib"] for each in offered("H100:8")} == {81920}


@pytest.mark.parametrize("name", ["L4", "L40", "L40S", "A10", "A100"])
def test_similar_models_are_never_confused(listed, show, name):
    models = ["L4", "L40", "L40S", "A10", "A100"]
    cards = [{"model": f"NVIDIA {model}", "memory": "1Gi"} for model in models]
    assert listed(machine(*cards), name.lower()) == [
        f"NVIDIA {name} 1 1024 MiB 1024 MiB 1024 MiB no"
    ]
    found = json.loads(show(name, "-o", "json").stdout)["offerings"]
    wanted = set() if name == "L40" else {name}
    assert {each["gpu"].removesuffix("-80GB") for each in found} == wanted


def test_all_cards_taken(listed):
    taker = manifest("p", asking({"nvidia.com/gpu": "2"}), nodeName="a")
    assert listed(dump(labelled("a", T4, 2), taker)) == [
        "Tesla-T4 2 15360 MiB 0 MiB 0 MiB no",
        "Cannot give a share: 2 cards taken whole.",
    ]


def test_a_node_that_is_still_joining(listed):
    joining = {"kind": "Node", "metadata": {"name": "new"}}
    assert listed(dump(joining)) == []
    assert listed(dump(joining, labelled("half", T4), with_agent("a"))) == [
        "NVIDIA L40S 1 16000 MiB 16000 MiB 16000 MiB no"
    ]


def test_empty_labels(listed):
    empty = dict.fromkeys([*T4, "nvidia.com/gpu.count"], "")
    assert listed(dump(labelled("a", empty, 2), labelled("b", {}, 1))) == [
        "unknown 3 - - - no",
        "Cannot give a share: 3 cards of unknown size.",
    ]


def test_nodes_that_take_no_pod_give_no_share(listed):
    def tainted(name, key):
        return with_agent(name, taints=[{"key": key, "effect": "NoSchedule"}])

    cluster = dump(
        with_agent("a", unschedulable=True),
        tainted("b", "node.kubernetes.io/not-ready"),
        tainted("c", "nvidia.com/gpu"),
        labelled("d", T4, 1),
    )
    assert listed(cluster, "--all") == [
        "a NVIDIA L40S 1 16000 MiB 0 MiB 0 MiB no",
        "b NVIDIA L40S 1 16000 MiB 0 MiB 0 MiB no",
        "c NVIDIA L40S 1 16000 MiB 16000 MiB 16000 MiB no",
        "d Tesla-T4 1 15360 MiB 15360 MiB 0 MiB no",
        "Cannot give a share: 1 card on a cordoned node; 1 card on a node that is not ready; "
        "1 card on a node without the agent.",
    ]


def test_mig_cards_have_their_own_rows_and_least_memory_leaves_out_others(listed):
    a100 = {"model": "A100-SXM4-40GB", "memory": "40Gi"}
    cards = [a100, a100 | {"mig": ["2g.10gb", "1g.5gb"]}, {"model": "T4", "memory": "15Gi"}]
    small, large = sorted(e.memory_mib for e in mig_node(cards[1]["mig"]).cards[0].instances)
    assert listed(machine(*cards), "--min-memory", "16Gi") == [
        f"A100-SXM4-40GB 1 40960 MiB {small + large} MiB {large} MiB fixed",
        "A100-SXM4-40GB 1 40960 MiB 40960 MiB 40960 MiB no",
    ]


def test_json_has_each_card_as_audit_has_it(show):
    done = show("-o", "json", "--cluster", CHECKOUT / "examples/hami-dump.yaml")
    cards = json.loads(done.stdout)["cards"]
    assert fields(cards, "index", "free_mib", "largest_share_mib") == [
        (0, -640, 0),
        (1, 15360, 15360),
    ]


def test_a_bad_cluster_file_is_an_error(show, tmp_path):
    (tmp_path / "bad.yaml").write_text("nodes: [")
    assert_one_clear_error(show("--cluster", tmp_path / "bad.yaml"), "bad.yaml")
    assert_one_clear_error(show("--cluster", tmp_path / "absent"), "absent")


def test_without_a_kubeconfig_it_shows_this_machine(monkeypatch):
    monkeypatch.delenv("KUBECONFIG")
    done = gpuslice("simulate", CHECKOUT / "examples/cluster.yaml", "--", *GPUSLICE, "show-gpus")
    assert (done.returncode, done.stderr) == (0, "")
    assert "NVIDIA L40S 2 46068 MiB 90918 MiB 45459 MiB no" in " ".join(done.stdout.split())


def test_no_kubeconfig_and_no_driver_is_normal(monkeypatch, capsys):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    assert app(["show-gpus", "A100"], standalone_mode=False) is None
    printed = capsys.readouterr()
    assert "p4d.24xlarge" in printed.out
    assert printed.err == "gpuslice: no cards of your own: no kubeconfig, and no NVIDIA driver\n"


@pytest.mark.parametrize(
    ("model", "size", "least", "verdict"),
    [
        ("H100", 81559, "80Gi", "listed"),
        ("H200", 143771, "141Gi", "listed"),
        ("H100", 81559, "81921Mi", "left out"),
        ("L4", 23034, "24Gi", "just short"),
        ("L4", 23034, "23034Mi", "listed"),
        ("L4", 23034, "25Gi", "left out"),
        ("RTX-4090", 24564, "24Gi", "listed"),
        ("RTX-4090", 24564, "24577Mi", "just short"),
        ("RTX-4090", 24564, "32Gi", "left out"),
        ("H20", 97871, "96Gi", "listed"),
        ("RTX-6000-Ada", 46068, "48Gi", "just short"),
        ("A100", None, "40Gi", "listed"),
        ("A100", None, "41Gi", "left out"),
        ("L4-3Q", None, "4Gi", "left out"),
    ],
)
def test_own_cards_and_a_clouds_are_judged_alike(show, tmp_path, model, size, least, verdict):
    put(tmp_path, "cudo", vms(row("machine", model, 1, info(size or 0))))
    labels = {"nvidia.com/gpu.product": model, "nvidia.com/gpu.memory": str(size or "")}
    (tmp_path / "own.json").write_text(json.dumps(dump(labelled("a", labels, 1))))
    arguments = ["--min-memory", least, "--catalog", tmp_path, "--cloud", "cudo"]
    done = show(*arguments, "--cluster", tmp_path / "own.json", "-o", "json")
    found = json.loads(done.stdout)
    assert [len(found["cards"]), len(found["offerings"])] == [verdict == "listed"] * 2
    assert (f"1 {model} with {size} MiB" in done.stderr) == (verdict == "just short")


def test_the_table_names_near_misses_and_least_sizes(show, tmp_path):
    put(tmp_path, "cudo", vms(row("a", "H100", 1, info(0)), row("b", "L4", 1, info(22888))))
    table = show("--min-memory", "24Gi", "--catalog", tmp_path, "--cloud", "cudo").stdout
    assert ">=80 GiB" in table
    assert "Just short of 24576 MiB: L4 at cudo with 22888 MiB." in table
