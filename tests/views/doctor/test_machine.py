"""`gpuslice doctor` on one machine."""

import json
import os
from pathlib import Path

import pynvml
from msgspec.structs import replace

from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.hardware.driver.nvml import Reading, Survey
from gpuslice.views.doctor import machine
from tests.conftest import CHECKOUT, assert_one_clear_error, gpuslice
from tests.views.doctor.hosts import ACCEPT, CARDS, CONFIG, expect, with_nvidia

SIMULATED = ("--simulate", CHECKOUT / "examples/cluster.yaml")


def test_a_workstation_gets_no_kubernetes_problem(tmp_path):
    done = gpuslice("doctor", *SIMULATED, "--device-plugin-dir", tmp_path / "absent", "-o", "json")
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert {each["check"]: each["status"] for each in report["findings"]} == dict.fromkeys(
        ["driver", "cards", "limiter", "state-folder", "kubelet", "usage-source"], "ok"
    )
    assert report["findings"][1]["found"] == "2 x NVIDIA L40S."
    assert list(report["findings"][1]) == ["check", "status", "subjects", "found", "fix"]


def test_nvidia_plugin_87_from_inside_the_agents_pod(host):
    host.write(CONFIG, with_nvidia())
    before = sorted(host.root.rglob("*"))
    variables = {"GPUSLICE_HOST_ROOT": str(host.root), "GPUSLICE_HANDOVER": "env"}
    done = gpuslice("doctor", "--local", *SIMULATED, env=variables)
    assert (done.returncode, done.stderr) == (1, "")
    assert "problem  card-isolation" in done.stdout
    assert ACCEPT in done.stdout
    assert "agent.handover=cdi" in done.stdout
    assert "Problems: 1. Warnings: 0. Unknown: 0." in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert sorted(host.root.rglob("*")) == before


def test_a_host_root_that_is_not_there_is_unusable_input(tmp_path):
    done = gpuslice("doctor", "--local", "--host-root", tmp_path / "absent")
    assert_one_clear_error(done, "--host-root", "absent")


def test_with_no_driver_and_a_stopped_kubelet_the_rest_is_still_checked(host, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    host.sockets["kubelet.sock"].close()
    folder = host.path("/var/lib/kubelet")
    settings = NodeSettings(cards=(), driver=0, cdi_kind=None, cdi_dirs=(), kubelet_dir=folder)
    findings = machine.examine_machine(settings, host.root / "state").findings
    expect(findings, "driver", "problem", "Not Found", "agent.driverRoot")
    expect(findings, "usage-source", "unknown")
    expect(findings, "kubelet", "unknown", "Start kubelet")
    expect(findings, "limiter", "ok")
    assert not (host.root / "state").exists()


def test_cards_that_cannot_be_shared():
    def check(needs_reset=False, **fields):
        reading = Reading(replace(CARDS[1], **fields), 0, {}, needs_reset=needs_reset)
        return machine.check_cards(Survey([reading], {}))

    expect(check(), "cards", "ok")
    expect(check(needs_reset=True), "cards", "problem", "--gpu-reset -i 1")
    expect(check(max_tenants=1), "cards", "warning", "-c DEFAULT")
    expect(check(mig=True), "cards", "warning", "--dynamic-mig")
    expect(check(total_mib=None), "cards", "unknown")
    expect(machine.check_cards(Survey([], {0: "GPU is lost"})), "cards", "problem", "GPU is lost")
    expect(machine.check_cards(Survey([], None)), "cards", "problem", "no card")


def test_a_limiter_that_does_not_load(tmp_path, monkeypatch):
    (tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setattr(machine, "library", lambda: tmp_path / "broken.so")
    expect([machine.check_limiter()], "limiter", "problem", "broken.so")


def test_a_machine_where_run_could_not_see_other_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSLICE_DEVFS", str(tmp_path))
    assert machine.check_booking(tmp_path) is None
    monkeypatch.delenv("GPUSLICE_STATE_DIR")
    expect([machine.check_booking(tmp_path)], "state-folder", "problem", "GPUSLICE_STATE_DIR")


def test_the_state_folder(tmp_path, monkeypatch):
    def check(folder: Path, status, *words):
        expect([machine.check_state_folder(folder)], "state-folder", status, *words)

    check(folder := tmp_path / "shared", "ok", "will create")
    folder.mkdir()
    for mode, status in ((0o755, "warning"), (0o777, "warning"), (0o1777, "ok")):
        folder.chmod(mode)
        check(folder, status)
    (folder / "file").touch()
    check(folder / "file/state", "problem", "not a folder")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    check(folder, "problem", "install -d -m 1777")


def test_an_old_driver_is_exact_only_with_the_hosts_pids():
    expect([machine.check_run_usage(550, "pid:[4026531836]")], "usage-source", "ok")
    expect([machine.check_run_usage(550, "pid:[4026532001]")], "usage-source", "warning", "565")


def test_a_wrong_driver_root_is_named(tmp_path):
    flags = ("--local", "--device-plugin-dir", tmp_path / "absent", "-o", "json")
    done = gpuslice("doctor", *flags, env={"GPUSLICE_DRIVER_ROOT": str(tmp_path)})
    found = {each["check"]: each["found"] for each in json.loads(done.stdout)["findings"]}
    assert f"there is no libnvidia-ml.so.1 under {tmp_path}" in found["driver"]
