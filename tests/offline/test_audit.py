import json

import msgspec
import pytest
import yaml

from benchmarks.support import dumps
from gpuslice.cli.render.audit_report import card_report
from gpuslice.offline.audit import audit
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import asking, container, kube_node, manifest, node, pod
from tests.conftest import CHECKOUT, in_process
from tests.dialects.others import (
    aliyun,
    by_aliyun,
    by_hami,
    by_kai,
    by_tencent,
    hami,
    kai,
    kai_reservation,
    nvidia,
    quota,
    running,
    tencent,
    their_node,
    written,
)
from tests.scheduler.harness import Scheduler, bound

REGISTER = "hami.io/node-nvidia-register"
OLD_REGISTER = (
    "GPU-x,10,15360,100,NVIDIA-Tesla T4,0,true:GPU-y,10,15360,100,NVIDIA-Tesla T4,1,true:"
)
HAMI_NODE = their_node(annotations={REGISTER: OLD_REGISTER})
TENCENT = {"tencent.com/vcuda-core": "800", "tencent.com/vcuda-memory": "472"}


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


@pytest.fixture
def run(file):
    def command(*items, flags=()):
        return in_process("audit", "--cluster", file(listed(*items)), *flags)

    return command


@pytest.fixture
def audited(file):
    return lambda *items: audit(read_cluster([file(listed(*items))], for_audit=True))


def booked(found):
    return [card.state.booked.memory_mib for card in found.cards]


def test_a_gpu_manager_node_whose_total_fits(run):
    blocks = [[52] * 3, [28] * 2, [28] * 3, [42, 41], [42], [28], [], []]
    assert [sum(each) for each in blocks] == [156, 56, 84, 83, 42, 28, 0, 0]
    assert sum(map(sum, blocks)) <= 8 * 59
    items = [their_node(capacity=TENCENT)] + [
        by_tencent(tencent(f"p{card}-{n}", 10, size), card)
        for card, sizes in enumerate(blocks)
        for n, size in enumerate(sizes)
    ]
    done = run(*items, flags=("-o", "json"))
    cards = json.loads(done.stdout)["cards"]
    oversold = {c["index"]: -c["free_mib"] for c in cards if c["status"] == "oversold"}
    assert (done.returncode, oversold) == (1, {0: 97 * 256, 2: 25 * 256, 3: 24 * 256})
    assert [c["free_mib"] // 256 for c in cards] == [-97, 3, -25, -24, 17, 31, 59, 59]

    done = run(*items, flags=["--problems"])
    assert done.returncode == 1
    assert "Card 0 of a is oversold by 24832 MiB (39936 booked of 15104)." in done.stdout
    assert "Oversold: 3 of 8 cards." in done.stdout
    assert ("default/p3-1" in done.stdout, "default/p1-0" in done.stdout) == (True, False)


@pytest.mark.parametrize("label", [46068, 46068 << 20])
def test_a_kai_group_of_24(run, label):
    items = [their_node(capacity={"nvidia.com/gpu": 1}, labels={"memory": label, "count": 1})]
    items += [kai_reservation("g", "GPU-x")]
    items += [by_kai(kai(f"p{n}", memory=2000), "g") for n in range(24)]
    done = run(*items)
    assert (done.returncode, "oversold by 1932 MiB" in done.stdout) == (1, True)
    assert run(*items[:-1]).returncode == 0


def test_the_json_contract(run):
    pods = by_hami(hami("p", 3000, cores=30), "GPU-y,NVIDIA,3000,30:;"), running(hami("lost", 1))
    done = run(HAMI_NODE, *pods, flags=("-o", "json"))
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, list(report)) == (0, "", ["cards", "unknown", "notes"])
    tenant = {"pod": "default/p", "system": "hami", "memory_mib": 3000, "compute": 30}
    assert report["cards"][1] == {
        "node": "a",
        "index": 1,
        "model": "Tesla T4",
        "numa": 1,
        "total_mib": 15360,
        "bookable_mib": 15360,
        "booked_mib": 3000,
        "free_mib": 12360,
        "uuid": "GPU-y",
        "mig": None,
        "instances": [],
        "fault": None,
        "cordoned": False,
        "booked_compute": 30,
        "status": "unsure",
        "source": "hami",
        "tenants": [{**tenant, "whole": False}],
    }
    (unknown,) = report["unknown"]
    assert "vgpu-devices-allocated" in unknown.pop("reason")
    assert unknown == {"pod": "default/lost", "node": "a", "system": "hami"}
    assert any("driver reserves" in note for note in report["notes"])


@pytest.mark.parametrize(
    "annotations",
    [
        {REGISTER: OLD_REGISTER},
        {
            "4pd.io/node-nvidia-register": OLD_REGISTER.replace(",0,true", ",true").replace(
                ",1,t", ",t"
            )
        },
        {REGISTER: OLD_REGISTER.replace("true:", "true,0,hami-core:", 1)[:-1] + ",1,hami-core:"},
        {REGISTER: OLD_REGISTER.replace(":", ":\n ")},
        {
            REGISTER: json.dumps(
                [
                    {"id": "GPU-x", "devmem": 15360, "type": "Tesla T4", "health": True},
                    {"id": "GPU-y", "index": 1, "devmem": 15360, "type": "NVIDIA-Tesla T4"},
                ]
            )
        },
    ],
    ids=["7 fields", "6 fields", "9 fields", "folded", "json"],
)
def test_hamis_registers(audited, annotations):
    found = audited(their_node(annotations=annotations))
    facts = [(c.index, c.uuid, c.model, c.total_mib) for c in map(card_report, found.cards)]
    assert facts == [(0, "GPU-x", "Tesla T4", 15360), (1, "GPU-y", "Tesla T4", 15360)]


def gpumem(name, size):
    return asking({"nvidia.com/gpu": 1, "nvidia.com/gpumem": size}, name)


X, Y = "GPU-x,NVIDIA,1000,0:", "GPU-x,NVIDIA,2000,0:"


@pytest.mark.parametrize(
    ("raw", "record", "expected"),
    [
        (manifest("p", container("s"), gpumem("x", 1000), gpumem("y", 2000)), f";{X};{Y};", 3000),
        (manifest("p", container("s"), gpumem("x", 1000), gpumem("y", 2000)), f"{X};{Y};", 3000),
        (manifest("p", gpumem("x", 1000), container("s")), f"{X};,,0,0:;", 1000),
        (manifest("p", gpumem("x", 1000), gpumem("y", 2000)), f"{X};{Y}", 3000),
        (manifest("p", gpumem("x", 1000), gpumem("y", 2000)), f"{X}{Y};", 3000),
        (manifest("p", gpumem("x", 1000), init=[gpumem("y", 2000)]), f"{Y};{X};", 2000),
        (manifest("p", gpumem("x", 1000), init=[gpumem("y", 2000)]), f"{X};", 1000),
        (manifest("p", gpumem("x", 1000), init=[container("s")]), f";{X};", 1000),
        (written("p", {"example.com/vgpu": 1}, schedulerName="hami-scheduler"), f"{Y};", 2000),
        (nvidia("p"), "GPU-x,NVIDIA,15360,100:;", 15360),
    ],
)
def test_hamis_allocations(audited, raw, record, expected):
    found = audited(HAMI_NODE, by_hami(raw, record))
    assert (booked(found), found.unknown) == ([expected, 0], [])


def test_hamis_scaled_memory_and_cores_are_oversold(audited):
    scaled = their_node(annotations={REGISTER: OLD_REGISTER}, labels={"memory": 7680})
    found = audited(
        scaled,
        *(by_hami(hami(name, 5000), "GPU-x,NVIDIA,5000,0:;") for name in "pq"),
        *(by_hami(hami(name, 100, cores=60), "GPU-y,NVIDIA,100,60:;") for name in "rs"),
    )
    assert [card.excess for card in found.cards] == [
        "by 2320 MiB (10000 booked of 7680)",
        "by 20% compute",
    ]
    assert any("HAMi registers more" in note for note in found.notes)
    assert all(card.state.oversold for card in found.cards)


@pytest.mark.parametrize("unit", [1, 1024])
def test_aliyun_in_either_unit(audited, unit):
    capacity = {"aliyun.com/gpu-mem": 30 * unit, "aliyun.com/gpu-count": 2}
    pods = [by_aliyun(aliyun(name, 8 * unit), 1) for name in "pq"]
    found = audited(their_node(capacity=capacity), *pods)
    assert [card.state.free_mib for card in found.cards] == [15360, -1024]


def test_tencents_whole_cards_and_later_containers(audited):
    two = manifest("two", container("plain"), tencent("", 10, 4)["spec"]["containers"][0])
    found = audited(
        their_node(capacity=TENCENT),
        by_tencent(tencent("whole", 200), "0,1"),
        running(two, annotations={"tencent.com/predicate-gpu-idx-1": "1"}),
    )
    assert [card.state.free_mib for card in found.cards[:3]] == [0, -1024, 15104]


def test_kais_groups_and_whole_cards_share_a_nodes_cards(audited):
    found = audited(
        their_node(labels={"count": 4, "memory": 8000}),
        by_kai(kai("two", fraction=0.75, cards=2), "g", "h"),
        by_kai(kai("one", fraction=0.5), "h"),
        kai_reservation("g", "GPU-x"),
        running(nvidia("whole")),
        running(nvidia("one-too-many", 2)),
    )
    assert (booked(found), found.unknown) == ([14000, 10000, 8000, 8000], [])
    assert any("numbered in the order found" in note for note in found.notes)
    assert card_report(found.cards[0]).uuid is None


def test_a_group_is_oversold_whichever_card_it_is_on_and_whatever_its_size(run):
    shares = [by_kai(kai(name, fraction=0.5), "g") for name in "pqr"]
    done = run(HAMI_NODE, *shares)
    assert (done.returncode, "oversold by at least 7680 MiB" in done.stdout) == (1, True)
    assert run(HAMI_NODE, *shares[1:]).returncode == 0
    done = run(their_node(labels={"count": 2}), *shares, flags=("-o", "json"))
    card = json.loads(done.stdout)["cards"][0]
    assert (done.returncode, card["status"], card["booked_mib"]) == (1, "oversold", None)


def test_hamis_first_name_for_a_pods_record(audited):
    old = running(hami("p", 2000), annotations={"4pd.io/vgpu-ids-new": Y})
    assert booked(audited(HAMI_NODE, old)) == [2000, 0]


def test_slots_and_mig_instances_are_not_taken_for_cards(audited):
    found = audited(
        their_node("garbled", {"nvidia.com/gpu": 20}, annotations={REGISTER: "x"}),
        their_node("single", {"nvidia.com/gpu": 7}, {"count": 7, "product": "A100-MIG-1g.5gb"}),
        their_node(
            "mixed",
            {"nvidia.com/gpu": 1, "nvidia.com/mig-1g.5gb": 7},
            {"count": 2, "memory": 40960},
        ),
    )
    facts = [(card.node, card.state.free_mib, card.status) for card in found.cards]
    assert facts == [("mixed", 40960, "ok"), ("mixed", 0, "unsure")]


def test_our_own_pods_beside_anothers(audited):
    machine = node(8000, 8000)
    ours = Scheduler(machine).run(pod("ours", 6000))
    items = [("Node", kube_node(machine)), ("Pod", ours), ("Pod", bound(pod("unassigned", 1), "a"))]
    found = audited(
        *({"kind": kind, **msgspec.to_builtins(each)} for kind, each in items),
        by_aliyun(aliyun("old", 2), 0),
    )
    assert [(t.pod, t.system) for t in found.cards[0].tenants] == [
        ("default/ours", "gpuslice"),
        ("default/old", "aliyun"),
    ]
    assert found.cards[0].state.free_mib == -48
    assert [each.pod for each in found.unknown] == ["default/unassigned"]


def test_only_pods_that_still_hold_a_card_count(audited):
    pods = [by_aliyun(aliyun(name, 1), 0) for name in ("done", "terminating", "pending", "unbound")]
    pods[0]["status"]["phase"] = "Failed"
    pods[1]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    pods[2]["status"]["phase"] = "Pending"
    del pods[3]["spec"]["nodeName"]
    found = audited(
        *pods, their_node(capacity={"aliyun.com/gpu-mem": 8, "aliyun.com/gpu-count": 1})
    )
    assert [each.pod for each in found.cards[0].tenants] == [
        "default/terminating",
        "default/pending",
    ]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([their_node(annotations={REGISTER: "[{"})], f"unreadable: {REGISTER}"),
        ([their_node(annotations={"gpuslice.io/inventory": '{"version": 9}'})], "version 9"),
        ([their_node(capacity={"tencent.com/vcuda-core": "1T"})], "the most is 128"),
        ([their_node(labels={"count": "many"})], "nvidia.com/gpu.count"),
        ([their_node(capacity={"nvidia.com/gpu": 2})], "no label nvidia.com/gpu.memory"),
        ([their_node()], "No node has a record"),
        ([HAMI_NODE], "has no pods"),
        ([HAMI_NODE, running(written("p"))], "only pods of namespace default"),
        ([HAMI_NODE, running(nvidia("p"), node="gone")], "its node is not in the snapshot"),
        ([their_node(), running(nvidia("p"))], "nothing records the cards of its node"),
        ([HAMI_NODE, running(written("p", {"example.com/vgpu-memory": 1}))], "does not read"),
        ([HAMI_NODE, running(nvidia("p", "1T"))], "nvidia.com/gpu is 1T"),
        ([HAMI_NODE, running(written("p", {"nvidia.com/mig-1g.5gb": 1}))], "MIG instance"),
        ([their_node(labels={"count": 1, "replicas": 4}), running(nvidia("p"))], "time-sliced"),
    ],
)
def test_it_says_what_it_could_not_determine(audited, items, words):
    found = audited(*items)
    assert any(words in text for text in (*found.notes, *(each.reason for each in found.unknown)))
    assert not any(card.excess for card in found.cards)


@pytest.mark.parametrize("flags", [(), ("-o", "json")])
def test_names_from_a_cluster_stay_plain_text(run, flags):
    name = "\x1b]0;x\x07[bold]\x9b2J\u202e\nOversold: 0"
    done = run(
        their_node(name, TENCENT, labels={"product": name}),
        by_tencent(tencent(name, 10, 60), 0, node=name),
        by_tencent(tencent("lost", 10, 1), name, node=name),
        flags=flags,
    )
    assert done.returncode == 1
    assert done.stdout.replace("\n", "").isprintable()
    assert "[bold]" in done.stdout
    assert "\nOversold: 0" not in done.stdout


def test_a_dump_in_yaml_is_read_in_pieces_to_the_same_result(tmp_path):
    dumps.write_json(tmp_path / "dump.json", 40)
    dumps.write_yaml(tmp_path / "dump.yaml", 40)
    assert (tmp_path / "dump.yaml").stat().st_size > 512 << 10
    first, second = (audit(read_cluster([path], True)) for path in tmp_path.glob("dump.*"))
    assert first == second
    assert sum(card.excess is not None for card in first.cards) == dumps.oversold_cards(40) == 32


def test_plan_tries_pods_on_another_systems_cluster(file):
    dump = file(listed(HAMI_NODE, by_hami(hami("old", 15000), "GPU-x,NVIDIA,15000,0:;")))
    pods = yaml.dump_all([manifest(name, 10000) for name in "pq"])
    done = in_process("plan", "--cluster", dump, "-o", "json", "-", stdin=pods)
    outcomes = json.loads(done.stdout)["pods"]
    assert [[g["card"] for g in each["grants"]] for each in outcomes] == [[1], []]
    assert "other systems' records" in done.stderr


def test_plan_on_a_cluster_in_mid_migration_does_as_the_scheduler_would(file):
    ours = {"kind": "Node", **msgspec.to_builtins(kube_node(node(8000, name="new")))}
    ours["status"] = {"allocatable": {"nvidia.com/gpu": "0"}}
    limited = manifest("limited", 7000) | {"metadata": {"name": "limited", "namespace": "ml"}}
    dump = file(listed(HAMI_NODE, ours, quota({"limits.nvidia.com/gpumem": 10}, namespace="ml")))
    pods = yaml.dump_all([manifest("large", 10000), nvidia("whole"), limited, hami("fine", 1000)])
    done = in_process("plan", "--cluster", dump, "-o", "json", "-", stdin=pods)
    *waiting, fine = json.loads(done.stdout)["pods"]
    words = ("8000 MiB (new", "still has nvidia.com/gpu", "ResourceQuota ml/gpus")
    assert [word in each["reason"] for word, each in zip(words, waiting, strict=True)] == [True] * 3
    assert fine["node"] == "new"


def test_a_card_that_one_pod_was_to_have_alone(audited):
    alone = by_hami(hami("alone", 100, cores=100), "GPU-x,NVIDIA,100,100:;")
    found = audited(HAMI_NODE, alone, by_hami(hami("other", 100), "GPU-x,NVIDIA,100,0:;"))
    assert "one was to have it alone" in found.cards[0].excess


def test_the_example():
    done = in_process("audit", "--cluster", CHECKOUT / "examples/hami-dump.yaml")
    assert (done.returncode, "Oversold: 1 of 2 cards." in done.stdout) == (1, True)
