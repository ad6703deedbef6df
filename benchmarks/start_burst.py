"""How long 50 GPU pods take to start on one node, beside 50 plain pods in the same run.

Each burst is created while the node is cordoned. It is timed from the moment that the cordon is
lifted, until the last container's first instruction.

Needs root. Run: .venv/bin/python -m benchmarks.start_burst
"""

import argparse
import json
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import StringValue

from benchmarks.support.verdicts import Verdicts
from testbed import tools
from testbed.cluster import Cluster
from testbed.deployment import Deployment
from testbed.host import ClusterError, wait_for
from testbed.image import IMAGE
from testbed.layouts import SHARING

PODS = 50
TARGET = 1.3
NODE = "n1"

_WARM_UP_PODS = 5
_QUIET_SECONDS = 2  # for kubelet to clear up after the last burst
# The host shares the container's clock. A plain pod has neither the limits nor the cards.
_PROGRAM = """\
import time
now = time.time()
import os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
limits, visible = "/etc/gpuslice/limits", "/dev/gpuslice-sim/visible"
lines = [line.strip() for line in open(limits)] if os.path.exists(limits) else []
cards = set(os.listdir(visible)) - {"none"} if os.path.exists(visible) else []
print(now, *(line for line in lines if line.startswith("card ")), *cards, flush=True)
signal.pause()
"""


def manifest(name: str, mib: int) -> dict[str, Any]:
    container = {
        "name": "c",
        "image": IMAGE,
        "command": ["python3", "-S", "-c", _PROGRAM],
        "resources": {"limits": {"gpuslice.io/memory": f"{mib}Mi"} if mib else {}},
    }
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        # A token would add the same wait to both kinds, and so flatter the ratio.
        "automountServiceAccountToken": False,
        "dnsPolicy": "Default",
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def burst(cluster: Cluster, label: str, count: int, gpu: bool) -> float:
    # No two sizes are alike, so a pod with another's grant is found out.
    sizes = {f"{label}-{number}": 512 + number if gpu else 0 for number in range(count)}
    pods = {"apiVersion": "v1", "kind": "List", "items": [manifest(*e) for e in sizes.items()]}
    cluster.kubectl("cordon", NODE)
    cluster.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(pods))
    time.sleep(_QUIET_SECONDS)
    cluster.kubectl("uncordon", NODE)
    began = time.time()
    said = {name: _first_line(cluster, name) for name in sizes}
    for pod in json.loads(cluster.kubectl("get", "pods", "-o", "json"))["items"]:
        name = pod["metadata"]["name"]
        if said[name][1:] != (due := _due_to(pod, sizes[name])):
            raise ClusterError(f"pod {name} should have been given {due}, and saw {said[name][1:]}")
    cluster.kubectl("delete", "--raw", "/api/v1/namespaces/default/pods")
    wait_for(lambda: not cluster.kubectl("get", "pods", "-o", "name"), "the pods to go")
    wait_for(lambda: _remove_sandboxes(cluster), "containerd to remove the pods' sandboxes", 30)
    return max(float(words[0]) for words in said.values()) - began


def _first_line(cluster: Cluster, name: str) -> list[str]:
    """From the node's disk, since asking kubelet would slow it down."""

    def read() -> list[str]:
        logs = Path(cluster.folder, NODE, "log/pods").glob(f"default_{name}_*/c/0.log")
        line, ended, _ = "".join(log.read_text() for log in logs).partition("\n")
        return line.split()[3:] if ended else []  # after the runtime's time, stream and tag

    return wait_for(read, f"pod {name} to start")


def _remove_sandboxes(cluster: Cluster) -> bool:
    """kubelet does this only once a minute, and would slow whichever burst was then running."""
    folder = Path(cluster.folder, NODE, "lib/containerd/io.containerd.grpc.v1.cri/sandboxes")
    kept = {each for each in folder.iterdir() if _is_ours(each)}
    socket = f"unix:///proc/{cluster.daemon(NODE).worker()}/root/run/containerd/containerd.sock"
    with grpc.insecure_channel(socket, [("grpc.default_authority", "localhost")]) as channel:
        remove: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            "/runtime.v1.RuntimeService/RemovePodSandbox"
        )
        for sandbox in set(folder.iterdir()) - kept:
            try:
                # Like the request, this message is one string in field 1.
                remove(StringValue(value=sandbox.name).SerializeToString(), timeout=10)
            except grpc.RpcError as error:
                raise ClusterError(str(error)) from error
    return set(folder.iterdir()) <= kept


def _is_ours(sandbox: Path) -> bool:
    try:
        return (sandbox / "hostname").read_text().startswith("gpuslice-")
    except OSError:
        return False


def _due_to(pod: dict[str, Any], mib: int) -> list[str]:
    """Its line of the limits file, and then the one card that it can see."""
    if not mib:
        return []
    (grant,) = json.loads(pod["metadata"]["annotations"]["gpuslice.io/assignment"])["grants"]
    return ["card", grant["uuid"], str(mib << 20), grant["uuid"]]


def measure(cluster: Cluster, rounds: int) -> tuple[list[float], list[float]]:
    burst(cluster, "warm-plain", _WARM_UP_PODS, gpu=False)
    burst(cluster, "warm-gpu", _WARM_UP_PODS, gpu=True)
    plain: list[float] = []
    shared: list[float] = []
    for number in range(rounds):
        # Each kind goes first every other time, in case the node slows as it is used.
        for gpu in (False, True) if number % 2 == 0 else (True, False):
            label = f"{'gpu' if gpu else 'plain'}-{number}"
            (shared if gpu else plain).append(burst(cluster, label, PODS, gpu))
        print(f"round {number + 1}: plain {plain[-1]:.2f} s, GPU {shared[-1]:.2f} s", flush=True)
    return plain, shared


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, choices=range(1, 21), metavar="N")
    parser.add_argument(
        "--driver",
        default=SHARING[NODE].driver,
        help="the simulated driver's version; before 570 the agent measures for every container",
    )
    parser.add_argument("--delivery", choices=("claim", "device-plugin"), default="claim")
    options = parser.parse_args()
    if reason := tools.missing():
        raise ClusterError(reason)
    deployment = Deployment("benchmark", {NODE: replace(SHARING[NODE], driver=options.driver)})
    deployment.cluster.down()
    try:
        deployment.up(f"gpuPods.delivery={options.delivery}")
        plain, shared = measure(deployment.cluster, options.rounds)
    finally:
        deployment.cluster.down()
    for kind, seconds in (("plain", plain), ("GPU", shared)):
        median, span = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{PODS} {kind + ' pods':<10} all started in {median:.2f} s (median; {span})")
    ratio = statistics.median(shared) / statistics.median(plain)
    verdicts = Verdicts()
    print(f"GPU against plain: {ratio:.2f}x; {verdicts.of(ratio <= TARGET, f'at most {TARGET}x')}")
    return verdicts.missed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ClusterError as error:
        sys.exit(str(error))
