"""Which pod a process belongs to. The agent needs the host's pid namespace to see them."""

import re
from pathlib import Path

# kubelet names a pod's cgroup after its UID. The systemd driver turns the dashes to underscores.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


def pod_in_cgroups(text: str) -> str | None:
    """The innermost, since the node may itself be a pod."""
    found = _POD_UID.findall(text)
    return found[-1].replace("_", "-") if found else None


def pod_of(pid: int) -> str | None:
    try:
        return pod_in_cgroups(Path(f"/proc/{pid}/cgroup").read_text(errors="replace"))
    except OSError:
        return None


def pods_with_processes() -> set[str]:
    pids = (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())
    return {uid for uid in map(pod_of, pids) if uid is not None}
