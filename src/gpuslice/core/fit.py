"""Whether grants fit a card. Every path that books a card goes through `misfit`."""

import enum
from collections.abc import Sequence

from gpuslice.core.cards import FULL_COMPUTE
from gpuslice.core.grants import Grant, stages
from gpuslice.core.ledger import CardState, NodeState
from gpuslice.core.requests import CardFilter, PodRequest


class Misfit(enum.Enum):
    """Why a card cannot be used. The value completes "3 cards ..."."""

    MODEL = "of another model"
    EXCLUDED = "ruled out by UUID"
    MIG = "in MIG mode"
    UNKNOWN_SIZE = "of unknown size"
    TAKEN_WHOLE = "taken whole"
    SHARED = "in use"
    UNMANAGED = "used outside gpuslice"
    MEMORY = "short of memory"
    COMPUTE = "short of compute"
    TENANTS = "at the tenant limit"


def misfit(state: CardState, grants: Sequence[Grant], accepted: CardFilter) -> Misfit | None:
    """Why one pod's `grants` on this card, in start order, cannot be added to it."""
    card, taken = state.card, state.taken
    if not accepted.accepts_model(card):
        return Misfit.MODEL
    if not accepted.accepts_uuid(card):
        return Misfit.EXCLUDED
    if card.mig:
        return Misfit.MIG
    if taken.whole:
        return Misfit.TAKEN_WHOLE
    if accepted.only_unused and taken.tenants:
        return Misfit.SHARED
    bookable = card.bookable_mib
    if bookable is None and not all(grant.whole for grant in grants):
        return Misfit.UNKNOWN_SIZE
    for stage in stages(grants):
        total = taken + stage
        if total.whole and total.tenants > 1:
            return Misfit.SHARED
        if total.whole and card.unmanaged_mib > card.tolerated_mib:
            return Misfit.UNMANAGED
        if bookable is not None and (total.memory_mib > bookable or bookable == 0):
            return Misfit.MEMORY
        if total.compute > FULL_COMPUTE:
            return Misfit.COMPUTE
        if total.tenants > card.max_tenants:
            return Misfit.TENANTS
    return None


def lacks_cpu(node: NodeState, pod: PodRequest) -> bool:
    return _lacks(node.free_cpu_milli, pod.cpu_milli)


def lacks_host_memory(node: NodeState, pod: PodRequest) -> bool:
    return _lacks(node.free_host_memory_mib, pod.host_memory_mib)


def _lacks(free: int | None, wanted: int) -> bool:
    return free is not None and wanted > max(free, 0)


def node_is_open(node: NodeState, pod: PodRequest) -> bool:
    """Whether anything other than its cards keeps `pod` off `node`."""
    if pod.requests and node.unknown_owners:
        return False
    return not (lacks_cpu(node, pod) or lacks_host_memory(node, pod))
