"""What would make a waiting pod fit. Each change is tried with the real placement first."""

import dataclasses
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpuslice.cluster.foreign import hami
from gpuslice.cluster.queued import QueuedPod
from gpuslice.cluster.waiting import at, where
from gpuslice.core.model.requests import PodRequest
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.core.refusals.told import Place, Told
from gpuslice.kube.selectors import CORDON
from gpuslice.offline.forecast import Forecast
from gpuslice.views.overview.changes import (
    KUBERNETES_TAINTS,
    Change,
    Trial,
    changes_to,
    other_isolations,
    rewritten,
    tolerating,
)
from gpuslice.views.overview.in_the_way import InTheWay


class Remedies:
    """The forecast is at rest, so the room that other waiting pods get is not on offer."""

    def __init__(self, forecast: Forecast, queued: QueuedPod, request: PodRequest) -> None:
        self._forecast = forecast
        self._cluster = forecast.cluster
        self._queued = queued
        self._trial = Trial(queued.pod, request)
        self._states = [forecast.ledger.state(name) for name in self._among(self._trial)]

    def find(self) -> list[Told]:
        """Sentences on what would make the pod fit. Any one of them is enough."""
        changes = list(changes_to(self._trial, self._cluster))
        return [*self._by_changing(changes), *self._uncordon(), *self._wait()]

    def _by_changing(self, changes: list[Change]) -> list[Told]:
        found = [each for change in changes if (each := self._described([change]))]
        others = (self._described([each]) for each in other_isolations(self._trial, self._states))
        found += filter(None, [next(filter(None, others), None)])
        if not found and (together := self._described(self._needed(changes))):
            found.append(together)
        return found

    def fits_when_idle(self) -> bool:
        """Whether the pod would fit a node that had no tenant, stranger, fault or cordon."""
        trial, ledger = self._on_mended_nodes(self._trial), self._forecast.ledger
        request = replace(trial.request, allowances=())
        for name in self._forecast.surroundings.eligibility.candidates(trial.pod).names:
            node, others = self._cluster.nodes[name], self._queued.booking.others
            if node.others is not None and any(n > node.others.get(key, 0) for key, n in others):
                continue
            idle = replace(
                ledger.state(node.name).idle(),
                free_cpu_milli=node.cpu_milli,
                free_host_memory_mib=node.host_memory_mib,
            )
            if place([idle], request, FirstFit()):
                return True
        return False

    def _on_mended_nodes(self, trial: Trial) -> Trial:
        keys = {t.key for node in self._cluster.kube_nodes.values() for t in node.spec.taints}
        for key in sorted({CORDON.key, *keys}):
            trial = tolerating(key, trial, 0) if key.startswith(KUBERNETES_TAINTS) else trial
        return trial

    def _among(self, trial: Trial) -> dict[str, None]:
        around = self._forecast.all_answering if trial.with_silent else self._forecast.surroundings
        changed = dataclasses.replace(self._queued, pod=trial.pod, surroundings=around)
        return changed.candidates().names

    def _changed(self, changes: Sequence[Change], values: Sequence[int]) -> Trial:
        trial = self._trial
        for change, value in zip(changes, values, strict=True):
            trial = change.apply(trial, value)
        return trial

    def _place(self, changes: Sequence[Change], values: Sequence[int]) -> Placement | None:
        trial = self._changed(changes, values)
        return self._forecast.placer.place(trial.request, self._among(trial))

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

    def _described(self, changes: Sequence[Change]) -> Told | None:
        """The changes as a sentence if they work, each amount as near the pod's own as fits."""
        placement = self._fits_at_most(changes) if changes else None
        if placement is None:
            return None
        values = [change.least for change in changes]
        for index, change in enumerate(changes):
            too_much = change.most + 1
            while too_much - values[index] > 1:
                middle = (values[index] + too_much) // 2
                if found := self._place(changes, [*values[:index], middle, *values[index + 1 :]]):
                    values[index], placement = middle, found
                else:
                    too_much = middle
        trial = self._changed(changes, values)
        said = (
            each.say(value, placement) if each.rewrites is None else rewritten(trial, each.rewrites)
            for each, value in zip(changes, values, strict=True)
        )
        return self._sentence(", and ".join(dict.fromkeys(said)), placement)

    def _sentence(self, steps: str, placement: Placement) -> Told:
        return at(placement, f"{steps[0].upper()}{steps[1:]} ({where(placement)}).")

    def _uncordon(self) -> Iterator[Told]:
        for node in self._states:
            cordoned = {each.card.index for each in node.cards if each.card.cordoned}
            if not cordoned:
                continue
            cards = tuple(replace(s, card=replace(s.card, cordoned=False)) for s in node.cards)
            if found := place([replace(node, cards=cards)], self._trial.request, FirstFit()):
                needed = sorted(cordoned & {grant.index for grant in found.grants})
                run = f"Run `gpuslice uncordon {node.name} {' '.join(map(str, needed))}`."
                if self._cluster.cards_of(node.name).source == "hami":
                    uuids = ", ".join(s.card.uuid for s in cards if s.card.index in needed)
                    run = f"Take {uuids} out of the annotation {hami.CORDON} of {node.name}."
                yield Told(run, tuple(Place(node.name, index) for index in needed))
                return

    def _wait(self) -> list[Told]:
        if self._queued.key in self._forecast.cycle.promises:
            return []  # its hold says whom it waits for
        in_the_way = InTheWay(self._forecast, self._queued, self._trial.request)
        advice = in_the_way.advice([node.name for node in self._states])
        return [advice] if advice else []
