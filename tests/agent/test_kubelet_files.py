"""kubelet's folders and its checkpoint of CPUs, as platforms and versions have them."""

import json
from pathlib import Path

import pytest

from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.agent.kubelet_files import cpus_by_pod
from tests.conftest import assert_one_clear_error, gpuslice
from tests.views.doctor.hosts import FakeHost

EMPTY = {"policyName": "static", "defaultCpuSet": "0,6-7"}
STATE = EMPTY | {"entries": {"u": {"init": "1-2", "main": "2-3"}}}


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        (EMPTY, {}),
        (STATE, {"u": {1, 2, 3}}),
        (EMPTY | {"data": json.dumps(STATE)}, {"u": {1, 2, 3}}),
        ({"data": json.dumps(STATE), "dataChecksum": 1}, {"u": {1, 2, 3}}),
        (STATE | {"podEntries": {"u": {"cpuSet": "1-4"}}}, {"u": {1, 2, 3, 4}}),
        (EMPTY | {"podEntries": {"v": {"cpuSet": "5"}}}, {"v": {5}}),
        ({"policyName": "static", "state": STATE}, None),
        (STATE | {"data": "{"}, None),
    ],
)
def test_cpus_are_read_from_each_format_and_an_unknown_one_is_named(
    tmp_path, caplog, checkpoint, expected
):
    (tmp_path / "state").write_text(json.dumps(checkpoint))
    assert cpus_by_pod(tmp_path / "state") == (expected or {})
    assert ("cannot be read" in caplog.text) == (expected is None)


def test_doctor_follows_a_kubelet_with_another_root_and_the_newest_checkpoint(tmp_path):
    host, root = FakeHost(tmp_path), Path("/var/lib/k0s/kubelet")
    host.path("/var/lib/kubelet/cpu_manager_state").unlink()
    host.write(f"{root}/cpu_manager_state", json.dumps({"data": json.dumps(STATE)}))
    for check in ("kubelet-policy", "device-plugins"):
        host.expect(check, "ok", kubelet_dir=root)


def test_the_plugins_folder_follows_the_root_only_where_it_is_there(tmp_path):
    def folder(**more):
        known = {"cdi_kind": None, "cdi_dirs": (), "host_root": tmp_path}
        return str(NodeSettings(kubelet_dir=Path("/k"), **known, **more).plugin_folder)

    assert folder() == "/var/lib/kubelet/device-plugins"
    (tmp_path / "k/device-plugins").mkdir(parents=True)
    assert (folder(), folder(device_plugin_dir=Path("/p"))) == ("/k/device-plugins", "/p")


def test_an_agent_that_is_given_the_wrong_root_says_so(tmp_path):
    (tmp_path / "kubelet.sock").touch()
    done = gpuslice("agent", "--kubelet-dir", tmp_path, "--device-plugin-dir", tmp_path)
    assert_one_clear_error(done, "--root-dir", "agent.kubeletDir")
