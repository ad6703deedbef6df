"""Kills and lost disks. The audit fixture checks all the while what running containers got."""

import random
import signal
import time

import pytest

from testbed.host import kill, paused, wait_for, wipe
from tests.builders import container, deployment, manifest
from tests.end_to_end.api import CARD_TABLE, NODES

L40S = {"gpuslice.io/models": "L40S"}
ON_N2 = {"nodeSelector": {"kubernetes.io/hostname": "n2"}}


def wait_until_slots_go(kube):
    def gone():
        return kube.get("/api/v1/nodes/n2")["status"]["allocatable"]["gpuslice.io/gpu"] == "0"

    wait_for(gone, "the slots to go")


def strike(kube, victim):
    if victim == "scheduler":
        kube.deployment.scheduler.stop()
    for node in ("n1", "n2"):
        if victim == "agent":
            kube.deployment.agent(node).stop()
        elif victim == "kubelet":
            kill(kube.cluster.kubelet_pid(node))


@pytest.mark.long  # the short run of the fault suite kills each of them under load too
@pytest.mark.parametrize("victim", ["scheduler", "agent", "kubelet"])
def test_no_card_is_oversold_after_a_kill_in_mid_burst(kube, audit, victim):
    chance = random.Random(victim)
    sizes = {f"p{n}": chance.choice([3000, 5000, 7000]) + n for n in range(44)}
    names = list(sizes)
    kube.create(*(manifest(name, sizes[name]) for name in names[:4]))
    for name in names[:4]:
        kube.report(name)

    def bindings():
        return sum(text.count("bound pod") for text in kube.deployment.logs().values())

    # Held back and then let go, so that the kill falls among the bindings.
    kube.cluster.kubectl("cordon", "n1", "n2")
    kube.create(*(manifest(name, sizes[name]) for name in names[4:24]))
    before = bindings()
    for node in ("n1", "n2"):
        kube.patch(f"{NODES}/{node}", {"spec": {"unschedulable": False}}).raise_for_status()
    while bindings() < before + 2:
        time.sleep(0.002)
    strike(kube, victim)
    kube.deployment.ensure_running()
    # Enough to fill every card again, even if the kill has failed all the pods in flight.
    kube.create(*(manifest(name, sizes[name]) for name in names[24:]))

    def full():
        pods = kube.pods()
        reports = {report["pod"]: report for report in audit.running().values()}
        given = audit.given(reports.values())
        most_free = max(bookable - given[uuid] for uuid, (_, bookable) in CARD_TABLE.items())
        rest = [
            n for n, pod in pods.items() if n not in reports and pod["status"]["phase"] != "Failed"
        ]
        return rest and all(sizes[name] > most_free for name in rest) and reports

    reports = wait_for(full, "every pod that fits to run", 180)
    assert set(names[:4]) <= set(reports)
    assert len(reports) >= 12
    for name, report in reports.items():
        assert [card["total_mib"] for card in report["cards"]] == [sizes[name]]
    if victim == "scheduler":
        assert "Failed" not in kube.phases().values()


def test_a_pod_still_counts_after_the_agents_disk_is_wiped(kube, audit):
    """gpu-manager 140. The newcomer skips the scheduler, so only the agent stands in its way."""
    kube.create(manifest("holder", 40000, annotations=L40S))
    (pid,) = wait_for(audit.running, "the holder to start")
    wait_for(lambda: kube.phases()["holder"] == "Running", "its status")
    kube.deployment.agent("n2").stop()
    wipe(kube.cluster.folder / "n2/lib/gpuslice")
    kube.deployment.ensure_running()

    kube.send("n2", "newcomer", 30000)
    assert "5459 MiB" in kube.event("newcomer", "starts when there is room")
    assert all("unmanaged_mib" not in card for card in kube.inventory("n2")["cards"])

    kill(pid)
    (report,) = wait_for(lambda: [r for p, r in audit.running().items() if p != pid], "a restart")
    assert (report["pod"], report["cards"][0]["total_mib"]) == ("holder", 40000)


def test_a_terminating_pod_holds_its_card_through_a_scheduler_restart(kube, audit):
    """HAMi 2812."""
    stubborn = container(memory=40000, command=["probe", "--stubborn"])
    kube.create(manifest("old", stubborn, annotations=L40S, terminationGracePeriodSeconds=600))
    (pid,) = wait_for(audit.running, "the old pod to start")
    kube.delete("old")
    kube.deployment.scheduler.stop()
    kube.deployment.ensure_running()
    kube.create(manifest("new", 30000, annotations=L40S))
    assert "5459 MiB" in kube.event("new", "wants 30000 MiB")
    kill(pid)
    assert kube.limits_seen("new") == [30000]


def test_pods_wait_for_a_stopped_agent_and_start_when_it_is_back(kube):
    kube.deployment.agent("n2").stop(signal.SIGTERM)
    kube.create(manifest("early", 1000, **ON_N2))
    wait_until_slots_go(kube)
    kube.create(manifest("late", 2000, **ON_N2))
    kube.event("late", "agent is not answering")
    assert kube.phases() == {"early": "Pending", "late": "Pending"}
    kube.deployment.ensure_running()
    assert (kube.limits_seen("early"), kube.limits_seen("late")) == ([1000], [2000])


def test_an_agents_crash_does_not_pile_up_failed_pods(kube):
    kube.deployment.agent("n2").stop()
    kube.create(deployment("pinned", 3, manifest("", 1000, nodeName="n2")))

    def waiting():
        pods = kube.pods()
        return len([p for p in pods.values() if "nodeName" not in p["spec"]]) == 3 and pods

    wait_until_slots_go(kube)
    assert len(wait_for(waiting, "the replicas to wait")) <= 6
    kube.deployment.ensure_running()
    wait_for(lambda: list(kube.phases().values()).count("Running") == 3, "the replicas to run")


def test_a_deleted_pod_that_kubelet_admits_late_does_not_get_its_namesakes_cards(kube, audit):
    old = container(memory=1000, fields={"env": [{"name": "GPU_AGE", "value": "old"}]})
    # kubelet waits 2 s for an answer about each of these, in which the old pod could start.
    delays = ["gone1", "gone2"]
    with paused(kube.cluster.kubelet_pid("n2")):
        kube.send("n2", "twin", old)
        for name in ("bystander", *delays):
            kube.send("n2", name, 2000)
        for name in ("twin", *delays):
            kube.delete(name, force=True)
        kube.send("n2", "twin", container(memory=3000), container("other", 4000))
    seen = set()

    def all_have_started():
        for report in audit.running().values():
            seen.add((report["variables"].get("GPU_AGE"), report["cards"][0]["total_mib"]))
        return (None, 3000) in seen and (None, 4000) in seen

    wait_for(all_have_started, "the new pod")
    assert ("old", 3000) not in seen
    assert kube.limits_seen("bystander") == [2000]


def test_a_pod_starts_though_kubelet_froze_for_long_while_it_asked_the_agent(kube):
    agent = kube.deployment.agent("n2").pid()
    with paused(agent):
        kube.send("n2", "patient", 1000)
        time.sleep(1)
        with paused(kube.cluster.kubelet_pid("n2")):
            kill(agent, signal.SIGCONT)
            time.sleep(7)
    wait_for(lambda: kube.phases()["patient"] != "Pending", "kubelet's verdict")
    assert kube.phases() == {"patient": "Running"}
