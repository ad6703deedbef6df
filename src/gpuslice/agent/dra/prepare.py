"""Preparing a claim, and keeping it prepared.

kubelet asks once for each sandbox, and not when a container restarts. So what an answer names must
outlive the agent, and is put back if it goes missing. It is removed with the record, once the
pod's processes have ended.
"""

import asyncio
from dataclasses import dataclass

from gpuslice.agent.container.claim_specs import ClaimSpecs, cdi_devices
from gpuslice.agent.container.injection import Edits
from gpuslice.agent.dra.holders import Holders
from gpuslice.agent.dra.proto.dra_pb2 import Claim, Device
from gpuslice.agent.grants.guard import Guard, Refusal
from gpuslice.agent.grants.records import Record
from gpuslice.agent.provision import Provision
from gpuslice.core.model.errors import InputError
from gpuslice.dialects.dra.devices import device_name
from gpuslice.dialects.pods import environment
from gpuslice.files.warnings import warn_once

_PREPARE_SECONDS = 30.0  # kubelet waits for 45


@dataclass
class Preparation:
    guard: Guard
    holders: Holders
    provision: Provision
    specs: ClaimSpecs

    def __post_init__(self) -> None:
        self._kept: set[str] | None = None
        self._prepared: set[str] = set()

    async def prepare(self, claim: Claim) -> list[Device]:
        try:
            async with asyncio.timeout(_PREPARE_SECONDS):
                record = await self.provision.provide(await self.holders.record_of(claim))
        except TimeoutError:
            raise Refusal("the API server or NVML did not answer") from None
        if claim.name not in record.claims:
            raise Refusal(f"the claim no longer carries the cards of pod {record.pod}")
        self._prepared.add(record.uid)
        return [
            Device(
                request_names=[request],
                pool_name=self.guard.node,
                device_name=device_name(record.grants_of(record.claims[claim.name][request])[0]),
                cdi_device_ids=cdi_devices(f"{claim.namespace}/{claim.name}", request, edits),
            )
            for request, edits in self._write_spec(record, claim.name).items()
        ]

    async def restore(self, all_of_them: bool = False) -> None:
        """Puts back what granted claims have lost, and removes the specs of all others."""
        for uid in list(self.guard.records):
            record = self.guard.records.get(uid)
            if record and self._may_be_prepared(record) and (all_of_them or self._lacks(record)):
                try:
                    await self.provision.put_in_place(record)
                    for name in (record := self.provision.current(record)).claims:
                        self._write_spec(record, name)
                except (Refusal, InputError, OSError) as error:
                    warn_once(f"the files of pod {record.pod} cannot be restored: {error}")
        granted = (record for record in self.guard.records.values() if not record.waiting)
        kept = {f"{record.namespace}/{name}" for record in granted for name in record.claims}
        self._prepared &= self.guard.records.keys()
        if kept != self._kept:
            self.specs.keep_only(kept)
            self._kept = kept

    def _may_be_prepared(self, record: Record) -> bool:
        """Not a pod that merely names another's claim, whose spec it would replace."""
        if record.waiting or not record.claims:
            return False
        pods = self.guard.tenants.pods_of(record)
        return any(p.has_sandbox or p.started or record.uid in self._prepared for p in pods)

    def _lacks(self, record: Record) -> bool:
        specs = (self.specs.path(f"{record.namespace}/{name}") for name in record.claims)
        return not (all(path.exists() for path in specs) and self.provision.is_in_place(record))

    def _write_spec(self, record: Record, name: str) -> dict[str, Edits]:
        pod, cards = self.guard.pods.get(record.uid), self.guard.cards
        claim, by_request = f"{record.namespace}/{name}", {}
        for request, container in record.claims[name].items():
            grants = record.grants_of(container)
            variables = environment(pod, container, grants, cards) if pod else {}
            by_request[request] = self.provision.containers.describe(
                record, container, variables, cards, (claim, request)
            )
        self._kept = None
        self.specs.write(claim, by_request)
        return by_request
