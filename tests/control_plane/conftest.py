"""A real API server and kube-schedulers, with our scheduler. Nodes are objects: no pod starts."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import fleet
from testbed import tools
from testbed.lone_scheduler import LoneScheduler
from tests.end_to_end.api import LEASES, NODES, connected

NAMESPACES = {"default": {}, "red": {"team": "red"}, "blue": {"team": "blue"}}


def at_once(work, items):
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(work, items))


def post(kube, path, body):
    reply = kube.http.post(path, json=body)
    assert reply.status_code == 201, reply.text
    return reply.json()


def empty(kube, path):
    kube.http.delete(path, params={"gracePeriodSeconds": 0}, timeout=120).raise_for_status()


def add_node(kube, number, labels, spec=None, offered=None, claims=False):
    node = fleet.node(number, claims)
    node["metadata"]["labels"] |= labels
    node["status"]["allocatable"] |= offered or {}
    # A new Node is tainted as not ready, until a controller that does not run here looks.
    made = {**post(kube, NODES, node), "spec": spec or {}}
    kube.http.put(f"{NODES}/{fleet.node_name(number)}", json=made).raise_for_status()
    post(kube, LEASES, fleet.lease(number))
    return fleet.node_name(number)


@pytest.fixture(scope="package")
def control_plane():
    if reason := tools.missing():
        if os.environ.get("CI"):
            pytest.fail(f"under CI the cluster tests must run, but {reason}")
        pytest.skip(reason)
    scheduler = LoneScheduler("control-plane", thrifty=True)
    try:
        scheduler.up()
        scheduler.start(follows_lease=True)
        scheduler.start_kube_scheduler("gpuslice-kube-scheduler", with_extender=True)
        with connected(scheduler, "proxy") as kube:
            for name, labels in list(NAMESPACES.items())[1:]:
                post(kube, "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
                account = {"metadata": {"name": "default"}}
                post(kube, f"/api/v1/namespaces/{name}/serviceaccounts", account)
            for path, made in fleet.volume().items():
                post(kube, path, made)
            high = {"metadata": {"name": "high"}, "value": 1000, "preemptionPolicy": "Never"}
            post(kube, "/apis/scheduling.k8s.io/v1/priorityclasses", high)
            yield kube
    finally:
        scheduler.cluster.down()


@pytest.fixture
def kube(control_plane):
    yield control_plane
    cluster = control_plane.cluster
    log = (cluster.folder / "gpuslice-scheduler.log").read_text()
    # pytest shows these if the test has failed.
    print(*[line for line in log.splitlines() if "bound pod" not in line][-20:], sep="\n")
    waiting = [pod for pod in control_plane.pods().values() if "nodeName" not in pod["spec"]]
    for pod in waiting[:10]:
        print(pod["metadata"]["name"], pod["status"].get("conditions"))
    # Not in etcd, where they would all go in one revision, of which a watch may miss a part.
    paths = [*(f"/api/v1/namespaces/{each}/pods" for each in NAMESPACES), NODES]
    at_once(lambda path: empty(control_plane, path), paths)
    control_plane.http.delete(LEASES, params={"labelSelector": "gpuslice.io/agent"})
    assert "Traceback" not in log
