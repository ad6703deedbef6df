"""Following a cluster with the user's own credentials. It only lists and watches."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import Any, Generic, TypeVar

from gpuslice.core.model.errors import InputError
from gpuslice.kube.annotations import AGENT_LEASE_LABEL
from gpuslice.kube.api import NODES, PODS, QUOTAS, Api, ApiError, leases_path
from gpuslice.kube.objects import KubeNode, Lease, Pod, ResourceQuota
from gpuslice.kube.watch import Watch
from gpuslice.offline.cluster import Cluster
from gpuslice.views.overview.snapshot import Snapshot

T = TypeVar("T", Pod, KubeNode, Lease, ResourceQuota)

_UNFINISHED = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}
_FORBIDDEN = 403


class Forbidden(InputError):
    """The user may not list the cluster's nodes or pods."""


class _Mirror(Generic[T]):
    def __init__(self, path: str, shape: type[T], selector: dict[str, str] | None = None) -> None:
        self.items: dict[str, T] = {}
        self.changed_at: dict[str, float] = {}  # of those that the watch has shown since the list
        self.failure: ApiError | None = None
        self.failed_at = 0.0
        self.answered = asyncio.Event()
        self.watch: Watch[T] = Watch(
            path=path,
            shape=shape,
            selector=selector or {},
            on_list=self._see_all,
            on_change=self._see,
            on_delete=self._forget,
            on_error=self._fail,
        )

    def _see_all(self, items: list[T], _: float) -> None:
        self.items = {_key(item): item for item in items}
        self.changed_at = {}
        self.failure = None
        self.answered.set()

    def _see(self, item: T) -> None:
        before = self.items.get(_key(item))
        self.items[_key(item)] = item
        if isinstance(item, Lease) and (before is None or before.spec != item.spec):
            self.changed_at[_key(item)] = time.monotonic()

    def _forget(self, item: T) -> None:
        self.items.pop(_key(item), None)
        self.changed_at.pop(_key(item), None)

    def _fail(self, error: ApiError) -> None:
        if self.failure is None:
            self.failed_at = time.monotonic()
        self.failure = error
        self.answered.set()


def _key(item: Pod | KubeNode | Lease | ResourceQuota) -> str:
    return f"{item.metadata.namespace}/{item.metadata.name}"


class LiveCluster:
    def __init__(self, api: Api, agent_namespace: str) -> None:
        self._api = api
        self._namespace = agent_namespace
        self._nodes = _Mirror(NODES, KubeNode)
        self._pods = _Mirror(PODS, Pod, _UNFINISHED)
        self._quotas = _Mirror(QUOTAS, ResourceQuota)
        self._leases = _Mirror(
            leases_path(agent_namespace), Lease, {"labelSelector": AGENT_LEASE_LABEL}
        )

    @asynccontextmanager
    async def followed(self) -> AsyncIterator[None]:
        """Raises InputError unless nodes and pods can be listed."""
        mirrors: list[_Mirror[Any]] = [self._nodes, self._pods, self._quotas, self._leases]
        tasks = [asyncio.create_task(mirror.watch.run(self._api)) for mirror in mirrors]
        try:
            for mirror, task in zip(mirrors, tasks, strict=True):
                await mirror.answered.wait()
                if mirror.watch.listed.is_set() or (error := mirror.failure) is None:
                    continue
                if mirror in (self._nodes, self._pods):
                    if error.status == _FORBIDDEN:
                        raise Forbidden(f"{error}. Ask for the role gpuslice-viewer")
                    raise InputError(f"{error}. To work from a file, give --cluster FILE")
                if error.status == _FORBIDDEN:
                    task.cancel()
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def look(self) -> Snapshot:
        now = self._api.now()
        snapshot = Snapshot(self._api.server, Cluster(for_view=True), now, notes=self._notes())
        snapshot.namespace = self._api.namespace
        for mirror in (self._nodes, self._pods):
            if mirror.failure is not None:
                seconds = time.monotonic() - mirror.failed_at
                snapshot.at, snapshot.notes = now - timedelta(seconds=seconds), []
                snapshot.out_of_date = f"nothing new for {seconds:.0f} s, since {mirror.failure}."
        snapshot.cluster.quotas.replace_all(self._quotas.items.values())
        nodes, pods = list(self._nodes.items.values()), list(self._pods.items.values())
        await asyncio.to_thread(_fill, snapshot, nodes, pods, self._heartbeats(now))
        return snapshot

    def _heartbeats(self, now: datetime) -> list[tuple[Lease, float]] | None:
        """A renewal that the watch showed is timed by our own clock, so the node's may be wrong."""
        leases = self._leases
        if not leases.items or (leases.failure and self._nodes.failure):
            return None
        seen = {key: time.monotonic() - at for key, at in leases.changed_at.items()}
        return [
            (each, seen[key] if key in seen else each.age_seconds(now))
            for key, each in leases.items.items()
        ]

    def _notes(self) -> list[str]:
        notes = []
        if failure := self._leases.failure:
            notes.append(f"Usage is not known, since {failure}.")
        elif not self._leases.items:
            notes.append(
                f"Usage is not known, since no agent has a Lease in the namespace "
                f"{self._namespace}. If they run in another, give --agent-namespace."
            )
        if failure := self._quotas.failure:
            notes.append(f"Quotas are not counted, since {failure}.")
        return notes


def _fill(
    snapshot: Snapshot,
    nodes: list[KubeNode],
    pods: list[Pod],
    heartbeats: list[tuple[Lease, float]] | None,
) -> None:
    snapshot.cluster.fill(nodes, pods)
    if heartbeats is not None:
        snapshot.hear(heartbeats)
