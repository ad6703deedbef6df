"""The agent's view of containers. n1 has the chart's defaults, and n2 always evicts."""

import json
import subprocess
import sys

from gpuslice.hardware.saved.smi import made_up_uuid
from testbed.host import CHECKOUT, wait_for
from tests.builders import container, manifest

PRELUDE = (
    "from workload import *; import signal; signal.signal(15, lambda *_: os._exit(0)); retain()"
)
PRIVATE = (
    "import workload as w, signal; signal.signal(15, lambda *_: w.os._exit(0)); "
    "w.bypass_limiter(); w.retain(); w.alloc(5000 * w.MIB); print('{}', flush=True); signal.pause()"
)


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def doing(steps, name="main", memory=1000, **limits):
    script = f"{PRELUDE}; {steps}; print('{{}}', flush=True); time.sleep(3600)"
    return container(name, memory, command=["python", "-c", script], **limits)


def events(kube, name):
    found = kube.get("/api/v1/events", fieldSelector=f"involvedObject.name={name}")["items"]
    return {each["reason"]: each["message"] for each in found if each["reason"].startswith("Gpu")}


def on_card(index):
    return {"annotations": {"gpuslice.io/cards": made_up_uuid("n1", index)}}


def can_allocate(kube, name):
    (card,) = json.loads(kube.cluster.kubectl("exec", name, "--", "probe", "--once"))["cards"]
    return card["used_mib"]


def test_a_pod_over_its_limit_is_evicted_if_it_takes_booked_room_or_if_that_is_asked(kube):
    greedy = doing("managed(200 * MIB); bypass_limiter(); alloc(1500 * MIB)", "greedy")
    full = doing("alloc(2586 * MIB)", "full", 3000)
    idle = container(memory=13000, command=["sleep", "3600"])
    kube.create(manifest("neighbour", idle, **on_card(1), terminationGracePeriodSeconds=0))
    wait_for(lambda: kube.phases()["neighbour"] == "Running", "the neighbour")
    kube.create(
        manifest(
            "intruder", container(memory=1000, command=["python", "-c", PRIVATE]), **on_card(1)
        ),
        manifest("warned", full, greedy, **on_card(0)),
        manifest("evicted", greedy, **on("n2")),
        manifest("modest", full, **on("n2")),
    )
    kube.report("intruder")
    assert can_allocate(kube, "neighbour") == 14912 - 5414
    message = kube.event("warned", "over its limit")
    assert message.startswith("container greedy holds 2114 MiB on card ")
    assert "over its limit of 1000 MiB for " in message
    wait_for(lambda: kube.pods().keys().isdisjoint({"evicted", "intruder"}), "the evictions")
    assert can_allocate(kube, "neighbour") == 13000
    told = events(kube, "intruder")
    assert told.keys() == {"GpuLimiterMissing", "GpuMemoryOverLimit", "GpuMemoryEvicted"}
    assert told["GpuMemoryEvicted"].endswith("takes 3502 MiB that its neighbours have booked")
    assert events(kube, "evicted").keys() == {"GpuMemoryOverLimit", "GpuMemoryEvicted"}
    assert events(kube, "warned").keys() == {"GpuMemoryOverLimit"}
    assert events(kube, "modest") == events(kube, "neighbour") == {}
    assert kube.phases() == dict.fromkeys(["warned", "modest", "neighbour"], "Running")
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

    command = kube.deployment.on_host(
        "n2", sys.executable, CHECKOUT / "tests/native/support/workload.py"
    )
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
