"""The processes of gpuslice's pods, found by their cgroups, to be paused, killed and held down."""

import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from testbed.cluster import Cluster
from testbed.host import ClusterError, is_alive, kill, start_of, wait_for
from testbed.installed import HOLD

# As the tests' image starts it, and as the Dockerfile's does.
_GPUSLICE = b"(python3\0-m\0|/opt/gpuslice/bin/python\0/opt/gpuslice/bin/)gpuslice\0"
AGENT = _GPUSLICE + b"agent\0"
SCHEDULER = _GPUSLICE + b"scheduler\0"
KUBE_SCHEDULER = b"kube-scheduler\0--config"
_HELD = b"/bin/sh\0/usr/local/bin/gpuslice\0"


@dataclass(frozen=True)
class Process:
    pid: int
    node: str
    variables: dict[str, str]

    @property
    def pod(self) -> str:
        return self.variables["HOSTNAME"]

    def hold(self) -> None:
        """Once it has ended it stays down, as in a long back-off, until `release`."""
        Path(f"/proc/{self.pid}/root", HOLD).touch()


def processes(cluster: Cluster, command: bytes) -> Iterator[Process]:
    """Those of this cluster's pods whose command line starts with this pattern."""
    for pid in cluster.pids():
        with suppress(OSError):
            if not re.match(command, start_of(pid, "cmdline")):
                continue
            cgroups = Path(f"/proc/{pid}/cgroup").read_text()
            entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
            variables = {name: value for name, _, value in (e.partition("=") for e in entries)}
            found = re.search(rf"/{cluster.netns}-([^/]+)/kubepods", cgroups)
            if found and "HOSTNAME" in variables:
                yield Process(pid, found[1], variables)


@dataclass(frozen=True)
class Component:
    """One node's agent, or with no node all the replicas of the scheduler."""

    cluster: Cluster
    node: str | None = None

    def running(self) -> list[Process]:
        command = SCHEDULER if self.node is None else AGENT
        return [each for each in processes(self.cluster, command) if self.node in (None, each.node)]

    def pid(self) -> int:
        for process in self.running():
            return process.pid
        raise ClusterError(
            f"{f'the agent of {self.node}' if self.node else 'no scheduler'} is down"
        )

    def hold(self) -> None:
        for process in wait_for(self.running, f"{self.node or 'the scheduler'} to run"):
            process.hold()

    def stop(self, number: int = signal.SIGKILL) -> None:
        for process in self.running():
            process.hold()
        pids = [process.pid for process in self.running()]
        for pid in pids:
            kill(pid, number)
        wait_for(lambda: not any(map(is_alive, pids)), "it to end")


def release(cluster: Cluster) -> None:
    """Lets go whatever is held and has been started again by now."""
    for process in processes(cluster, _HELD):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/root", HOLD).unlink()
