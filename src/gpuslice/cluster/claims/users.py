"""Which pods use each claim and template, and which pending ones a change may concern."""

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from gpuslice.cluster.claims.sharers import Sharer, sharer_of
from gpuslice.dialects import native
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.objects import Pod, PodClaim

Name = tuple[str, str]  # after its namespace
ByName = dict[Name, set[str]]  # the keys of pods


class _User(NamedTuple):
    sharer: Sharer
    claims: frozenset[Name]
    templates: frozenset[Name]


class Users:
    def __init__(self) -> None:
        self.of_claim: ByName = {}
        self.of_template: ByName = {}
        self._users: dict[str, _User] = {}
        self._pending: dict[str, Pod] = {}
        self._changed: set[str] = set()

    def see(self, pod: Pod) -> None:
        key, own = pod_key(pod), list(own_claims(pod))
        if pod.finished or not own:
            self.forget(key)
            return
        if pod.spec.node_name:
            self._pending.pop(key, None)
        else:
            self._pending[key] = pod
        claims = frozenset((pod.namespace, name) for _, name in own if name)
        templates = frozenset((pod.namespace, each.resource_claim_template_name) for each, _ in own)
        self._set(key, _User(sharer_of(key, pod), claims, templates))

    def forget(self, key: str) -> None:
        self._pending.pop(key, None)
        self._changed.discard(key)
        self._set(key, None)

    def keep_only(self, keys: Set[str]) -> None:
        for key in self._users.keys() - keys:
            self.forget(key)

    def sharers(self, claim: Name) -> list[Sharer]:
        return [self._users[key].sharer for key in self.of_claim.get(claim, ())]

    def note(self, keys: Iterable[str]) -> None:
        self._changed.update(key for key in keys if key in self._pending)

    def note_all(self) -> None:
        self._changed.update(self._pending)

    def take_changed(self) -> list[Pod]:
        changed, self._changed = self._changed, set()
        return [self._pending[key] for key in sorted(changed) if key in self._pending]

    def _set(self, key: str, user: _User | None) -> None:
        if (before := self._users.get(key)) == user:
            return
        if before is not None:
            del self._users[key]
            for users, name in self._entries(before):
                users[name].remove(key)
                if not users[name]:
                    del users[name]
        for name in (name for each in (before, user) if each for name in each.claims):
            self.note(self.of_claim.get(name, ()))
        if user is not None:
            self._users[key] = user
            for users, name in self._entries(user):
                users.setdefault(name, set()).add(key)

    def _entries(self, user: _User) -> Iterator[tuple[ByName, Name]]:
        yield from ((self.of_claim, name) for name in user.claims)
        yield from ((self.of_template, name) for name in user.templates if name[1])


def own_claims(pod: Pod) -> Iterator[tuple[PodClaim, str]]:
    """All but the one that the webhook adds, each with its ResourceClaim's name if it has one."""
    names = pod.claim_names()
    for each in pod.spec.resource_claims:
        if each.name != native.DELIVERY_CLAIM or delivery_claim(pod) is None:
            yield each, names[each.name]


def pod_key(pod: Pod) -> str:
    return pod.metadata.uid or pod.full_name
