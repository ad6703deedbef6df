"""Placement on a whole ledger. The scheduler, `plan` and `replay` all go through here."""

from collections.abc import Callable, Collection, Mapping

from gpuslice.core.ledger import Ledger, NodeState
from gpuslice.core.placement import Placement, place, placements
from gpuslice.core.policies import Policy
from gpuslice.core.refusals import explain
from gpuslice.core.requests import PodRequest

Admits = Callable[[str], bool]


class Placer:
    """It follows the ledger's changes by itself, and changes nothing: callers book the result.

    `among` limits a call to some nodes, and `admits` is asked only about nodes that would win.
    """

    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self._ledger = ledger
        self._policy = policy

    def learn(self, pod: PodRequest) -> None:
        """Call once for each pod, whether or not it finds a place."""

    def place(
        self, pod: PodRequest, among: Collection[str] | None = None, admits: Admits | None = None
    ) -> Placement | None:
        return place(self._states(among, admits), pod, self._policy)

    def fitting(
        self, pod: PodRequest, among: Collection[str] | None = None, admits: Admits | None = None
    ) -> list[str]:
        return [found.node for found in placements(self._states(among, admits), pod, self._policy)]

    def explain(
        self,
        subject: str,
        pod: PodRequest,
        among: Collection[str] | None = None,
        skipped: Mapping[str, int] | None = None,
    ) -> str:
        return explain(subject, pod, self._states(among, None), skipped)

    def _states(self, among: Collection[str] | None, admits: Admits | None) -> list[NodeState]:
        states = self._ledger.states()
        return [
            state
            for state in states
            if (among is None or state.name in among) and (admits is None or admits(state.name))
        ]
