"""The node's cards as ResourceSlices, for selectors, the views and other schedulers.

kubelet deletes them when it starts, and 30 s after it has lost the plugin. So they are written only
while it has registered us, and again whenever they differ from the cards.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import msgspec
from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.dialects.dra.devices import devices_of
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.claims import (
    API_VERSION,
    DRIVER,
    SLICES,
    Device,
    DeviceTaint,
    Pool,
    ResourceSlice,
    SliceSpec,
)
from gpuslice.kube.objects import KubeNode
from gpuslice.kube.service import woken
from gpuslice.kube.watch import Watch

log = logging.getLogger(__name__)

UNHEALTHY = DeviceTaint(key=f"{DRIVER}/unhealthy", effect="NoSchedule")
CORDONED = DeviceTaint(key=f"{DRIVER}/cordoned", effect="NoSchedule")

_MOST_DEVICES = 64
_LONGEST_NAME = 253
_PROBE_SECONDS = 600.0  # an upgrade of the API server may switch a feature on
_AFTER_WRITE_SECONDS = 1.0  # for the watch to show it
_RETRY_SECONDS = 5.0


class Features(NamedTuple):
    """What the API server keeps. With a gate off it drops the fields, and says nothing."""

    shares: bool
    taints: bool


def devices(cards: Sequence[Card], features: Features) -> list[Device]:
    found: list[Device] = []
    for card in cards:
        taints = [UNHEALTHY] * (card.fault is not None) + [CORDONED] * card.cordoned
        if features.taints or not taints:
            found += (replace(each, taints=taints) for each in devices_of(card, features.shares))
    return found


@dataclass
class Slices:
    api: Api
    node_name: str
    node: Callable[[], KubeNode | None]
    cards: Callable[[], Sequence[Card]]

    def __post_init__(self) -> None:
        self._registered = False
        self._seen: dict[str, ResourceSlice] = {}
        self._features = Features(False, False)
        self._probe_at = 0.0
        self._written = Pool(), list[list[Device]]()
        self._shown: tuple[object, ...] = ()
        self._changed = asyncio.Event()

    def see_registration(self, registered: bool) -> None:
        self._registered, self._probe_at = registered, 0
        self._changed.set()

    def wake(self) -> None:
        if self.cards() != self._shown:
            self._changed.set()

    async def run(self) -> NoReturn:
        watch = Watch(
            path=SLICES,
            shape=ResourceSlice,
            selector={"fieldSelector": f"spec.nodeName={self.node_name},spec.driver={DRIVER}"},
            on_list=lambda listed, _: self._see(listed),
            on_change=lambda each: self._see([*self._seen.values(), each]),
            on_delete=lambda gone: self._see(
                [each for name, each in self._seen.items() if name != gone.metadata.name]
            ),
        )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch.run(self.api))
            await watch.listed.wait()
            while True:
                try:
                    if await self.publish():
                        await asyncio.sleep(_AFTER_WRITE_SECONDS)
                except ApiError as error:
                    log.warning("cannot publish the cards as ResourceSlices: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    await woken(self._changed, _PROBE_SECONDS)

    async def publish(self) -> bool:
        """Returns whether anything had to be written."""
        self._shown = cards = tuple(self.cards())
        if not self._registered or (node := self.node()) is None:
            return False
        if cards and time.monotonic() >= self._probe_at:
            self._features = await self._probe(node)
            self._probe_at = time.monotonic() + _PROBE_SECONDS
        listed = devices(cards, self._features)
        parts = [listed[at : at + _MOST_DEVICES] for at in range(0, len(listed), _MOST_DEVICES)]
        wanted = {self._name(number): part for number, part in enumerate(parts)}
        if self._is_published(wanted):
            return False
        pools = [self._written[0], *(each.spec.pool for each in self._seen.values())]
        pool = Pool(self.node_name, max(each.generation for each in pools) + 1, len(parts))
        for name, part in wanted.items():
            body = self._body(node, name, pool, part)
            if name in self._seen:
                await self.api.patch(f"{SLICES}/{name}", body)
            else:
                await self.api.create(SLICES, body)
        for name, each in list(self._seen.items()):
            if name not in wanted:
                await self.api.delete(f"{SLICES}/{name}", each.metadata.uid)
        self._written = pool, parts
        return True

    def _see(self, slices: list[ResourceSlice]) -> None:
        self._seen = {each.metadata.name: each for each in slices}
        self._changed.set()

    def _is_published(self, wanted: dict[str, list[Device]]) -> bool:
        if self._seen.keys() != wanted.keys():
            return False
        specs = [self._seen[name].spec for name in wanted]
        if not all(each.pool == specs[0].pool for each in specs):
            return False
        # What the API server has made of our own write stands, or we would write for ever.
        return (
            not specs
            or self._written == (specs[0].pool, list(wanted.values()))
            or (
                specs[0].pool.resource_slice_count == len(specs)
                and [each.devices for each in specs] == list(wanted.values())
            )
        )

    async def _probe(self, node: KubeNode) -> Features:
        device = Device(name="probe", allow_multiple_allocations=True, taints=[UNHEALTHY])
        body = self._body(node, self._name("probe"), Pool(self.node_name, 1), [device])
        kept = (await self.api.dry_run(SLICES, body, ResourceSlice)).spec.devices[0]
        return Features(kept.allow_multiple_allocations, bool(kept.taints))

    def _name(self, part: object) -> str:
        start, end = self.node_name, f"-{DRIVER}-{part}"
        if len(start + end) > _LONGEST_NAME and (node := self.node()):
            start = node.metadata.uid
        return start + end

    def _body(self, node: KubeNode, name: str, pool: Pool, part: list[Device]) -> dict[str, Any]:
        owner = {"apiVersion": "v1", "kind": "Node", "name": self.node_name, "controller": True}
        spec = msgspec.to_builtins(SliceSpec(DRIVER, self.node_name, pool, part))
        # Our struct leaves it out if it is 1, and the API server has no default.
        spec["pool"]["resourceSliceCount"] = pool.resource_slice_count
        return {
            "apiVersion": API_VERSION,
            "kind": "ResourceSlice",
            "metadata": {"name": name, "ownerReferences": [{**owner, "uid": node.metadata.uid}]},
            "spec": spec,
        }
