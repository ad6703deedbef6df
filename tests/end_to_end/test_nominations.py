"""A long queue on the real kube-scheduler. The nodes are objects alone, so that no pod starts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import fleet
from testbed.host import wait_for
from tests.builders import manifest
from tests.end_to_end.api import LEASES, PODS

NODES = 2  # eight cards of 45459 MiB, and eight of 81153 MiB
ROOM = 8 * 4 + 8 * 8  # for pods of 10000 MiB
POOL = {"nodeSelector": {"pool": "queue"}, "tolerations": [{"operator": "Exists"}]}


@pytest.fixture
def _more_nodes(kube):
    for number in range(NODES):
        node = fleet.node(number)
        node["metadata"]["labels"]["pool"] = "queue"
        kube.http.post("/api/v1/nodes", json=node).raise_for_status()
        kube.http.post(LEASES, json=fleet.lease(number)).raise_for_status()
    yield
    kube.http.delete(PODS, params={"gracePeriodSeconds": 0}).raise_for_status()
    for name in map(fleet.node_name, range(NODES)):
        kube.http.delete(f"/api/v1/nodes/{name}").raise_for_status()
        kube.http.delete(f"{LEASES}/{name}").raise_for_status()


@pytest.mark.usefixtures("_more_nodes")
def test_a_queue_is_nominated_and_pods_that_cannot_come_keep_no_room(kube):
    lacking = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]}
    stuck = {f"p{n}" for n in range(60, 64)}
    names = [f"p{n}" for n in range(ROOM + len(stuck) + 4)]
    queue = [manifest(name, 10000, **POOL, **(lacking if name in stuck else {})) for name in names]
    with kube.deployment.queue_held(), ThreadPoolExecutor(4) as pool:
        list(pool.map(kube.create, queue))

    def settled():
        pods = kube.pods().values()
        bound = [pod for pod in pods if "nodeName" in pod["spec"]]
        left = [pod["status"] for pod in pods if "nodeName" not in pod["spec"]]
        judged = all(each.get("conditions") and "nominatedNodeName" not in each for each in left)
        return judged and len(bound) >= ROOM and bound

    bound = wait_for(settled, "every card to be full, and no waiting pod to be nominated")
    assert (len(bound), fleet.oversold(bound, NODES)) == (ROOM, [])
    # Before 1.35 the API server leaves the field on a pod that it binds.
    assert any(pod["status"].get("nominatedNodeName") == pod["spec"]["nodeName"] for pod in bound)
