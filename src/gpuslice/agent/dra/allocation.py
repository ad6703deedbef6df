"""The grants of a claim that no pod's assignment speaks for, from the claim's allocation.

Its first pod has ended and our disk is lost, or another scheduler has allocated it from our slices.
"""

from collections.abc import Sequence

from gpuslice.agent.grants.claims import uses
from gpuslice.agent.grants.guard import Refusal
from gpuslice.agent.grants.records import Record
from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grant
from gpuslice.dialects.dra.devices import grant_of
from gpuslice.kube.claims import DRIVER, ResourceClaim, Result
from gpuslice.kube.objects import Pod


def our_results(claim: ResourceClaim) -> list[Result]:
    allocation = claim.status.allocation
    return (
        [each for each in allocation.devices.results if each.driver == DRIVER] if allocation else []
    )


def allocated(claim: ResourceClaim, pod: Pod, uid: str, cards: Sequence[Card]) -> Record:
    """A record under `uid`, which the guard has yet to check. `pod` is one that has the claim."""
    name, node = claim.metadata.name, pod.spec.node_name
    if not (results := our_results(claim)):
        raise Refusal(f"the claim has no device of {DRIVER} allocated")
    _refuse_config(claim)
    holders: dict[str, str] = {}
    grants: list[Grant] = []
    for result in results:
        request = result.request.partition("/")[0]  # `firstAvailable` adds the subrequest
        users = (each for each, used, part in uses(pod) if used == name and part in ("", request))
        holders[request] = container = next(users, request)
        if result.admin_access:
            raise Refusal(f"request {request} has adminAccess, which gpuslice does not give")
        grant = grant_of(result.device, cards, result.consumed_capacity, container)
        if grant is None or result.pool != node:
            raise Refusal(f"{node} has no device {result.pool}/{result.device}")
        grants.append(grant)
    if len({(grant.container, grant.uuid, grant.mig) for grant in grants}) < len(grants):
        raise Refusal("the claim gives one container the same device twice")
    return Record(uid=uid, pod=pod.full_name, grants=tuple(grants), claims={name: holders})


def refuse_two_requests(pod: Pod, records: Sequence[Record]) -> None:
    """A container has one limits file, so a second request's cards would have no limit."""
    taken: dict[str, tuple[str, str]] = {}
    for container, claim, used in uses(pod):
        for request in (each for record in records for each in record.claims.get(claim, {})):
            if used in ("", request) and taken.setdefault(container, (claim, request)) != (
                claim,
                request,
            ):
                raise Refusal(f"container {container} uses two GPU requests; give it one")


def _refuse_config(claim: ResourceClaim) -> None:
    allocation = claim.status.allocation
    configs = [*claim.spec.devices.config, *(allocation.devices.config if allocation else ())]
    if any(each.opaque and each.opaque.driver == DRIVER for each in configs):
        raise Refusal("the claim or its class has an opaque config, which gpuslice does not take")
