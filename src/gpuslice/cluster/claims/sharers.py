"""The pods that use each ResourceClaim, and which of them has it placed."""

from collections.abc import Iterable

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


def turn_of(own: Sharer, others: Iterable[Sharer], claim: ResourceClaim) -> Turn:
    name, status = claim.metadata.name, claim.status
    if claim.metadata.deletion_timestamp is not None:
        return Turn(awaits=f"its ResourceClaim {name} is being deleted")
    sharers = {each.key: each for each in (*others, own)}
    reserved = {each.uid: each.name for each in status.reserved_for}
    # A pod that was given its node by hand has nothing, unless the claim is reserved for it.
    bound = [s for s in sharers.values() if s.node and (s.is_stamped or s.key in reserved)]
    if staying := [each for each in bound if not each.is_leaving]:
        if len(reserved) >= _MOST_CONSUMERS and own.key not in reserved:
            return Turn(
                awaits=f"its ResourceClaim {name} has {len(reserved)} pods, the most it may"
            )
        return Turn(joins=staying[0].node)
    # Joining those would keep the room that their eviction is meant to free.
    leaving = [each.name for each in bound] + [
        n for uid, n in reserved.items() if uid not in sharers
    ]
    if leaving:
        return Turn(awaits=f"its ResourceClaim {name} is still reserved for {min(leaving)}")
    # One that the claim is reserved for is being bound, and must not lose its place to a newcomer.
    founder = min(
        (each for each in sharers.values() if each is own or not (each.node or each.is_leaving)),
        key=lambda each: (each.is_gated, each.key not in reserved, each.rank),
    )
    if founder is own:
        return Turn()
    return Turn(
        awaits=f"it shares the ResourceClaim {name} with pod {founder.name}, which is placed first"
    )
