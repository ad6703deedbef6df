"""The webhook and the admission policy, through the real API server."""

import json

import pytest

from gpuslice.kube.pod_groups import CoschedulingGroup, VolcanoGroup
from testbed.host import wait_for
from tests.builders import asking, container, manifest
from tests.claims.builders import request
from tests.cluster.groups import LINKS, member, ours
from tests.end_to_end.api import ASSIGNMENT, PODS
from tests.end_to_end.claims import CLAIMS, TEMPLATES, claimant, make_claim, try_claim

L40S = {"gpuslice.io/models": "L40S"}


def shrunk(assignment):
    return json.dumps({**assignment, "grants": [{**assignment["grants"][0], "memory_mib": 1}]})


def restart_gpuslice(kube):
    for part in (kube.deployment.scheduler, *map(kube.deployment.agent, ("n1", "n2"))):
        part.stop()
    kube.deployment.ensure_running()


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        (manifest("p", container(memory="8000")), "write 8000Mi"),
        (manifest("p", container(), annotations={"gpuslice.io/memory": "8Gi"}), "resources.limits"),
    ],
)
def test_a_mistaken_request_is_refused_at_creation(kube, pod, words):
    reply = kube.try_create(pod)
    assert reply.status_code == 400
    assert words in reply.json()["message"]


def test_a_privileged_share_gets_a_warning(kube):
    """NVIDIA plugin 336."""
    privileged = container(memory=1000, fields={"securityContext": {"privileged": True}})
    reply = kube.http.post(PODS, params={"dryRun": "All"}, json=manifest("p", privileged))
    assert reply.status_code == 201
    assert "can see every card" in reply.headers["Warning"]


def test_with_the_webhook_down_only_gpu_pods_are_refused(kube):
    """HAMi 653."""
    kube.deployment.scheduler.stop()
    for gpu in (manifest("gpu", 1000), manifest("gpu", asking({"nvidia.com/gpu": 1}))):
        refused = kube.try_create(gpu)
        assert refused.is_error
        assert "pods.gpuslice.io" in refused.text
    plain = asking({"nvidia.com/gpu": 0}, command=["echo", '{"cards": []}'])
    kube.create(manifest("plain", plain, restartPolicy="Never"))
    links = [{"annotations": ours(2)}, LINKS[CoschedulingGroup], LINKS[VolcanoGroup]]
    for link in links:
        reply = kube.http.post(PODS, params={"dryRun": "All"}, json=member(**link))
        assert reply.raise_for_status().json()["spec"]["schedulerName"] == "default-scheduler"
    other = manifest("other", asking({"amd.com/gpu": 1}), annotations={"gpu_memory": "4000"})
    kube.http.post(PODS, params={"dryRun": "All"}, json=other).raise_for_status()
    assert kube.limits_seen("plain") == []


def test_tenants_cannot_write_an_assignment(kube):
    kube.create(manifest("holder", 40000, annotations=L40S))
    kube.report("holder")
    real = kube.assignment("holder")
    kube.create(manifest("forger", 30000, annotations={**L40S, ASSIGNMENT: json.dumps(real)}))
    kube.event("forger", "wants 30000 MiB")
    assert kube.assignment("forger") is None

    kube.deployment.scheduler.stop()
    attempts = [
        kube.annotate("holder", shrunk(real)),
        kube.annotate("holder", None),
        kube.annotate("holder", shrunk(real), "/status"),
        kube.annotate("forger", json.dumps(real)),
        kube.bind("forger", "n2", {ASSIGNMENT: json.dumps(real)}),
    ]
    assert [(r.status_code, "only gpuslice may" in r.text) for r in attempts] == [(403, True)] * 5

    restart_gpuslice(kube)
    kube.create(manifest("later", 20000, annotations=L40S))
    assert "5459 MiB" in kube.event("later", "wants 20000 MiB")
    assert kube.phases() == {"holder": "Running", "forger": "Pending", "later": "Pending"}


def test_an_edit_gains_nothing_even_without_the_admission_policy(kube):
    kube.create(manifest("holder", 40000, annotations=L40S))
    kube.report("holder")
    real = kube.assignment("holder")
    kube.cluster.kubectl("delete", "validatingadmissionpolicybinding", "gpuslice-assignments")
    try:
        kube.deployment.scheduler.stop()
        kube.deployment.agent("n2").stop()
        wait_for(lambda: kube.annotate("holder", shrunk(real)).is_success, "the policy to lapse")
        kube.deployment.ensure_running()
        wait_for(lambda: kube.assignment("holder") == real, "the agent to undo the edit")

        for name, asked, claimed in (("greedy", 1000, 5000), ("intruder", 30000, 30000)):
            kube.create(manifest(name, asked, schedulerName="other"))
            grants = [{**real["grants"][0], "memory_mib": claimed}]
            forged = {**real, "uid": kube.pod(name)["metadata"]["uid"], "grants": grants}
            assert kube.bind(name, "n2", {ASSIGNMENT: json.dumps(forged)}).is_success
        assert kube.limits_seen("greedy") == [1000]
        kube.event("intruder", "starts when there is room")
        restart_gpuslice(kube)
        assert kube.assignment("intruder")["waiting"] is True
        assert kube.phases()["intruder"] == "Pending"
    finally:
        kube.deployment.install()


def test_without_consumable_capacity_a_claim_for_a_share_is_refused_and_a_whole_card_served(kube):
    for path in (CLAIMS, TEMPLATES):
        reply = try_claim(kube, "share", request(memory="4Gi"), path=path)
        assert reply.is_error
        assert "DRAConsumableCapacity is off" in reply.text
    make_claim(kube, "whole")
    kube.create(claimant("whole", "whole"))
    assert kube.limits_seen("whole") == [14912]


def test_a_pod_gets_a_claim_only_if_all_its_nodes_serve_claims_and_nobody_else_can_use_it(kube):
    on_n1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
    kube.create(manifest("anywhere", 1000), manifest("on-n1", 2000, **on_n1))
    assert (kube.limits_seen("anywhere"), kube.limits_seen("on-n1")) == ([1000], [2000])
    assert "resourceClaims" not in kube.pod("anywhere")["spec"]
    (claim,) = kube.pod("on-n1")["spec"]["resourceClaims"]
    kube.create(claimant("borrower", claim["resourceClaimName"], schedulerName="other"))
    other = {"resource": "pods", "name": "borrower", "uid": kube.pod("borrower")["metadata"]["uid"]}
    path = f"{CLAIMS}/{claim['resourceClaimName']}/status"
    assert kube.patch(path, {"status": {"reservedFor": [other]}}).status_code == 403
    stamp = {"metadata": {"annotations": {"gpuslice.io/claimed": "{}"}}}
    assert kube.patch(f"{PODS}/borrower", stamp).status_code == 403


def test_what_only_looks_like_a_request_gets_a_warning(kube):
    pods = {
        "nvida.com/gpu": manifest("p", asking({"nvida.com/gpu": 1})),
        "amd.com/gpu": manifest("p", asking({"amd.com/gpu": 1})),
        "nvidia.com/priority": manifest("p", asking({"nvidia.com/priority": 1})),
        "GPU_Memory": manifest("p", container(), annotations={"GPU_Memory": "4000"}),
    }
    for key, pod in pods.items():
        reply = kube.http.post(PODS, params={"dryRun": "All"}, json=pod).raise_for_status()
        assert f" {key}" in reply.headers["Warning"]
        assert reply.json()["spec"]["schedulerName"] == "default-scheduler"
