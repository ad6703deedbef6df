"""`plan` and `audit` on files with ResourceClaims."""

import json
import random

import pytest
import yaml

from benchmarks.claim_packing import with_claims, with_limits
from benchmarks.plan_speed import node_entry
from gpuslice.core.model.cards import Node
from gpuslice.core.model.requests import CardFilter, PodRequest, Request
from gpuslice.kube.claims import DRIVER, HAMI_DRIVER, NVIDIA_DRIVER
from gpuslice.offline.traces import NOMINAL_MIB
from tests.builders import cards, container, deployment, manifest, node
from tests.cluster.dra import (
    NIC_DRIVER,
    bare_node,
    claim,
    dra,
    gpu,
    gpu_slice,
    request,
    template,
    user,
)
from tests.conftest import CHECKOUT, assert_one_clear_error, in_process
from tests.offline.test_plan import EXAMPLE, outcomes
from tests.views.dumps import Dump

DUMP = CHECKOUT / "examples/dra-dump.yaml"
T4 = [{"cel": {"expression": f"device.attributes['{DRIVER}'].productName == 'Tesla T4'"}}]


def run(*documents, cluster=EXAMPLE):
    text = json.dumps({"kind": "List", "items": documents})
    return in_process("plan", "--cluster", cluster, "-o", "json", "-", stdin=text)


def plan(*documents, cluster=EXAMPLE):
    done = run(*documents, cluster=cluster)
    return json.loads(done.stdout) | {"notes": done.stderr}


def booked(report):
    return [card["booked_mib"] for card in report["cards"]]


def reason(report, at=0):
    return report["pods"][at]["reason"]


def test_a_template_gives_each_replica_a_claim_and_a_named_claim_is_booked_once():
    report = plan(
        deployment("own", 3, user("", template="t")),
        deployment("shared", 12, user("", "c")),
        template("t", request(30000)),
        claim("c", request(9000, selectors=T4)),
    )
    assert [where for _, where in outcomes(report)] == ["a", "a", "waiting", *"b" * 12]
    assert booked(report) == [30000, 30000, 9000]
    assert "default/shared-1 and 10 more are shown on the first pod" in report["notes"]


@pytest.mark.parametrize("kind", ["StatefulSet", "Job", "DaemonSet"])
def test_other_workloads_ask_by_template_too(kind):
    workload = deployment("w", 2, user("", template="t")) | {"kind": kind}
    workload["spec"]["parallelism"] = 2
    assert sum(booked(plan(template("t", request(1000)), workload))) == 2000


def test_the_pods_of_a_claim_wait_together_and_cannot_name_two_nodes():
    report = plan(claim("c", request(50000)), user("z", "c"), user("y", "c"))
    assert "shares the ResourceClaim c with pod default/z" in reason(report, 1)
    assert "50000 MiB" in reason(report, 0)
    pinned = [user(name, "c", nodeName=name) for name in "ab"]
    report = plan(claim("c", request(1000)), *pinned)
    assert outcomes(report) == [("a", "a"), ("b", "invalid")]
    assert "whose cards are on a" in reason(report, 1)


def test_a_claim_takes_no_more_pods_than_kubernetes_allows():
    report = plan(claim("c", request(1000)), deployment("w", 257, user("", "c")))
    assert [each["status"] for each in report["pods"]] == ["placed"] * 256 + ["waiting"]
    assert "has 256 pods" in reason(report, 256)


def test_claims_and_limits_preempt_each_other_and_a_shared_claim_goes_whole():
    def ranked(made, priority):
        made["spec"] |= {"priority": priority, "nodeSelector": {"nvidia.com/gpu.count": "1"}}
        return made

    share, limited = claim("c", request(9000)), manifest("limited", 9000)
    report = plan(share, ranked(limited, 0), ranked(user("p", "c"), 5))
    assert outcomes(report) == [("limited", "preempted"), ("p", "b")]
    report = plan(share, ranked(user("p", "c"), 0), ranked(limited, 5))
    assert outcomes(report) == [("p", "preempted"), ("limited", "b")]
    report = plan(share, *(ranked(user(name, "c"), 0) for name in "pq"), ranked(limited, 5))
    assert outcomes(report) == [("p", "preempted"), ("q", "preempted"), ("limited", "b")]
    assert (report["pods"][2]["victims"], booked(report)[2]) == (["default/p", "default/q"], 9000)
    report = plan(share, ranked(user("p", "c"), 0), ranked(user("q", "c"), 5), ranked(limited, 5))
    assert outcomes(report) == [("p", "b"), ("q", "b"), ("limited", "waiting")]


def test_members_of_a_gang_cannot_share_a_claim():
    members = [user(name, "c") for name in "pq"]
    for each in members:
        each["metadata"]["annotations"] = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}
    report = plan(claim("c", request(1000)), *members)
    assert outcomes(report) == [("p", "invalid"), ("q", "invalid")]
    assert "of its gang" in reason(report)


def test_a_quota_counts_claims_beside_limits_and_a_shared_one_once():
    spec = {"hard": {"limits.gpuslice.io/memory": "5000Mi"}}
    quota = {"kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": spec}
    asks = claim("c", request(2000)), template("t", request(2000))
    pods = user("p", "c"), user("q", "c"), manifest("limited", 2000), user("r", template="t")
    report = plan(quota, *asks, *pods)
    assert [each["status"] for each in report["pods"]] == ["placed"] * 3 + ["waiting"]
    assert "ResourceQuota default/q" in reason(report, 3)


def test_what_cannot_be_honoured_is_invalid_and_what_is_missing_is_said():
    limited = user("limited", template="nic")
    limited["spec"]["containers"] = [container(memory=100)]
    report = plan(
        claim("admin", request(adminAccess=True)),
        claim("net", request(of=NIC_DRIVER)),
        user("admin", "admin"),
        user("lost", "none"),
        user("lost-too", template="none"),
        user("net", "net"),
        limited,
    )
    statuses = [each["status"] for each in report["pods"]]
    assert statuses == ["invalid", "waiting", "waiting", "placed", "placed"]
    assert "adminAccess" in reason(report, 0)
    assert "ResourceClaim none does not exist" in reason(report, 1)
    assert "ResourceClaimTemplate none does not exist" in reason(report, 2)
    assert "dra.net is not known as gpuslice's, so pod default/net gets no card" in report["notes"]
    assert "ResourceClaimTemplate nic of pod default/limited is in neither" in report["notes"]


def test_a_class_among_the_manifests_brings_its_selectors():
    ours = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    small = dra("DeviceClass", "small", {"selectors": [ours, *T4]})
    report = plan(user("p", "c"), claim("c", request(of="small")), small)
    assert (booked(report), report["notes"]) == ([0, 0, 14912], "")


def test_nvidias_class_is_planned_on_its_slices_and_a_pod_may_join_a_running_claim():
    joiner = user("joiner", "model")
    joiner["metadata"]["namespace"] = "serving"
    whole = template("t", request(of=NVIDIA_DRIVER))
    report = plan(whole, deployment("w", 2, user("", template="t")), joiner, cluster=DUMP)
    assert outcomes(report) == [("w-0", "gpu-a"), ("w-1", "waiting"), ("joiner", "gpu-a")]
    assert (booked(report), report["pods"][2]["grants"]) == ([46068, 46068], [])
    assert "as if gpuslice serves the class gpu.nvidia.com" in report["notes"]


@pytest.mark.parametrize(
    ("asked", "grant"),
    [
        ({"memory": "4Gi", "cores": 30}, (4096, 30)),
        ({"memory": "4Gi"}, (4096, 100)),
        ({"cores": 30}, (45459, 0)),
    ],
)
def test_hamis_class_keeps_its_drivers_defaults(asked, grant):
    text = f"device.attributes['{HAMI_DRIVER}'].productName == 'NVIDIA L40S'"
    wanted = request(of=HAMI_DRIVER, selectors=[{"cel": {"expression": text}}])
    wanted["exactly"]["capacity"] = {"requests": asked}
    (given,) = plan(claim("c", wanted), user("p", "c"))["pods"][0]["grants"]
    assert (given["memory_mib"], given["compute"]) == grant


@pytest.mark.parametrize("driver", [NVIDIA_DRIVER, HAMI_DRIVER])
def test_beside_our_agents_another_driver_keeps_its_claims(tmp_path, driver):
    dump = Dump(node(16000))
    dump.dra.append(gpu_slice(gpu(0), node="other"))
    report = plan(claim("c", request(of=driver)), user("p", "c"), cluster=dump.save(tmp_path))
    assert f"left to another system, since its claim is for the driver {driver}" in reason(report)


def test_older_versions_are_read_or_refused_by_name():
    old = template("t", {"name": "gpu", **request(2000)["exactly"]})
    beta = old | {"apiVersion": "resource.k8s.io/v1beta1"}
    assert sum(booked(plan(beta, user("p", template="t")))) == 2000
    beta = template("t", request(2000)) | {"apiVersion": "resource.k8s.io/v1beta2"}
    assert sum(booked(plan(beta, user("p", template="t")))) == 2000
    assert_one_clear_error(run(old | {"apiVersion": "resource.k8s.io/v1alpha3"}), "v1alpha3")
    assert_one_clear_error(run(old | {"apiVersion": "v1"}), "resource.k8s.io/v1")
    assert_one_clear_error(run(old), "move it under `exactly`")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"capacity": {"memory": "4Gi"}}, "capacity has no field memory"),
        ({"capasity": {"requests": {"memory": "4Gi"}}}, "did you mean capacity?"),
    ],
)
def test_a_misplaced_capacity_never_becomes_a_whole_card(fields, said):
    wanted = request()
    wanted["exactly"] |= fields
    assert_one_clear_error(run(claim("c", wanted), user("p", "c")), said)


def audit(file, items):
    done = in_process("audit", "--cluster", file({"kind": "List", "items": items}), "-o", "json")
    return json.loads(done.stdout)


def test_audit_reads_slices_in_an_older_version_and_in_the_apis_own_list(file):
    node, found, *rest = yaml.safe_load(DUMP.read_text())["items"]
    found["spec"]["devices"] = [
        {"name": e.pop("name"), "basic": e} for e in found["spec"]["devices"]
    ]
    listed = {"apiVersion": "resource.k8s.io/v1beta1", "kind": "ResourceSliceList"}
    listed["items"] = [{"metadata": found["metadata"], "spec": found["spec"]}]
    report = audit(file, [*rest, listed, node])
    assert (booked(report), report["unknown"]) == ([0, 46068], [])
    assert [(c["source"], c["status"]) for c in report["cards"]] == [("dra", "ok")] * 2
    assert [each["pod"] for each in report["cards"][1]["tenants"]] == ["serving/chat-0"]


@pytest.mark.parametrize("kind", ["ResourceClaim", "ResourceSlice"])
def test_a_dump_without_claims_or_slices_says_what_to_add(file, kind):
    items = [each for each in yaml.safe_load(DUMP.read_text())["items"] if each["kind"] != kind]
    report = audit(file, items)
    assert report["unknown"][0]["pod"] == "serving/chat-0"
    assert {card["status"] for card in report["cards"]} <= {"unsure"}
    assert any(f"; add {kind.lower()}s" in note for note in report["notes"])


def test_a_load_is_packed_as_claims_just_as_with_limits(file):
    chance, models = random.Random(1), ("T4", "A10", "P100")
    nodes = [
        Node(f"n{n}", cards(*[NOMINAL_MIB] * (1 << n % 4), model=models[n % 3]), 64000, 1 << 18)
        for n in range(12)
    ]
    pods = []
    for _ in range(120):
        percent = chance.choice([10, 25, 33, 47, 60, 81, None, None])
        count = 1 if percent else chance.choice([1, 1, 2, 4])
        pods.append(
            PodRequest(
                requests=(Request(container="c", cards=count, memory_percent=percent),),
                filter=CardFilter(models=tuple(chance.sample(models, chance.choice([0, 0, 1, 2])))),
                cpu_milli=chance.choice([1000, 4000, 12000]),
                host_memory_mib=1024,
            )
        )
    cluster = file({"nodes": list(map(node_entry, nodes))})
    limits, claims = (plan(*way(pods), cluster=cluster) for way in (with_limits, with_claims))
    assert {each["status"] for each in limits["pods"]} == {"placed", "waiting"}
    assert (outcomes(claims), booked(claims)) == (outcomes(limits), booked(limits))


@pytest.mark.parametrize(
    ("name", "kind", "values", "test"),
    [
        ("brand", "string", ("GeForce", "Tesla"), " == 'Tesla'"),
        ("driverVersion", "version", ("535.104.5", "570.1.0"), ".major() == 570"),
        ("cudaDriverVersion", "version", ("12.2.0", "12.8.0"), ".minor() == 8"),
        ("resource.kubernetes.io/pcieRoot", "string", ("pci0:1", "pci0:2"), " == 'pci0:2'"),
    ],
)
def test_selectors_see_the_attributes_in_nvidias_slices(tmp_path, name, kind, values, test):
    devices = [gpu(0), gpu(1)]
    for each, value in zip(devices, values, strict=True):
        each["attributes"][name] = {kind: value}
    cluster = tmp_path / "dump.json"
    cluster.write_text(json.dumps([bare_node(), gpu_slice(*devices)]))
    domain, _, short = name.rpartition("/")
    selector = {"cel": {"expression": f"device.attributes['{domain or DRIVER}'].{short}{test}"}}
    report = plan(claim("c", request(1000, selectors=[selector])), user("p", "c"), cluster=cluster)
    assert booked(report) == [0, 1000]


OWN = {"name": "own", "resourceClaimTemplateName": "t"}


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ([], "container main uses the claim own, which is not in spec.resourceClaims"),
        ([OWN | {"name": "owns"}], "not in spec.resourceClaims; that has owns"),
        ([{"name": "own", "source": OWN}], "own has neither resourceClaimName nor"),
        ([OWN | {"resourceClaimName": "c"}], "own has both resourceClaimName and"),
        ([OWN, OWN], "has the name own twice"),
        ([OWN, OWN | {"name": ""}], "has an entry with no name"),
    ],
)
def test_a_pod_whose_claims_the_api_server_would_refuse_is_invalid(listed, words):
    made = user("p", template="t")
    made["spec"]["resourceClaims"] = listed
    report = plan(template("t", request(1000)), claim("c", request(1000)), made)
    assert (outcomes(report), sum(booked(report))) == ([("p", "invalid")], 0)
    assert words in reason(report)
