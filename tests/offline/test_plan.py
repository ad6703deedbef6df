import json

import msgspec
import pytest
import yaml

from gpuslice.core.model.errors import InputError
from gpuslice.offline.manifests import read_pods
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import container, deployment, kube_node, manifest, node, pod
from tests.conftest import CHECKOUT, assert_one_clear_error, gpuslice, in_process
from tests.scheduler.harness import Scheduler

EXAMPLE = CHECKOUT / "examples/cluster.yaml"
XML = (CHECKOUT / "tests/samples/nvidia-smi.xml").read_text()
CSV = (CHECKOUT / "tests/samples/nvidia-smi.csv").read_text()


def plan(*documents, cluster=EXAMPLE):
    done = in_process(
        "plan", "--cluster", cluster, "-o", "json", "-", stdin=yaml.dump_all(documents)
    )
    return done.returncode, json.loads(done.stdout)


def outcomes(report):
    return [(each["name"], each["node"] or each["status"]) for each in report["pods"]]


def test_the_json_contract():
    status, report = plan(manifest("p", container("c", 2000, compute=30), nodeName="a"))
    assert status == 0
    grant = {"container": "c", "card": 0, "memory_mib": 2000, "compute": 30, "mig": None}
    placed = {"namespace": "default", "name": "p", "status": "placed", "node": "a", "reason": None}
    assert report["pods"] == [{**placed, "grants": [grant], "priority": 0, "victims": []}]
    assert report["cards"][0].pop("uuid").startswith("GPU-")
    assert report["cards"][0] == {
        "node": "a",
        "index": 0,
        "model": "NVIDIA L40S",
        "numa": 0,
        "total_mib": 46068,
        "bookable_mib": 45459,
        "booked_mib": 2000,
        "free_mib": 43459,
        "mig": None,
        "instances": [],
        "fault": None,
        "cordoned": False,
    }
    assert report["cards"][2]["numa"] is None


def test_waiting_and_invalid_pods_have_reasons_and_do_not_stop_the_rest():
    foreign = container(fields={"resources": {"limits": {"nvidia.com/gpumem": "1Gi"}}})
    status, report = plan(
        manifest("large", 50000),
        manifest("typo", container(memory=None, memory_percent="many")),
        manifest("foreign", foreign),
        manifest("lost", 100, nodeName="z"),
        manifest("pinned", 20000, nodeName="b"),
        manifest("fine", 100),
    )
    expected = ["waiting", "invalid", "invalid", "waiting", "waiting", "b"]
    assert (status, [where for _, where in outcomes(report)]) == (1, expected)
    words = ["45459 MiB (a, card 0)", "memory-percent", "nvidia.com/gpu", "node z", "14912 MiB"]
    for each, word in zip(report["pods"], words, strict=False):
        assert word in each["reason"]


def test_cpu_and_host_memory_count_also_for_pods_without_a_gpu():
    def asking(name, **resources):
        return manifest(name, container(fields={"resources": resources}), nodeName="a")

    _, report = plan(
        asking("first", requests={"cpu": "63500m", "memory": "500Gi"}),
        asking("cpu", limits={"cpu": 0.6}),
        asking("memory", requests={"memory": "13Gi"}),
        asking("last", requests={"cpu": 0.5}, limits={"cpu": 8}),
    )
    assert [where for _, where in outcomes(report)] == ["a", "waiting", "waiting", "a"]
    assert "600m CPU, more than the 500m" in report["pods"][1]["reason"]
    assert "13312 MiB of host memory, more than the 12288 MiB" in report["pods"][2]["reason"]


def test_workloads_and_lists_are_expanded_in_order():
    template = {"spec": manifest("", 100)["spec"]}
    job = {"template": template, "parallelism": 5, "completions": 2}
    _, report = plan(
        {"kind": "Service", "metadata": {"name": "ignored"}},
        None,
        {"kind": "List", "items": [deployment("web", 2, template), deployment("off", 0, template)]},
        {"kind": "CronJob", "metadata": {"name": "cron"}, "spec": {"jobTemplate": {"spec": job}}},
        {"kind": "DaemonSet", "metadata": {"name": "each"}, "spec": {"template": template}},
    )
    names = [name for name, _ in outcomes(report)]
    assert names == ["web-0", "web-1", "cron-0", "cron-1", "each-a", "each-b"]
    assert outcomes(report)[-2:] == [("each-a", "a"), ("each-b", "b")]


def test_a_kubectl_dump_brings_its_pods_labels_and_taints(file):
    machine = node(8000)
    tainted = msgspec.to_builtins(kube_node(node(8000, name="t")))
    tainted["spec"] = {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}
    tainted["metadata"]["labels"] = {"zone": "x"}
    running = msgspec.to_builtins(Scheduler(machine).run(pod("running", 6000)))
    nodes = [
        {"kind": "Node", **each} for each in (msgspec.to_builtins(kube_node(machine)), tainted)
    ]
    dump = file({"kind": "List", "items": [*nodes, {"kind": "Pod", **running}]})
    tolerant = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    _, report = plan(
        manifest("plain", 3000),
        manifest("tolerant", 3000, **tolerant),
        manifest("picky", 100, nodeSelector={"zone": "w"}, **tolerant),
        cluster=dump,
    )
    assert outcomes(report) == [("plain", "waiting"), ("tolerant", "t"), ("picky", "waiting")]
    assert "2000 MiB" in report["pods"][0]["reason"]
    assert "1 node with the taint gpu" in report["pods"][0]["reason"]


def test_names_stay_plain_text_in_tables():
    pods = json.dumps(manifest("\x1b[31mredë", 99999))
    done = gpuslice(
        "plan", "--cluster", EXAMPLE, "-", stdin=pods, env={"PYTHONIOENCODING": "ascii"}
    )
    assert "\x1b" not in done.stdout
    assert "\\x1b[31mred\\xeb" in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        XML,
        CSV,
        CSV.replace(",", ";"),
        "$ nvidia-smi -q -x\n" + XML,
        "$ nvidia-smi --query-gpu=name,memory.total,memory.free\n" + CSV,
    ],
    ids=["xml", "csv", "semicolons", "prompt-xml", "prompt-csv"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nvidia_smi_output(file, text, encoding):
    (found,) = read_cluster(
        [file(text.replace("\n", "\r\n").encode(encoding), "box.out")]
    ).nodes.values()
    facts = [(card.model, card.total_mib, card.bookable_mib) for card in found.cards]
    assert (found.name, facts) == ("box", [("Tesla T4", 15360, 13912), ("NVIDIA GB10", None, None)])


def cluster(**card):
    return {"nodes": [{"name": "a", "cards": [{"model": "T4", "memory": "16Gi", **card}]}]}


BOMB = "a: &a [x, x]\n" + "".join(
    f"{'a' * n}a: &{'a' * n}a [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        (b"\x89PNG\r\n", "byte 0"),
        ("just words", "not a cluster file"),
        ("nodes: [", "line 2"),
        ("nodes: 2026-99-99", "Expected `array`, got `str`"),
        ("[" * 100_000, "nested"),
        ("a: " + "[" * 100_000, "nest(ed|ing)"),
        ("a: &a [*a]", "no anchor that ends before"),
        (BOMB, "aliases"),
        ("a: !!bool x", "tag"),
        ('{"nodes": [{"name": "\\ud800"}]}', "not valid"),
        (cluster(memory=16000), r"nodes\[0\].cards\[0\].memory: .* write 16000Mi"),
        (cluster(reserved="16Gi"), "leaves nothing"),
        (cluster(count=-1), r"cards\[0\].count"),
        (cluster(memroy="1Gi"), "unknown field `memroy`"),
        (cluster(mig="yes"), "mig"),
        ({"nodes": [{"name": "a"}] * 2}, "already a node named a"),
        ({"kind": "List", "items": []}, "holds no nodes"),
        (
            {
                "kind": "Node",
                "metadata": {"name": "a", "annotations": {"gpuslice.io/inventory": "{"}},
            },
            "unreadable",
        ),
        (XML[:300], "not valid XML: .* line"),
        (XML.replace("15360 MiB", "15 GB"), "card 0: memory.total"),
        ("<nvidia_smi_log/>", "holds no cards"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "not valid XML"),
        (CSV + "1, 2\n", "line 4"),
        ("NVIDIA-SMI has failed because it couldn't communicate", "holds no cards"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_cluster_file_names_the_place_and_the_cause(file, content, words):
    with pytest.raises(InputError, match=rf"^\S+input.txt: .*{words}"):
        read_cluster([file(content)])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("name: p", "no `kind`"),
        ("kind: List\nitems: 3", "not a list"),
        ("kind: Pod\nmetadata: {name: p}", "no spec.containers"),
        ("kind: Pod\nspec: {containers: [{name: c}]}", "metadata.name"),
        (
            "kind: Pod\nspec: {containers: [{name: c, resources: {limits: [1]}}]}",
            "resources.limits",
        ),
        (deployment("d", 10**9, manifest("", 1)), "replicas"),
    ],
)
def test_a_malformed_manifest_names_the_place_and_the_cause(file, content, words):
    with pytest.raises(InputError, match=rf"^\S+input.txt: document 1.*{words}"):
        read_pods(file(content))


def test_unusable_input_is_status_2_and_one_line(file):
    assert_one_clear_error(
        in_process("plan", "--cluster", "absent.yaml"), "absent.yaml", "No such file"
    )
    assert_one_clear_error(in_process("plan", "--cluster", EXAMPLE, file("{")), "input.txt", "line")
    assert_one_clear_error(in_process("plan", "--cluster", EXAMPLE, "--policy", "x"), "best-fit")
    assert_one_clear_error(gpuslice("plan", env={"KUBECONFIG": str(file("["))}), "kubeconfig")
    assert_one_clear_error(
        in_process("scheduler", "--tls-cert", EXAMPLE, "--tls-key", EXAMPLE), "PEM"
    )
    assert_one_clear_error(in_process("agent", "--headroom", "1GB"), "write 1Gi")


@pytest.mark.parametrize(("usual", "chosen"), [(7000, "b"), (10000, "a")])
def test_the_default_policy_learns_from_the_pods_that_run(tmp_path, usual, chosen):
    nodes = [node(16000, name="a"), node(16000, name="b"), node(*[usual] * 40, name="full")]
    running = []
    for each, sizes in zip(nodes, ([9000], [6000], [usual] * 40), strict=True):
        scheduler = Scheduler(each)
        running += [scheduler.run(pod(f"p{at}", mib)) for at, mib in enumerate(sizes)]
    items = [{"kind": "Node", **msgspec.to_builtins(kube_node(each))} for each in nodes]
    items += [{"kind": "Pod", **msgspec.to_builtins(each)} for each in running]
    (tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": items}))
    assert outcomes(plan(manifest("p", 3000), cluster=tmp_path / "dump.json")[1]) == [("p", chosen)]


@pytest.mark.parametrize(("usual", "chosen"), [(7000, "b"), (10000, "a")])
def test_the_default_policy_learns_from_the_pods_before(tmp_path, usual, chosen):
    nodes = [
        {"name": name, "cards": [{"model": "T4", "memory": f"{mib}Mi", "count": count}]}
        for name, mib, count in (("a", 16000, 1), ("b", 16000, 1), ("full", usual, 40))
    ]
    (tmp_path / "cluster.json").write_text(json.dumps({"nodes": nodes}))
    before = [manifest("on-a", 9000, nodeName="a"), manifest("on-b", 6000, nodeName="b")]
    before.append(deployment("usual", 40, manifest("", usual, nodeName="full")))
    report = plan(*before, manifest("p", 3000), cluster=tmp_path / "cluster.json")[1]
    assert outcomes(report)[-1] == ("p", chosen)


def test_pods_that_differ_only_in_node_affinity_get_their_own_nodes():
    def on(name, product):
        term = {"key": "nvidia.com/gpu.product", "operator": "In", "values": [product]}
        required = {"nodeSelectorTerms": [{"matchExpressions": [term]}]}
        affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
        return manifest(name, 1000, affinity=affinity)

    report = plan(on("p", "Tesla-T4"), on("q", "NVIDIA-L40S"))[1]
    assert outcomes(report) == [("p", "b"), ("q", "a")]
