"""What must be in place before a pod's containers start, whichever way kubelet asks."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.agent.cards.dynamic_mig import DynamicMig
from gpuslice.agent.container.driver_limits import Allowance, DriverLimits
from gpuslice.agent.container.edits import Containers
from gpuslice.agent.grants.guard import Guard, Refusal
from gpuslice.agent.grants.records import Record
from gpuslice.agent.publisher import Publisher
from gpuslice.kube.api import ApiError

# Room that is on its way mostly comes at once. After this, kubelet shows why and tries again.
_HOLD_SECONDS = 2.0
_POLL_SECONDS = 0.05


@dataclass
class Provision:
    guard: Guard
    containers: Containers
    publisher: Publisher
    mig: DynamicMig
    driver_limits: DriverLimits

    async def provide(self, record: Record) -> Record:
        """Returns the record as it was granted."""
        await self._until_granted(record)
        try:
            # From the annotation, the grant can be rebuilt if our disk is lost.
            await self.publisher.publish_assignment(record.uid)
        except ApiError as error:
            raise Refusal(f"the pod's cards cannot be recorded on it: {error}") from error
        await self.put_in_place(record)
        await self.limit_in_driver(self.current(record).uid)
        return self.current(record)

    def granted_allowances(self) -> Iterator[Allowance]:
        """Each is read only when its turn comes, so that none undoes a later `provide`."""
        for uid in list(self.guard.records):
            if (record := self.guard.records.get(uid)) and not record.waiting:
                yield from self._allowances(record)

    async def put_in_place(self, record: Record) -> None:
        """Makes a granted record's MIG instances and limiter files, where they are missing."""
        await self.mig.provide(self.current(record), self.guard.records, self.guard.cards)
        self.containers.prepare(record := self.current(record))
        if record.limits_inode is not None and record.is_one_share:
            inode = self.containers.limits_inode(record)
            if inode != record.limits_inode:
                self.guard.update(
                    replace(record, limits_inode=None if record.limits_inode else inode)
                )

    async def limit_in_driver(self, uid: str) -> None:
        """Brings the driver's own limit to what a pod's record has now."""
        if record := self.guard.records.get(uid):
            for allowance in self._allowances(record):
                await self.driver_limits.apply(allowance)

    def is_in_place(self, record: Record) -> bool:
        return self.mig.has_spec(record) and self.containers.is_prepared(record)

    def current(self, record: Record) -> Record:
        now = self.guard.records.get(record.uid)
        if now is None or not self.guard.tenants.pods_of(now):
            raise Refusal(f"pod {record.pod} has ended")
        return now

    def _allowances(self, record: Record) -> Iterator[Allowance]:
        """The driver limits each pod by itself, so all who share a claim get the whole of it."""
        tenants = self.guard.tenants
        sharing = [pod.metadata.uid for pod in tenants.pods_of(record)]
        for uid in sharing if record.claims else [record.uid]:
            yield Allowance(uid, tenants.holdings(uid), may_lack_cgroup=len(sharing) > 1)

    async def _until_granted(self, record: Record) -> None:
        give_up_at = asyncio.get_running_loop().time() + _HOLD_SECONDS
        while self.current(record).waiting:
            if asyncio.get_running_loop().time() > give_up_at:
                raise Refusal(self.guard.why_waiting(self.current(record)))
            await asyncio.sleep(_POLL_SECONDS)
