"""Reading and changing simulated cards through NVML and sysfs, as the agent does."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from msgspec.structs import replace

from gpuslice.core.model.cards import Node
from gpuslice.simulator.machine import SimulatedMachine
from tests.builders import linked_node, mig_node, node
from tests.conftest import CHECKOUT
from tests.faults import GPU_IS_LOST, UNKNOWN_ERROR, set_fault

PRELUDE = "from tests.faults import *; from tests.hardware.on_host import *\n"


class Host:
    def __init__(self, folder, machine):
        self.simulated = SimulatedMachine.create(folder, machine)
        self.folder, self.log = self.simulated.folder, ""

    def _run(self, *arguments):
        environment = self.simulated.environment(os.environ)
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, env=environment, cwd=CHECKOUT, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        self.log = done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def run(self, script):
        return self._run("-c", PRELUDE + textwrap.dedent(script))

    def cards(self):
        """Read twice, since the agent reads them again and again."""
        return self.run("cards(); show(*cards())")[0]

    def instances(self, *changes):
        (found,) = self._run("tests/mig_tool.py", "0", *changes)
        return {int(start): each[0] for start, each in found.items()}

    def numa_file(self, card):
        return self.folder / f"sys/bus/pci/devices/0000:{0x1A + card:x}:00.0/numa_node"


def test_kubevirt_plugin_86_no_numa_node_is_neither_node_0_nor_a_reason_to_drop_the_card(tmp_path):
    host = Host(tmp_path, node(*[8000] * 6))
    for card, text in enumerate([b"0\n", b"1\n", b"-1\n", b"", b"\xff1", b""]):
        host.numa_file(card).write_bytes(text)
    host.numa_file(3).unlink()
    host.numa_file(5).unlink()
    host.numa_file(5).mkdir()
    assert [card.get("numa") for card in host.cards()] == [0, 1, None, None, None, None]
    garbled, unreadable = host.log.splitlines()
    assert "1e:00.0/numa_node holds" in garbled
    assert "1f:00.0/numa_node cannot be read" in unreadable


def test_a_card_has_the_facts_that_selectors_ask_about(tmp_path):
    host = Host(tmp_path, node(8000, 8000, model="NVIDIA GeForce RTX 4090"))
    listed = host.numa_file(0).parent
    real = host.folder / "sys/devices/pci0000:17/0000:17:01.0" / listed.name
    real.parent.mkdir(parents=True)
    listed.symlink_to(listed.rename(real))
    first, second = host.cards()
    assert (first["brand"], first["driver"], first["cuda"]) == ("GeForce", "580.65.06", "13.0")
    assert (first["pcie_root"], second.get("pcie_root")) == ("pci0000:17", None)


@pytest.mark.parametrize(
    "rows",
    [
        ["X NV2 PIX SYS", "NV2 X PXB NODE", "PIX PXB X PHB", "SYS NODE PHB X"],
        [" ".join("X" if a == b else "NV12" for b in range(8)) for a in range(8)],
        ["", ""],
    ],
    ids=["direct", "switch", "unknown"],
)
def test_links_read_through_nvml_are_those_of_the_machine(tmp_path, rows):
    assert [card.get("links", "") for card in Host(tmp_path, linked_node(rows)).cards()] == rows


@pytest.mark.parametrize(
    ("call", "changes"),
    [
        ("nvmlDeviceGetName", {"model": "unknown"}),
        ("nvmlDeviceGetPciInfo_v3", {"numa": None}),
        ("nvmlDeviceGetBrand", {"brand": None}),
        ("nvmlDeviceGetMinorNumber", {"minor": None}),
        ("nvmlDeviceGetCudaComputeCapability", {"capability": None}),
        ("nvmlDeviceGetTopologyCommonAncestor", {"links": "X NV1 -"}),
        ("nvmlDeviceGetNvLinkState", {}),  # the far end tells of the same link
        ("nvmlDeviceGetRemappedRows", {}),
        *(
            (call, None)
            for call in ("nvmlDeviceGetUUID", "nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetMigMode")
        ),
        *(
            (call, None)
            for call in (
                "nvmlDeviceGetComputeMode",
                "nvmlDeviceGetComputeRunningProcesses_v3",
                "all",
            )
        ),
    ],
)
def test_a_failing_call_costs_one_fact_or_one_card_and_is_logged(tmp_path, call, changes):
    linked = linked_node(["X NV1 SYS", "NV1 X PIX", "SYS PIX X"], [1, 1, 1])
    host = Host(
        tmp_path, Node("a", tuple(replace(card, capability=(8, 0)) for card in linked.cards))
    )
    before = host.cards()
    set_fault(host.folder, 0, call, UNKNOWN_ERROR)
    after = host.cards()
    if changes is None:
        assert after == [{**before[1], "links": "- X PIX"}, {**before[2], "links": "- PIX X"}]
    else:
        assert after[0] == {k: v for k, v in (before[0] | changes).items() if v is not None}
        assert (len(after), after[1]) == (3, before[1])
    lines = host.log.splitlines()
    assert lines
    assert len(set(lines)) == len(lines)


def test_compute_instances_share_their_gpu_instances_memory(tmp_path):
    """The layout of the H200 capture."""
    host = Host(tmp_path, mig_node([], model="NVIDIA H200", size=143771))
    host.instances("+3g.71gb@4:1,2", "+2g.35gb@0", "+1g.18gb@2", "+1g.18gb@3")
    ((bookable, found),) = host.run("""
        (card,) = cards()
        found = [(e.profile, e.start, len(e.devices), e.compute) for e in card.instances]
        show(card.bookable_mib, found)
    """)
    assert found == [
        ["2g.35gb", 0, 1, 28],
        ["1g.18gb", 2, 1, 14],
        ["1g.18gb", 3, 1, 14],
        ["3g.71gb", 4, 2, 42],
    ]
    assert bookable == 71168 + 33024 + 2 * 16384


def test_a_user_who_may_not_list_instances_still_sees_the_card(tmp_path):
    host = Host(tmp_path, mig_node(["3g.20gb"]))
    set_fault(host.folder, 0, "nvmlDeviceGetGpuInstances", 4)
    (card,) = host.cards()
    assert (card["mig"], card.get("instances")) == (True, None)


def test_a_card_that_hosts_vgpus_is_not_shared_too(tmp_path):
    host = Host(tmp_path, node(8000, 8000))
    host.numa_file(0).with_name("mdev_supported_types").mkdir()
    assert [card.get("max_tenants") for card in host.cards()] == [0, None]


@pytest.fixture
def dynamic(tmp_path):
    return Host(tmp_path, mig_node("dynamic"))


def test_a_dynamic_instance_is_handed_over_with_its_nodes_and_the_drivers_files(dynamic):
    ((spec, hidden, unmarked),) = dynamic.run(
        """
        agent = Agent()
        agent.provide(agent.arrive(100))
        spec, hidden = specs()[0], agent.survey()
        agent.mark("dynamic-mig", "")
        (card,) = agent.guard.cards
        show(spec, hidden, (card.bookable_mib, card.instances[0].devices))
    """,
    )
    assert (spec["cdiVersion"], spec["containerEdits"]) == ("0.7.0", {"env": ["A=b"]})
    nodes = spec["devices"][0]["containerEdits"]["deviceNodes"]
    assert [(each["path"], each["major"], each["minor"]) for each in nodes] == [
        ("/dev/nvidia0", 195, 0),
        ("/dev/nvidia-caps/nvidia-cap57", 508, 57),
        ("/dev/nvidia-caps/nvidia-cap58", 508, 58),
    ]
    assert (hidden, unmarked) == ([], [4864, []])


def test_an_orphan_that_a_stranger_uses_keeps_its_slices_until_it_can_be_destroyed(dynamic):
    assert dynamic.run(
        """
        agent = Agent()
        agent.provide(old := agent.arrive(30000))
        user = stranger()
        agent.guard.forget_pod(old)
        show(agent.survey(), agent.waits(agent.arrive(100)))
        user.kill(), user.wait()
        show(agent.survey(), agent.mig.made(), specs())
    """,
    ) == [[[["7g.40gb", True]], True], [[], None, []]]
    assert "In use by another client; it is tried again" in dynamic.log


def test_a_fixed_instance_in_use_is_unusable_unless_a_pod_has_it(tmp_path):
    assert Host(tmp_path, mig_node(["3g.20gb"])).run(
        """
        agent = Agent()
        agent.mark("dynamic-mig", "")
        tenant = agent.arrive(100)
        user = stranger()
        show(agent.survey())
        agent.guard.forget_pod(tenant)
        show(agent.survey(), agent.waits(agent.arrive(100)), agent.survey())
    """,
    ) == [[[["3g.20gb", False]]], [[["3g.20gb", True]], True, [["3g.20gb", True]]]]


def test_the_next_pod_need_not_wait_for_a_sweep_of_the_last_ones_instance(dynamic):
    assert dynamic.run(
        """
        agent = Agent()
        agent.provide(old := agent.arrive(100))
        agent.guard.forget_pod(old)
        show(agent.provide(agent.arrive(30000)))
    """,
    ) == [[None]]
    assert dynamic.instances() == {0: "7g.40gb"}


def test_an_operators_instance_is_never_taken_for_ours(dynamic):
    (raced,), (failed, made), (rebooted,) = dynamic.run(
        """
        agent = Agent()
        late = agent.arrive(100)
        operator("+1g.5gb@6")
        show(agent.provide(late))
        agent.guard.forget_pod(late), agent.survey(), operator("-1g.5gb@6"), agent.survey()

        trap = set_fault(folder, 0, "nvmlDeviceCreateGpuInstanceWithPlacement", 23)
        show(agent.provide(again := agent.arrive(100)), agent.mig.made())
        trap.unlink(), agent.provide(again)
        agent = Agent(boot="two", published=agent.mig.made())  # a script has made the same
        show(agent.survey())
    """,
    )
    assert "an instance that gpuslice did not make" in raced
    assert ("Insufficient Resources" in failed, made) == (True, None)
    assert (rebooted, dynamic.instances()) == ([["1g.5gb", False]], {6: "1g.5gb"})


def test_a_running_pods_instance_is_made_again_after_a_reboot(dynamic):
    dynamic.run(
        """
        agent = Agent()
        agent.provide(running := agent.arrive(100))
        operator("-1g.5gb@6")
        agent.provide(running)
    """,
    )
    assert dynamic.instances() == {6: "1g.5gb"}


def test_without_the_agent_a_card_that_needs_a_reset_is_unhealthy_too(tmp_path):
    assert Host(tmp_path, node(8000, 8000)).run(
        """
        from gpuslice.local.machine import survey
        from gpuslice.local.store.state import State
        set_fault(folder, 1, "remap-pending", 1)
        show(*(card.fault for card in survey(State(folder / "jobs")).node.cards))
    """
    ) == [[None, "it has failed memory and needs a reset"]]


def test_faults_and_marks_reach_the_cards_and_are_told_once(tmp_path):
    host = Host(tmp_path, node(8000, 8000))
    assert host.run(
        f"""
        agent = Agent()
        def faults():
            agent.survey()
            show(*(card.fault for card in agent.guard.cards))
        for xid in (13, 31, 43, 45, 68, 109):
            raise_xid(folder, 0, xid)
        raise_xid(folder, 1, 79)
        faults()
        traps = set_fault(folder, 0, "all", {GPU_IS_LOST}), set_fault(folder, 1, "remap-pending", 1)
        faults()
        [trap.unlink() for trap in traps]
        faults()
        agent.mark("cordoned-cards", f"7, {{agent.guard.cards[1].uuid.upper()}}")
        agent.survey()
        show(*(card.cordoned for card in agent.guard.cards))
    """,
    ) == [
        [None, "it reported XID 79"],
        ["NVML cannot read it (GPU is lost)", "it has failed memory and needs a reset"],
        [None, None],
        [False, True],
    ]
    assert host.log.count("gpuslice.io/cordoned-cards has '7'") == 1
    assert host.log.count("--dynamic-mig has '0', where no MIG instance can be made") == 1


@pytest.mark.parametrize("known_by", ["the node", "the pod"])
def test_after_a_wiped_disk_our_instance_is_still_ours(dynamic, known_by):
    assert dynamic.run(f"""
        import shutil
        agent = Agent()
        agent.provide(old := agent.arrive(100))
        made, record = agent.mig.made(), agent.guard.records[old.metadata.uid]
        shutil.rmtree(folder / "agent")
        if {known_by == "the pod"}:
            made = None
            RecordStore(folder / "agent").save(msgspec.structs.replace(record, recovered=True))
        show(Agent(published=made).survey())
    """) == [[[]]]
    assert dynamic.instances() == {}


def test_a_held_pod_keeps_no_instance_alive(dynamic):
    """Or one that is granted overlapping slices could never have them."""
    dynamic.run("""
        agent = Agent()
        agent.provide(old := agent.arrive(100))
        record = agent.guard.records[old.metadata.uid]
        agent.mig.sweep({"held": msgspec.structs.replace(record, waiting=True)})
    """)
    assert dynamic.instances() == {}


def test_an_instances_container_gets_no_limiter_and_no_limit_on_its_card(tmp_path):
    assert Host(tmp_path, mig_node(["3g.20gb", "3g.20gb"])).run("""
        from gpuslice.agent.container.edits import Containers
        from gpuslice.agent.container.injection import ByVariable
        from gpuslice.agent.usage.meter import Meter, Tenant
        agent, store = Agent(), RecordStore(folder / "agent")
        uid = agent.arrive(100).metadata.uid
        record = agent.guard.records[uid]
        given = Containers(folder, folder, store, ByVariable()).describe(record, "main", {})
        (usage,) = Meter(store).measure({uid: Tenant(record, {})}, agent.guard.cards).usages
        show(len(given.mounts), given.env["NVIDIA_VISIBLE_DEVICES"][:4], usage.limit_bytes)
    """) == [[0, "MIG-", None]]


def test_an_instance_with_no_device_is_unusable_and_an_exclusive_mode_is_for_each(tmp_path):
    (card,) = mig_node([]).cards
    host = Host(tmp_path, Node("a", (replace(card, max_tenants=1),)))
    set_fault(host.folder, 0, "nvmlGpuInstanceCreateComputeInstance", UNKNOWN_ERROR)
    with pytest.raises(AssertionError, match="Unknown Error"):
        host.instances("+1g.5gb@0")
    (found,) = host.cards()
    assert ([each["unusable"] for each in found["instances"]], found.get("max_tenants")) == (
        [True],
        None,
    )
