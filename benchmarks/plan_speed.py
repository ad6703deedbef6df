"""`gpuslice plan` of 11,000 pods on 1,213 nodes, start to finish, beside reading its input.

Run: .venv/bin/python -m benchmarks.plan_speed
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import yaml

from benchmarks.support import mixes, openb
from benchmarks.support.verdicts import Verdicts
from gpuslice.core.model.cards import Node
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import BestFit
from gpuslice.offline.replay import Replay

NODES, PODS = 1213, 11_000


def workload() -> tuple[list[Node], list[PodRequest]]:
    if not openb.NODE_LIST.exists():
        print(openb.ABSENT)
        nodes = mixes.cluster("whole cards too", NODES, seed=0)
        return nodes, [p.request for p in mixes.trace("whole cards too", nodes, 0, 300, False)]
    replay = Replay(openb.nodes(), lambda ledger: Placer(ledger, BestFit()))
    return openb.nodes(), replay.shuffled(openb.pods("default"), seed=0, load=140)


def node_entry(node: Node) -> dict[str, Any]:
    card = node.cards[0]
    cards = [{"model": card.model, "memory": f"{card.total_mib}Mi", "count": len(node.cards)}]
    cpu, memory = f"{node.cpu_milli}m", f"{node.host_memory_mib}Mi"
    return {"name": node.name, "cpu": cpu, "memory": memory, "cards": cards}


def manifest(number: int, pod: PodRequest) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    for request in pod.requests:
        limits["gpuslice.io/gpu"] = request.cards
        if request.memory_percent:
            limits["gpuslice.io/memory-percent"] = request.memory_percent
        if request.memory_mib:
            limits["gpuslice.io/memory"] = f"{request.memory_mib}Mi"
    requests = {"cpu": f"{pod.cpu_milli}m", "memory": f"{pod.host_memory_mib}Mi"}
    container = {"name": "c", "image": "i", "resources": {"limits": limits, "requests": requests}}
    metadata, spec = {"name": f"pod-{number}"}, {"containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def timed_plan(cluster: Path, pods: Path) -> tuple[float, int]:
    command = [sys.executable, "-m", "gpuslice", "plan", "-o", "json", "--cluster", cluster, pods]
    start = perf_counter()
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=False)
    seconds = perf_counter() - start
    report = json.loads(done.stdout)
    assert len(report["pods"]) == PODS
    assert all(card["free_mib"] >= 0 for card in report["cards"])
    assert all(pod["status"] != "invalid" for pod in report["pods"])
    return seconds, sum(pod["status"] == "placed" for pod in report["pods"])


def main(folder: Path) -> int:
    nodes, pods = workload()
    manifests = [manifest(number, pod) for number, pod in enumerate(pods[:PODS])]
    cluster = folder / "cluster.yaml"
    cluster.write_text(yaml.safe_dump({"nodes": [node_entry(node) for node in nodes]}))
    files = {"JSON": folder / "pods.json", "YAML": folder / "pods.yaml"}
    files["JSON"].write_text(json.dumps({"kind": "List", "items": manifests}))
    files["YAML"].write_text(yaml.dump_all(manifests, Dumper=yaml.CSafeDumper))

    start = perf_counter()
    list(yaml.load_all(files["YAML"].read_bytes(), yaml.CSafeLoader))
    baseline = perf_counter() - start
    print(f"libyaml loads the pods in {baseline:.1f} s")
    verdicts = Verdicts()
    for label, path in files.items():
        times, placed = zip(*(timed_plan(cluster, path) for _ in range(3)), strict=True)
        print(
            f"plan from {label}: {median(times):.1f} s ({median(times) / baseline:.1f}x), "
            f"{placed[0]} placed and the rest explained; "
            + verdicts.of(median(times) < 10, "under 10 s"),
            flush=True,
        )
    return verdicts.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)) > 0)
