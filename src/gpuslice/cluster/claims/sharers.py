"""The pods that use each ResourceClaim, and which of them has it placed."""

import heapq
from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuslice.dialects import gangs
from gpuslice.kube.annotations import CLAIMED
from gpuslice.kube.claims import ResourceClaim
from gpuslice.kube.objects import Pod, epoch_seconds

_MOST_CONSUMERS = 256  # in a claim's reservedFor


class Sharer(Struct, frozen=True):
    key: str
    name: str
    node: str
    is_stamped: bool
    is_leaving: bool
    is_gated: bool
    rank: tuple[int, float, str]
    gang: str
    is_reserved: bool = False  # any of its claims is reserved for it

    @property
    def order(self) -> tuple[bool, bool, tuple[int, float, str]]:
        """It is the same for all of a pod's claims, so that no two pods wait for each other.

        One with a reservation is being bound, and must not lose its place to a newcomer.
        """
        return self.is_gated, not self.is_reserved, self.rank


class Company(Struct, frozen=True, kw_only=True):
    """All that a pod's turn takes from the pods of a claim.

    Of each kind it has the first two, since one of them may be the pod that asks.
    """

    node: str  # of those that are bound and stay
    is_full: bool
    leaving: list[tuple[str, str]]  # their names and keys
    pending: list[Sharer]
    gangs: dict[str, list[tuple[str, str]]]

    def fellow_of(self, own: Sharer) -> str:
        """The name of another member of its gang, if any."""
        return _first_other(self.gangs.get(own.gang, ()), own)


class Turn(Struct, frozen=True, kw_only=True):
    """Where a pending pod stands with one claim. With neither field, it is the founder."""

    joins: str = ""
    awaits: str = ""


def sharer_of(key: str, pod: Pod) -> Sharer:
    metadata, link = pod.metadata, gangs.link_of(pod)
    return Sharer(
        key=key,
        name=pod.full_name,
        node=pod.spec.node_name,
        is_stamped=bool(pod.spec.node_name) and CLAIMED in metadata.annotations,
        is_leaving=metadata.deletion_timestamp is not None,
        is_gated=bool(pod.spec.scheduling_gates),
        rank=(-pod.priority, epoch_seconds(metadata.creation_timestamp) or 0, pod.name),
        gang=link.name if link else "",
    )


def company_of(sharers: list[Sharer], reserved: Mapping[str, str]) -> Company:
    """`reserved` has the names of the pods in the claim's reservedFor, by UID."""
    # A pod that was given its node by hand has nothing, unless the claim is reserved for it.
    bound = [s for s in sharers if s.node and (s.is_stamped or s.key in reserved)]
    node = min((each.node for each in bound if not each.is_leaving), default="")
    gone = reserved.keys() - {each.key for each in sharers}
    leaving = [(each.name, each.key) for each in bound] + [(reserved[uid], uid) for uid in gone]
    pending = (each for each in sharers if not (each.node or each.is_leaving))
    members: dict[str, list[tuple[str, str]]] = {}
    for each in sharers:
        if each.gang and not node:
            members.setdefault(each.gang, []).append((each.name, each.key))
    return Company(
        node=node,
        is_full=len(reserved) >= _MOST_CONSUMERS,
        leaving=[] if node else heapq.nsmallest(2, leaving),
        pending=[] if node else heapq.nsmallest(2, pending, key=lambda each: each.order),
        gangs={gang: heapq.nsmallest(2, each) for gang, each in members.items()},
    )


def turn_of(own: Sharer, company: Company, claim: ResourceClaim) -> Turn:
    name, reserved = claim.metadata.name, claim.status.reserved_for
    if claim.metadata.deletion_timestamp is not None:
        return Turn(awaits=f"its ResourceClaim {name} is being deleted")
    if company.node:
        if company.is_full and not (own.is_reserved and any(e.uid == own.key for e in reserved)):
            return Turn(
                awaits=f"its ResourceClaim {name} has {len(reserved)} pods, the most it may"
            )
        return Turn(joins=company.node)
    # Joining those would keep the room that their eviction is meant to free.
    if leaving := _first_other(company.leaving, own):
        return Turn(awaits=f"its ResourceClaim {name} is still reserved for {leaving}")
    first = next((each for each in company.pending if each.key != own.key), None)
    if first is None or own.order < first.order:
        return Turn()
    return Turn(
        awaits=f"it shares the ResourceClaim {name} with pod {first.name}, which is placed first"
    )


def _first_other(pods: Iterable[tuple[str, str]], own: Sharer) -> str:
    return next((name for name, key in pods if key != own.key), "")
