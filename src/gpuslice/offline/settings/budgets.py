"""PodDisruptionBudgets that no controller has counted yet, such as those of a manifest."""

from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct, field

from gpuslice.cluster.budgets import DisruptionBudgets
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.units import Count
from gpuslice.kube.objects import BudgetSpec, BudgetStatus, DisruptionBudget, Metadata

_Pods = Count | Annotated[str, Meta(pattern=r"^[0-9]{1,3}%$")]


class _WrittenSpec(BudgetSpec):
    min_available: _Pods | None = None
    max_unavailable: _Pods | None = None


class WrittenBudget(Struct):
    metadata: Metadata
    spec: _WrittenSpec = field(default_factory=_WrittenSpec)
    status: BudgetStatus | None = None


class CountedBudgets(DisruptionBudgets):
    """It counts in the controller's place, and takes each pod on a node to be healthy."""

    def __init__(self) -> None:
        super().__init__()
        self._counted: dict[str, _WrittenSpec] = {}
        self._pods = Counter[str]()
        self._evicted = Counter[str]()

    def see_written(self, budget: WrittenBudget, in_cluster: bool) -> None:
        spec, metadata = budget.spec, budget.metadata
        self.see(DisruptionBudget(metadata, spec, budget.status or BudgetStatus()))
        # The API server drops a manifest's status.
        has_rule = (spec.min_available, spec.max_unavailable) != (None, None)
        if has_rule and not (in_cluster and budget.status):
            self._counted[f"{metadata.namespace or 'default'}/{metadata.name}"] = spec

    def count(self, booking: Booking, sign: int = 1) -> None:
        """Counts a pod that is on a node. Call it once all budgets are seen."""
        if self._counted and booking.standing.leaves_at is None:
            self._recount(booking, self._pods, sign)

    def spend(self, victim: Booking, pods: int = 1) -> None:
        super().spend(victim, pods)
        self._recount(victim, self._evicted, pods)

    def _recount(self, booking: Booking, counts: Counter[str], sign: int) -> None:
        for name in self._counted.keys() & self.covering(booking):
            counts[name] += sign
            spec, pods = self._counted[name], self._pods[name]
            if spec.max_unavailable is not None:
                spared = _of(spec.max_unavailable, pods)
            else:
                spared = pods - _of(spec.min_available or 0, pods)
            self.allowed[name] = spared - self._evicted[name]


def _of(amount: int | str, pods: int) -> int:
    """Kubernetes rounds either percentage up."""
    return amount if isinstance(amount, int) else -(-int(amount.rstrip("%\n")) * pods // 100)
