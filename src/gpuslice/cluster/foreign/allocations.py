"""The cards that a bound pod has by one ResourceClaim."""

import math
from collections.abc import Iterator

from msgspec import Struct

from gpuslice.cluster.claims.index import Claims
from gpuslice.cluster.foreign.records import Claim
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Request
from gpuslice.core.model.units import MIB, parse_quantity
from gpuslice.kube.claims import DELIVERY_LABEL, DELIVERY_PREFIX, GPU_DRIVERS, Result

ClaimId = tuple[str, str]  # namespace and name


class Use(Struct, frozen=True):
    claim: ClaimId  # its name is empty until the pod's status gives it
    is_stamped: bool = False
    # The first container of each request. That of "" uses them all.
    containers: dict[str, str] = {}
    # Kubernetes has made it for a limit such as nvidia.com/gpu, which the claim then stands for.
    is_for_limits: bool = False


class Unread(Exception):
    """The pod may have cards, and nothing says which."""


def allocated(use: Use, known: Claims, has_started: bool) -> Iterator[Claim]:
    """Raises Unread. Kubelet starts no pod before its claims exist and are allocated."""
    name, claim = use.claim[1], known.claim(*use.claim)
    # What a delivery claim stands for is booked on its own pod. The scheduler does not watch those.
    if DELIVERY_LABEL in claim.metadata.labels if claim else name.startswith(DELIVERY_PREFIX):
        return
    if claim is None:
        if not (has_started and known.is_served):
            return
        if not name:
            raise Unread("its status does not name the ResourceClaim that was made for it")
        raise Unread(f"its ResourceClaim {name} was not found")
    if claim.status.allocation is None:
        if has_started and known.is_for_cards(claim.spec):
            raise Unread(f"its ResourceClaim {name} has no allocation")
        return
    for result in claim.status.allocation.devices.results:
        if result.driver in GPU_DRIVERS and not result.admin_access:
            # A result of `firstAvailable` is named request/subrequest.
            container = use.containers.get(result.request.partition("/")[0])
            try:
                request = _share(result, container or use.containers.get("", ""))
            except InputError as error:
                raise Unread(
                    f"its ResourceClaim {name} has an unreadable consumedCapacity: {error}"
                ) from error
            yield Claim(request, device=(result.driver, result.pool, result.device))


def _share(result: Result, container: str) -> Request:
    """A claim lasts as long as its pod, even if only an init container uses it."""
    own = f"{result.driver}/"
    consumed = {key.removeprefix(own): value for key, value in result.consumed_capacity.items()}
    if not (memory := math.ceil(parse_quantity(consumed.get("memory", 0)) / MIB)):
        return Request(container=container)
    compute = math.ceil(parse_quantity(consumed.get("compute", consumed.get("cores", 0))))
    return Request(
        container=container,
        memory_mib=memory,
        compute=min(compute, FULL_COMPUTE),
        up_to_total=True,
    )
