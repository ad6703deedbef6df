"""One node with two faked NUMA nodes, `single-numa-node` and the static CPU manager.

Cards 0 and 1 are T4s, on NUMA nodes 0 and 1. Card 2 has dynamic MIG, and card 3 fixed instances.
"""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from testbed.components import release
from testbed.host import CHECKOUT, kill, run, wait_for, wipe
from testbed.layouts import TOPOLOGY
from testbed.node import CDI_DIR, CPUS_PER_NUMA
from tests.builders import asking, container, guaranteed, manifest
from tests.end_to_end.api import card_table
from tests.faults import GPU_IS_LOST, Sysfs, raise_xid, set_fault
from tests.test_manual import commands_in

pytestmark = pytest.mark.parametrize("running_cluster", [TOPOLOGY], ids=["n3"], indirect=True)

T4S = list(card_table(TOPOLOGY))[:2]
MIG = {"gpuslice.io/isolation": "mig"}
DYNAMIC = {**MIG, "gpuslice.io/models": "A100 40GB"}


def pinned(name, memory=None, cpus=1, command=None, **options):
    return manifest(name, guaranteed(cpus, memory, command=command), **options)


def numa_nodes(kube, name):
    """Of its card and of its CPUs, as seen from inside."""
    report = kube.report(name)
    ends = report["cpus"].replace(",", "-").split("-")
    (of_cpus,) = {int(cpu) // CPUS_PER_NUMA for cpu in ends}
    return T4S.index(report["cards"][0]["uuid"]), of_cpus


def machine(kube):
    return kube.deployment.simulation("n3")


def on_host(kube, script, *arguments):
    return run(*kube.deployment.on_host("n3", sys.executable, script, *arguments))


def instances(kube, *changes):
    """Card 2's, by their start, as the driver lists them."""
    found = json.loads(on_host(kube, CHECKOUT / "tests/mig_tool.py", "2", *changes))
    return {int(start): tuple(each) for start, each in found.items()}


def node_events(kube, reason):
    events = kube.get("/api/v1/events", fieldSelector=f"involvedObject.name=n3,reason={reason}")
    return [event["message"] for event in events["items"]]


def gpuslice_as_admin(kube, *arguments):
    config = f"KUBECONFIG={kube.cluster.folder}/admin.kubeconfig"
    command = ("env", "-i", config, sys.executable, "-m", "gpuslice", *arguments)
    return run(*kube.cluster.in_network(*command))


def restart_kubelet(kube):
    """Returns once the new one has reported our slots. Pods in flight before that may fail."""

    def is_back():
        status = kube.get("/api/v1/nodes/n3")["status"]
        ready = next(each for each in status["conditions"] if each["type"] == "Ready")
        is_new = datetime.fromisoformat(ready["lastHeartbeatTime"]) > killed_at
        return (
            is_new and ready["status"] == "True" and status["allocatable"]["gpuslice.io/gpu"] != "0"
        )

    kill(kube.cluster.kubelet_pid("n3"))
    killed_at = datetime.now(UTC)
    wait_for(is_back, "kubelet to restart")


SLOTS = """
import asyncio, json, pathlib
from gpuslice.agent.device_plugin.kubelet import Kubelet
root = pathlib.Path("/var/lib/kubelet")
kubelet = Kubelet(root, root / "device-plugins")
pods, everything = asyncio.run(kubelet.pinned_by_pod()), asyncio.run(kubelet.allocatable())
print(json.dumps([{k: v for pod in pods.values() for k, v in pod.slots.items()}, everything.slots]))
"""


def test_a_share_starts_on_numa_node_1_when_node_0_has_slots_but_no_memory(kube):
    kube.create(pinned("first", 12000))
    assert numa_nodes(kube, "first") == (0, 0)
    kube.create(pinned("second", 12000, cpus=2))
    assert numa_nodes(kube, "second") == (1, 1)
    kube.create(manifest("both", container(memory=1000, gpu=2)))
    assert kube.limits_seen("both") == [1000, 1000]


def test_a_burst_of_20_shares_that_needs_both_numa_nodes_and_a_kubelet_restart(kube):
    names = [f"p{n}" for n in range(20)]
    spread = {"gpuslice.io/policy": "spread"}  # so that kubelet is steered to and fro
    kube.create(*(pinned(name, 1400, annotations=spread) for name in names))
    assert sorted(numa_nodes(kube, name) for name in names) == [(0, 0)] * 10 + [(1, 1)] * 10
    wait_for(lambda: set(kube.phases().values()) == {"Running"}, "all to run")
    assert len({kube.report(name)["cpus"] for name in names}) == 20

    # kubelet reports a slot as it was given, and as it is announced now.
    given, announced = json.loads(on_host(kube, "-c", SLOTS))
    assert given == {slot: announced[slot] for slot in given}
    assert sorted(given.values()) == [0] * 10 + [1] * 10
    restart_kubelet(kube)
    kube.create(pinned("later", 900))
    assert numa_nodes(kube, "later") in ((0, 0), (1, 1))
    assert "Failed" not in kube.phases().values()


def test_hami_1286_the_card_goes_where_the_free_cpus_are(kube):
    kube.create(
        pinned(
            "hog",
            cpus=CPUS_PER_NUMA - 1,
            command=["sleep", "3600"],
            terminationGracePeriodSeconds=1,
        )
    )
    wait_for(
        lambda: kube.inventory("n3")["alignment"]["free_cpus"] == {"0": 0, "1": 16},
        "the CPUs to go",
    )
    kube.create(pinned("near", 12000))
    assert numa_nodes(kube, "near") == (1, 1)
    kube.create(pinned("waiting", 12000))
    assert "0 on NUMA node 0, 15 on NUMA node 1" in kube.event("waiting", "exclusive CPU")
    kube.delete("hog")
    assert numa_nodes(kube, "waiting") == (0, 0)


def test_init_containers_keep_their_cpus_and_decide_the_numa_node(kube):
    def first(cpus):
        return [guaranteed(cpus, name="first", command=["true"])]

    kube.create(pinned("prepared", 12000, init=first(12)))
    assert numa_nodes(kube, "prepared") == (0, 0)
    kube.create(pinned("large", 1000, cpus=8))  # NUMA node 0 has three left, and not fourteen
    assert numa_nodes(kube, "large") == (1, 1)
    kube.create(pinned("bound-to-0", 5000, init=first(1)), pinned("free", 5000, init=first("900m")))
    kube.event("bound-to-0", "give that container a fraction of a CPU")
    assert numa_nodes(kube, "free") == (1, 1)
    kube.create(pinned("led-to-1", 5000, init=first(4)))
    assert numa_nodes(kube, "led-to-1") == (1, 1)
    kube.create(pinned("wide", 1000, cpus=5, annotations={"gpuslice.io/numa": "none"}))
    kube.event("wide", "3 on NUMA node 0, 3 on NUMA node 1")
    assert "Failed" not in kube.phases().values()


def test_a_new_policy_is_noticed_and_a_pod_too_wide_for_one_numa_node_runs_under_it(kube):
    def configure(text, policy):
        config.write_text(text)
        restart_kubelet(kube)
        wait_for(lambda: kube.inventory("n3")["alignment"]["policy"] == policy, policy)

    config = kube.cluster.folder / "n3/kubelet.json"
    before = config.read_text()
    configure(before.replace("single-numa-node", "restricted"), "restricted")
    try:
        kube.create(pinned("wide", 1000, cpus=20))
        assert kube.limits_seen("wide") == [1000]
        kube.create(pinned("narrow", 1000, cpus=2))
        assert numa_nodes(kube, "narrow") == (0, 0)  # the wide one has all of NUMA node 1
        restart_kubelet(kube)
        kube.create(manifest("both", guaranteed(2, 500, gpu=2)))
        assert kube.limits_seen("both") == [500, 500]
        assert "Failed" not in kube.phases().values()
        kube.clear()
    finally:
        configure(before, "single-numa-node")


def test_a_pod_that_nobody_steered_gets_a_card_beside_its_cpus(kube):
    """Best fit would take card 1, and kubelet takes NUMA node 0."""
    kube.create(manifest("old", 5000, annotations={"gpuslice.io/cards": T4S[1]}))
    kube.report("old")
    kube.create(pinned("stray", 2000, schedulerName="another"))
    kube.bind("stray", "n3").raise_for_status()
    assert numa_nodes(kube, "stray") == (0, 0)
    assert [grant["index"] for grant in kube.assignment("stray")["grants"]] == [0]


def test_fixed_instances_by_name_and_by_size_whoever_places_the_pod(kube):
    fixed = {**MIG, "gpuslice.io/models": "A100 80GB"}
    two = asking({"nvidia.com/mig-1g.10gb": 2})
    kube.create(manifest("two", two, annotations=fixed, schedulerName="another"))
    kube.bind("two", "n3").raise_for_status()
    assert kube.limits_seen("two") == [9728, 9728]  # HAMi 2724: both on one card
    kube.create(manifest("sized", 2000, annotations=fixed))
    assert kube.limits_seen("sized") == [40192]
    kube.create(manifest("late", asking({"nvidia.com/mig-1g.10gb": 1}), annotations=fixed))
    kube.event("late", "1 with no such instance free")
    assert "fixed MIG: 3g.40gb booked, 1g.10gb booked, 1g.10gb booked" in gpuslice_as_admin(
        kube, "audit"
    )
    kube.delete("two")
    assert kube.limits_seen("late") == [9728]
    labels = kube.get("/api/v1/nodes/n3")["metadata"]["labels"]
    assert (labels["nvidia.com/mig-1g.10gb.count"], labels["nvidia.com/mig.strategy"]) == (
        "2",
        "mixed",
    )
    changed = {"metadata": {"annotations": {"gpuslice.io/isolation": "limiter"}}}
    assert "cannot change" in kube.patch("/api/v1/namespaces/default/pods/sized", changed).text


MAKING = [
    f"{when}{call}"
    for call in ("nvmlDeviceCreateGpuInstanceWithPlacement", "nvmlGpuInstanceCreateComputeInstance")
    for when in ("", "after-")
]
DESTROYING = [
    f"{when}{call}"
    for call in ("nvmlComputeInstanceDestroy", "nvmlGpuInstanceDestroy")
    for when in ("", "after-")
]


@pytest.mark.parametrize("turns", [[1], pytest.param(range(4), marks=pytest.mark.long)], ids=str)
def test_dynamic_instances_come_and_go_while_the_agent_is_killed_at_each_step(kube, turns):
    agent, state = kube.deployment.agent("n3"), kube.cluster.folder / "n3/lib/gpuslice"

    def until_killed_at(step, action):
        agent.hold()
        trap = set_fault(machine(kube), 2, step, "kill")
        action()
        wait_for(lambda: not trap.exists() and not agent.running(), f"the agent to die at {step}")

    instances(kube, "+1g.5gb@6")  # an operator's own
    wait_for(lambda: kube.inventory("n3")["cards"][2].get("instances"), "that to be seen")
    # It holds no CUDA context, so the driver would not defend its instance.
    idle = container(memory=15000, command=["sh", "-c", "echo {}; exec sleep 3600"])
    kube.create(manifest("idle", idle, annotations=DYNAMIC, terminationGracePeriodSeconds=1))
    kube.report("idle")
    staying = instances(kube)
    assert {start: each[0] for start, each in staying.items()} == {0: "3g.20gb", 6: "1g.5gb"}

    for turn in turns:
        name, making, destroying = f"p{turn}", MAKING[turn], DESTROYING[turn]
        until_killed_at(making, lambda n=name: kube.create(manifest(n, 9000, annotations=DYNAMIC)))
        if turn == 1:
            wipe(state)
        wait_for(lambda: release(kube.cluster) or agent.running(), "the agent to start")
        (card,) = kube.report(name)["cards"]
        assert instances(kube) == staying | {4: ("1g.10gb", card["uuid"].replace("GPU", "MIG"))}
        assert card["total_mib"] == 9856
        until_killed_at(destroying, lambda n=name: kube.delete(n))
        if turn == 2:
            wipe(state)
        kube.deployment.ensure_running()
        wait_for(lambda: instances(kube) == staying, "the instance to be destroyed")

    # This time the pod is gone before the agent is back.
    until_killed_at(MAKING[1], lambda: kube.create(manifest("brief", 9000, annotations=DYNAMIC)))
    assert instances(kube) == staying | {4: ("1g.10gb",)}
    kube.delete("brief", force=True)
    kube.deployment.ensure_running()
    wait_for(lambda: instances(kube) == staying, "the half-made instance to be destroyed")
    kube.delete("idle")
    wait_for(lambda: instances(kube) == {6: staying[6]}, "all but the operator's to be destroyed")
    assert instances(kube, "-1g.5gb@6") == {}
    wait_for(
        lambda: (
            not list(
                Path(f"/proc/{kube.cluster.daemon('n3').worker()}/root{CDI_DIR}").glob(
                    "gpuslice-mig-*"
                )
            )
        ),
        "the specs to go",
    )
    wait_for(lambda: not kube.inventory("n3")["cards"][2].get("instances"), "the card to be empty")


def test_dynamic_instances_through_nvidias_variable_and_a_card_that_is_laid_out_anew(kube):
    kube.deployment.install("pools.n3.handover=env")
    kube.deployment.wait_for_rollout()
    kube.create(manifest("small", container(memory=4000, gpu=3), annotations=DYNAMIC))
    assert kube.limits_seen("small") == [4864] * 3
    kube.create(manifest("half", asking({"nvidia.com/mig-4g.20gb": 1})))
    assert kube.limits_seen("half") == [19968]
    kube.create(manifest("whole", container(gpu=1), annotations=DYNAMIC))
    kube.event("whole", "with no such instance free")
    kube.delete("small")
    kube.delete("half")
    assert kube.limits_seen("whole") == [40192]
    assert [each[0] for each in instances(kube).values()] == ["7g.40gb"]
    kube.deployment.install()
    kube.deployment.wait_for_rollout()


def test_nvidia_plugin_234_a_card_leaves_for_a_fault_or_a_cordon_and_comes_back(kube):
    def card(index):
        return kube.inventory("n3")["cards"][index]

    def on_card_0(name):
        return manifest(name, 1000, annotations={"gpuslice.io/cards": T4S[0]})

    kube.create(on_card_0("running"))
    kube.report("running")
    raise_xid(machine(kube), 1, 43)  # a program's own fault
    raise_xid(machine(kube), 0, 48)
    assert (
        "it reported XID 48" in wait_for(lambda: node_events(kube, "GpuUnhealthy"), "an event")[0]
    )
    lost = set_fault(machine(kube), 0, "all", GPU_IS_LOST)
    wait_for(lambda: "GPU is lost" in card(0).get("fault", ""), "the card to be lost")
    kube.create(on_card_0("patient"), manifest("elsewhere", 1000))
    assert "Card 0 of n3 is unhealthy" in kube.event("patient", "1 unhealthy")
    assert kube.report("elsewhere")["cards"][0]["uuid"] == T4S[1]
    lost.unlink()
    assert kube.report("patient")["cards"][0]["uuid"] == T4S[0]
    assert len(wait_for(lambda: node_events(kube, "GpuRecovered"), "an event")) == 1
    assert len(node_events(kube, "GpuUnhealthy")) == 1

    assert gpuslice_as_admin(kube, "cordon", "n3", "0") == "Card 0 of n3 is cordoned.\n"
    wait_for(lambda: card(0).get("cordoned"), "the cordon")
    kube.create(on_card_0("last"))
    kube.event("last", "1 cordoned")
    gpuslice_as_admin(kube, "uncordon", "n3", T4S[0])
    kube.report("last")
    assert kube.pod("running")["status"]["containerStatuses"][0]["restartCount"] == 0


LOOK = """
import json, os, time
variables = {key: value for key, value in os.environ.items() if "PCI_RESOURCE" in key}
print(json.dumps({"saw": [variables, sorted(os.listdir("/dev/vfio"))]}), flush=True)
time.sleep(3600)
"""


def test_passthrough_cards_and_vgpus_get_exactly_their_variables_and_device_nodes(kube):
    def offered(name):
        return kube.get("/api/v1/nodes/n3")["status"]["allocatable"].get(f"nvidia.com/{name}")

    def saw(name, limits):
        looking = asking(limits, command=["python", "-c", LOOK])
        kube.create(manifest(name, looking, terminationGracePeriodSeconds=0))
        return kube.report(name)["saw"]

    sysfs = Sysfs(machine(kube))
    for bus, numa in ((0x81, 0), (0x82, 1), (0x83, 1)):
        sysfs.pci(f"0000:{bus:x}:00.0", bus, numa_node=numa)
        sysfs.pci(f"0000:{bus:x}:00.1", bus, device="1aef", kind="040300", numa_node=numa)
    sysfs.pci("0000:84:00.0", 7, device="2571", numa_node=-1)
    host = sysfs.pci("0000:85:00.0", 8, device="1eb8", driver="nvidia", numa_node=1)
    vgpu = "4b20d080-1b54-4048-85b3-a6a62d165c01"
    sysfs.mdev(host, vgpu, "GRID T4-1Q", 9)
    wait_for(
        lambda: list(map(offered, ("A100", "2571", "GRID_T4-1Q"))) == ["3", "1", "1"], "offers"
    )

    # KubeVirt plugin 67. Only NUMA node 1 has two, and kubelet knows that from us.
    assert saw("two", {"nvidia.com/A100": 2}) == [
        {"PCI_RESOURCE_NVIDIA_COM_A100": "0000:82:00.0,0000:83:00.0"},
        ["130", "131", "vfio"],
    ]
    assert saw("mixed", {"nvidia.com/2571": 1, "nvidia.com/GRID_T4-1Q": 1}) == [
        {
            "PCI_RESOURCE_NVIDIA_COM_2571": "0000:84:00.0",
            "MDEV_PCI_RESOURCE_NVIDIA_COM_GRID_T4-1Q": vgpu,
        },
        ["7", "9", "vfio"],
    ]
    (sysfs.dev / "vfio/129").unlink()
    wait_for(lambda: offered("A100") == "2", "the card to turn unhealthy")


def test_the_readmes_install_command_gives_cards_to_the_example_pods(running_cluster, monkeypatch):
    """It replaces the release, so it comes last. The audit knows only the usual cards."""
    kube = running_cluster
    monkeypatch.chdir(CHECKOUT)
    kube.cluster.helm("uninstall", "gpuslice", "--namespace=gpuslice")
    wait_for(lambda: not kube.get("/api/v1/namespaces/gpuslice/pods")["items"], "our pods to go")
    ((_, *arguments),) = commands_in(CHECKOUT / "README.md", "helm")
    kube.cluster.helm(*arguments)
    kube.create(*yaml.safe_load_all((CHECKOUT / "examples/pods.yaml").read_text()))
    wait_for(lambda: list(kube.phases().values()) == ["Running"] * 4, "the examples to run")
    assert kube.limits_seen("train", "train") == [45459]
