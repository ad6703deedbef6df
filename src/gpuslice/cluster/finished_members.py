"""The members of gangs that have done their work, and so still count towards their gang's size."""

import math
from collections.abc import Set
from dataclasses import dataclass, field

from gpuslice.dialects.gangs import link_of
from gpuslice.kube.objects import Owner, Pod, epoch_seconds


def has_succeeded(pod: Pod) -> bool:
    """Not one that only ended well because it was deleted."""
    return pod.status.phase == "Succeeded" and not pod.metadata.deletion_timestamp


@dataclass
class _Record:
    keys: set[str] = field(default_factory=set)  # of all its pods
    ended: dict[str, tuple[str, float]] = field(
        default_factory=dict
    )  # each one's controller, and when
    first_pods: dict[str, float] = field(default_factory=dict)  # when each controller began


class FinishedMembers:
    def __init__(self) -> None:
        self._gang_of: dict[str, str] = {}
        self._records: dict[str, _Record] = {}

    def see(self, key: str, pod: Pod) -> None:
        if (link := link_of(pod)) is None:
            return
        record = self._records.setdefault(self._gang_of.setdefault(key, link.name), _Record())
        record.keys.add(key)
        if (owner := _named(pod.controller)) and (
            made := epoch_seconds(pod.metadata.creation_timestamp)
        ):
            record.first_pods[owner] = min(made, record.first_pods.get(owner, made))
        if has_succeeded(pod):
            states = (each.state.terminated for each in pod.status.container_statuses)
            ends = (epoch_seconds(each.finished_at) or -math.inf for each in states if each)
            record.ended[key] = owner, max(ends, default=-math.inf)

    def forget(self, key: str) -> None:
        if (gang := self._gang_of.pop(key, None)) is not None:
            record = self._records[gang]
            record.keys.remove(key)
            record.ended.pop(key, None)
            if not record.keys:
                del self._records[gang]

    def keep_only(self, keys: Set[str]) -> None:
        for key in self._gang_of.keys() - keys:
            self.forget(key)

    def count(self, gang: str, controller: Owner | None, since: float) -> int:
        """Those of the same controller, and those that ran beside its pods, or at all `since`.

        The others are left from an earlier run with the same name, as of a CronJob.
        """
        if (record := self._records.get(gang)) is None:
            return 0
        own = _named(controller)
        since = min(since, record.first_pods.get(own, since))
        return sum(
            bool(own and own == owner) or end > since for owner, end in record.ended.values()
        )


def _named(owner: Owner | None) -> str:
    return "" if owner is None else owner.uid or f"{owner.kind}/{owner.name}"
