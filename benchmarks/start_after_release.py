"""How soon a waiting pod starts once room appears, beside a plain pod's start in the same run.

Needs root. Run: .venv/bin/python -m benchmarks.start_after_release
"""

import json
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from testbed.cluster import Cluster
from testbed.deployment import Deployment
from testbed.host import all_pids, kill, wait_for
from testbed.image import IMAGE

ROUNDS = 10
# The first thing each container does is print the time. The host shares its clock.
_STAMP = "import time; print(time.time(), flush=True); time.sleep(3600)"


def create(cluster: Cluster, name: str, mib: int = 0, exclude_models: str = "") -> None:
    container: dict[str, Any] = {"name": "c", "image": IMAGE, "command": ["python3", "-c", _STAMP]}
    container["command"].append(f"{cluster.netns}-{name}")
    container["resources"] = {"limits": {"gpuslice.io/memory": f"{mib}Mi"} if mib else {}}
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    metadata = {"name": name, "annotations": {"gpuslice.io/exclude-models": exclude_models}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    cluster.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(pod))


def started_at(cluster: Cluster, name: str) -> float:
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=60s", f"pod/{name}")
    return float(wait_for(lambda: cluster.kubectl("logs", name), f"{name}'s first line"))


def end_process(cluster: Cluster, name: str) -> None:
    for pid in all_pids():
        with suppress(OSError):
            if (
                Path(f"/proc/{pid}/cmdline")
                .read_bytes()
                .endswith(f"{cluster.netns}-{name}\0".encode())
            ):
                kill(pid)


def measure(cluster: Cluster) -> dict[str, list[float]]:
    # 33 of these run on the three smaller cards, and 7 wait. The L40S is the one fought over.
    for number in range(40):
        create(cluster, f"crowd-{number}", 1500, exclude_models="L40S")
    started_at(cluster, "crowd-32")

    seconds: dict[str, list[float]] = {"plain pod, from creation": []}
    for number in range(ROUNDS):
        create(cluster, f"plain-{number}")
        created = time.time()
        seconds["plain pod, from creation"].append(started_at(cluster, f"plain-{number}") - created)

    holder = "gpu-0"
    create(cluster, holder, 40000)
    started_at(cluster, holder)
    for number in range(1, 3 * ROUNDS + 1):
        waiter = f"gpu-{number}"
        create(cluster, waiter, 40000)
        cluster.kubectl("wait", "--for=condition=PodScheduled=false", f"pod/{waiter}")
        way = ("exit", "deletion", "forced deletion")[number % 3]
        if way != "exit":
            cluster.kubectl("delete", "pod", holder, "--wait=false", f"--force={way != 'deletion'}")
        end_process(cluster, holder)
        ended = time.time()
        seconds.setdefault(f"waiter, from the holder's {way}", []).append(
            started_at(cluster, waiter) - ended
        )
        holder = waiter
    return seconds


if __name__ == "__main__":
    deployment = Deployment("benchmark")
    deployment.cluster.down()
    try:
        deployment.up()
        results = measure(deployment.cluster)
    finally:
        deployment.cluster.down()
    baseline = statistics.median(next(iter(results.values())))
    for label, values in results.items():
        median = statistics.median(values)
        print(
            f"{label:<42} median {median:.2f} s ({median / baseline:.1f}x)  "
            f"worst {max(values):.2f} s"
        )
