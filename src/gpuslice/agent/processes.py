"""Which pod and container a process is in. The agent needs the host's pid namespace to see them."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

# kubelet names a pod's cgroup after its UID. The systemd driver turns the dashes to underscores.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
# The runtime names the one below after the container, perhaps with a prefix and `.scope`.
_CONTAINER = re.compile(_POD_UID.pattern + r"(?:\.slice)?[/:][^/\n]*?([0-9a-f]{64})[^/\n]*")


@dataclass(frozen=True)
class Membership:
    pod: str
    container_id: str
    cgroup: str | None  # the container's own, where it has one under cgroup v2


def pod_in_cgroups(text: str) -> str | None:
    """The innermost, since the node may itself be a pod."""
    found = _POD_UID.findall(text)
    return found[-1].replace("_", "-") if found else None


def container_in_cgroups(text: str, pods: Collection[str]) -> Membership | None:
    """The outermost among `pods`, since a container may make cgroups of any name below its own."""
    for line in sorted(text.split("\n"), key=lambda line: not line.startswith("0::")):
        for match in _CONTAINER.finditer(line):
            if (uid := match[1].replace("_", "-")) in pods:
                cgroup = line[3 : match.end()] if line.startswith("0::") else None
                return Membership(uid, match[2], cgroup)
    return None


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def pod_of(pid: int) -> str | None:
    return pod_in_cgroups(_read(pid, "cgroup"))


def container_of(pid: int, pods: Collection[str]) -> Membership | None:
    return container_in_cgroups(_read(pid, "cgroup"), pods)


def limited_as(pid: int, uid: str) -> str | None:
    """The container whose limits file is mounted for the process."""
    found = re.search(
        rf"/pods/{uid}/([^/ ]+)\.limits /etc/gpuslice/limits ", _read(pid, "mountinfo")
    )
    return found[1] if found else None


def pid_in_container(pid: int) -> int:
    """The same, if the container shares the host's pids."""
    found = re.search(r"^NSpid:\t\d+\t(\d+)", _read(pid, "status"), re.M)
    return int(found[1]) if found else pid


def all_pids() -> Iterator[int]:
    return (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())


def pods_with_processes() -> set[str]:
    return {uid for uid in map(pod_of, all_pids()) if uid is not None}


def cgroup_v2_root() -> Path | None:
    mounts = (line.split(" ") for line in _read(os.getpid(), "mounts").split("\n"))
    return next((Path(fields[1]) for fields in mounts if fields[2:3] == ["cgroup2"]), None)
