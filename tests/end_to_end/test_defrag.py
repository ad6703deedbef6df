"""Moving a real Deployment's replicas. Node n1 has two cards."""

import json
import subprocess

import pytest

from benchmarks.support import fleet
from testbed.host import wait_for
from tests.builders import asking, deployment, manifest
from tests.conftest import GPUSLICE
from tests.end_to_end.api import PODS
from tests.end_to_end.test_queueing import IDLE, ON_N1, QUICK, running, until_running

RECORD = "/api/v1/namespaces/gpuslice/configmaps/gpuslice-defrag"


def command(kube, *flags):
    config = f"KUBECONFIG={kube.cluster.folder}/admin.kubeconfig"
    return kube.cluster.in_network("env", config, *GPUSLICE, "defrag", "-o", "json", *flags)


def defrag(kube, *flags):
    done = subprocess.run(command(kube, *flags), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def card_of(kube, name):
    return kube.assignment(name)["grants"][0]["index"]


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def scattered(kube, probe=None, **spec):
    """Returns the replica that is alone on card 1 of n1, whose card 0 has a bare pod and room."""

    cards = [each["uuid"] for each in kube.inventory("n1")["cards"]]
    small = asking({"gpuslice.io/memory": "2Gi"}, command=IDLE)
    pinned = {"gpuslice.io/cards": cards[0]}
    kube.create(manifest("anchor", small, annotations=pinned, **QUICK, **ON_N1))
    until_running(kube, "anchor")
    # While this is there, the replicas find room on card 1 and on n2 alone.
    filler = asking({"gpuslice.io/memory": "12Gi"}, command=IDLE)
    kube.create(manifest("filler", filler, annotations=pinned, **QUICK, **ON_N1))
    until_running(kube, "filler")
    others = kube.inventory("n2")["cards"][0]["uuid"]
    made = deployment("web", 2, manifest("", small | (probe or {}), **QUICK, **spec))
    made["spec"]["template"]["metadata"]["annotations"] = {
        "gpuslice.io/cards": ",".join([*cards, others])
    }
    kube.create(made)
    wait_for(lambda: sum(map(is_ready, kube.pods().values())) == 4, "both replicas")
    kube.delete("filler")
    wait_for(lambda: "filler" not in kube.pods(), "the filler to go")
    wait_for(lambda: "lingering" not in kube.inventory("n1"), "its processes to end")
    pods = kube.pods().items()
    return next(name for name, pod in pods if "web" in name and pod["spec"]["nodeName"] == "n1")


def test_apply_moves_a_replica_and_so_frees_its_card(kube):
    old = scattered(kube)
    shown = defrag(kube)
    (move,) = shown["moves"]
    assert (move["pod"], move["from"]["card"], move["to"]["card"]) == (f"default/{old}", 1, 0)
    bare, kept_apart = shown["staying"]
    assert (bare["pod"], kept_apart["node"]) == ("default/anchor", "n2")
    assert old in running(kube)

    made = defrag(kube, "--apply")
    new = made["moves"][0].pop("replacement").removeprefix("default/")
    assert (made["moves"], made["freed_cards"]) == ([move], 1)
    assert is_ready(kube.pod(new))
    assert (kube.pod(new)["spec"]["nodeName"], card_of(kube, new)) == ("n1", 0)
    assert old not in kube.pods()
    assert "request" not in kube.get(RECORD)["data"]
    events = "/api/v1/namespaces/default/events"
    wait_for(lambda: kube.get(events, fieldSelector="reason=Moved")["items"], "the event")
    asked = ["patch", "configmap/gpuslice-defrag", "-n=gpuslice"]
    for account in ("default:default", "gpuslice:agent"):
        who = f"--as=system:serviceaccount:{account}"
        said = subprocess.run(
            [kube.cluster.kubectl_script, "auth", "can-i", *asked, who],
            capture_output=True,
            text=True,
            check=False,
        )
        assert said.stdout.strip() == "no"


@pytest.mark.long
def test_room_is_made_through_kube_scheduler_and_a_failover_for_the_pod_that_is_named(kube):
    for path, made in fleet.volume(bound=False).items():
        assert kube.http.post(path, json=made).status_code in (201, 409)
        wait_for(lambda path=path: kube.get(f"{path}/data")["status"]["phase"] != "Pending", path)
    slow = {"readinessProbe": {"exec": {"command": ["sh", "-c", ":"]}, "initialDelaySeconds": 8}}
    old = scattered(kube, slow, **fleet.WITH_VOLUME)
    whole = asking({"gpuslice.io/gpu": 1}, command=IDLE)
    kube.create(manifest("earlier", whole, **QUICK, **ON_N1))
    kube.event("earlier", "in the queue")
    kube.create(manifest("named", whole, **QUICK, **ON_N1))
    kube.event("named", "in the queue")

    applying = command(kube, "--apply", "--pod", "default/named")
    with subprocess.Popen(applying, stdout=subprocess.PIPE, text=True) as process:
        wait_for(lambda: old not in running(kube), "the eviction")
        kube.deployment.scheduler.stop()
        kube.deployment.install()  # an upgrade must not take the move out of the ConfigMap
        assert "progress" in kube.get(RECORD)["data"]
        kube.deployment.ensure_running()
        made = json.loads(process.communicate()[0])
    assert (process.returncode, len(made["moves"])) == (0, 1), made
    assert card_of(kube, made["moves"][0]["replacement"].removeprefix("default/")) == 0
    until_running(kube, "named")
    assert "nodeName" not in kube.get(f"{PODS}/earlier")["spec"]
