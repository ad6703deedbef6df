"""The agent's Lease, which tells the scheduler that this node takes pods.

It waits for no other write. Reports ride on it, so they cost no write and wake nobody who watches
nodes or pods.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NoReturn

from gpuslice.agent.publisher import Publisher
from gpuslice.kube.annotations import AGENT_LEASE_LABEL
from gpuslice.kube.api import Api, ApiError, leases_path
from gpuslice.kube.service import woken

log = logging.getLogger(__name__)

_LEASE_SECONDS = 15
_RENEW_SECONDS = 5.0
_RETRY_SECONDS = 1.0
# A node whose inventory cannot be written would go on getting pods for cards that have failed.
_STALE_SECONDS = 120.0


@dataclass
class Heartbeat:
    api: Api
    namespace: str
    publisher: Publisher
    reports: Callable[[], dict[str, str]] = dict

    def __post_init__(self) -> None:
        self._leases = leases_path(self.namespace)
        self._serving = False
        self._changed = asyncio.Event()

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._changed.set()

    async def run(self) -> NoReturn:
        try:
            # Or the scheduler would hear us, and trust the inventory of the agent before.
            await self.publisher.has_published.wait()
            while True:
                is_stale = time.monotonic() > self.publisher.inventory_true_at + _STALE_SECONDS
                try:
                    await self._beat(self._serving and not is_stale)
                except ApiError as error:
                    log.warning("cannot renew the Lease: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    await woken(self._changed, _RENEW_SECONDS)
        finally:
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(2):
                    await self._beat(serving=False)

    async def _beat(self, serving: bool) -> None:
        if (node := self.publisher.node) is None:
            return
        name = node.metadata.name
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid}
        lease: dict[str, Any] = {
            "metadata": {
                "name": name,
                "labels": {AGENT_LEASE_LABEL: "true"},
                "annotations": self.reports(),
                "ownerReferences": [owner],
            },
            "spec": {
                "holderIdentity": name if serving else "",
                "leaseDurationSeconds": _LEASE_SECONDS,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }
        try:
            await self._renew(f"{self._leases}/{name}", lease)
        except ApiError as error:
            if error.status != 404:
                raise
            await self.api.create(self._leases, lease)

    async def _renew(self, path: str, lease: dict[str, Any]) -> None:
        """Patches the Lease, again if that is slow, since a kept connection may die in silence."""
        try:
            async with asyncio.timeout(_RENEW_SECONDS):
                await self.api.patch(path, lease)
        except TimeoutError:
            await self.api.patch(path, lease)
