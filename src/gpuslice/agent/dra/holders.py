"""Whose grants a claim carries. kubelet names only the claim."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.agent.dra.allocation import allocated, our_results, refuse_two_requests
from gpuslice.agent.dra.proto.dra_pb2 import Claim
from gpuslice.agent.grants.claims import carriers
from gpuslice.agent.grants.guard import Guard, Refusal
from gpuslice.agent.grants.records import Record
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.claims import ResourceClaim, claims_path
from gpuslice.kube.objects import Pod

log = logging.getLogger(__name__)

# Our watch of pods may be a moment behind kubelet's.
_WATCH_POLLS, _POLL_SECONDS = 25, 0.02
_RETRY_SECONDS = 1.0


@dataclass
class Holders:
    api: Api
    guard: Guard
    on_record: Callable[[], None]

    async def record_of(self, claim: Claim) -> Record:
        for _ in range(_WATCH_POLLS):
            if self._naming(claim):
                break
            await asyncio.sleep(_POLL_SECONDS)
        record = self._known(claim, self._naming(claim)) or await self._as_the_claim_says(claim)
        self.guard.prepare_again(record, claim.name)
        self.on_record()
        return record

    async def recover(self) -> bool:
        """Rebuilds the records that a wiped disk lost and no assignment holds. Call before the
        guard grants anything. Returns whether there were any."""
        guard, before = self.guard, len(self.guard.records)
        # Until it has a record, such a tenant's own memory passes for a stranger's.
        cards = [replace(card, unmanaged_mib=0) for card in guard.cards]
        for pod in [pod for pod in guard.claim_pods.by_uid.values() if pod.started]:
            for name in set(pod.claim_names().values()) - {"", *carriers(pod)}:
                if guard.tenants.carrying(pod.namespace, name):
                    continue
                try:
                    if our_results(read := await self._read_patiently(pod.namespace, name)):
                        guard.adopt(replace(self._allocated(read, pod, cards), recovered=True))
                except (ApiError, Refusal, InputError) as error:
                    log.warning("claim %s of pod %s is not booked: %s", name, pod.full_name, error)
        return len(guard.records) > before

    def _naming(self, claim: Claim) -> list[Pod]:
        return self.guard.claim_pods.naming(claim.namespace, claim.name)

    def _known(self, claim: Claim, pods: list[Pod]) -> Record | None:
        """With no call to the API server. None also if two pods say that the claim is theirs."""
        holding = [pod for pod in pods if claim.name in carriers(pod)]
        if len(holding) == 1:
            return self.guard.record_for(holding[0])
        return (
            self.guard.tenants.carrying(claim.namespace, claim.name)
            if pods and not holding
            else None
        )

    async def _as_the_claim_says(self, claim: Claim) -> Record:
        try:
            read = await self._read(claim.namespace, claim.name)
            if read.metadata.uid != claim.uid:
                raise Refusal("the claim has been replaced by another of its name")
            if not self._reserved(claim, read):
                await self._catch_up(read)
        except ApiError as error:
            raise Refusal(f"the claim or its pod cannot be read: {error}") from error
        if not (pods := self._reserved(claim, read)):
            raise Refusal(f"the claim is reserved for no pod on {self.guard.node}")
        if record := self._known(claim, pods):
            return record
        if any(claim.name in carriers(pod) for pod in pods):
            names = " and ".join(sorted(pod.name for pod in pods))
            raise Refusal(f"pods {names} each have cards of their own by this claim; delete one")
        record = self._allocated(read, pods[0], self.guard.cards)
        self.guard.adopt(record)
        return record

    def _reserved(self, claim: Claim, read: ResourceClaim) -> list[Pod]:
        users = {user.uid for user in read.status.reserved_for}
        return [pod for pod in self._naming(claim) if pod.metadata.uid in users]

    def _allocated(self, read: ResourceClaim, pod: Pod, cards: Sequence[Card]) -> Record:
        uid, records = pod.metadata.uid, self.guard.records
        # Under the pod's UID if that is free, since the views look for its usage there.
        is_free = uid not in records and uid not in self.guard.pods
        record = allocated(read, pod, uid if is_free else read.metadata.uid, cards)
        if record.uid in records:
            raise Refusal("the processes of the claim's last pod have not ended")
        others = (each for each in records.values() if each.namespace == pod.namespace)
        refuse_two_requests(pod, [record, *others])
        return record

    async def _catch_up(self, read: ResourceClaim) -> None:
        for user in read.status.reserved_for:
            pod = await self.api.get_pod(read.metadata.namespace, user.name)
            if pod.spec.node_name == self.guard.node:
                self.guard.see_pod(pod)

    async def _read(self, namespace: str, name: str) -> ResourceClaim:
        return await self.api.get(f"{claims_path(namespace)}/{name}", ResourceClaim)

    async def _read_patiently(self, namespace: str, name: str) -> ResourceClaim:
        while True:
            try:
                return await self._read(namespace, name)
            except ApiError as error:
                if error.refused:
                    raise
                log.warning("cannot read claim %s/%s: %s", namespace, name, error)
            await asyncio.sleep(_RETRY_SECONDS)
