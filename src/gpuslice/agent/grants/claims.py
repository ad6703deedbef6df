"""Which claims carry a pod's grants to its containers."""

from gpuslice.agent.grants.records import Carriers
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.annotations import read_claimed
from gpuslice.kube.objects import Pod


def carriers(pod: Pod, grants: Grants) -> Carriers:
    """From the pod alone. Nothing that a tenant could write in a claim counts."""
    if name := delivery_claim(pod):
        return {name: {grant.container: grant.container for grant in grants}}
    try:
        claimed = read_claimed(pod)
    except InputError:
        return {}
    found: Carriers = {}
    names = pod.claim_names()
    for asked in claimed.requests if claimed else ():
        if name := names.get(asked.claim):
            found.setdefault(name, {})[asked.request] = asked.containers[0]
    return found
