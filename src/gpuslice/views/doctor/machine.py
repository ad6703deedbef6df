"""The checks of this machine, with those of a Kubernetes node if it is one."""

import os
import socket
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpuslice.agent.checks import usage
from gpuslice.agent.checks.findings import Check, Finding
from gpuslice.agent.checks.host import Host, Unreadable
from gpuslice.agent.checks.node import AS_ROOT, node_findings
from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.core.model.errors import InputError
from gpuslice.hardware.driver import nvml
from gpuslice.hardware.driver.activity import driver_major
from gpuslice.limiter.files import library
from gpuslice.limiter.preload import preloading
from gpuslice.local.queue.caps import read_caps
from gpuslice.local.store.state import STATE_VARIABLE, State
from gpuslice.views.doctor.report import Report, make_report

DRIVER = Check("driver")
CARDS = Check("cards")
LIMITER = Check("limiter")
STATE = Check("state-folder")
NODE = Check("kubelet")

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel fixes this number


def examine_machine(settings: NodeSettings, state_folder: Path) -> Report:
    """Runs every check of this machine, with cards and driver from NVML, not from `settings`."""
    try:
        with nvml.session():
            driver, survey = driver_major(), nvml.survey()
    except InputError as error:
        fix = (
            "Install NVIDIA's driver and load it, until `nvidia-smi` works. In the agent's pod, "
            "set the Helm value agent.driverRoot: /run/nvidia/driver under the GPU Operator."
        )
        findings = [DRIVER.problem(f"NVML does not start: {error.__cause__ or error}.", fix)]
    else:
        settings = replace(settings, driver=driver, cards=tuple(r.card for r in survey.readings))
        findings = [DRIVER.ok(f"NVML answers, with driver {driver or 'unknown'}.")]
        findings += check_cards(survey)
    findings.append(check_limiter())
    if settings.host_root == Path("/"):  # nobody uses `gpuslice run` in the agent's pod
        refusal = check_booking(state_folder) if settings.cards else None
        findings.append(refusal or check_state_folder(state_folder))
    findings += _as_node_or_workstation(settings)
    name = os.environ.get("NODE_NAME") or socket.gethostname()
    return make_report("machine", name, ((name, each) for each in findings))


def check_cards(survey: nvml.Survey) -> list[Finding]:
    see_log = "Look for Xid errors in `dmesg`, and reset the card or reboot."
    found = [
        CARDS.problem(f"Card {index} cannot be read: {cause}.", see_log)
        for index, cause in (survey.failures or {}).items()
    ]
    if not (survey.readings or found):
        return [CARDS.problem("NVML lists no card.", "Check `nvidia-smi -L` and `dmesg`.")]
    for reading in survey.readings:
        card, index = reading.card, reading.card.index
        if reading.needs_reset:
            fix = f"Stop its processes and run `nvidia-smi --gpu-reset -i {index}`."
            found.append(CARDS.problem(f"Card {index} has failed memory to remap.", fix))
        if card.max_tenants <= 1:
            what = "only one process" if card.max_tenants else "no process"
            fix = f"Unless it hosts vGPUs, run `nvidia-smi -i {index} -c DEFAULT`."
            found.append(CARDS.warning(f"Card {index} is in a mode that allows {what}.", fix))
        if card.mig and not card.instances:
            fix = f"Make some, give the agent --dynamic-mig, or run `nvidia-smi -i {index} -mig 0`."
            found.append(CARDS.warning(f"Card {index} is in MIG mode with no instance.", fix))
        if card.total_mib is None:
            fix = "Ask for whole cards on it."
            found.append(CARDS.unknown(f"NVML does not tell card {index}'s memory.", fix))
    models = Counter(reading.card.model for reading in survey.readings)
    return found or [CARDS.ok(", ".join(f"{n} x {model}" for model, n in models.items()) + ".")]


def check_limiter() -> Finding:
    try:
        preloading(library(), os.environ)
    except (InputError, OSError) as error:
        return LIMITER.problem(
            f"It does not load: {error}.",
            "Reinstall gpuslice's wheel for this processor, on a file system without noexec.",
        )
    return LIMITER.ok("It loads into a trial process.")


def check_booking(folder: Path) -> Finding | None:
    try:
        State(folder).refuse_if_blind()
        read_caps()
    except (InputError, OSError) as error:
        return STATE.problem(f"`run` refuses every job: {error}.", "See docs/one-machine.md.")
    return None


def check_state_folder(folder: Path) -> Finding:
    create = f"As root, run `install -d -m 1777 {folder}`, or set {STATE_VARIABLE} for all users."
    try:
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        mode = nearest.stat().st_mode
    except OSError as error:
        return STATE.problem(f"{folder} cannot be reached: {error.strerror}.", create)
    if not stat.S_ISDIR(mode):
        return STATE.problem(f"{nearest} is not a folder.", f"Remove it, or set {STATE_VARIABLE}.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        return STATE.problem(f"You cannot write in {nearest}, so `run` cannot book.", create)
    if nearest != folder:
        return STATE.ok(f"The first `gpuslice run` will create {folder}.")
    if not mode & (stat.S_IWOTH | stat.S_IWGRP):
        return STATE.warning(f"Only its owner can book in {folder}.", create)
    if not mode & stat.S_ISVTX:
        return STATE.warning(f"Users can remove each other's bookings in {folder}.", create)
    return STATE.ok(f"Users can book in {folder}.")


def check_run_usage(driver: int, pid_namespace: str | None) -> Finding:
    if not driver:
        return usage.NO_DRIVER
    if driver >= usage.FIRST_DRIVER_WITH_OWN_PIDS or pid_namespace == _HOST_PID_NAMESPACE:
        return usage.USAGE.ok(f"Driver {driver} gives the exact source `process-list`.")
    return usage.USAGE.warning(
        f"In a container, driver {driver} gives only the source `estimate`, which may be too low.",
        f"{usage.UPGRADE_DRIVER} Or share the host's pids, as `docker run --pid=host` does.",
    )


def _as_node_or_workstation(settings: NodeSettings) -> Iterator[Finding]:
    """A node's checks if kubelet's socket listens. A process is no proof: kind runs one too."""
    host, folder = Host(settings.host_root), settings.plugin_folder
    registry = folder / "kubelet.sock"
    try:
        listener, was_there = host.listener(registry), host.exists(registry)
    except Unreadable as error:
        yield NODE.unknown(f"This may be a Kubernetes node, but {error}.", AS_ROOT)
    else:
        if listener is not None:
            yield from node_findings(settings).findings
            return
        found = f"No kubelet listens in {folder}, so the checks of a node are left out."
        if was_there or settings.host_root != Path("/"):  # only a node is looked at from a pod
            yield NODE.unknown(
                found, "Start kubelet, or set agent.devicePluginDir (--device-plugin-dir)."
            )
        else:
            yield NODE.ok(found)
    namespace = None
    with suppress(OSError):
        namespace = str(Path("/proc/self/ns/pid").readlink())
    yield check_run_usage(settings.driver, namespace)
