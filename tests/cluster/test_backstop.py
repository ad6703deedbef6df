"""The agent's view of containers from the host. n1 only warns, and n2 evicts."""

import json
import subprocess
import sys

from testbed.host import CHECKOUT, wait_for
from tests.builders import container, manifest

PRELUDE = (
    "from workload import *; import signal; signal.signal(15, lambda *_: os._exit(0)); retain()"
)


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def doing(steps, name="main", memory=1000, **limits):
    script = f"{PRELUDE}; {steps}; print('{{}}', flush=True); time.sleep(3600)"
    return container(name, memory, command=["python", "-c", script], **limits)


def reasons(kube, name):
    events = kube.get("/api/v1/events", fieldSelector=f"involvedObject.name={name}")["items"]
    return {event["reason"] for event in events if event["reason"].startswith("Gpu")}


def test_a_container_that_stays_over_its_limit_gets_an_event_and_is_evicted_if_asked(kube):
    greedy = doing("managed(200 * MIB); bypass_limiter(); alloc(1500 * MIB)", "greedy")
    full = doing("alloc(2586 * MIB)", "full", 3000)
    kube.create(
        manifest("warned", full, greedy, **on("n1")),
        manifest("evicted", greedy, **on("n2")),
        manifest("modest", full, **on("n2")),
    )
    message = kube.event("warned", "over its limit")
    assert message.startswith("container greedy holds 2114 MiB on card ")
    assert "over its limit of 1000 MiB for " in message
    wait_for(lambda: "evicted" not in kube.pods(), "the eviction")
    assert reasons(kube, "evicted") == {"GpuMemoryOverLimit", "GpuMemoryEvicted"}
    assert reasons(kube, "warned") == {"GpuMemoryOverLimit"}
    assert reasons(kube, "modest") == set()
    assert kube.phases() == {"warned": "Running", "modest": "Running"}
    assert sum(card.get("unmanaged_mib", 0) for card in kube.inventory("n1")["cards"]) >= 500


def test_each_node_shows_its_source_and_the_true_usage_inside(kube):
    look = "function(table=50 * MIB); time.sleep(1); open('/tmp/seen', 'w').write(str(info()))"
    kube.create(*(manifest(node, doing(look, compute=30), **on(node)) for node in ("n1", "n2")))
    for node, source, burst in (("n1", "process-list", True), ("n2", "agent", False)):
        kube.report(node)
        inside = kube.cluster.kubectl(
            "exec", node, "--", "cat", "/tmp/seen", "/etc/gpuslice/limits"
        )
        assert inside.startswith("(468.0, 1000.0)")
        assert ("\nburst\n" in inside, " 1048576000 30\n" in inside) == (burst, True)
        text = wait_for(
            lambda n=node: kube.pod(n)["metadata"]["annotations"].get("gpuslice.io/usage-source"),
            "the annotation",
        )
        assert json.loads(text) == {"version": 1, "containers": {"main": source}}


def test_hami_1069_a_card_filled_from_outside_is_passed_over(kube):
    """Best fit would choose n2's smaller card, of which 20 GiB are in use."""

    def unmanaged():
        return kube.inventory("n2")["cards"][0].get("unmanaged_mib")

    command = kube.deployment.on_host("n2", sys.executable, CHECKOUT / "tests/native/workload.py")
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1) as stranger:
        print("retain() and alloc((20480 - 414) * MIB)", file=stranger.stdin)
        wait_for(lambda: unmanaged() == 20480, "the stranger to be seen")
        kube.create(manifest("late", 8192, **on("n2")))
        assert kube.limits_seen("late") == [8192]
        assert [grant["index"] for grant in kube.assignment("late")["grants"]] == [1]
    wait_for(lambda: not unmanaged(), "its memory to be free again")
    kube.create(manifest("later", 20000, **on("n2")))
    kube.report("later")
    assert [grant["index"] for grant in kube.assignment("later")["grants"]] == [0]
