"""PodDisruptionBudgets, as preemption reads them."""

from collections.abc import Iterable

from gpuslice.core.ledger.states import Booking
from gpuslice.core.preemption.victims import Budgets
from gpuslice.kube.objects import DisruptionBudget, LabelSelector
from gpuslice.kube.selectors import selects


class DisruptionBudgets(Budgets):
    def __init__(self) -> None:
        super().__init__()
        self._selectors: dict[str, dict[str, LabelSelector | None]] = {}  # by namespace

    def covering(self, booking: Booking) -> tuple[str, ...]:
        if not (selectors := self._selectors.get(booking.namespace)):
            return ()
        labels = dict(booking.standing.labels)
        return tuple(name for name, selector in selectors.items() if selects(selector, labels))

    def replace_all(self, budgets: Iterable[DisruptionBudget]) -> None:
        gone = set(self.allowed)
        for budget in budgets:
            self.see(budget)
            gone.discard(_named(budget)[1])
        for name in gone:
            self._drop(name.partition("/")[0], name)

    def see(self, budget: DisruptionBudget) -> None:
        namespace, name = _named(budget)
        selectors = self._selectors.setdefault(namespace, {})
        self.version += selectors.get(name) != budget.spec.selector
        selectors[name] = budget.spec.selector
        self.allowed[name] = budget.status.disruptions_allowed

    def forget(self, budget: DisruptionBudget) -> None:
        self._drop(*_named(budget))

    def _drop(self, namespace: str, name: str) -> None:
        if self.allowed.pop(name, None) is not None:
            self.version += 1
            del self._selectors[namespace][name]
            if not self._selectors[namespace]:
                del self._selectors[namespace]


def _named(budget: DisruptionBudget) -> tuple[str, str]:
    namespace = budget.metadata.namespace or "default"
    return namespace, f"{namespace}/{budget.metadata.name}"
