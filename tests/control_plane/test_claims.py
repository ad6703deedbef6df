"""What the scheduler writes on claims, as the real API server takes it."""

import pytest

from benchmarks.support import fleet
from testbed.host import wait_for
from tests.builders import manifest
from tests.claims.builders import request
from tests.control_plane.conftest import add_node, at_once, post
from tests.end_to_end.claims import CLAIMS, DRA, claimant, make_claim, results

WHOLE_NODE = request(count=fleet.CARDS_PER_NODE)


@pytest.fixture(autouse=True)
def no_claims_left(kube):
    yield
    kube.cluster.forget("resourceclaims")  # no controller runs, to remove their finalizers


def node_of(kube, name):
    return wait_for(lambda: kube.pod(name)["spec"].get("nodeName"), f"{name} to be bound")


def why(kube, name, words):
    return wait_for(lambda: words in str(kube.pod(name)["status"]), f"{name} to say {words}")


def allocate(kube, name, pool, **status):
    result = {"request": "gpu", "driver": "gpuslice.io", "pool": pool, "device": "gpu-7"}
    status["allocation"] = {"devices": {"results": [result]}}
    return kube.patch(f"{CLAIMS}/{name}/status", {"status": status})


def test_many_pods_of_one_claim_are_all_reserved_on_one_node_and_booked_once(kube):
    nodes = {add_node(kube, number, {}, claims=True) for number in (0, 3)}
    make_claim(kube, "shared", WHOLE_NODE)
    names = [f"sharer{n}" for n in range(20)]
    ways = ({}, fleet.WITH_VOLUME)
    at_once(kube.create, (claimant(n, "shared", **ways[at % 2]) for at, n in enumerate(names)))
    (taken,) = {node_of(kube, name) for name in names}
    users = kube.get(f"{CLAIMS}/shared")["status"]["reservedFor"]
    assert sorted(each["name"] for each in users) == sorted(names)
    assert sum(bool(kube.assignment(name)) for name in names) == 1
    make_claim(kube, "own", WHOLE_NODE)
    kube.create(claimant("other", "own"))
    assert {taken, node_of(kube, "other")} == nodes


def test_an_allocation_is_replaced_unless_a_pod_may_be_using_it(kube):
    node = add_node(kube, 0, {}, claims=True)
    for name in ("stale", "used"):
        make_claim(kube, name, request(memory="4Gi"))
    allocate(kube, "stale", "elsewhere").raise_for_status()
    allocate(kube, "used", "elsewhere", reservedFor=[{"resource": "pods", "name": "x", "uid": "x"}])
    kube.create(claimant("first", "stale"), claimant("second", "used"))
    assert node_of(kube, "first") == results(kube, "stale")[0]["pool"] == node
    why(kube, "second", "is still reserved for x")
    assert results(kube, "used")[0]["pool"] == "elsewhere"


def test_a_gang_of_claims_and_limits_is_bound_whole_and_keeps_to_one_quota(kube):
    add_node(kube, 0, {}, claims=True)
    quotas = "/api/v1/namespaces/default/resourcequotas"
    hard = {"limits.gpuslice.io/memory": "10Gi"}
    post(kube, quotas, {"metadata": {"name": "cards"}, "spec": {"hard": hard}})
    try:
        gang = {"annotations": {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}}
        for name in ("member", "late"):
            make_claim(kube, name, request(memory="4Gi"))
        kube.create(claimant("member", "member", **gang))
        why(kube, "member", "waits for its gang")
        assert results(kube, "member") == []
        kube.create(manifest("limited", 4096, **gang))
        assert node_of(kube, "member") == node_of(kube, "limited")
        kube.create(claimant("late", "late"))
        why(kube, "late", "ResourceQuota default/cards")
        refusal = allocate(kube, "late", "as-another-scheduler-would")
        assert "only gpuslice can keep to the GPU quota" in refusal.text
        # Nor may our own kube-scheduler, for a class that we do not know to be for cards.
        anything = {"metadata": {"name": "anything"}, "spec": {}}
        post(kube, f"{DRA}/deviceclasses", anything)
        post(kube, f"{DRA}/resourceslices", fleet.slice_of(0, "gpuslice.io"))
        make_claim(kube, "vague", request(of="anything"))
        kube.create(claimant("vague", "vague", schedulerName="gpuslice"))
        why(kube, "vague", "only gpuslice can keep to the GPU quota")
    finally:
        for path in (quotas, f"{DRA}/deviceclasses", f"{DRA}/resourceslices"):
            kube.http.delete(path)
