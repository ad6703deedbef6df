"""What kubelet's APIs do not tell us, from the command line and files of the running kubelet.

Its `configz` endpoint has the settings too, but the right to read that is far wider.
"""

import re
import socket
import struct
from itertools import chain
from pathlib import Path

import msgspec
import yaml

from gpuslice.core.model.cards import Alignment, TopologyPolicy
from gpuslice.core.model.errors import InputError
from gpuslice.files.warnings import warn_once
from gpuslice.hardware.sysfs import cpus_in

_CREDENTIALS = struct.Struct("3i")


class _PodCpus(msgspec.Struct, rename="camel"):
    cpu_set: str = ""


class CpuState(msgspec.Struct, rename="camel"):
    """kubelet always writes the first two, and leaves the others out while they are empty."""

    policy_name: str
    default_cpu_set: str
    entries: dict[str, dict[str, str]] = {}
    pod_entries: dict[str, _PodCpus] = {}  # for pods with pod-level resources


class _CpuCheckpoint(msgspec.Struct):
    data: str | None = None


class _DeviceEntry(msgspec.Struct):
    uid: str = msgspec.field(name="PodUID")
    resource: str = msgspec.field(name="ResourceName")
    ids_by_numa: dict[str, list[str]] = msgspec.field(name="DeviceIDs")


class _DeviceData(msgspec.Struct):
    entries: list[_DeviceEntry] | None = msgspec.field(name="PodDeviceEntries")


class _DeviceCheckpoint(msgspec.Struct):
    data: _DeviceData = msgspec.field(name="Data")


def listener_pid(path: Path) -> int:
    """The pid that listens on a Unix socket, or 0 if it is in a pid namespace we cannot see."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(path))
        answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(answer)[0])


def topology_settings(process: Path) -> Alignment:
    """The topology manager's settings, from kubelet's folder in /proc: flags, drop-ins, config."""
    try:
        line = (process / "cmdline").read_text(errors="replace")
        flags = {
            name: _flag(line, f"topology-manager-{name.lower()}") for name in ("Policy", "Scope")
        }
        if not (flags["Policy"] or Path(line.partition("\0")[0]).name.startswith("kubelet")):
            raise InputError("it is part of another program")
        config: dict[str, str] = {}
        for path in _config_files(process, line):
            config |= yaml.safe_load(path.read_bytes()) or {}
        policy, scope = (
            flag or config.get(f"topologyManager{name}") for name, flag in flags.items()
        )
        return Alignment(policy=TopologyPolicy(policy or "none"), pod_scope=scope == "pod")
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(" ".join(str(error).split())) from error


def cpu_state(checkpoint: bytes) -> CpuState:
    """From 1.37 the state is JSON text in `data`, and the top level is a copy for rollbacks."""
    data = msgspec.json.decode(checkpoint, type=_CpuCheckpoint).data
    return msgspec.json.decode(data or checkpoint, type=CpuState)


def cpus_by_pod(state: Path) -> dict[str, set[int]]:
    """Each pod's exclusive CPUs by UID, with init containers', which pod-resources leaves out."""
    try:
        found = cpu_state(state.read_bytes())
    except (OSError, msgspec.MsgspecError) as error:
        warn_once(f"init containers' CPUs are not counted, since {state} cannot be read: {error}")
        return {}
    cpus = {uid: cpus_in(",".join(each.values())) for uid, each in found.entries.items()}
    for uid, pod in found.pod_entries.items():
        cpus[uid] = cpus.get(uid, set()) | cpus_in(pod.cpu_set)
    return cpus


def device_owners(checkpoint: Path, resource: str) -> dict[str, set[str]]:
    """The UIDs of the pods that have each device. The pod-resources API gives only names."""
    try:
        entries = msgspec.json.decode(checkpoint.read_bytes(), type=_DeviceCheckpoint).data.entries
    except (OSError, msgspec.MsgspecError) as error:
        warn_once(f"pods are told apart by name alone, since {checkpoint} cannot be read: {error}")
        return {}
    owners: dict[str, set[str]] = {}
    for entry in entries or ():
        if entry.resource == resource:
            for device in chain.from_iterable(entry.ids_by_numa.values()):
                owners.setdefault(device, set()).add(entry.uid)
    return owners


def _config_files(process: Path, line: str) -> list[Path]:
    def as_it_sees(name: str) -> Path:
        return process / ("root" if name.startswith("/") else "cwd") / name.lstrip("/")

    main, folder = _flag(line, "--config"), _flag(line, "--config-dir")
    drop_ins = sorted(as_it_sees(folder).rglob("*.conf")) if folder else []
    return [as_it_sees(main), *drop_ins] if main else drop_ins


def _flag(line: str, name: str) -> str | None:
    values = re.findall(rf"{name}[=\0]([^\0]+)", line)
    return str(values[-1]) if values else None
