"""Where a view gets its facts: files, the kubeconfig's cluster, or this machine."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from gpuslice.cluster.liveness import Liveness
from gpuslice.core.model.errors import InputError
from gpuslice.hardware.driver import nvml
from gpuslice.kube.annotations import AGENT_LEASE_LABEL
from gpuslice.kube.api import Api
from gpuslice.local.machine import survey
from gpuslice.local.queue.plan import current_plan
from gpuslice.local.resizing.asking import why_job_is_fixed
from gpuslice.local.store.state import State
from gpuslice.local.unlimited import unlimited_processes
from gpuslice.local.usage import MachineMeter
from gpuslice.offline.cluster import Cluster
from gpuslice.offline.saved.reading import read_cluster, saved_at
from gpuslice.views.overview.live import LiveCluster
from gpuslice.views.overview.snapshot import Snapshot

_SAMPLE_SECONDS = 1.1  # the driver samples a busy card at least every second


class Source(Protocol):
    async def look(self) -> Snapshot:
        """Takes a snapshot. Raises InputError."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The files if there are any, else the machine of that state folder, else the cluster."""

    files: Sequence[Path] = ()
    state_folder: Path | None = None
    simulated: Path | None = None  # the file that describes that machine
    with_commands: bool = True  # our own jobs' arguments, which are for our eyes only
    agent_namespace: str = "gpuslice"


@asynccontextmanager
async def open_source(origin: Origin) -> AsyncIterator[Source]:
    if origin.files:
        yield _Files(origin.files, origin.agent_namespace)
    elif origin.state_folder is not None:
        with ExitStack() as stack:
            try:
                stack.enter_context(nvml.session())
            except InputError as error:
                raise InputError(f"{error}. To work from a file, give --cluster FILE") from error
            yield _Machine(origin.simulated, State(origin.state_folder, origin.with_commands))
    else:
        api = Api.connect()
        try:
            live = LiveCluster(api, origin.agent_namespace)
            async with live.followed():
                yield live
        finally:
            await api.close()


class _Files:
    """Snapshots from files, which are read again when one of them changes."""

    def __init__(self, paths: Sequence[Path], agent_namespace: str) -> None:
        self._paths = paths
        self._namespace = agent_namespace
        self._last: tuple[list[object], Snapshot] | None = None

    async def look(self) -> Snapshot:
        stamps = [_stamp(path) for path in self._paths]
        if self._last is None or self._last[0] != stamps:
            self._last = stamps, await asyncio.to_thread(self._read)
        return self._last[1]

    def _read(self) -> Snapshot:
        cluster = read_cluster(self._paths, for_view=True)
        at = saved_at(cluster.leases)
        snapshot = Snapshot(", ".join(path.name for path in self._paths), cluster, at)
        agents = [
            lease
            for lease in cluster.leases
            if AGENT_LEASE_LABEL in lease.metadata.labels
            and lease.metadata.namespace == self._namespace
        ]
        if agents and at:
            liveness = Liveness()
            liveness.list_leases(agents, at)
            for node in cluster.kube_nodes.values():
                liveness.see_node(node)
            snapshot.hear(agents, liveness.live())
        elif cluster.kubelets:
            snapshot.notes.append(
                f"Usage is not known, since the file has no agent's Lease in the namespace "
                f"{self._namespace}. Save `kubectl get nodes,pods,leases,quota,pdb,pc -A -o json`."
            )
        return snapshot


def _stamp(path: Path) -> object:
    """A value that changes with the file. None for a pipe, which can be read only once."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


class _Machine:
    def __init__(self, simulated: Path | None, state: State) -> None:
        self._flags = ["--simulate", str(simulated.absolute())] if simulated else ["--local"]
        self._state = state
        self._meter = MachineMeter(state)
        self._looked = False

    async def look(self) -> Snapshot:
        snapshot = self._look()
        if not self._looked and any(each.grants for each in snapshot.cluster.bookings.values()):
            await asyncio.sleep(_SAMPLE_SECONDS)
            snapshot = self._look()
        self._looked = True
        return snapshot

    def _look(self) -> Snapshot:
        with self._state.locked():
            machine, now = survey(self._state), time.time()
        node, runs, readings = machine.node, machine.runs, nvml.read_cards()
        return Snapshot(
            node.name,
            Cluster({node.name: node}, machine.bookings()),
            datetime.fromtimestamp(now, UTC),
            usage={node.name: self._meter.measure(runs, readings)},
            unlimited=unlimited_processes(self._state, runs, readings),
            resizable={
                run.key: [run.id, *self._flags]
                for run in runs
                if not why_job_is_fixed(self._state, run)
            },
            queue=current_plan(self._state, machine, now),
            resizes={run.key: found for run in runs if (found := run.resized)},
        )
