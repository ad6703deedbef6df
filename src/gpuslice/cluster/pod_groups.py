"""The PodGroups of a cluster, and with their help the gang that a pod is in."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from gpuslice.core.model.gangs import Gang
from gpuslice.dialects import gangs
from gpuslice.dialects.fields import Dialect
from gpuslice.dialects.gangs import Link, UnreadableGang
from gpuslice.dialects.pods import dialect_of
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import KINDS, KubernetesGroup, PodGroup

__all__ = ["PodGroups", "UnreadableGang"]


class _Terms(NamedTuple):
    """What a group asks for. Its status changes often, and is left out."""

    size: int = 1
    timeout_seconds: float | None = None
    dialects: tuple[Dialect, ...] | None = None
    mistake: str = ""


class PodGroups:
    def __init__(self) -> None:
        self._terms: dict[str, _Terms] = {}
        self._names: dict[type[PodGroup], set[str]] = {kind: set() for kind in KINDS}
        self._unread: dict[type[PodGroup], str] = {}  # with the reason
        self._changed: set[str] = set()
        # By kind and group, the gangs that were found unreadable because of that group.
        self._blocked: dict[type[PodGroup], dict[str, set[str]]] = {kind: {} for kind in KINDS}

    def gang_of(self, pod: Pod) -> Gang | None:
        """None too if the pod's group lets one member run alone. Raises UnreadableGang."""
        if gangs.link_of(pod) is None:
            return None
        link, *others = gangs.links_of(pod)
        terms = self._terms_of(pod, link)
        for other in others:
            if (size := self._size_if_known(pod, other)) > 1 and size != terms.size:
                self._block(link, other)
                raise UnreadableGang(
                    f"it is in gang {link.name}, of {terms.size}, and in gang {other.name}, of "
                    f"{size}; remove one, or give them the same size"
                )
        timeout = gangs.stated_timeout(pod) or terms.timeout_seconds
        if terms.size == 1:
            return None
        return Gang(link.name, terms.size, timeout, gangs.is_leader(pod))

    def size_of(self, name: str) -> int | None:
        terms = self._terms.get(name)
        return None if terms is None or terms.mistake else terms.size

    def dialects_of(self, name: str) -> tuple[Dialect, ...] | None:
        """Those in which the PodGroup's `minResources` ask for GPUs, if it lists any resources."""
        return self._terms.get(name, _Terms()).dialects

    def take_changed(self) -> set[str]:
        """The names of the links for which `gang_of` or `size_of` may now say something else."""
        changed, self._changed = self._changed, set()
        return changed

    def see(self, group: PodGroup) -> None:
        kind, name = type(group), _named(group)
        if (terms := _read(group, name)) != self._terms.get(name):
            self._terms[name] = terms
            self._names[kind].add(name)
            self._note_change(kind, name)

    def forget(self, group: PodGroup) -> None:
        self._drop(type(group), _named(group))

    def replace_all(
        self, kind: type[PodGroup], groups: Iterable[PodGroup] | None, unread: str = ""
    ) -> None:
        """Takes the list of one kind, or with None keeps the last. `unread` says what failed."""
        if groups is not None:
            gone = set(self._names[kind])
            for group in groups:
                self.see(group)
                gone.discard(_named(group))
            for name in gone:
                self._drop(kind, name)
        self._unread[kind] = unread
        # The reason may have changed. This also forgets gangs whose pods are gone.
        self._changed.update(*self._blocked[kind].values())
        self._blocked[kind].clear()

    def _terms_of(self, pod: Pod, link: Link) -> _Terms:
        if link.kind is None:
            return _Terms(gangs.stated_size(pod, link))
        if (terms := self._terms.get(link.name)) is None:
            self._block(link, link)
            if unread := self._unread.get(link.kind):
                raise UnreadableGang(f"its PodGroup {link.name} cannot be read: {unread}")
            raise UnreadableGang(f"its PodGroup {link.name} does not exist")
        if terms.mistake:
            raise UnreadableGang(terms.mistake)
        return terms

    def _size_if_known(self, pod: Pod, link: Link) -> int:
        if link.kind is None:
            with suppress(UnreadableGang):
                return gangs.stated_size(pod, link)
        return self.size_of(link.name) or 0

    def _block(self, link: Link, by: Link) -> None:
        if by.kind is not None:
            self._blocked[by.kind].setdefault(by.name, set()).add(link.name)

    def _drop(self, kind: type[PodGroup], name: str) -> None:
        if self._terms.pop(name, None) is not None:
            self._names[kind].remove(name)
            self._note_change(kind, name)

    def _note_change(self, kind: type[PodGroup], name: str) -> None:
        self._changed.update([name], self._blocked[kind].pop(name, ()))


def _named(group: PodGroup) -> str:
    return gangs.group_name(type(group), group.metadata.namespace, group.metadata.name)


def _read(group: PodGroup, name: str) -> _Terms:
    spec, key = group.spec, "minMember"
    if isinstance(group, KubernetesGroup):
        key = "schedulingPolicy.gang.minCount"
        match spec.scheduling_policy:
            case {"gang": {"minCount": size}}:
                pass
            case {"basic": dict()}:
                size = 1
            case _:
                size = None
    else:
        # Go leaves out a 0. KAI's subgroups have sizes of their own, which we do not add up.
        size = 0 if spec.min_member is None and not spec.sub_groups else spec.min_member
    if type(size) is not int or not 0 <= size <= gangs.MOST_MEMBERS:
        found = f"no {key}" if size is None else f"the {key} {size!r:.40}"
        allowed = f"a number of pods from 1 to {gangs.MOST_MEMBERS}"
        return _Terms(mistake=f"its PodGroup {name} has {found}; give it {allowed}")
    timeout, resources = spec.schedule_timeout_seconds, spec.min_resources
    is_timed, dialects = type(timeout) is int and timeout > 0, None
    if resources and isinstance(resources, dict):
        asked = (
            dialect_of(str(each).removeprefix("requests.")) for each in sorted(resources, key=str)
        )
        dialects = tuple(filter(None, asked))
    seconds = float(min(timeout, gangs.MOST_TIMEOUT_SECONDS)) if is_timed else None
    return _Terms(max(size, 1), seconds, dialects)
