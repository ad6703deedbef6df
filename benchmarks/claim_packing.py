"""The openb trace through `gpuslice plan`, written with limits and written as claims.

Run: .venv/bin/python -m benchmarks.claim_packing [LIST...]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.plan_speed import manifest, node_entry
from benchmarks.support import openb
from benchmarks.support.verdicts import Verdicts
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import BestFit
from gpuslice.dialects import native
from gpuslice.kube.claims import API_VERSION, DRIVER
from gpuslice.offline.replay import Replay
from gpuslice.offline.traces import NOMINAL_MIB

SEEDS = range(3)
LISTS = ("default", "gpuspec33")  # a third of the second's GPU pods name their models
MOST_BEHIND = 0.05  # points

Document = dict[str, Any]


class Run(NamedTuple):
    allocated: float
    seconds: float
    places: list[object]


def share_mib(pod: PodRequest) -> int:
    """A claim has no percentages. The trace's cards all have the nominal size."""
    return int(NOMINAL_MIB * (pod.requests[0].memory_percent or 0) / 100)


def with_limits(pods: Sequence[PodRequest]) -> list[Document]:
    made = [manifest(number, pod) for number, pod in enumerate(pods)]
    for pod, each in zip(pods, made, strict=True):
        limits = each["spec"]["containers"][0]["resources"]["limits"]
        if limits.pop(native.PERCENT, None):
            limits[native.MEMORY] = f"{share_mib(pod)}Mi"
        if pod.filter.models:
            each["metadata"]["annotations"] = {native.MODELS: ",".join(pod.filter.models)}
    return made


def with_claims(pods: Sequence[PodRequest]) -> list[Document]:
    """Pods that ask alike have one template."""
    made = [manifest(number, pod) for number, pod in enumerate(pods)]
    templates: dict[object, Document] = {}
    for pod, each in zip(pods, made, strict=True):
        if not pod.requests:
            continue
        if (asks := (pod.requests, pod.filter)) not in templates:
            templates[asks] = template(f"template-{len(templates)}", pod)
        name = templates[asks]["metadata"]["name"]
        each["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": name}]
        each["spec"]["containers"][0]["resources"] |= {"limits": {}, "claims": [{"name": "gpu"}]}
    return [*templates.values(), *made]


def template(name: str, pod: PodRequest) -> Document:
    exactly: Document = {"deviceClassName": DRIVER, "count": pod.requests[0].cards}
    if mib := share_mib(pod):
        exactly["capacity"] = {"requests": {"memory": f"{mib}Mi"}}
    if models := list(pod.filter.models):
        expression = f'device.attributes["{DRIVER}"].productName in {json.dumps(models)}'
        exactly["selectors"] = [{"cel": {"expression": expression}}]
    spec = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}}
    header = {"apiVersion": API_VERSION, "kind": "ResourceClaimTemplate"}
    return {**header, "metadata": {"name": name}, "spec": spec}


def planned(cluster: Path, documents: list[Document]) -> Run:
    command = [sys.executable, "-m", "gpuslice", "plan", "-o", "json", "--cluster", str(cluster)]
    text = json.dumps({"kind": "List", "items": documents}).encode()
    start = perf_counter()
    done = subprocess.run([*command, "-"], input=text, stdout=subprocess.PIPE, check=False)
    seconds, report = perf_counter() - start, json.loads(done.stdout)
    assert all(card["free_mib"] >= 0 for card in report["cards"])
    assert all(pod["status"] != "invalid" for pod in report["pods"])
    booked, bookable = (sum(c[k] for c in report["cards"]) for k in ("booked_mib", "bookable_mib"))
    return Run(100 * booked / bookable, seconds, [(p["node"], p["grants"]) for p in report["pods"]])


def main(folder: Path, pod_lists: Sequence[str]) -> int:
    if not openb.NODE_LIST.exists():
        print(openb.ABSENT)
        return 0
    cluster, verdicts = folder / "cluster.json", Verdicts()
    cluster.write_text(json.dumps({"nodes": [node_entry(node) for node in openb.nodes()]}))
    replay = Replay(openb.nodes(), lambda ledger: Placer(ledger, BestFit()))
    for pod_list in pod_lists or LISTS:
        loads = [replay.shuffled(openb.pods(pod_list), seed, load=130) for seed in SEEDS]
        print(f"{pod_list}, {fmean(map(len, loads)):.0f} pods")
        runs = {}
        for way, written in (("limits", with_limits), ("claims", with_claims)):
            runs[way] = [planned(cluster, written(pods)) for pods in loads]
            allocated = [each.allocated for each in runs[way]]
            print(
                f"  {way}: {fmean(allocated):.2f}% ({min(allocated):.2f} to {max(allocated):.2f}) "
                f"in {fmean(each.seconds for each in runs[way]):.1f} s",
                flush=True,
            )
        pairs = list(zip(runs["limits"], runs["claims"], strict=True))
        same = fmean(a == b for x, y in pairs for a, b in zip(x.places, y.places, strict=True))
        behind = fmean(limits.allocated - claims.allocated for limits, claims in pairs)
        verdict = verdicts.of(behind <= MOST_BEHIND, f"claims at most {MOST_BEHIND} behind")
        print(f"    {same:.1%} of the pods get the same cards; {verdict}")
    return verdicts.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), sys.argv[1:]) > 0)
