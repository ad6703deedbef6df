"""The scheduler's watches of PodGroups, which log a failure once and not at every try."""

import logging
from collections.abc import Iterator

from gpuslice.cluster.pod_groups import PodGroups
from gpuslice.kube.group_watch import GroupList, GroupWatch
from gpuslice.kube.pod_groups import KINDS, PodGroup

log = logging.getLogger(__name__)


def group_watches(groups: PodGroups) -> Iterator[GroupWatch]:
    return (_watch(groups, kind) for kind in KINDS)


def _watch(groups: PodGroups, kind: type[PodGroup]) -> GroupWatch:
    last_said = ""

    def say(level: int, text: str) -> None:
        nonlocal last_said
        if text != last_said:
            log.log(level, "%s's PodGroups: %s", kind.SYSTEM, text)
        last_said = text

    def take(found: GroupList) -> None:
        groups.replace_all(kind, found.groups, found.unread)
        level = logging.WARNING if found.unread and found.is_served else logging.INFO
        say(level, found.unread or f"following {found.path}")

    # After an error of its watch comes a list, which says what is wrong.
    return GroupWatch(
        shape=kind,
        on_list=take,
        on_change=groups.see,
        on_delete=groups.forget,
        on_error=lambda _: None,
    )
