import asyncio
import signal
import subprocess
from unittest.mock import AsyncMock, Mock

import pytest

from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.device_plugin.passthrough import Passthrough, resource_names
from gpuslice.agent.grants.guard import Refusal
from gpuslice.hardware import vfio
from gpuslice.simulator.machine import LIBRARIES, driver_library
from testbed.host import wait_for
from tests.conftest import GPUSLICE, assert_one_clear_error, gpuslice
from tests.faults import Sysfs

PCI_IDS = """\
# A comment
10dd  Another maker
\t1eb8  Not this one
10de  NVIDIA Corporation
\t1eb8  TU104GL [Tesla T4]
\t\t10de 12a2  A subsystem
\t2571  GA106 [RTX A2000 12GB]
# Another comment
\t1db4  GV100GL [Tesla V100-PCIE 16GB/x.y]
\t0001  [?]
10df  A third maker
\t2571  Nor this one
"""
A2000 = "nvidia.com/GA106_RTX_A2000_12GB"


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSLICE_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setenv("GPUSLICE_DEVFS", str(tmp_path / "dev"))
    return Sysfs(tmp_path)


@pytest.fixture
def pods():
    """What kubelet lists: the devices by pod, container and resource."""
    return {}


@pytest.fixture
def plugin(tmp_path, pods):
    kubelet = Mock(Kubelet, registry=tmp_path, list_devices=AsyncMock(return_value=pods))
    (tmp_path / "pci.ids").write_text(PCI_IDS)
    return Passthrough(kubelet, resource_names(tmp_path / "pci.ids", ["20B0=nvidia.com/A100"]))


def offers(plugin):
    return {
        name: list(map(tuple, devices)) for name, devices in plugin.see(vfio.find_devices()).items()
    }


def address(bus, function=0):
    return f"0000:{bus:02x}:00.{function}"


def test_names_come_from_the_operator_the_database_or_the_device_id(sysfs, plugin):
    for bus, device in enumerate(("2571", "1eb8", "1db4", "20b0", "2330", "0001")):
        sysfs.pci(address(bus), bus, device, driver="nvgrace_gpu_vfio_pci" if bus else "vfio-pci")
    names = [A2000, "TU104GL_TESLA_T4", "GV100GL_TESLA_V100PCIE_16GB_X_Y", "A100", "2330", "0001"]
    assert list(offers(plugin)) == [A2000, *(f"nvidia.com/{name}" for name in names[1:])]


def test_kubevirt_plugin_86_all_four_are_advertised(sysfs, plugin):
    for bus, files in enumerate([{"numa_node": 0}, {"numa_node": 1}, {"numa_node": -1}, {}]):
        sysfs.pci(address(bus), bus, "2571", **files)
    assert offers(plugin) == {
        A2000: [(address(bus), numa, True) for bus, numa in enumerate([0, 1, None, None])]
    }


def test_kubevirt_plugin_67_two_cards_with_audio_functions_are_two_addresses(sysfs, plugin):
    for bus in (1, 2):
        sysfs.pci(address(bus), bus, "2571", "030000")
        sysfs.pci(address(bus, 1), bus, "228e", "040300")
    sysfs.pci(address(3), 3, "22a3", "068000")  # an NVSwitch
    sysfs.pci(address(4), 4, "2571", driver="nvidia")
    sysfs.pci(address(5), 5, "2571", vendor="0x1002")
    assert offers(plugin) == {A2000: [(address(1), None, True), (address(2), None, True)]}
    given = asyncio.run(plugin.allocate(A2000, frozenset({address(1), address(2)})))
    assert dict(given.env) == {
        "PCI_RESOURCE_NVIDIA_COM_GA106_RTX_A2000_12GB": "0000:01:00.0,0000:02:00.0"
    }
    assert [node.container_path for node in given.devices] == [
        "/dev/vfio/vfio",
        "/dev/vfio/1",
        "/dev/vfio/2",
    ]


def test_a_machine_gets_the_files_of_each_interface_that_the_host_has(sysfs, plugin):
    def given():
        handover = asyncio.run(plugin.allocate(A2000, frozenset({address(1), address(2)})))
        return [node.container_path.removeprefix("/dev/") for node in handover.devices]

    (sysfs.dev / "vfio/devices").mkdir()
    for bus in (1, 2):
        (sysfs.pci(address(bus), bus, "2571") / f"vfio-dev/vfio{bus + 4}").mkdir(parents=True)
        sysfs.group_node(f"devices/vfio{bus + 4}")
    by_group = {"vfio/vfio", "vfio/1", "vfio/2"}
    by_iommufd = {"iommu", "vfio/devices/vfio5", "vfio/devices/vfio6"}
    assert sorted(given()) == sorted(by_group)
    (sysfs.dev / "iommu").touch()
    assert sorted(given()) == sorted(by_group | by_iommufd)
    for name in by_group:
        (sysfs.dev / name).unlink()
    assert sorted(given()) == sorted(by_iommufd)
    (sysfs.dev / "vfio/devices/vfio6").unlink()
    with pytest.raises(Refusal, match="is missing"):
        given()


def test_a_renamed_card_keeps_its_name_while_a_machine_has_it(sysfs, plugin, pods):
    def names():
        offered = plugin.see(asyncio.run(plugin.look()))
        return {name: [each.id for each in devices] for name, devices in offered.items()}

    for bus in (1, 2):
        sysfs.pci(address(bus), bus, "2571")
    pods["vms/old"] = {"compute": {"nvidia.com/2571": frozenset({address(1)})}}
    with pytest.raises(Refusal, match=r"a pod has it as nvidia\.com/2571"):
        asyncio.run(plugin.allocate(A2000, frozenset({address(1)})))
    assert names() == {"nvidia.com/2571": [address(1)], A2000: [address(2)]}
    pods.clear()
    assert names() == {A2000: [address(1), address(2)]}


def test_device_files_are_looked_for_on_the_host(sysfs, monkeypatch):
    sysfs.pci(address(1), 1)
    monkeypatch.delenv("GPUSLICE_DEVFS")
    assert [each.nodes for each in vfio.find_devices(sysfs.dev.parent)] == [("vfio/vfio", "vfio/1")]


def test_one_iommu_group_never_goes_to_two_machines(sysfs, plugin, caplog):
    first = sysfs.pci(address(1), 7, "2571")
    sysfs.pci(address(2), 7, "1eb8")
    assert offers(plugin) == {A2000: [(address(1), None, True)]}
    assert (
        "0000:02:00.0 is not offered, since its IOMMU group goes with 0000:01:00.0" in caplog.text
    )
    sysfs.bind(first, None)
    assert offers(plugin) == {A2000: [(address(1), None, False)]}
    assert offers(Passthrough(None, {})) == {}


def test_a_card_is_unhealthy_while_its_group_cannot_be_opened(sysfs, plugin, caplog):
    card = sysfs.pci(address(1), 1, "2571")
    audio = sysfs.pci(address(1, 1), 1, "228e", "040300", driver="snd_hda_intel")

    def healthy():
        return offers(plugin)[A2000][0][2]

    assert not healthy()
    assert "0000:01:00.1 is in its IOMMU group, and is bound to snd_hda_intel" in caplog.text
    sysfs.bind(audio, "vfio-pci")
    assert healthy()
    sysfs.bind(card, "nvidia")
    with pytest.raises(Refusal, match="cannot be passed through: it is gone"):
        asyncio.run(plugin.allocate(A2000, frozenset({address(1)})))
    assert not healthy()
    sysfs.bind(card, "vfio-pci")
    assert healthy()


def test_a_vgpu_takes_its_parents_numa_node(sysfs, plugin):
    parent = sysfs.pci(address(1), 1, "1eb8", driver="nvidia", numa_node=1)
    sysfs.mdev(parent, "aaaa", "GRID T4-1Q", 20)
    sysfs.mdev(sysfs.pci(address(2), 2, driver="i915", vendor="0x8086"), "bbbb", "GVT 4", 21)
    assert offers(plugin) == {"nvidia.com/GRID_T4-1Q": [("aaaa", 1, True)]}


def test_a_garbled_entry_costs_that_fact_or_device_with_a_log_line(sysfs, plugin, caplog):
    sysfs.pci(address(0x11), 1, "2571", numa_node="one")
    sysfs.pci(address(0x12), 2, "25\x0071")
    sysfs.pci(address(0x13), None, "2571")
    (sysfs.pci(address(0x14), 4, "2571") / "class").unlink()
    parent = sysfs.pci(address(0x15), 5, driver="nvidia")
    sysfs.mdev(parent, "empty", "", 6)
    sysfs.mdev(parent, "odd", "GRID (T4)", 7)
    assert offers(plugin) == {A2000: [(address(0x11), None, True)]}
    for words in (
        "numa_node holds 'one'",
        *(f"{name} is not offered" for name in ("12:00.0", "13:00.0", "14:00.0", "empty", "odd")),
    ):
        assert words in caplog.text


def test_a_node_without_the_driver_still_passes_cards_through(sysfs, tmp_path_factory, monkeypatch):
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(driver_library(LIBRARIES[0]).parent)
    )  # with no machine
    kubelet = tmp_path_factory.mktemp("k")
    (kubelet / "device-plugins").mkdir()
    sysfs.pci(address(1), 1)
    command = [*GPUSLICE, "agent", "--passthrough", f"--kubelet-dir={kubelet}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as agent:
        try:
            wait_for(lambda: list(kubelet.glob("device-plugins/gpuslice-*.sock")), "its socket", 30)
        finally:
            agent.send_signal(signal.SIGTERM)
        assert "cards are only passed through" in agent.stderr.read()
    assert agent.returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--passthrough --passthrough-name A100", "write it like 20b0=A100"),
        ("--passthrough --passthrough-name 20b0=gpu", "nvidia.com/gpu is for pods"),
        ("--passthrough --pci-ids /dev/null", "is it a pci.ids file?"),
        ("--passthrough-name 20b0=A100", "need --passthrough"),
    ],
)
def test_a_wrong_flag_is_named(flags, words):
    assert_one_clear_error(gpuslice("agent", *flags.split()), words)
