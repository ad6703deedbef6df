"""Seeded faults under a steady load. `make test` strikes each once, and `make soak` goes on."""

import os
import random
import time
from collections import Counter
from itertools import filterfalse

import pytest

from testbed.host import wait_for
from testbed.layouts import CLAIMING
from tests.builders import container, manifest
from tests.end_to_end.api import CARD_TABLE
from tests.end_to_end.soak.faults import GENTLE, RESTARTING, Faults
from tests.end_to_end.soak.footprint import footprints
from tests.end_to_end.soak.load import Load

SEED = int(os.environ.get("SOAK_SEED", "1"))
FAULTS = int(os.environ.get("SOAK_FAULTS", "0"))
PODS = int(os.environ.get("SOAK_PODS", "0"))
DELIVERY = os.environ.get("SOAK_DELIVERY", "auto")
FAILOVER_TARGET_SECONDS, COMEBACK_TARGET_SECONDS = 20, 10
MOST_GROWTH, MOST_MORE_DESCRIPTORS, MOST_POOLED = 1.1, 8, 32

pytestmark = pytest.mark.parametrize("running_cluster", [CLAIMING], ids=["claims"], indirect=True)


def schedule():
    """Two stretches. In the second, none of gpuslice's processes is restarted."""
    chance, weights = random.Random(SEED), RESTARTING | GENTLE
    more = max(0, FAULTS - len(weights))
    first = [*RESTARTING, *chance.choices([*weights], [*weights.values()], k=more - more // 3)]
    second = [*GENTLE, *chance.choices([*GENTLE], [*GENTLE.values()], k=more // 3)]
    return chance.sample(first, len(first)), chance.sample(second, len(second))


def assert_nothing_is_booked(kube):
    deployment = kube.deployment
    for replica in deployment.scheduler.running():
        empty = "\ngpuslice_scheduler_booked_pods 0.0\n"
        wait_for(lambda r=replica, e=empty: e in deployment.metrics_of(r), "an empty ledger", 120)
        assert "\ngpuslice_scheduler_kept_memory_bytes{" not in deployment.metrics_of(replica)
    for node in deployment.layout:
        records = kube.cluster.folder / node / "lib/gpuslice/pods"
        wait_for(lambda folder=records: not any(folder.glob("*")), f"no records on {node}")
    kube.create(*(manifest(f"whole{n}", container(gpu=1)) for n in range(len(CARD_TABLE))))
    sizes = [kube.limits_seen(f"whole{n}")[0] for n in range(len(CARD_TABLE))]
    assert sorted(sizes) == sorted(bookable for _, bookable in CARD_TABLE.values())


@pytest.mark.timeout(900 + 30 * FAULTS + 2 * PODS)
def test_the_promises_hold_through_every_fault(kube, audit):
    if DELIVERY != "auto":
        kube.deployment.install(f"gpuPods.delivery={DELIVERY}")
        kube.deployment.wait_for_rollout()
    load, (first, second) = Load(kube, audit, SEED), schedule()
    lateness = (0, 30, 100) if FAULTS else (0,)
    faults = Faults(kube, load, SEED, DELIVERY != "device-plugin", lateness)

    def wait_for_pods(count):
        wait_for(
            lambda: len(load.started) >= count or load.violations, f"{count} pods", 120 + count
        )

    def strike(names, until_pods):
        start = len(load.started)
        for number, name in enumerate(names, 1):
            began = time.monotonic()
            faults.strike(name)
            kube.deployment.logs()  # before kubelet removes them
            took = time.monotonic() - began
            print(
                f"{time.strftime('%T')} {name}: {took:.0f} s, {len(load.started)} pods", flush=True
            )
            wait_for_pods(start + (until_pods - start) * number // len(names))
            assert (load.violations, audit.oversold) == ([], []), load.rejections[-5:]
            assert list(filterfalse(faults.cause_of, load.rejections)) == []

    load.start()
    try:
        wait_for_pods(10)
        strike(first, PODS * 3 // 5)
        wait_for_pods(len(load.started) + max(10, PODS // 20))
        before, started_before = footprints(kube.deployment), len(load.started)
        strike(second, max(PODS, started_before + PODS // 3))
        after, started_after = footprints(kube.deployment), len(load.started)
        load.creating = False
        wait_for(lambda: not kube.pods(), "every pod to start, and then to be deleted", 180)
    finally:
        load.finish()
        kube.label_namespace({"gpuslice.io/allow-growth": None})

    print(f"Seed {SEED}: {len(first + second)} faults, {len(load.started)} pods started.")
    causes = Counter((faults.cause_of(each), each.by) for each in load.rejections)
    print(f"Failed at admission, by the fault and who refused: {dict(causes)}")
    print(f"Placement resumed after {sorted(round(each, 1) for each in faults.failovers)} s.")
    print(f"A bare pod ran {[round(each, 1) for each in faults.comebacks]} s after its agent.")
    print(f"Footprints, {started_after - started_before} pods apart: {before} {after}")
    print(f"{len(load.preemptions.victims)} pods were preempted.")
    print(f"{len(load.resized)} pods were seen at a new size.")
    assert (load.violations, bool(load.resized)) == ([], True)
    assert (bool(load.preemptions.victims), load.preemptions.needless()) == (True, [])
    assert list(filterfalse(faults.cause_of, load.rejections)) == []
    assert_nothing_is_booked(kube)
    assert before.keys() == after.keys()
    for process, earlier in before.items():
        assert after[process].kilobytes <= earlier.kilobytes * MOST_GROWTH
        assert after[process].descriptors <= earlier.descriptors + MOST_MORE_DESCRIPTORS
        assert after[process].pooled <= MOST_POOLED
    if FAULTS:  # the long run is the benchmark of this; the short one must not depend on speed
        assert max(faults.failovers) < FAILOVER_TARGET_SECONDS
        assert max(faults.comebacks, default=0) < COMEBACK_TARGET_SECONDS
