"""The default policy of one machine: the card whose time the job shares with the fewest others."""

from collections import Counter
from collections.abc import Collection

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import Grant, Grants
from gpuslice.core.placing.policies import BestFit
from gpuslice.local.machine import Machine

# A job counts as busy until it has had time to start, so that a burst of jobs is spread out.
_LOADING_SECONDS, _STARTING_SECONDS = 60, 10
_STEPS = 4  # of a card's time; smaller differences are noise


class Rivals:
    """How many jobs and strangers want each card's time."""

    def __init__(self, machine: Machine, now: float) -> None:
        starting = Counter(
            grant.uuid
            for run in machine.runs
            if now - run.since < (_STARTING_SECONDS if run.pids else _LOADING_SECONDS)
            for grant in run.record.grants
        )
        self._settled = {
            state.card.uuid: state.booked.tenants - starting[state.card.uuid]
            for state in machine.node_state().cards
        }
        self._strangers = {card.uuid: int(card.unmanaged_mib > 0) for card in machine.node.cards}
        self._busy = {each.card.uuid: each.busy_percent for each in machine.readings}

    def on(self, state: CardState) -> int:
        """In steps of a busy job. Settled ones count as far as the card is busy."""
        uuid = state.card.uuid
        settled = self._settled[uuid]
        percent = self._busy.get(uuid)
        part = 1 if percent is None else percent / 100
        busy = (settled + self._strangers[uuid]) * part * _STEPS
        return (state.booked.tenants - settled) * _STEPS + round(busy)


class Fastest:
    """Keeps off cards that waiters want, then takes the fewest rivals and tenants, then best fit.

    Without `rivals` it packs, which leaves the most room for waiters.
    """

    def __init__(self, rivals: Rivals | None, wanted: Collection[str]) -> None:
        self._rivals, self._wanted = rivals, wanted

    def card_cost(self, state: CardState, grant: Grant) -> int:
        crowd = self._rivals.on(state) << 12 | state.booked.tenants if self._rivals else 0
        wanted = state.card.uuid in self._wanted
        return (wanted << 80) + (crowd << 40) + BestFit().card_cost(state, grant)

    def node_cost(self, node: NodeState, grants: Grants) -> tuple[int, ...]:
        return ()
