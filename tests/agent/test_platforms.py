"""What differs between clusters: how cards reach a container, where the driver is, and taints."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jsonpatch
import msgspec
import pytest

from gpuslice.agent.container import injection
from gpuslice.agent.container.edits import Containers
from gpuslice.agent.grants.guard import Refusal
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.core.model.grants import Grant, instance_grant
from gpuslice.core.model.requests import Request
from gpuslice.dialects.switches import Switches
from gpuslice.kube.claims import DeviceClass
from gpuslice.kube.objects import Pod, Taint
from gpuslice.scheduler.webhook.mutate import Rules, admit
from gpuslice.simulator.machine import SimulatedMachine, driver_library
from tests.builders import asking, cards, container, manifest, mig_node, node
from tests.conftest import assert_one_clear_error, gpuslice
from tests.views.dumps import Dump

CARDS = cards(8000, 8000, minor=5)
GRANT = Grant(container="main", uuid=CARDS[1].uuid, index=1, memory_mib=1000)


def given(folder, chosen, grant=GRANT):
    record = Record(uid="u", pod="default/p", grants=(grant,))
    return Containers(folder, folder, RecordStore(folder), chosen).describe(
        record, "main", {"A": "b"}, CARDS
    )


def test_nvidias_runtime_can_be_asked_to_describe_the_card_itself(tmp_path):
    found = given(tmp_path, injection.ByVariable(injection.RUNTIME_CDI_PREFIX))
    assert found.env == {"A": "b", "NVIDIA_VISIBLE_DEVICES": f"runtime.nvidia.com/gpu={GRANT.uuid}"}


def test_without_a_runtime_a_container_gets_its_device_nodes_and_the_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSLICE_DEVFS", str(tmp_path))
    (tmp_path / "nvidia-modeset").touch()
    chosen = injection.ByDevices(tmp_path / "driver")
    found = given(tmp_path, chosen)
    names = [each.removeprefix("/dev/") for each in found.devices]
    assert names == ["nvidia5", "nvidiactl", "nvidia-uvm", "nvidia-modeset"]
    mounts = {each.container_path: (each.host_path, each.read_only) for each in found.mounts}
    assert mounts["/usr/local/nvidia"] == (str(tmp_path / "driver"), True)
    assert "/etc/ld.so.preload" in mounts
    (card,) = mig_node(["1g.5gb"]).cards
    with pytest.raises(Refusal, match="cannot give MIG"):
        given(tmp_path, chosen, instance_grant(Request(container="main"), card, card.instances[0]))


def test_the_drivers_libraries_are_also_put_where_every_image_looks(tmp_path):
    wanted = ["libcuda.so.1", "libnvidia-gpucomp.so.580.65.06", "libnvidia-nvvm.so.4"]
    others = ["libcuda.so", "libcuda.so.580.65.06", "libEGL.so.1"]
    for name in ("bin/nvidia-smi", *(f"lib64/{each}" for each in wanted + others)):
        (tmp_path / "driver" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "driver" / name).touch()
    found = injection.ByDevices(Path("/driver"), tmp_path).give((GRANT,), CARDS)
    assert {each.container_path: each.host_path for each in found.mounts} == {
        "/usr/local/nvidia": "/driver",
        "/usr/bin/nvidia-smi": "/driver/bin/nvidia-smi",
        **{f"/usr/{lib}/{n}": f"/driver/lib64/{n}" for lib in ("lib", "lib64") for n in wanted},
    }
    assert "LD_LIBRARY_PATH" not in found.env


@pytest.mark.parametrize(
    ("claimed", "more", "expected"),
    [
        ("nvidia.com/gpu", {}, "gpuslice-claims"),
        ("example.com/nic", {}, "gpuslice"),
        (
            "nvidia.com/gpu",
            {"resourceClaims": [{"name": "n", "resourceClaimName": "n"}]},
            "gpuslice",
        ),
    ],
)
def test_a_limit_that_a_device_class_has_claimed_is_kept_from_the_dra_plugin(
    claimed, more, expected
):
    rules = Rules("gpuslice")
    found = {"metadata": {"name": "theirs"}, "spec": {"extendedResourceName": claimed}}
    rules.claims.see_class(msgspec.convert(found, DeviceClass))
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]
    raw = manifest("p", asking({"nvidia.com/gpu": 1, claimed: 1}), volumes=volumes, **more)
    admitted = jsonpatch.apply_patch(raw, admit(msgspec.convert(raw, Pod), raw, rules).patch)
    assert admitted["spec"]["schedulerName"] == expected


def test_the_driver_is_found_under_its_root_through_an_absolute_link(tmp_path):
    machine, root = SimulatedMachine.create(tmp_path, node(8000)), tmp_path / "root"
    variables = {"GPUSLICE_SIM_DIR": str(machine.folder), "GPUSLICE_DRIVER_ROOT": str(root)}
    assert_one_clear_error(gpuslice("usage", env=variables), str(root), "agent.driverRoot")
    for folder in ("lib64", "etc"):
        (root / folder).mkdir(parents=True)
    shutil.copy(driver_library("libnvidia-ml.so.1"), root / "etc/real.so")
    (root / "lib64/libnvidia-ml.so.1").symlink_to("/etc/real.so")
    found = json.loads(gpuslice("top", "--local", "-o", "json", env=variables).stdout)
    assert [card["total_mib"] for card in found["cards"]] == [8000]


def test_gpu_pods_get_tolerations_and_a_runtime_class_once_and_keep_their_own():
    rules = Rules("gpuslice", Switches(tolerated=("nvidia.com/gpu",)), runtime_class="nvidia")

    def admitted(raw):
        return jsonpatch.apply_patch(raw, admit(msgspec.convert(raw, Pod), raw, rules).patch)

    own = {"key": "a", "effect": "NoExecute", "tolerationSeconds": 5}
    once = admitted(manifest("p", 1000, tolerations=[own]))
    added = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    assert (once["spec"]["tolerations"], once["spec"]["runtimeClassName"]) == (
        [own, added],
        "nvidia",
    )
    assert admitted(once) == once
    assert admitted(manifest("p", 1000, runtimeClassName="x"))["spec"]["runtimeClassName"] == "x"
    assert admitted(plain := manifest("p", container())) == plain


def test_a_plan_can_count_on_those_tolerations(tmp_path):
    dump = Dump(node(8000))
    dump.nodes["a"].spec.taints = [Taint("nvidia.com/gpu", "NoSchedule")]
    pods = json.dumps([manifest("gpu", 1000), manifest("plain", container())])

    def statuses(*flags):
        command = ("plan", "--cluster", dump.save(tmp_path), "-o", "json", *flags, "-")
        return [
            each["status"] for each in json.loads(gpuslice(*command, stdin=pods).stdout)["pods"]
        ]

    assert statuses() == ["waiting", "waiting"]
    assert statuses("--tolerate", "nvidia.com/gpu") == ["placed", "waiting"]


WATCHED = """
import asyncio, os, signal
from gpuslice.agent.watchdog import die_if_stalled
async def main():
    watching = asyncio.create_task(die_if_stalled(2))
    await asyncio.sleep(3)
    print("alive", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
asyncio.run(main())
"""


def test_the_watchdog_spares_an_agent_that_runs_and_kills_one_that_is_stopped():
    done = subprocess.run([sys.executable, "-c", WATCHED], capture_output=True, check=False)
    assert (done.stdout, done.returncode) == (b"alive\n", -signal.SIGKILL)


@pytest.mark.parametrize("flags", [[], ["--tls-cert=a"], ["--tls-secret=a", "--tls-key=b"]])
def test_the_scheduler_needs_exactly_one_source_of_certificates(flags):
    assert_one_clear_error(gpuslice("scheduler", *flags), "--tls-secret")
