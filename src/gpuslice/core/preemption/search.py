"""Preemption on a whole ledger: the table proposes nodes, and the best few are searched."""

from collections.abc import Callable, Collection

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.preemption.on_node import preempt_on
from gpuslice.core.preemption.victim_table import Lead, VictimTable
from gpuslice.core.preemption.victims import (
    PRIORITY_OFFSET,
    Budgets,
    Preemption,
    Preemptor,
)

_FEW_NODES = 4  # up to here, searching each is quicker than the table
_COMPARED = 4
_COMPARED_WITH_IDLE = 32
_NODES_A_STEP = 50


class VictimSearch:
    def __init__(self, ledger: Ledger, budgets: Budgets) -> None:
        self._ledger = ledger
        self._budgets = budgets
        self._table: VictimTable | None = None  # a cluster of one priority never needs it
        self.misses = 0  # leads that came to nothing, as where a guarantee is in the way

    def prepare(self) -> None:
        """Does a little of what the next search would have to."""
        if self._table is not None:
            self._table.catch_up(_NODES_A_STEP)

    def on_nodes(self, pod: Preemptor, nodes: Collection[str]) -> Preemption | None:
        best = None
        for node in nodes:
            best = _better(best, preempt_on(self._ledger, node, pod, self._budgets))
            if best and not (best.victims or best.leaving):
                break
        return best

    def cheapest(
        self, pod: Preemptor, among: Collection[str] | None, admits: Callable[[str], bool]
    ) -> Preemption | None:
        """The cheapest victims on any node `among` these that `admits` the pod."""
        nodes = self._ledger.names() if among is None else among
        if len(nodes) <= _FEW_NODES:
            return self.on_nodes(pod, sorted(filter(admits, nodes)))
        if self._table is None:
            self._table = VictimTable(self._ledger, self._budgets)
        lowest = min(self._ledger.priorities, default=0)
        best, compared = None, 0
        for lead in self._table.leads(pod.request, pod.rights.below):
            if best and _is_good_enough(best, lead, lowest, compared):
                break
            if lead.node in nodes and admits(lead.node):
                found = preempt_on(self._ledger, lead.node, pod, self._budgets)
                compared += found is not None
                self.misses += found is None
                best = _better(best, found)
        return best


def _better(first: Preemption | None, second: Preemption | None) -> Preemption | None:
    return second if first is None or (second and second.rank < first.rank) else first


def _is_good_enough(best: Preemption, lead: Lead, lowest: int, compared: int) -> bool:
    """Whether to stop before `lead`. A budget is broken only if no node offers another way."""
    cost = best.cost
    if cost.budgets_broken or lead.breaks_budget:
        return lead.breaks_budget and (not cost.budgets_broken or compared >= 2 * _COMPARED)
    if not cost.victims or cost.top_priority < lead.top_priority:
        return True
    if cost.top_priority > lead.top_priority:
        return compared >= 4 * _COMPARED
    least_sum = lead.top_priority - lowest + lead.victims * (lowest + PRIORITY_OFFSET)
    if (cost.priority_sum, cost.working, cost.seniority) <= (
        least_sum,
        lead.working,
        lead.seniority,
    ):
        return True
    # The table does not know whether a node's idle pods hold enough, so more of those are tried.
    may_spare_work = lead.victims <= cost.victims and cost.working and not lead.working
    return compared >= (_COMPARED_WITH_IDLE if may_spare_work else _COMPARED)
