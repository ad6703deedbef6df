"""Following a collection: list, watch, and list again after any gap."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NoReturn, TypeVar

from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.objects import KubeNode, Lease, Pod, ResourceQuota

T = TypeVar("T", Pod, KubeNode, Lease, ResourceQuota)

log = logging.getLogger(__name__)

_WATCH_SECONDS = 120
_RELIST_SECONDS = 600
_MOST_BACKOFF_SECONDS = 2.0


@dataclass(kw_only=True)
class Watch(Generic[T]):
    path: str
    shape: type[T]
    # Gets everything that exists, and the monotonic time at which the list was asked for.
    on_list: Callable[[list[T], float], None]
    on_change: Callable[[T], None]
    on_delete: Callable[[T], None]
    selector: Mapping[str, str] = field(default_factory=dict)
    listed: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, api: Api) -> NoReturn:
        backoff = 0.25
        while True:
            try:
                version = await self._list(api)
                backoff = 0.25
                await self._follow(api, version)
            except ApiError as error:
                log.warning("watching %s: %s", self.path, error)
                await asyncio.sleep(backoff)
                backoff = min(backoff * 2, _MOST_BACKOFF_SECONDS)

    async def _list(self, api: Api) -> str:
        asked_at = time.monotonic()
        items, version = await api.list(self.path, self.shape, self.selector)
        self.on_list(items, asked_at)
        self.listed.set()
        return version

    async def _follow(self, api: Api, version: str) -> None:
        relist_at = time.monotonic() + _RELIST_SECONDS
        while time.monotonic() < relist_at:
            events = api.watch(self.path, self.shape, self.selector, version, _WATCH_SECONDS)
            async for kind, item in events:
                version = item.metadata.resource_version
                if kind == "DELETED":
                    self.on_delete(item)
                elif kind != "BOOKMARK":
                    self.on_change(item)
            await asyncio.sleep(0.1)  # a proxy that ends every watch at once must not make us spin
