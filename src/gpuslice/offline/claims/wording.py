"""Naming what a pod asks for by claim, so that its owner can find the object to change."""

from gpuslice.kube.annotations import read_claimed
from gpuslice.kube.objects import Pod


def request_in_claim(pod: Pod, container: str) -> str | None:
    """Such as "the request gpu of the ResourceClaim small". None if the pod asks with limits."""
    claimed = read_claimed(pod)
    for asked in claimed.requests if claimed else ():
        if asked.containers[0] == container:
            own = next(each for each in pod.spec.resource_claims if each.name == asked.claim)
            source = f"ResourceClaim {own.resource_claim_name}"
            if own.resource_claim_template_name:
                source = f"ResourceClaimTemplate {own.resource_claim_template_name}"
            return f"the request {asked.request} of the {source}"
    return None
