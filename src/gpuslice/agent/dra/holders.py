"""Whose grants a claim carries. kubelet names only the claim."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from gpuslice.agent.dra.proto.dra_pb2 import Claim
from gpuslice.agent.grants.claims import carriers
from gpuslice.agent.grants.guard import Guard, Refusal
from gpuslice.agent.grants.records import Record
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.claims import ResourceClaim, claims_path
from gpuslice.kube.objects import Pod

# Our watch of pods may be a moment behind kubelet's.
_WATCH_POLLS, _POLL_SECONDS = 25, 0.02


@dataclass
class Holders:
    api: Api
    guard: Guard
    on_record: Callable[[], None]

    async def record_of(self, claim: Claim) -> Record:
        for _ in range(_WATCH_POLLS):
            if self._holding(claim):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if len(pods := self._holding(claim)) != 1:
            pods = await self._as_the_claim_says(claim)
        record = self.guard.record_for(pods[0])
        self.on_record()
        return record

    def _holding(self, claim: Claim) -> list[Pod]:
        pods = (pod for pod in self.guard.pods.values() if pod.namespace == claim.namespace)
        return [pod for pod in pods if claim.name in carriers(pod, ())]

    async def _as_the_claim_says(self, claim: Claim) -> list[Pod]:
        try:
            read = await self.api.get(f"{claims_path(claim.namespace)}/{claim.name}", ResourceClaim)
            for user in read.status.reserved_for:
                if user.uid not in self.guard.pods:
                    pod = await self.api.get_pod(claim.namespace, user.name)
                    if pod.spec.node_name == self.guard.node:
                        self.guard.see_pod(pod)
        except ApiError as error:
            raise Refusal(f"the claim or its pod cannot be read: {error}") from error
        users = {user.uid for user in read.status.reserved_for}
        pods = [pod for pod in self._holding(claim) if pod.metadata.uid in users]
        if len(pods) != 1 or read.metadata.uid != claim.uid:
            raise Refusal(f"the claim is not that of one pod with cards on {self.guard.node}")
        return pods
