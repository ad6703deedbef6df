"""Resizing on the real cluster. n1 hands cards over by claim, and n2 by the device plugin."""

import json
import subprocess
import time

import pytest

from gpuslice.hardware.saved.smi import made_up_uuid
from testbed.host import wait_for
from tests.builders import container, manifest
from tests.conftest import GPUSLICE
from tests.end_to_end.api import CARD_TABLE, PODS

WISH, ORDER = "gpuslice.io/resize-memory", "scheduler.gpuslice.io/resize"
GROWTH = "gpuslice.io/allow-growth"
ELASTIC = ["probe", "--elastic"]
TARGET_SECONDS = 2


@pytest.fixture
def kube(kube):
    yield kube
    kube.label_namespace({GROWTH: None})


def command(kube, *words):
    config = f"KUBECONFIG={kube.cluster.folder}/admin.kubeconfig"
    whole = kube.cluster.in_network("env", config, *GPUSLICE, *words)
    return subprocess.run(whole, capture_output=True, text=True, check=False)


def annotate(kube, name, annotations):
    return kube.patch(f"{PODS}/{name}", {"metadata": {"annotations": annotations}})


def held(audit, name):
    """The pid of the pod's probe and the size that it has filled, as it sees that from inside."""
    found = [(pid, each) for pid, each in audit.running().items() if each["pod"] == name]
    return found and (found[0][0], found[0][1]["cards"][0]["total_mib"])


def start(kube, audit, node, **annotations):
    on_card = {"gpuslice.io/cards": made_up_uuid(node, 0)}
    main = container(memory=2048, command=ELASTIC)
    on_node = {"kubernetes.io/hostname": node}
    kube.create(manifest("elastic", main, annotations=on_card | annotations, nodeSelector=on_node))
    pid, size = wait_for(lambda: held(audit, "elastic"), "the probe")
    wait_for(lambda: kube.phases()["elastic"] == "Running", "its status")
    assert size == 2048
    return pid, on_card


@pytest.mark.parametrize("node", ["n1", pytest.param("n2", marks=pytest.mark.long)])
def test_a_container_grows_and_shrinks_and_a_waiting_pod_gets_the_room(kube, audit, node):
    pid, on_card = start(kube, audit, node, **{WISH: "9Gi"})
    assert WISH not in kube.pod("elastic")["metadata"]["annotations"]
    assert ("resourceClaims" in kube.pod("elastic")["spec"]) == (node == "n1")
    assert annotate(kube, "elastic", {ORDER: "{}"}).status_code == 403
    annotate(kube, "elastic", {WISH: "6Gi"}).raise_for_status()
    assert f"the label {GROWTH}=true" in kube.event("elastic", "cannot be resized")

    kube.label_namespace({GROWTH: "true"})
    wait_for(lambda: held(audit, "elastic") == (pid, 6144), "the probe to fill 6Gi")
    rest = CARD_TABLE[made_up_uuid(node, 0)][1] - 2048
    kube.create(manifest("waiter", rest, annotations=on_card))
    kube.event("waiter", "refused by gpuslice")

    done = command(kube, "resize", "elastic", "-n", "default", "--memory", "2Gi", "--wait=40")
    assert (done.returncode, done.stdout) == (0, "Pod default/elastic has 2048 MiB.\n")
    assert kube.limits_seen("waiter") == [rest]
    wait_for(lambda: held(audit, "elastic") == (pid, 2048), "the probe to fill 2Gi")
    annotate(kube, "elastic", {WISH: "3Gi"}).raise_for_status()
    assert "has 0 MiB free, and it wants 1024 more" in kube.event("elastic", "waits for 3072")
    events = kube.get("/api/v1/events", fieldSelector="involvedObject.name=elastic")["items"]
    assert not [each for each in events if each["reason"].startswith("Gpu")]


@pytest.mark.long
@pytest.mark.parametrize("node", ["n1", "n2"])
def test_growth_is_quick_and_outlasts_every_restart(kube, audit, node):
    kube.label_namespace({GROWTH: "true"})
    pid, _ = start(kube, audit, node)
    took = []
    for _ in range(5):
        done = command(kube, "resize", "elastic", "--reset", "--wait=40")
        assert done.stdout == "Pod default/elastic has 2048 MiB.\n"
        began = time.monotonic()
        annotate(kube, "elastic", {WISH: "6Gi"}).raise_for_status()
        wait_for(lambda: held(audit, "elastic") == (pid, 6144), "the probe to fill 6Gi")
        took.append(round(time.monotonic() - began, 2))
    print(f"On {node}, 6Gi were allocated after {took} s.")
    assert max(took) < TARGET_SECONDS

    for part in (kube.deployment.scheduler, kube.deployment.agent(node)):
        part.stop()
    kube.deployment.ensure_running()
    kube.cluster.kubectl("exec", "elastic", "--", "python", "-c", "import os; os.kill(1, 15)")
    again = wait_for(lambda: (now := held(audit, "elastic")) and now[0] != pid and now, "a restart")
    assert again[1] == 6144
    (card,) = json.loads(command(kube, "explain", "elastic", "-o", "json").stdout)["pods"][0][
        "cards"
    ]
    assert (card["booked_mib"], card["tenants"][0]["limit_mib"]) == (6144, 6144)
    assert command(
        kube, "resize", "elastic", "--memory=1Gi", "--compute=30", "--wait=40"
    ).stdout == ("Pod default/elastic has 1024 MiB and 30% compute.\n")


@pytest.mark.long
def test_a_pod_cannot_shed_kueues_marks_to_grow(kube, audit):
    kube.label_namespace({GROWTH: "true"})
    start(kube, audit, "n1", **{"kueue.x-k8s.io/workload": "w"})
    assert "Kueue has admitted it" in command(kube, "resize", "elastic", "--memory=3Gi").stderr
    assert annotate(kube, "elastic", {"kueue.x-k8s.io/workload": None}).status_code == 403
