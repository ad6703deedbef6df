"""A smaller size for a container whose peak stays far below its limit."""

import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.cluster.resizing.rights import can_resize
from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grants, charge
from gpuslice.core.model.requests import SMALL_SHARE_MIB, Role
from gpuslice.kube.objects import Pod
from gpuslice.views.overview.report import TenantState, TenantView

_MARGIN_PERCENT = 25
_STEP_MIB = 256
_LEAST_SAVING_MIB = 1024


def suggest_size(
    views: Sequence[tuple[Card, TenantView]], grants: Grants, patience_seconds: int
) -> int | None:
    """A smaller size for a container on all its cards, if worthwhile. `grants` are its pod's."""
    if not all(_can_be_judged(view, patience_seconds) for _, view in views):
        return None
    peak = max(view.peak_mib or 0 for _, view in views)
    limit = min(view.limit_mib or 0 for _, view in views)
    size = max(SMALL_SHARE_MIB, -(-peak * (100 + _MARGIN_PERCENT) // (100 * _STEP_MIB)) * _STEP_MIB)
    card, first = views[0]
    if first.mig:
        kinds = [e.memory_mib for e in card.profiles] + [e.memory_mib for e in card.instances]
        size = min((each for each in kinds if each >= size), default=limit)
    # An init container may keep the pod's booking where it is.
    smaller = [replace(g, memory_mib=size) if g.container == first.container else g for g in grants]
    saving = (
        limit - size if first.mig else charge(grants).memory_mib - charge(tuple(smaller)).memory_mib
    )
    return size if 2 * peak <= limit and saving >= _LEAST_SAVING_MIB else None


def resize_command(target: Pod | Sequence[str] | None, size_mib: int) -> str | None:
    """For a pod, or for the words that name a job. None unless it would be accepted."""
    if isinstance(target, Pod):  # a cut needs no leave of its namespace
        target = [target.name, "-n", target.namespace] if can_resize(target, size_mib, {}) else None
    # A file may hold names that no cluster would, and quotes do not keep those from being flags.
    if not target or target[0].startswith("-") or not "".join(target).isprintable():
        return None
    return shlex.join(["gpuslice", "resize", *target, "--memory", f"{size_mib}Mi"])


def _can_be_judged(view: TenantView, patience_seconds: int) -> bool:
    """Whether the tenant's peak shows what it needs. One that was refused memory wanted more."""
    return (
        view.state is TenantState.BOOKED
        and view.role != Role.INIT.value
        and len(view.mig) <= 1
        and view.used_mib is not None
        and (view.measured_seconds or 0) >= patience_seconds
        and not view.refused_allocations
    )
