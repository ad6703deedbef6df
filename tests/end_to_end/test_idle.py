"""Idle pods on the real cluster, beside pods that work hard or hardly at all."""

import pytest

from gpuslice.hardware.saved.smi import made_up_uuid
from testbed.host import wait_for
from tests.builders import container, manifest
from tests.end_to_end.test_backstop import PRELUDE, events

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
LOOPS = {
    "busy": "launch(); sync()",
    "light": "tiny(); time.sleep(3)",
    "copying": "call('cuMemcpyHtoD_v2', pointer, b'data', 4); time.sleep(3)",
    "unlimited": "",
    "forgotten": "time.sleep(3600)",
    "guarded": "time.sleep(3600)",
}


def looping(name, node):
    start = (
        "pointer = alloc(MIB); k = function(); launch, tiny = launcher(k, 10**7), launcher(k, 99)"
    )
    script = f"{PRELUDE}; {start}; tiny(); print('{{}}', flush=True)\nwhile True: {LOOPS[name]}"
    if name == "unlimited":
        script = (
            "import workload as w; w.bypass_limiter(); w.retain(); print('{}', flush=True); "
            "w.time.sleep(3600)"
        )
    made = manifest(
        f"{name}-{node}",
        container(memory=1000, command=["python", "-c", script]),
        annotations={"gpuslice.io/cards": made_up_uuid(node, 0)},
        terminationGracePeriodSeconds=1,
    )
    made["metadata"]["labels"] = {"app": name}
    return made


@pytest.fixture
def evicting(kube):
    flags = [f"pools.{node}.idleAfterSeconds=8" for node in ("n1", "n2")]
    kube.deployment.install("scheduler.evictIdleSeconds.default=12", *flags)
    kube.deployment.wait_for_rollout()
    yield kube
    kube.http.delete(BUDGETS)
    kube.deployment.install()
    kube.deployment.wait_for_rollout()


@pytest.mark.long
@pytest.mark.timeout(600)
def test_only_the_idle_pod_is_evicted_and_its_budget_holds(evicting):
    kube, nodes = evicting, ("n1", "n2")
    spec = {"minAvailable": 2, "selector": {"matchLabels": {"app": "guarded"}}}
    kube.http.post(BUDGETS, json={"metadata": {"name": "b"}, "spec": spec}).raise_for_status()
    # The idle ones come last, so that any other that was taken for idle would go before them.
    for name in LOOPS:
        kube.create(*(looping(name, node) for node in nodes))
        for node in nodes:
            kube.report(f"{name}-{node}")
    staying = {f"{name}-{node}" for name in LOOPS if name != "forgotten" for node in nodes}
    wait_for(lambda: kube.pods().keys() == staying, "the evictions", 120)

    def refused():
        return "cannot evict the idle pod default/guarded" in "".join(
            kube.deployment.logs().values()
        )

    wait_for(refused, "the budget to refuse")
    assert kube.phases() == dict.fromkeys(staying, "Running")
    for node in nodes:
        told = events(kube, f"forgotten-{node}")
        assert told.keys() == {"GpuIdle", "GpuIdleEvicted"}
        assert told["GpuIdleEvicted"].endswith("and the namespace default allows 12 s")
        for name in ("busy", "light", "copying", "unlimited"):
            assert "GpuIdle" not in events(kube, f"{name}-{node}")
        guarded = kube.pod(f"guarded-{node}")["metadata"]["uid"]
        wait_for(lambda n=node, u=guarded: kube.inventory(n).get("idle") == [u], "its flag alone")
        assert f'gpuslice_pod_idle_seconds{{namespace="default",node="{node}",pod="guarded' in (
            kube.deployment.metrics(node)
        )
    kube.http.delete(BUDGETS).raise_for_status()
    wait_for(lambda: len(kube.pods()) == len(staying) - 2, "the guarded pods to go", 120)
