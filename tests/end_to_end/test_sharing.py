"""Pods on the real kube-scheduler and kubelets, with simulated cards."""

import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import yaml

from gpuslice.scheduler.reservations import FORCED_DELETE_SECONDS
from testbed.host import CHECKOUT, kill, run, wait_for
from tests.builders import container, deployment, manifest
from tests.conftest import GPUSLICE
from tests.end_to_end.api import CARD_TABLE

T4 = 14912
ON_N1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
ONCE = ["probe", "--once"]


def create_at_once(kube, manifests):
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(kube.create, manifests))


def settled(kube):
    """Every pod runs or has been turned down. Returns the names of both kinds."""
    running, waiting = [], []
    for name, pod in kube.pods().items():
        assert pod["status"]["phase"] != "Failed", pod["status"]
        if pod["status"]["phase"] == "Running":
            running.append(name)
        elif not pod["spec"].get("nodeName") and pod["status"].get("conditions"):
            waiting.append(name)
        else:
            return None
    return running, waiting


def test_forty_pods_at_once_each_get_their_own_card_and_limit(kube, audit):
    """Also HAMi 404, gpushare plugin 61 and HAMi 1368. No two sizes are the same."""
    chance = random.Random(2)
    sizes = {f"p{n}": chance.choice([1000, 2000, 3000, 4000, 6000]) + n for n in range(40)}
    create_at_once(kube, [manifest(name, size) for name, size in sizes.items()])
    running, waiting = wait_for(lambda: settled(kube), "the burst to settle", 180)

    assert len(running) >= 25
    assert len(waiting) >= 3
    reports = {name: kube.report(name) for name in running}
    for name, report in reports.items():
        (card,) = report["cards"]
        (grant,) = kube.assignment(name)["grants"]
        assert (card["uuid"], card["total_mib"]) == (grant["uuid"], sizes[name])
        assert CARD_TABLE[card["uuid"]][0] == kube.pod(name)["spec"]["nodeName"]
        assert sizes[name] - 2 < card["used_mib"] <= sizes[name]
    given = audit.given(reports.values())
    assert set(given) == set(CARD_TABLE)
    most_free = max(bookable - given[uuid] for uuid, (_, bookable) in CARD_TABLE.items())
    for name in waiting:
        assert sizes[name] > most_free
        assert "The most any card has free is" in kube.event(name, f"wants {sizes[name]} MiB")
    wait_for(lambda: audit.most_seen == len(running), "the audit to see every container")

    leaver = max(running, key=sizes.get)
    assert sizes[leaver] > min(sizes[name] for name in waiting) - most_free
    kube.delete(leaver)
    started = wait_for(
        lambda: [
            name for name, phase in kube.phases().items() if name in waiting and phase == "Running"
        ],
        "a waiting pod to start",
        15,  # short of kube-scheduler's own retry; the benchmark has the real figure
    )
    assert kube.limits_seen(started[0]) == [sizes[started[0]]]


def test_equal_pods_start_though_one_is_deleted_midway(kube):
    """HAMi 1130."""
    create_at_once(kube, [manifest(f"p{n}", 1400, **ON_N1) for n in range(20)])
    wait_for(lambda: kube.pod("p9")["spec"].get("nodeName"), "p9 to be bound")
    kube.delete("p9", force=True)
    for name in set(kube.pods()) - {"p9"}:
        assert kube.report(name)["cards"][0]["uuid"] == kube.assignment(name)["grants"][0]["uuid"]
    assert len(kube.pods()) == 19


def test_pods_of_every_shape(kube):
    plain = {"name": "plain", "image": container()["image"], "command": ["sleep", "600"]}
    create_at_once(
        kube,
        [
            manifest("two", container("a", 1000), container("b", 2000)),
            manifest("sidecar", 1100, init=[container("side", 2100, sidecar=True)]),
            manifest("init", 1200, init=[container("first", 8000, command=ONCE)]),
            manifest(
                "only-init",
                plain,
                init=[container(name, mib, command=ONCE) for name, mib in (("x", 700), ("y", 900))],
                terminationGracePeriodSeconds=1,
            ),
            manifest("pair", container(memory=1300, gpu=2)),
            manifest(
                "percent", container(memory_percent=10), annotations={"gpuslice.io/models": "l40s"}
            ),
            manifest("named", 1500, nodeName="n2"),
            manifest(
                "unprivileged",
                container(
                    memory=1600,
                    command=["probe", "--once"],
                    fields={"securityContext": {"runAsUser": 4242, "readOnlyRootFilesystem": True}},
                ),
                restartPolicy="Never",
            ),
        ],
    )
    expected = {
        ("two", "a"): [1000],
        ("two", "b"): [2000],
        ("sidecar", "side"): [2100],
        ("sidecar", "main"): [1100],
        ("init", "first"): [8000],
        ("init", "main"): [1200],
        ("only-init", "x"): [700],
        ("only-init", "y"): [900],
        ("pair", "main"): [1300, 1300],
        ("percent", "main"): [4545],
        ("named", "main"): [1500],
        ("unprivileged", "main"): [1600],
    }
    assert {key: kube.limits_seen(*key) for key in expected} == expected
    assert kube.pod("named")["spec"]["nodeName"] == "n2"


def test_the_limit_holds_in_an_empty_environment_and_for_nvml(kube):
    kube.create(manifest("p", 2048))
    kube.report("p")
    script = (
        "import pynvml as n; n.nvmlInit(); m = n.nvmlDeviceGetMemoryInfo("
        "n.nvmlDeviceGetHandleByIndex(0)); "
        "print(n.nvmlDeviceGetCount(), m.total >> 20, m.used >> 20)"
    )
    command = ["env", "-i", "GPUSLICE_LIMITS=/dev/null", "/usr/local/bin/python3", "-c", script]
    assert kube.cluster.kubectl("exec", "p", "--", *command) == "1 2048 2048\n"


def test_a_pinned_deployment_waits_on_a_full_node_without_failed_pods(kube):
    """HAMi 960, with more replicas than the node has slots."""
    kube.create(manifest("full", container(gpu=2), nodeName="n1"))
    assert kube.limits_seen("full") == [T4, T4]
    kube.create(deployment("pinned", 70, manifest("", 7000, nodeName="n1")))
    wait_for(lambda: len(kube.pods()) >= 71 and settled(kube), "the replicas to be turned down")
    replica = next(name for name in kube.pods() if name != "full")
    assert "taken whole" in kube.event(replica, "wants 7000 MiB")

    kube.delete("full")
    wait_for(lambda: "full" not in kube.pods(), "the holder to go")
    wait_for(lambda: list(kube.phases().values()).count("Running") == 4, "four replicas to start")
    running, waiting = wait_for(lambda: settled(kube), "the rest to wait")
    assert (len(running), len(waiting)) == (4, 66)
    assert {kube.pod(name)["spec"]["nodeName"] for name in running} == {"n1"}


def test_the_agent_places_holds_or_refuses_another_schedulers_pods(kube):
    sizes = {"first": 10000, "second": 10000, "held": 9000, "huge": 20000}
    for name, size in sizes.items():
        kube.send("n1", name, size, restartPolicy="Never")
    cards = {kube.report(name)["cards"][0]["uuid"] for name in ("first", "second")}
    assert cards == {kube.assignment(name)["grants"][0]["uuid"] for name in ("first", "second")}
    assert len(cards) == 2

    assert "4912 MiB" in kube.event("held", "starts when there is room")
    assert kube.assignment("held")["waiting"] is True
    assert "14912 MiB" in kube.event("huge", "cannot run on n1")
    assert (kube.phases()["held"], kube.phases()["huge"]) == ("Pending", "Failed")

    kube.delete("first")
    kube.delete("second")
    assert kube.limits_seen("held") == [9000]
    assert "waiting" not in kube.assignment("held")


def test_a_force_deleted_pod_keeps_its_room_while_its_processes_live(kube, audit):
    one_card = {"gpuslice.io/models": "L40S"}
    kube.create(manifest("old", 40000, annotations=one_card))
    (pid,) = wait_for(audit.running, "the old pod to start")
    kube.create(manifest("new", 30000, annotations=one_card))
    kube.event("new", "wants 30000 MiB")

    # A kubelet that cannot act is the usual reason for a forced delete.
    kubelet = kube.cluster.kubelet_pid("n2")
    kill(kubelet, signal.SIGSTOP)
    try:
        kube.delete("old", force=True)
        wait_for(lambda: "lingering" in kube.inventory("n2"), "the agent to publish the grant")
        time.sleep(FORCED_DELETE_SECONDS + 1)
        kube.deployment.scheduler.stop()
        # A paused kubelet restarts no container, and ends none whose probe fails.
        for stranded in (each for each in kube.deployment.kube_schedulers() if each.node == "n2"):
            kill(stranded.pid)
        kube.deployment.ensure_running(replicas=1)
        kube.create(manifest("after-restart", 41000, annotations=one_card))
        assert "5459 MiB" in kube.event("after-restart", "wants 41000 MiB")
        kube.delete("after-restart")
        assert "nodeName" not in kube.pod("new")["spec"]
        assert list(audit.running()) == [pid]
    finally:
        kill(kubelet, signal.SIGCONT)
    assert kube.limits_seen("new") == [30000]


def test_a_pod_recreated_under_its_name_gets_its_own_limit(kube):
    for size in (1000, 2000, 3000):
        kube.create(manifest("same", size, terminationGracePeriodSeconds=1, **ON_N1))
        assert kube.limits_seen("same") == [size]
        kube.delete("same", force=True)


def test_preferred_affinity_beats_packing(kube):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]}
    preferred = [{"weight": 1, "preference": term}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    kube.create(manifest("packed", 1000), manifest("prefers", 1000, affinity=affinity))
    assert CARD_TABLE[kube.report("packed")["cards"][0]["uuid"]][0] == "n1"
    assert CARD_TABLE[kube.report("prefers")["cards"][0]["uuid"]][0] == "n2"


def test_the_examples_run_and_plan_agrees_with_the_live_cluster(kube, tmp_path):
    example = CHECKOUT / "examples/pods.yaml"
    kube.create(*yaml.safe_load_all(example.read_text()))
    wait_for(lambda: list(kube.phases().values()) == ["Running"] * 4, "the examples to run")
    assert kube.limits_seen("train", "train") == [45459]

    dump = tmp_path / "dump.yaml"
    dump.write_text(kube.cluster.kubectl("get", "nodes,pods", "-A", "-o", "yaml"))
    plan = [*GPUSLICE, "plan", "-o", "json"]
    kubeconfig = f"KUBECONFIG={kube.cluster.folder}/admin.kubeconfig"
    live = run(*kube.cluster.in_network("env", "-i", kubeconfig, *plan))
    assert live == run(*plan, "--cluster", dump)
    cards = json.loads(live)["cards"]
    assert sum(card["booked_mib"] for card in cards) == 3 * 6144 + 45459
    assert [card["bookable_mib"] for card in cards] == [T4, T4, 22565, 45459]
    assert [card["numa"] for card in cards] == [0, 1, None, None]
