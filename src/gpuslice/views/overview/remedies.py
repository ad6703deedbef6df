"""What would make a waiting pod fit. Each change is tried with the real placement first."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Booking, Ledger, NodeState
from gpuslice.core.model.grants import by_card
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.kube.selectors import CORDON
from gpuslice.offline.cluster import Cluster
from gpuslice.offline.plan import Planner
from gpuslice.views.overview.changes import (
    KUBERNETES_TAINTS,
    Change,
    Trial,
    changes_to,
    other_isolations,
    rewritten,
    tolerating,
)

_NODES_TO_CLEAR = 8
_MOST_NAMED = 3


class Remedies:
    def __init__(self, planner: Planner, cluster: Cluster, trial: Trial) -> None:
        self._planner = planner
        self._cluster = cluster
        self._trial = trial
        self._states = [planner.ledger.state(name) for name in self._among(trial)]

    def find(self) -> list[str]:
        """Sentences on what would make the pod fit. Any one of them is enough."""
        changes = list(changes_to(self._trial, self._cluster))
        found = [each for change in changes if (each := self._described([change]))]
        others = (self._described([each]) for each in other_isolations(self._trial, self._states))
        found += filter(None, [next(filter(None, others), None)])
        if not found and (together := self._described(self._needed(changes))):
            found.append(together)
        return [*found, *self._uncordon(), *self._wait()]

    def fits_when_idle(self) -> bool:
        """Whether the pod would fit a node that had no tenant, stranger, fault or cordon."""
        trial, ledger = replace(self._trial, with_silent=True), self._planner.ledger
        keys = {t.key for node in self._cluster.kube_nodes.values() for t in node.spec.taints}
        for key in sorted({CORDON.key, *keys}):
            trial = tolerating(key, trial, 0) if key.startswith(KUBERNETES_TAINTS) else trial
        request = replace(trial.request, allowances=())
        for node in (self._cluster.nodes[name] for name in self._among(trial)):
            idle = replace(
                ledger.state(node.name).idle(),
                free_cpu_milli=node.cpu_milli,
                free_host_memory_mib=node.host_memory_mib,
            )
            if place([idle], request, FirstFit()):
                return True
        return False

    def _among(self, trial: Trial) -> dict[str, None]:
        return self._planner.candidates(trial.pod, trial.with_silent)[0]

    def _changed(self, changes: Sequence[Change], values: Sequence[int]) -> Trial:
        trial = self._trial
        for change, value in zip(changes, values, strict=True):
            trial = change.apply(trial, value)
        return trial

    def _place(self, changes: Sequence[Change], values: Sequence[int]) -> Placement | None:
        trial = self._changed(changes, values)
        return self._planner.placer.place(trial.request, self._among(trial))

    def _fits_at_most(self, changes: Sequence[Change]) -> Placement | None:
        return self._place(changes, [change.least for change in changes])

    def _needed(self, changes: list[Change]) -> list[Change]:
        """As few of the changes as are enough together, dropping the most drastic first."""
        if not self._fits_at_most(changes):
            return []
        for change in changes[::-1]:
            if self._fits_at_most(fewer := [each for each in changes if each is not change]):
                changes = fewer
        return changes

    def _described(self, changes: Sequence[Change]) -> str | None:
        """The changes as a sentence if they work, each amount as near the pod's own as fits."""
        placement = self._fits_at_most(changes) if changes else None
        if placement is None:
            return None
        values = [change.least for change in changes]
        for at, change in enumerate(changes):
            too_much = change.most + 1
            while too_much - values[at] > 1:
                middle = (values[at] + too_much) // 2
                if found := self._place(changes, [*values[:at], middle, *values[at + 1 :]]):
                    values[at], placement = middle, found
                else:
                    too_much = middle
        trial = self._changed(changes, values)
        said = (
            each.say(value, placement) if each.rewrites is None else rewritten(trial, each.rewrites)
            for each, value in zip(changes, values, strict=True)
        )
        steps = ", and ".join(dict.fromkeys(said))
        return f"{steps[0].upper()}{steps[1:]} ({where(placement)})."

    def _uncordon(self) -> Iterator[str]:
        for node in self._states:
            cordoned = {each.card.index for each in node.cards if each.card.cordoned}
            if not cordoned:
                continue
            cards = tuple(replace(s, card=replace(s.card, cordoned=False)) for s in node.cards)
            if found := place([replace(node, cards=cards)], self._trial.request, FirstFit()):
                needed = sorted(cordoned & {grant.index for grant in found.grants})
                yield f"Run `gpuslice uncordon {node.name} {' '.join(map(str, needed))}`."
                return

    def _wait(self) -> Iterator[str]:
        """Advice to wait for the fewest pods that would make room on one of the emptiest nodes."""
        request = self._trial.request
        options: list[list[Booking]] = []
        for node in sorted(self._states, key=lambda node: -sum(s.room_mib for s in node.cards)):
            if len(options) == _NODES_TO_CLEAR:
                break
            if place([node.emptied()], request, FirstFit()):
                options.append(self._in_the_way(node))
        if found := min(filter(None, options), key=len, default=None):
            owners = [booking.owner for booking in found[:_MOST_NAMED]]
            owners += [f"{len(found) - len(owners)} more"] if len(found) > len(owners) else []
            listed = " and ".join(filter(None, [", ".join(owners[:-1]), owners[-1]]))
            yield f"Wait for {listed} to end ({found[0].node})."

    def _in_the_way(self, state: NodeState) -> list[Booking]:
        """The pods that must end for this one to fit. The smallest are kept while it still does."""
        node = self._planner.ledger.node(state.name)
        assert node is not None
        here = self._planner.ledger.bookings_on(state.name)
        holders = {key: each for key, each in here.items() if each.grants}
        ledger = Ledger([node], {key: here[key] for key in here.keys() - holders.keys()})

        def fits() -> bool:
            return place([ledger.state(node.name)], self._trial.request, FirstFit()) is not None

        if not fits():
            return []
        in_the_way = []
        for key in sorted(holders, key=lambda key: (_size(holders[key]), key)):
            ledger.book(key, holders[key])
            if not fits():
                ledger.release(key)
                in_the_way.append(holders[key])
        return in_the_way[::-1]


def _size(booking: Booking) -> int:
    return sum(grant.memory_mib or 0 for grant in booking.grants)


def where(placement: Placement) -> str:
    indexes = [str(grants[0].index) for grants in by_card(placement.grants).values()]
    cards = f", card{'s' * (len(indexes) > 1)} {', '.join(indexes)}" if indexes else ""
    return placement.node + cards
