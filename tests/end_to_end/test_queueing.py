"""Priority, preemption, gangs and spreading with real kubelets. Node n1 has two cards."""

import json
from collections import Counter
from contextlib import suppress

import pytest

from benchmarks.support import fleet
from testbed.host import kill, start_of, wait_for
from tests.builders import asking, container, deployment, manifest
from tests.end_to_end.api import ASSIGNMENT, NODES, PODS

ON_N1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
QUICK = {"terminationGracePeriodSeconds": 1, "automountServiceAccountToken": False}
# These take a card and leave it alone, which spares the probe's start.
IDLE = ["sh", "-c", "trap exit TERM; sleep 1000 & wait"]


@pytest.fixture(params=["ordinary", "volume"])
def way(request, kube):
    """What a pod's spec needs in order to go that way."""
    for name, value in (("top", 1_000_000), ("batch", 10)):
        made = {"metadata": {"name": name}, "value": value}
        kube.http.post("/apis/scheduling.k8s.io/v1/priorityclasses", json=made)
    for path, made in fleet.volume(bound=False).items():
        assert kube.http.post(path, json=made).status_code in (201, 409)
        wait_for(lambda path=path: kube.get(f"{path}/data")["status"]["phase"] != "Pending", path)
    return fleet.WITH_VOLUME if request.param == "volume" else {}


def idle(name, rank, way, memory=None, cpu=None, **spec):
    limits = {"gpuslice.io/memory": memory} if memory else {"gpuslice.io/gpu": 1}
    main = asking(limits | ({"cpu": cpu} if cpu else {}), command=IDLE)
    return manifest(name, main, priorityClassName=rank, **QUICK, **way, **{**ON_N1, **spec})


def running(kube):
    pods = kube.pods().items()
    staying = {name: pod for name, pod in pods if "deletionTimestamp" not in pod["metadata"]}
    return {name for name, pod in staying.items() if pod["status"]["phase"] == "Running"}


def until_running(kube, *names):
    wait_for(lambda: running(kube) >= set(names), f"{names} to run")


def is_sleep(pid):
    with suppress(OSError):
        return start_of(pid, "cmdline") == b"sleep\x00777\x00"


def preempted(kube):
    events = kube.get("/api/v1/namespaces/default/events", fieldSelector="reason=Preempted")
    return {each["involvedObject"]["uid"]: each["message"] for each in events["items"]}


def test_a_restarted_service_gets_its_card_back_from_a_batch_job(kube, way):
    service = deployment("service", 1, idle("", "top", way))
    service["spec"]["strategy"] = {"type": "Recreate"}
    kube.create(service)
    (before,) = wait_for(lambda: running(kube), "the service")
    template = {"spec": {**idle("", "batch", way)["spec"], "restartPolicy": "Never"}}
    template["spec"]["dnsPolicy"] = "Default"
    # A preemption would fail this Job, did the policy not see the condition that we set.
    ignored = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    spec = {"parallelism": 3, "backoffLimit": 0, "podFailurePolicy": {"rules": [ignored]}}
    job = {"metadata": {"name": "batch"}, "spec": {**spec, "template": template}}
    kube.http.post(JOBS, json=job).raise_for_status()
    try:
        wait_for(lambda: len(running(kube)) == 2 and len(kube.pods()) == 4, "the Job")
        again = {"spec": {"template": {"metadata": {"annotations": {"restarted": "now"}}}}}
        kube.patch(f"{DEPLOYMENTS}/service", again).raise_for_status()

        def is_back():
            names = running(kube)
            return before not in names and Counter(n.split("-")[0] for n in names)["service"] == 1

        wait_for(is_back, "the service to be back")
        wait_for(lambda: kube.get(f"{JOBS}/batch")["status"].get("active") == 3, "a whole Job")
        assert not kube.get(f"{JOBS}/batch")["status"].get("failed")
    finally:
        kube.http.delete(f"{JOBS}/batch", params={"propagationPolicy": "Background"})


def test_two_jobs_that_each_need_three_of_four_cards_run_one_after_the_other(kube, way):
    spec = {**manifest("", asking({"gpuslice.io/gpu": 1}, command=["sleep", "2"]))["spec"], **way}
    spec |= {**QUICK, "restartPolicy": "Never", "dnsPolicy": "Default"}
    counts = {"completionMode": "Indexed", "completions": 3, "parallelism": 3}
    for name in "ab":
        gang = {"gpuslice.io/gang": name, "gpuslice.io/gang-size": "3"}
        template = {"metadata": {"annotations": gang}, "spec": spec}
        job = {"metadata": {"name": name}, "spec": {**counts, "template": template}}
        kube.http.post(JOBS, json=job).raise_for_status()

    def have_finished():
        pods = kube.pods()
        holders = Counter(
            name[0]
            for name, pod in pods.items()
            if "nodeName" in pod["spec"] and pod["status"]["phase"] != "Succeeded"
        )
        bound = Counter(name[0] for name, pod in pods.items() if "nodeName" in pod["spec"])
        # A Job that has begun has room for all its ranks, beside what the other still holds.
        assert sum(holders[job] + 3 - bound[job] for job in bound) <= 4, (holders, bound)
        return Counter(pod["status"]["phase"] for pod in pods.values()) == {"Succeeded": 6}

    try:
        wait_for(have_finished, "both Jobs")
    finally:
        kube.http.delete(JOBS, params={"propagationPolicy": "Background"})


def test_a_pod_preempts_for_cpu_but_only_if_it_then_gets_its_card(kube, way):
    # All that gpuslice's own pods leave, less a little.
    cpu = f"{int(kube.get(f'{NODES}/n1')['status']['allocatable']['cpu']) * 1000 - 500}m"
    kube.create(manifest("hog", asking({"cpu": cpu}, command=IDLE), **QUICK, **ON_N1))
    until_running(kube, "hog")
    hog = kube.pod("hog")["metadata"]["uid"]
    kube.create(idle("hopeless", "top", way, "30Gi", cpu))
    kube.event("hopeless", "refused by gpuslice")
    assert running(kube) == {"hog"}
    kube.create(idle("urgent", "top", way, cpu=cpu))
    until_running(kube, "urgent")
    said = wait_for(lambda: preempted(kube).get(hog), "the event")
    assert said.startswith("Preempted by pod default/urgent (priority 1000000) on node n1, card")


def test_a_released_card_goes_to_the_high_priority_pod_and_it_preempts_a_stream_of_shares(
    kube, way
):
    kube.create(*(idle(name, "top", way) for name in ("stays", "holder")))
    until_running(kube, "stays", "holder")
    kube.create(*(idle(f"low{n}", "batch", way, "4Gi") for n in range(5)))
    kube.event("low4", "number 5 of 5 in the queue")
    kube.create(idle("high", "top", way))
    kube.event("high", "number 1 of 6 in the queue")
    kube.delete("holder")
    until_running(kube, "high")
    assert [
        name for name, pod in kube.pods().items() if "low" in name and "nodeName" in pod["spec"]
    ] == []

    kube.delete("high")
    until_running(kube, "low0", "low1", "low2")
    uids = {kube.pod(f"low{n}")["metadata"]["uid"] for n in range(3)}
    kube.create(idle("whole", "top", way))
    until_running(kube, "whole")
    wait_for(lambda: preempted(kube).keys() >= uids, "the victims' events")
    assert {n for n, pod in kube.pods().items() if "nodeName" not in pod["spec"]} == {
        "low3",
        "low4",
    }


def test_replicas_spread_and_keep_off_a_node_that_asks_for_that(kube, way):
    def places(name, **annotations):
        made = deployment(name, 3, idle("", "batch", way, "2Gi", nodeSelector={}))
        made["spec"]["template"]["metadata"]["annotations"] = annotations
        kube.create(made)

        def look():
            pods = [pod for key, pod in kube.pods().items() if key.startswith(name)]
            return sum("nodeName" in pod["spec"] for pod in pods) == 3 and pods

        pods = wait_for(look, "three replicas")
        grants = [json.loads(pod["metadata"]["annotations"][ASSIGNMENT])["grants"] for pod in pods]
        return Counter(
            (p["spec"]["nodeName"], g["index"]) for p, (g,) in zip(pods, grants, strict=True)
        )

    assert list(places("spread", **{"gpuslice.io/policy": "spread"}).values()) == [1, 1, 1]
    cards = places("plain")
    assert (sorted(cards.values()), {node for node, _ in cards}) == ([1, 2], {"n1", "n2"})
    kube.cluster.kubectl("taint", "node", "n1", "spare:PreferNoSchedule")
    try:
        cards = places("polite")
    finally:
        kube.cluster.kubectl("taint", "node", "n1", "spare-")
    assert (sorted(cards.values()), {node for node, _ in cards}) == ([1, 2], {"n2"})


def test_a_bare_pod_can_be_applied_twice_whatever_the_webhook_has_changed(kube, way):
    visible = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A"}]}
    main = container(memory="99Gi", fields=visible)
    tolerant = {"tolerations": [{"key": "own", "operator": "Exists"}], **way}
    pods = [
        manifest("tolerant", main, container("plain", fields=visible), **tolerant),
        manifest("named", main, schedulerName="gpuslice", **tolerant),
        manifest("pinned", main, nodeName="n1", **tolerant),
        manifest(
            "bound", container(memory="1Gi", command=IDLE), nodeName="n1", **QUICK, **tolerant
        ),
    ]
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    kube.cluster.kubectl("apply", "-f", "-", stdin=items)
    wait_for(lambda: "nodeName" in kube.pod("bound")["spec"], "one pod to be bound")
    before = kube.pods()
    kube.cluster.kubectl("apply", "-f", "-", stdin=items)
    for name, pod in kube.pods().items():
        assert sorted(map(str, pod["spec"].pop("tolerations"))) == sorted(
            map(str, before[name]["spec"].pop("tolerations"))
        )
        assert pod["spec"] == before[name]["spec"]


def test_a_preemptor_keeps_its_room_through_a_failover_and_tenants_cannot_claim_any(kube, way):
    slow = {**idle("slow", "batch", way), "metadata": {"name": "slow"}}
    slow["spec"]["containers"][0]["command"] = ["sh", "-c", "sleep 777 & wait"]
    slow["spec"]["terminationGracePeriodSeconds"] = 600
    kube.create(idle("stays", "batch", way))
    until_running(kube, "stays")
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"keep": "yes"}}}
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    kube.http.post(budgets, json={"metadata": {"name": "keep"}, "spec": budget})
    kube.patch(f"{PODS}/stays", {"metadata": {"labels": {"keep": "yes"}}}).raise_for_status()
    kube.create(slow)
    until_running(kube, "slow")
    kube.create(idle("early", "batch", way), idle("urgent", "top", way))
    assert "evicts default/slow" in kube.event("urgent", "has room kept on n1")
    wait_for(lambda: "deletionTimestamp" in kube.pod("slow")["metadata"], "the eviction")
    kept = "scheduler.gpuslice.io/kept-room"
    note = kube.pod("urgent")["metadata"]["annotations"][kept]
    assert (
        kube.patch(f"{PODS}/early", {"metadata": {"annotations": {kept: note}}}).status_code == 403
    )

    kube.deployment.scheduler.stop()
    kube.deployment.ensure_running()
    awaited = 'awaited="default/slow",namespace="default",node="n1",pod="urgent"'
    wait_for(lambda: awaited in kube.deployment.metrics("scheduler"), "the room to be kept again")
    # kubelet does not shorten a grace period that has begun.
    (sleep,) = (pid for pid in kube.cluster.pids() if is_sleep(pid))
    kill(sleep)
    until_running(kube, "urgent")
    assert running(kube) == {"stays", "urgent"}
