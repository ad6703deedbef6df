"""Links and MIG instances in files."""

import json
import re

import pytest
import yaml

from gpuslice.core.model.errors import InputError
from gpuslice.hardware.saved.smi_topology import rows_from_topology
from gpuslice.offline.audit import audit
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import container, manifest
from tests.conftest import CHECKOUT, in_process
from tests.dialects.others import running, their_node, written
from tests.offline.test_plan import outcomes, plan

TOPO = (CHECKOUT / "tests/samples/nvidia-smi.topo").read_text()
ROWS = [("X NV4 SYS SYS", 0), ("NV4 X SYS SYS", 0), ("SYS SYS X PXB", 1), ("SYS SYS PXB X", 1)]
CAPTURES = CHECKOUT.parent / "shared/data/nvidia-smi/gpu-exporter"
A100 = {"model": "NVIDIA A100-SXM4-40GB", "memory": "40960Mi"}


def nodes(*names, count=4, card=A100, **fields):
    return {
        "nodes": [{"name": name, "cards": [{**card, "count": count}], **fields} for name in names]
    }


def rows(cluster, name):
    return [(card.links, card.numa) for card in cluster.nodes[name].cards]


@pytest.mark.parametrize(
    "saved",
    [
        TOPO,
        TOPO.replace("\x1b", "").replace(" ", "\xa0"),
        "$ nvidia-smi topo -m\n" + re.sub(r"\x1b\[\dm", "", TOPO).expandtabs() + "$ ",
        TOPO.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_topology_alone_is_a_node_of_whole_cards(file, saved):
    assert rows(read_cluster([file(saved, "box.txt")]), "box") == ROWS


@pytest.mark.parametrize(
    "files",
    [
        ("ab.yaml", "b.topo"),
        ("b-topo.txt", "ab.yaml"),
        ("a.yaml", "b.yaml", "x.topo"),
        ("x.topo", "b.yaml"),
    ],
)
def test_a_topology_goes_to_the_node_of_its_name_or_the_only_one_or_the_one_before(file, files):
    cluster = read_cluster(
        [file(TOPO if "topo" in name else nodes(*name[:-5]), name) for name in files]
    )
    assert rows(cluster, "b") == ROWS
    assert all(rows(cluster, name) == [("", None)] * 4 for name in cluster.nodes.keys() - {"b"})


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ([nodes("a", "b"), TOPO], "name the file after the node, like a.topo"),
        ([nodes("a", count=2), TOPO], "has cards 0 to 3, which are not the 2 cards of node a"),
        ([nodes("a"), TOPO, TOPO], "node a has a topology file already"),
        ([TOPO + TOPO], "starts a second matrix"),
        ([TOPO[: TOPO.index("GPU3\tSYS")]], "has 3 rows for 4 cards"),
        ([TOPO[: TOPO.index("GPU3\tSYS") + 9]], "line 5 is cut off"),
        (
            [TOPO.replace("GPU1\tNV4", "GPU1\tNV2")],
            "card 1 to card 0 is 'NV2', and 'NV4' the other",
        ),
        ([TOPO.replace("NV4", "FAST")], "is 'FAST'; it must be NV and a number"),
        (
            [nodes("a", count=2, links=["X NV1", "NV1"])],
            r"nodes\[0\].links: card 1 has 1 link for 2",
        ),
        (
            [nodes("a", card={**A100, "mig": ["1g.6gb"]})],
            "mig: .* no profile 1g.6gb; it has 1g.5gb",
        ),
        ([nodes("a", card={**A100, "mig": ["4g.20gb"] * 2})], "do not fit on one card together"),
        ([nodes("a", card={**A100, "mig": ["1g.5gb"] * 5000})], "do not fit on one card together"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(file, contents, words):
    with pytest.raises(InputError, match=words):
        read_cluster([file(content, f"{at}.txt") for at, content in enumerate(contents)])


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*.txt")), ids=lambda path: path.stem)
def test_the_topology_of_each_real_capture(path):
    text = path.read_text().partition("# $ nvidia-smi topo -m")[2]
    assert [(row.links, row.numa) for row in rows_from_topology(text)] == [("X", 0)]


def test_plan_takes_the_nvlink_pair_of_a_cluster_file(file):
    cluster = file(nodes("a", count=3, links=["X PIX SYS", "PIX X NV2", "SYS NV2 X"]))
    _, report = plan(manifest("p", container(gpu=2)), cluster=cluster)
    assert [grant["card"] for grant in report["pods"][0]["grants"]] == [1, 2]


def mig_xml(name, total, *devices, processes=""):
    shown = "".join(
        f"<mig_device><gpu_instance_id>{number}</gpu_instance_id><device_attributes><shared>"
        f"<multiprocessor_count>{sms}</multiprocessor_count></shared></device_attributes>"
        f"<fb_memory_usage><total>{size} MiB</total><used>{used} MiB</used></fb_memory_usage>"
        "</mig_device>"
        for number, sms, size, used in devices
    )
    return (
        f"<nvidia_smi_log><gpu><product_name>{name}</product_name><mig_mode><current_mig>Enabled"
        f"</current_mig></mig_mode><mig_devices>{shown}</mig_devices><fb_memory_usage><total>{total}"
        f" MiB</total></fb_memory_usage><processes>{processes}</processes></gpu></nvidia_smi_log>"
    )


def test_a_dumps_compute_instances_are_counted_once_with_their_real_memory(file):
    devices = (
        (2, 16, 71424, 22),
        (2, 32, 71424, 22),
        (3, 32, 33280, 17),
        (9, 16, 16384, 900),
        (10, 16, 16384, 99),
    )
    busy = "<process_info><gpu_instance_id>10</gpu_instance_id></process_info>"
    status, report = plan(
        written("no-gpu"), cluster=file(mig_xml("NVIDIA H200", 143771, *devices, processes=busy))
    )
    (card,) = report["cards"]
    assert (status, card["mig"], card["bookable_mib"]) == (0, "fixed", 71424 + 33280)
    assert sorted(tuple(each.values()) for each in card["instances"]) == [
        *[("1g.18gb", 16384, "unusable")] * 2,
        ("2g.35gb", 33280, "free"),
        ("3g.71gb", 71424, "free"),
    ]


@pytest.mark.parametrize(
    ("name", "total", "device", "profile"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, (60, 40448), "3g.40gb"),
        ("NVIDIA H100 80GB HBM3", 81559, (64, 40448), "4g.40gb"),
        ("NVIDIA H100 80GB HBM3", 81559, (26, 20096), "1g.20gb"),
        ("NVIDIA A100-SXM4-40GB", 40960, (28, 9856), "2g.10gb"),
        ("NVIDIA B200", 183359, (18, 20992), "unknown"),
    ],
)
def test_a_dumps_instance_is_named_by_its_memory_and_multiprocessors(
    file, name, total, device, profile
):
    sized = manifest("p", 9000, annotations={"gpuslice.io/isolation": "mig"})
    _, report = plan(sized, cluster=file(mig_xml(name, total, (1, *device, 10))))
    (grant,) = report["pods"][0]["grants"]
    assert (grant["mig"], grant["memory_mib"]) == (profile, device[1])


def test_a_model_without_profiles_is_pointed_out(file):
    done = in_process(
        "plan", "--cluster", file(nodes("a", card={"model": "B200", "mig": "dynamic"}))
    )
    assert (done.returncode, "profiles are built in for A30" in done.stderr) == (0, True)


def two_instances(name):
    return written(name, {"nvidia.com/mig-1g.5gb": 2})


def test_kai_422_of_ten_instances_six_are_idle_whoever_placed_the_other_four(file):
    ten = file(nodes("a", count=2, card={**A100, "mig": ["1g.5gb"] * 5}), "nodes.json")
    theirs = file(running(two_instances("theirs")), "pods.json")
    pods = yaml.dump_all(map(two_instances, "pqrst"))
    done = in_process("plan", "--cluster", ten, "--cluster", theirs, "-o", "json", "-", stdin=pods)
    assert [where for _, where in outcomes(json.loads(done.stdout))] == [*"aaaa", "waiting"]

    done = in_process(
        "plan", "--cluster", ten, "--cluster", theirs, "-", stdin=yaml.dump(two_instances("p"))
    )
    assert (done.stdout.count("1g.5gb free"), done.stdout.count("1g.5gb booked")) == (6, 4)


@pytest.mark.parametrize(("pods", "booked", "oversold"), [(2, 4, False), (6, 12, True)])
def test_an_audit_counts_the_instances_of_nvidias_plugin(file, pods, booked, oversold):
    labels = {"count": 2, "memory": 40960, "product": "NVIDIA-A100-SXM4-40GB"}
    items = [their_node("a", {"nvidia.com/mig-1g.5gb": 10}, labels)]
    items += [running(two_instances(f"p{n}")) for n in range(pods)]
    found = audit(read_cluster([file({"kind": "List", "items": items})], for_audit=True))
    assert sum(card.state.card.bookable_mib for card in found.cards) == 10 * 4864
    assert sum(card.state.booked.memory_mib for card in found.cards) == booked * 4864
    assert (found.oversold, found.unknown) == (oversold, [])


def test_plan_selects_on_the_labels_of_fixed_instances(file):
    cluster = nodes("a", count=1, card={**A100, "mig": ["3g.20gb"]})
    cluster["nodes"] += nodes("b", count=1, card={**A100, "mig": ["3g.20gb"] * 2})["nodes"]
    wanted = {"nvidia.com/mig-3g.20gb.count": "2", "nvidia.com/mig-3g.20gb.memory": "19968"}
    assert outcomes(plan(written("p", nodeSelector=wanted), cluster=file(cluster))[1]) == [
        ("p", "b")
    ]


def test_an_empty_cell_does_not_pass_another_column_off_as_the_numa_node():
    text = "\tGPU0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\nGPU0\t X \t\t1\t\t2\n"
    assert [row.numa for row in rows_from_topology(text)] == [None]


def test_a_dump_that_hides_an_instances_size_leaves_the_card_with_none(file):
    hidden = mig_xml("NVIDIA A30", 24576, (1, 14, 5952, 0), (2, 14, "N/A", 0))
    (card,) = read_cluster([file(hidden, "a.xml")]).nodes["a"].cards
    assert (card.mig, card.bookable_mib) == (True, 0)


@pytest.mark.parametrize(
    ("product", "instances", "bookable"),
    [
        ("B200", {"1g.23gb": 7}, 0),
        ("A100-SXM4-40GB", {"1c.3g.20gb": 6}, 0),
        ("A100-SXM4-40GB", {"1g.10gb": 4, "1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}, 78976),
    ],
)
def test_another_plugins_mig_cards_are_not_whole_and_do_not_close_the_others(
    file, product, instances, bookable
):
    limits = {f"nvidia.com/mig-{name}": count for name, count in instances.items()}
    labels = {"count": 3, "memory": 40960, "product": product}
    items = [
        their_node("a", {"nvidia.com/gpu": 1, **limits}, labels),
        running(written("old", {min(limits): 1})),
    ]
    whole = [written(name, {"nvidia.com/gpu": 1}) for name in "pq"]
    _, report = plan(*whole, cluster=file({"kind": "List", "items": items}))
    assert outcomes(report) == [("p", "a"), ("q", "waiting")]
    assert sum(card["bookable_mib"] for card in report["cards"][1:]) == bookable


def test_an_audit_shows_one_instance_with_two_pods_though_the_cards_memory_adds_up(file):
    labels = {"count": 1, "memory": 40960, "product": "A100"}
    items = [their_node("a", {"nvidia.com/mig-1g.5gb": 1, "nvidia.com/mig-3g.20gb": 1}, labels)]
    items += [running(written(name, {"nvidia.com/mig-1g.5gb": 1})) for name in "pq"]
    done = in_process("audit", "--cluster", file({"kind": "List", "items": items}))
    assert (done.returncode, "two pods have the same MIG instance" in done.stdout) == (1, True)
