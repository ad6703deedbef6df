"""`top`, `explain` and the metrics on the real cluster, as a user who may only look."""

import json
import os
import shutil
import subprocess
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.host import run, wait_for
from tests.builders import container, manifest
from tests.conftest import GPUSLICE
from tests.end_to_end.api import viewer_kubeconfig
from tests.end_to_end.test_backstop import doing, on

MIB = 1 << 20
LOOK = "open('/tmp/seen', 'w').write(str(int(info()[0])))"
_CARD = ("node", "card")


@pytest.fixture
def viewer(kube):
    cluster = kube.cluster
    config = viewer_kubeconfig(cluster, "viewer")

    def report(*arguments):
        command = cluster.in_network("env", "-i", f"KUBECONFIG={config}", *GPUSLICE, *arguments)
        done = subprocess.run([*command, "-o", "json"], capture_output=True, text=True, check=False)
        assert (done.returncode in (0, 1), done.stderr) == (True, "")
        return json.loads(done.stdout)

    return report


def series(kube, name, *labels):
    """Summed by those labels, over both agents."""
    sums = Counter()
    for node in kube.deployment.layout:
        for family in text_string_to_metric_families(kube.deployment.metrics(node)):
            for sample in family.samples:
                if sample.name == f"gpuslice_{name}":
                    sums[tuple(sample.labels[label] for label in labels)] += sample.value
    return dict(sums)


def test_one_figure_inside_in_top_and_in_the_metrics(kube, viewer):
    spiky = doing(
        f"free(alloc(2000 * MIB)); alloc(300 * MIB); managed(86 * MIB); {LOOK}", "a", 3000
    )
    refused = doing(f"alloc(5000 * MIB); alloc(100 * MIB); {LOOK}", "b", 1000)
    warm = container("warm", 5000, command=["python", "-c", ""])
    for node in ("n1", "n2"):
        kube.create(manifest(node, spiky, refused, init=[warm], **on(node)))
    kube.create(manifest("late", 50000))
    inside = {}
    for key in ((node, name) for node in ("n1", "n2") for name in "ab"):
        kube.report(*key)
        inside[key] = int(
            kube.cluster.kubectl("exec", key[0], "-c", key[1], "--", "cat", "/tmp/seen")
        )
    assert list(inside.values()) == [800, 514] * 2

    def in_top(overview, field):
        tenants = (t for card in overview["cards"] for t in card["tenants"] if t["role"] == "app")
        return {(t["owner"].removeprefix("default/"), t["container"]): t[field] for t in tenants}

    def in_metrics(name, unit=MIB):
        found = series(kube, f"container_{name}", "pod", "container")
        return {key: found.get(key, -unit) / unit for key in inside}

    def settled():
        overview = viewer("top")
        return in_top(overview, "used_mib") == inside and overview

    overview = wait_for(settled, "top to show what the containers see")
    assert in_metrics("memory_used_bytes") == inside
    peaks, refusals = in_top(overview, "peak_mib"), in_top(overview, "refused_allocations")
    assert [(peaks[key], refusals[key]) for key in inside] == [(2414, 0), (514, 1)] * 2
    assert in_metrics("memory_peak_bytes") == peaks
    assert in_metrics("refused_allocations_total", 1) == refusals

    booked = {(c["node"], str(c["index"])): c["booked_mib"] * MIB for c in overview["cards"]}
    assert sum(booked.values()) >= 2 * 5000 * MIB
    assert series(kube, "card_memory_booked_bytes", *_CARD) == booked
    by_containers = series(kube, "container_memory_booked_bytes", *_CARD)
    assert by_containers == {card: size for card, size in booked.items() if size}
    for card in overview["cards"]:
        assert sum(each["booked_mib"] for each in card["tenants"]) == card["booked_mib"]

    kube.event("late", "refused by gpuslice")
    assert [each["owner"] for each in viewer("top")["waiting"]] == ["default/late"]
    (late,) = viewer("explain", "late")["pods"]
    free = max(card["free_mib"] for card in overview["cards"])
    assert late["changes"][0].startswith(f"Lower gpuslice.io/memory to {free}Mi")
    kube.create(manifest("lowered", free))
    assert kube.limits_seen("lowered") == [free]
    assert in_top(viewer("explain", "n1")["pods"][0], "used_mib") == {
        key: mib for key, mib in inside.items() if key[0] == "n1"
    }
    for name in ("scheduler", "n1", "n2") if shutil.which("promtool") or os.getenv("CI") else ():
        run("promtool", "check", "metrics", stdin=kube.deployment.metrics(name))

    kube.deployment.agent("n1").stop()
    kube.deployment.ensure_running()
    wait_for(lambda: in_metrics("memory_used_bytes") == inside, "the new agent to measure")
    assert in_metrics("memory_peak_bytes") == peaks

    spin = "print('{}', flush=True); share_of_card(5_000_000, 0, time.time() + 600)"
    kube.create(manifest("busy", doing(spin, memory=600), **on("n1")))

    def computes():
        found = in_top(viewer("top"), "used_compute")
        return found.get(("busy", "main")) and found

    assert wait_for(computes, "the busy container's compute")["n1", "a"] == 0

    kube.clear()
    for node in ("n1", "n2"):
        wait_for(
            lambda n=node: "gpuslice_container_" not in kube.deployment.metrics(n),
            "the series to vanish",
        )
    assert set(series(kube, "card_memory_booked_bytes", *_CARD).values()) == {0}
