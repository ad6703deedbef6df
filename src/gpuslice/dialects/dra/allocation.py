"""The `status.allocation` of a ResourceClaim that asked for cards."""

import uuid
from collections.abc import Iterable
from typing import Any

from gpuslice.core.model.grants import Grant, Grants
from gpuslice.dialects.dra.devices import COMPUTE, MEMORY, device_name, memory_quantity
from gpuslice.kube.annotations import Asked
from gpuslice.kube.claims import DRIVER, ResourceClaim


def allocation_for(
    claim: ResourceClaim, asked: Iterable[Asked], node: str, grants: Grants
) -> dict[str, Any]:
    """`asked` are the requests of this claim alone, and `grants` all of the pod's."""
    results = [
        {"request": each.request, "driver": DRIVER, "pool": node, "device": device_name(grant)}
        | _share(claim, each, grant)
        for each in asked
        for grant in grants
        if grant.container == each.containers[0]
    ]
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    return {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [on_node]}}


def _share(claim: ResourceClaim, asked: Asked, grant: Grant) -> dict[str, Any]:
    if grant.whole or grant.mig is not None or grant.memory_mib is None:
        return {}
    # The same each time, since the API server lets nobody change an allocation.
    name = f"{DRIVER}/{claim.metadata.uid}/{asked.request}/{grant.uuid}"
    return {
        "shareID": str(uuid.uuid5(uuid.NAMESPACE_URL, name)),
        "consumedCapacity": {
            MEMORY: memory_quantity(grant.memory_mib),
            COMPUTE: str(grant.compute),
        },
    }
