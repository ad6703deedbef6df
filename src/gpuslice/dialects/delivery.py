"""The two ways in which kubelet gets a pod's cards from our agent."""

from gpuslice.core.model.units import is_zero
from gpuslice.dialects import native
from gpuslice.kube.annotations import CLAIMED
from gpuslice.kube.objects import Pod


def by_device_plugin(pod: Pod) -> bool:
    return _has_limit(pod, native.GPU)


def by_claim(pod: Pod) -> bool:
    """By a claim that the webhook has added, or by the pod's own."""
    return bool(pod.spec.resource_claims) and (
        CLAIMED in pod.metadata.annotations or delivery_claim(pod) is not None
    )


def delivery_claim(pod: Pod) -> str | None:
    """The name of the ResourceClaim that the webhook has added."""
    for each in pod.spec.resource_claims:
        if each.name == native.DELIVERY_CLAIM and _has_limit(pod, native.CLAIMED_GPU):
            return each.resource_claim_name or None
    return None


def _has_limit(pod: Pod, key: str) -> bool:
    for each in (*pod.spec.init_containers, *pod.spec.containers):
        if key in each.resources.limits and not is_zero(each.resources.limits[key]):
            return True
    return False
