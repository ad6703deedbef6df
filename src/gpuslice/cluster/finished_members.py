"""The members of gangs that have done their work, and so still count towards their gang's size."""

import math
from collections.abc import Set

from gpuslice.dialects.gangs import link_of
from gpuslice.kube.objects import Owner, Pod, epoch_seconds


def has_succeeded(pod: Pod) -> bool:
    """Not one that only ended well because it was deleted."""
    return pod.status.phase == "Succeeded" and not pod.metadata.deletion_timestamp


class FinishedMembers:
    def __init__(self) -> None:
        self._gang_of: dict[str, str] = {}
        self._by_gang: dict[str, dict[str, tuple[Owner | None, float]]] = {}  # and when they ended

    def see(self, key: str, pod: Pod) -> None:
        if has_succeeded(pod) and (link := link_of(pod)):
            states = (each.state.terminated for each in pod.status.container_statuses)
            ends = (epoch_seconds(each.finished_at) or -math.inf for each in states if each)
            self.forget(key)
            self._gang_of[key] = link.name
            members = self._by_gang.setdefault(link.name, {})
            members[key] = pod.controller, max(ends, default=-math.inf)

    def forget(self, key: str) -> None:
        if (gang := self._gang_of.pop(key, None)) is not None:
            del self._by_gang[gang][key]
            if not self._by_gang[gang]:
                del self._by_gang[gang]

    def keep_only(self, keys: Set[str]) -> None:
        for key in self._gang_of.keys() - keys:
            self.forget(key)

    def count(self, gang: str, controller: Owner | None, since: float) -> int:
        """Those of the same controller, and those that ran beside a member that came `since`.

        The others are left from an earlier run with the same name, as of a CronJob.
        """
        members = self._by_gang.get(gang, {}).values()
        return sum(bool(owner and owner == controller) or end > since for owner, end in members)
