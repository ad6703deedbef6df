"""Which pod and container a process is in. The agent needs the host's pid namespace to see them."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

# kubelet names a pod's cgroup after its UID. The systemd driver turns the dashes to underscores.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
# The runtime names the one below after the container, perhaps with a prefix and `.scope`.
_CONTAINER = re.compile(_POD_UID.pattern + r"(?:\.slice)?[/:][^/\n]*?([0-9a-f]{64})[^/\n]*")
_INNER_PID = re.compile(r"^NSpid:\t\d+\t(\d+)", re.M)
_MOST_REMEMBERED = 512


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
    return next((each for each in _containers_in(text) if each.pod in pods), None)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _containers_in(text: str) -> tuple[Membership, ...]:
    found = (
        Membership(
            match[1].replace("_", "-"),
            match[2],
            line[3 : match.end()] if line.startswith("0::") else None,
        )
        for line in sorted(text.split("\n"), key=lambda line: not line.startswith("0::"))
        for match in _CONTAINER.finditer(line)
    )
    return tuple(dict.fromkeys(found))  # cgroup v1 repeats each for every controller


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


@dataclass(frozen=True)
class CardUser:
    """A process that NVML lists. It has reached its container by then, and stays there."""

    cgroups: str = ""
    pod: str | None = None
    inner_pid: int = 0  # in its container; the same, if that shares the host's pids


def card_user(pid: int) -> CardUser:
    try:
        folder = os.stat(f"/proc/{pid}")  # noqa: PTH116 - a Path costs more than the call
    except OSError:
        return CardUser(inner_pid=pid)
    return _card_user(pid, folder.st_ino, folder.st_ctime_ns)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _card_user(pid: int, *_identity: int) -> CardUser:
    """A later process with the same pid has another folder in /proc."""
    cgroups, inner = _read(pid, "cgroup"), _INNER_PID.search(_read(pid, "status"))
    return CardUser(cgroups, pod_in_cgroups(cgroups), int(inner[1]) if inner else pid)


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


def all_pids() -> Iterator[int]:
    return (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())


def pods_with_processes() -> set[str]:
    return {uid for uid in map(pod_of, all_pids()) if uid is not None}


def cgroup_v2_root() -> Path | None:
    mounts = (line.split(" ") for line in _read(os.getpid(), "mounts").split("\n"))
    return next((Path(fields[1]) for fields in mounts if fields[2:3] == ["cgroup2"]), None)
