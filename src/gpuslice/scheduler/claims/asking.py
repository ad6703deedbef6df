"""Writing the status of a claim by which a pod asks for cards.

Every write names the version that it was judged on, so no allocation in use is ever replaced.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from gpuslice.kube.api import ApiError
from gpuslice.kube.claims import Allocation, ResourceClaim
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.claims.delivery import FINALIZER, consumer
from gpuslice.scheduler.refusals import Reason, Refused
from gpuslice.scheduler.writer import Writer

_CONFLICT = 409
_MOST_TRIES = 8  # the watch may be behind, and Kubernetes writes on claims too


@dataclass(frozen=True)
class ClaimStatuses:
    writer: Writer
    # By UID: whether that pod is ours to bind and no Binding has gone out for it.
    is_unbound: Callable[[str], bool]
    is_due: Callable[[], bool]  # another pod of the claim may take this one's turn at any await

    async def allocate(self, pod: Pod, claim: ResourceClaim, allocation: dict[str, Any]) -> None:
        """In the place of any other that is not in use, such as kube-scheduler's own choice."""

        async def attempt(claim: ResourceClaim) -> None:
            others = [each for each in claim.status.reserved_for if each.uid != pod.metadata.uid]
            if users := [each.name for each in others if not self.is_unbound(each.uid)]:
                raise _outdated(claim, f"is in use by pod {users[0]}")
            if FINALIZER not in (had := claim.metadata.finalizers):
                claim = await self._patch(claim, {"finalizers": [*had, FINALIZER]})
            if claim.status.allocation not in (None, msgspec.convert(allocation, Allocation)):
                # The API server lets an allocation be removed, but not changed.
                claim = await self._patch(claim, status={"allocation": None, "reservedFor": None})
            if claim.status.allocation is None:
                status = {"allocation": allocation, "reservedFor": [consumer(pod)]}
                await self._patch(claim, status=status)
            else:
                await self._reserve(pod, claim)

        await self._retrying(claim, attempt)

    async def join(self, pod: Pod, claim: ResourceClaim, node: str) -> None:
        async def attempt(claim: ResourceClaim) -> None:
            if node not in nodes_of(claim):
                raise _outdated(claim, f"is not allocated on {node}")
            await self._reserve(pod, claim)

        await self._retrying(claim, attempt)

    async def _reserve(self, pod: Pod, claim: ResourceClaim) -> None:
        users = claim.status.reserved_for
        if all(each.uid != pod.metadata.uid for each in users):
            await self._patch(claim, status={"reservedFor": [*users, consumer(pod)]})

    async def _retrying(
        self, claim: ResourceClaim, attempt: Callable[[ResourceClaim], Awaitable[None]]
    ) -> None:
        first = claim.metadata
        for tries_left in reversed(range(_MOST_TRIES)):
            if claim.metadata.uid != first.uid or claim.metadata.deletion_timestamp:
                raise _outdated(claim, "has been deleted")
            try:
                await attempt(claim)
                return
            except ApiError as error:
                if error.status != _CONFLICT or not tries_left:
                    raise
            except Refused:
                if claim.metadata is not first:
                    raise  # otherwise the watch may just be behind
            claim = await self.writer.read_claim(first.namespace, first.name)

    async def _patch(
        self, claim: ResourceClaim, metadata: dict[str, Any] | None = None, **status: Any
    ) -> ResourceClaim:
        if not self.is_due():
            raise _outdated(claim, "is not this pod's to write any more")
        known = claim.metadata
        body = {"metadata": {"resourceVersion": known.resource_version, **(metadata or {})}}
        return await self.writer.patch_claim(known.namespace, known.name, body | status)


def nodes_of(claim: ResourceClaim) -> list[str]:
    """Those that its allocation names. A made-up one names none."""
    selector = claim.status.allocation and claim.status.allocation.node_selector
    terms = selector.node_selector_terms if selector else []
    return [name for term in terms for each in term.match_fields for name in each.values]


def _outdated(claim: ResourceClaim, what: str) -> Refused:
    return Refused(Reason.OUTDATED, f"the ResourceClaim {claim.metadata.name} {what}")
