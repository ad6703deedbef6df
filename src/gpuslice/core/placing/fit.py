"""Whether grants fit a card. Every path that books a card goes through `misfit`."""

import enum
from collections.abc import Sequence

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import Grant, instances_of, peak, stages
from gpuslice.core.model.mig import overlap, slices_of
from gpuslice.core.model.requests import CardFilter, PodRequest, Role


class Misfit(enum.Enum):
    """Why a card cannot be used. The value completes "3 cards ..."."""

    MODEL = "of another model"
    EXCLUDED = "ruled out by UUID"
    UNSELECTED = "ruled out by its claim's selectors"
    MIG = "in MIG mode"
    NO_MIG = "not in MIG mode"
    NO_SUCH_INSTANCE = "with no such instance"
    INSTANCES_TAKEN = "with no such instance free"
    INSTANCES_UNKNOWN = "where a pod's instance is not known"
    FAULT = "unhealthy"
    CORDONED = "cordoned"
    UNKNOWN_SIZE = "of unknown size"
    TAKEN_WHOLE = "taken whole"
    SHARED = "in use"
    UNMANAGED = "used outside gpuslice"
    MEMORY = "short of memory"
    COMPUTE = "short of compute"
    TENANTS = "at the tenant limit"


def misfit(state: CardState, grants: Sequence[Grant], accepted: CardFilter) -> Misfit | None:
    """Why one pod's `grants` on this card, in start order, cannot be added to it, or None.

    There are none if the card has no MIG instance that would serve the pod.
    """
    card, taken = state.card, state.taken
    if not accepted.accepts_model(card):
        return Misfit.MODEL
    if not accepted.accepts_uuid(card):
        return Misfit.EXCLUDED
    if not grants:
        return Misfit.NO_SUCH_INSTANCE if card.mig else Misfit.NO_MIG
    if card.mig and any(grant.mig is None for grant in grants):
        return Misfit.MIG
    if (accepted.selectors or accepted.alike) and not all(
        accepted.selects(grant.container, card, grant.mig) for grant in grants
    ):
        return Misfit.UNSELECTED
    if card.fault is not None:
        return Misfit.FAULT
    if card.cordoned:
        return Misfit.CORDONED
    if taken.whole:
        return Misfit.TAKEN_WHOLE
    if accepted.only_unused and taken.tenants:
        return Misfit.SHARED
    if card.mig:
        return _instance_misfit(state, grants)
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


def _instance_misfit(state: CardState, grants: Sequence[Grant]) -> Misfit | None:
    if state.unknown_owner is not None:
        return Misfit.INSTANCES_UNKNOWN
    card, wanted = state.card, instances_of(grants)
    to_make = [each for each in wanted if each.to_be_made]
    if overlap(wanted) or slices_of(wanted) & state.taken_slices or _shares_one(grants):
        return Misfit.INSTANCES_TAKEN
    if to_make:
        if slices_of(to_make) & slices_of(card.instances):
            return Misfit.INSTANCES_TAKEN
        # By their starts, since an instance that exists may be booked too.
        kinds = {
            e.start: e.profile for e in (*card.instances, *state.awaited, *state.held, *wanted)
        }
        names, new = list(kinds.values()), {each.profile for each in to_make}
        if any(names.count(each.name) > each.most for each in card.profiles if each.name in new):
            return Misfit.INSTANCES_TAKEN
    if state.taken.tenants + peak(grants).tenants > card.max_tenants:
        return Misfit.TENANTS
    return None


def _shares_one(grants: Sequence[Grant]) -> bool:
    """Whether two containers that run at once would have the same instance."""
    running = set()
    for grant in grants:
        if grant.mig in running:
            return True
        if grant.role is not Role.INIT:
            running.add(grant.mig)
    return False


def lacks_cpu(node: NodeState, pod: PodRequest) -> bool:
    return _lacks(node.free_cpu_milli, pod.cpu_milli)


def lacks_host_memory(node: NodeState, pod: PodRequest) -> bool:
    return _lacks(node.free_host_memory_mib, pod.host_memory_mib)


def _lacks(free: int | None, wanted: int) -> bool:
    return free is not None and wanted > max(free, 0)


def node_is_open(node: NodeState, pod: PodRequest) -> bool:
    """Whether the node, apart from its cards, can take the pod."""
    if pod.requests and node.unknown_owners:
        return False
    return not (lacks_cpu(node, pod) or lacks_host_memory(node, pod))
