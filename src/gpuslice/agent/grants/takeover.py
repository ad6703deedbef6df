"""Taking a node over from another system: finding its pods' cards, and clearing what it left.

A device plugin that has gone leaves its resource on the node at 0, and kubelet fails every pod
that names it. kubelet never removes the entry, and does not put it back either.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from gpuslice.agent.grants.foreign_pods import Devices, ForeignPods
from gpuslice.core.model.units import is_zero
from gpuslice.dialects.pods import FOREIGN_PREFIXES
from gpuslice.kube.api import NODES, Api, ApiError

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_AFTER_REFUSAL_SECONDS = 60.0


@dataclass
class Takeover:
    api: Api
    foreign_pods: ForeignPods
    list_devices: Callable[[], Awaitable[Devices]]

    async def run(self, on_look: Callable[[], None]) -> NoReturn:
        while True:
            try:
                if (
                    self.foreign_pods.by_uid
                    or self.foreign_pods.held_resources
                    or self._abandoned()
                ):
                    await self.look()
                    on_look()
            except ApiError as error:
                log.warning("cannot remove another system's resources from the node: %s", error)
                await asyncio.sleep(_AFTER_REFUSAL_SECONDS if error.status == 403 else 0)
            await asyncio.sleep(_LOOK_SECONDS)

    async def look(self) -> None:
        # Asking also makes kubelet drop the devices of finished pods, which the removal needs.
        self.foreign_pods.see_devices(await self.list_devices())
        in_use = {key for foreign in self.foreign_pods.by_uid.values() for key in foreign.resources}
        unused = sorted(self._abandoned() - in_use - set(self.foreign_pods.held_resources))
        if unused and (node := self.foreign_pods.kube_node()):
            removed = dict.fromkeys(unused)
            # The version keeps this off a node whose plugin has just come back.
            patch = {
                "metadata": {"resourceVersion": node.metadata.resource_version},
                "status": {"capacity": removed, "allocatable": removed},
            }
            await self.api.patch(f"{NODES}/{node.metadata.name}/status", patch)
            log.info("removed %s from the node, since no plugin offers it", ", ".join(unused))

    def _abandoned(self) -> set[str]:
        """Other systems' resources whose plugin kubelet has given up on: capacity is 0 too."""
        if (node := self.foreign_pods.kube_node()) is None:
            return set()
        return {
            key
            for key, left in node.status.allocatable.items()
            if key.startswith(FOREIGN_PREFIXES)
            and is_zero(left)
            and is_zero(node.status.capacity.get(key, 0))
        }
