"""The claim that hands over what a pod has asked for with limits.

It only makes kubelet call our agent, and the pod's assignment says what the agent then gives. So
its allocation names no real device and no node, and kube-scheduler never has cause to undo it.
"""

from collections.abc import Iterable
from typing import Any

from gpuslice.dialects import native
from gpuslice.kube.api import ApiError
from gpuslice.kube.claims import DELIVERY_LABEL, DRIVER
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.refusals import Reason, Refused
from gpuslice.scheduler.writer import Writer

# With it, a claim outlives a delete while it is in use, and is freed when its last pod ends.
FINALIZER = "resource.kubernetes.io/delete-protection"
# There is no such class, so that no other scheduler can allocate the claim.
_CLASS = f"delivery.{DRIVER}"
_CONFLICT = 409


def made_up_allocation(requests: Iterable[str]) -> dict[str, Any]:
    device = {"driver": DRIVER, "pool": "any-node", "device": "as-assigned"}
    return {"devices": {"results": [{"request": name, **device} for name in requests]}}


def consumer(pod: Pod) -> dict[str, str]:
    return {"resource": "pods", "name": pod.name, "uid": pod.metadata.uid}


async def deliver(writer: Writer, pod: Pod, name: str) -> None:
    """Makes the claim, unless an earlier try has. Raises ApiError or Refused."""
    requests = [
        claim.request
        for container, _ in pod.containers()
        for claim in container.resources.claims
        if claim.name == native.DELIVERY_CLAIM
    ]
    status = {"allocation": made_up_allocation(requests), "reservedFor": [consumer(pod)]}
    try:
        await writer.create_claim(pod.namespace, _claim(pod, name, requests))
    except ApiError as error:
        if error.status != _CONFLICT:
            raise
        found = await writer.read_claim(pod.namespace, name)
        if [owner.uid for owner in found.metadata.owner_references] != [pod.metadata.uid]:
            raise Refused(
                Reason.INVALID, f"the ResourceClaim {name} is not that of pod {pod.full_name}"
            ) from error
        if found.status.allocation and found.status.reserved_for:
            return
    await writer.patch_claim(pod.namespace, name, {"status": status})


def _claim(pod: Pod, name: str, requests: Iterable[str]) -> dict[str, Any]:
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.metadata.uid}
    metadata = {
        "name": name,
        "labels": {DELIVERY_LABEL: "true"},
        "finalizers": [FINALIZER],
        "ownerReferences": [{**owner, "controller": True}],
    }
    asked = [{"name": each, "exactly": {"deviceClassName": _CLASS}} for each in requests]
    return {"metadata": metadata, "spec": {"devices": {"requests": asked}}}
