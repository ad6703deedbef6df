"""Which pod and container a process is in. The agent needs the host's pid namespace to see them."""

import os
import re
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from gpuslice.limiter.files import CONTAINER_FOLDER

# kubelet names a pod's cgroup after its UID. The systemd driver turns the dashes to underscores.
POD_CGROUP = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
# The runtime names the one below after the container, perhaps with a prefix and `.scope`.
_MEMBERSHIP = re.compile(POD_CGROUP.pattern + r"(?:(?:\.slice)?[/:][^/\n]*?([0-9a-f]{64}))?")
_INNER_PID = re.compile(r"^NSpid:\t\d+\t(\d+)", re.M)
_USAGE_MAPPING = re.compile(rf" (\S+) (\d+) +{CONTAINER_FOLDER}/usage( \(deleted\))?$", re.M)
_MOST_REMEMBERED = 512


@dataclass(frozen=True)
class Membership:
    pod: str
    container_id: str | None


def membership(cgroups: str, pods: Container[str]) -> Membership | None:
    """The outermost of `pods` that these cgroups are in, and the container. The node may itself be
    a pod of another cluster, and a container may make cgroups of any name below its own."""
    return next((each for each in _memberships(cgroups) if each.pod in pods), None)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _memberships(cgroups: str) -> tuple[Membership, ...]:
    found = (
        Membership(match[1].replace("_", "-"), match[2])
        for line in sorted(cgroups.split("\n"), key=lambda line: not line.startswith("0::"))
        for match in _MEMBERSHIP.finditer(line)
    )
    return tuple(dict.fromkeys(found))  # cgroup v1 repeats each for every controller


def _read(pid: int | str, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


@dataclass(frozen=True)
class CardUser:
    """A process that NVML lists. It has reached its container by then, and stays there."""

    cgroups: str = ""  # empty if it has ended
    inner_pid: int = 0  # in its container; the same, if that shares the host's pids

    def pod(self, pods: Container[str]) -> str | None:
        found = membership(self.cgroups, pods)
        return found.pod if found else None


def card_user(pid: int) -> CardUser:
    try:
        folder = os.stat(f"/proc/{pid}")  # noqa: PTH116 - a Path costs more than the call
    except OSError:
        return CardUser(inner_pid=pid)
    return _card_user(pid, folder.st_ino, folder.st_ctime_ns)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _card_user(pid: int, *_identity: int) -> CardUser:
    """Reads a process once. `_identity` tells it from a later process with the same pid."""
    cgroups, inner = _read(pid, "cgroup"), _INNER_PID.search(_read(pid, "status"))
    return CardUser(cgroups, int(inner[1]) if inner else pid)


def describe(pid: int) -> str:
    """A process's name and pid, as `ps` shows them in its container."""
    return f"{_read(pid, 'comm').strip()!r} (pid {card_user(pid).inner_pid})"


def has_limiter_slot(pid: int) -> bool:
    """Whether the process maps and locks a usage file, even one that was wiped from our disk."""
    mapped = _USAGE_MAPPING.search(_read(pid, "maps"))
    if mapped is None:
        return False
    return f" {pid} {mapped[1]}:{mapped[2]} " in Path("/proc/locks").read_text()


def limited_as(pid: int, uid: str) -> str | None:
    """The container whose limits file is mounted for the process."""
    found = re.search(
        rf"/pods/{uid}/([^/ ]+)\.limits /etc/gpuslice/limits ", _read(pid, "mountinfo")
    )
    return found[1] if found else None


def exists(pid: int) -> bool:
    return os.access(f"/proc/{pid}", os.F_OK)


def with_processes(pods: Container[str]) -> set[str]:
    """Those of `pods` that have a process. Not for the event loop, since it reads all of /proc."""
    pids = (entry.name for entry in Path("/proc").iterdir() if entry.name.isdigit())
    return {found.pod for pid in pids if (found := membership(_read(pid, "cgroup"), pods))}
