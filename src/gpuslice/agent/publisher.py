"""Keeping the API server's picture of this node true: inventory, labels and assignments."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.agent.grants.guard import Guard
from gpuslice.dialects.labels import node_labels
from gpuslice.files import stored
from gpuslice.kube.annotations import (
    ASSIGNMENT,
    INVENTORY,
    MadeInstances,
    may_replace,
)
from gpuslice.kube.api import NODES, Api, ApiError, pod_path
from gpuslice.kube.objects import KubeNode, Metadata
from gpuslice.kube.service import woken

log = logging.getLogger(__name__)

_REVIEW_SECONDS = 5.0
_RETRY_SECONDS = 1.0


@dataclass
class Publisher:
    api: Api
    guard: Guard
    made: Callable[[], MadeInstances | None] = lambda: None
    idle: Callable[[], Iterable[str]] = tuple

    def __post_init__(self) -> None:
        self.node: KubeNode | None = None
        # As we last derived them, which tells ours from others'. None leaves labels alone.
        self.labels: dict[str, str] | None = None
        self.claims = False, ""  # whether the node serves them, and otherwise why not
        self.resizes = False
        self.has_published = asyncio.Event()
        self.inventory_true_at = 0.0
        self._woken = asyncio.Event()
        # Our own last write to each object, which the watch may not have shown yet.
        self._written: dict[str, tuple[str, str]] = {}
        self._published: dict[str, object] = {}  # so as not to encode each one again

    def wake(self) -> None:
        self._woken.set()

    def see_node(self, node: KubeNode | None) -> None:
        self.node = node
        self.wake()

    async def run(self) -> NoReturn:
        while True:
            try:
                await self.publish()
            except ApiError as error:
                log.warning("cannot publish: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await woken(self._woken, _REVIEW_SECONDS)

    async def publish_assignment(self, uid: str) -> None:
        """Writes the pod's grants on it, over any edit. kubelet then retries a held container."""
        pod, record = self.guard.pods.get(uid), self.guard.records.get(uid)
        if pod is None or record is None:
            return
        state = record, pod.metadata.resource_version, pod.metadata.annotations.get(ASSIGNMENT)
        if self._published.get(uid) != state:
            self._published.pop(uid, None)
            path = pod_path(pod.namespace, pod.name)
            await self._annotate(path, pod.metadata, ASSIGNMENT, record.assignment())
            self._published[uid] = state

    async def publish(self) -> None:
        if (node := self.node) is None:
            return
        path = f"{NODES}/{self.guard.node}"
        claims, why_not = self.claims
        self.resizes = self.resizes or self._has_marked_fixed_pods()
        inventory = replace(
            self.guard.inventory(),
            made=self.made(),
            claims=claims,
            no_claims=why_not,
            idle=tuple(self.idle()),
            resizes=self.resizes,
        )
        await self._label(path, node.metadata, node_labels(inventory.cards))
        await self._annotate(path, node.metadata, INVENTORY, inventory)
        self.inventory_true_at = time.monotonic()
        self.has_published.set()
        for uid in list(self.guard.records):
            try:
                await self.publish_assignment(uid)
            except ApiError as error:
                if not error.refused:
                    raise
                log.debug("cannot record the cards of pod %s: %s", uid, error)
        self._published = {u: p for u, p in self._published.items() if u in self.guard.records}
        self._written = {
            uid: write
            for uid, write in self._written.items()
            if uid in self.guard.pods or (self.node and uid == self.node.metadata.uid)
        }

    def _has_marked_fixed_pods(self) -> bool:
        """Until then, growth could evict others for a pod that an earlier release started."""
        unpublished = self.guard.records.keys() & (self.guard.pods.keys() - self._published.keys())
        return not any(self.guard.records[uid].assignment().fixed for uid in unpublished)

    async def _label(self, path: str, seen: Metadata, labels: dict[str, str]) -> None:
        """Updates our node labels, except those that others have set, or while no card answers."""
        if self.labels is None or not labels:
            return
        changes = {
            key: labels.get(key)
            for key in labels | self.labels
            if seen.labels.get(key) in (None, self.labels.get(key))
            and seen.labels.get(key) != labels.get(key)
        }
        try:
            if changes:
                await self.api.patch(path, {"metadata": {"uid": seen.uid, "labels": changes}})
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            log.warning("the node's labels are left alone from now on: %s", error)
            self.labels = None
        else:
            self.labels = labels

    async def _annotate(self, path: str, seen: Metadata, key: str, record: stored.Format) -> None:
        text = stored.encode(record)
        version, written = self._written.get(seen.uid, (None, None))
        current = written if version == seen.resource_version else seen.annotations.get(key)
        if current != text and may_replace(seen, key, type(record)):
            await self.api.annotate(path, seen.uid, {key: text})
            self._written[seen.uid] = (seen.resource_version, text)
