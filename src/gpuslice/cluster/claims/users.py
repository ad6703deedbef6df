"""Which pods use each claim and template, and which pending ones a change may concern."""

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.cluster.claims.sharers import Company, Sharer, company_of, sharer_of
from gpuslice.cluster.holdings import key_of
from gpuslice.dialects import native
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.claims import Consumer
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
        self._evicted: set[str] = set()
        self._reserved: dict[Name, dict[str, str]] = {}  # the pods' names, by UID
        self._companies: dict[Name, Company] = {}
        self._stale: set[Name] = set()

    def see(self, pod: Pod) -> None:
        key, own = key_of(pod), list(own_claims(pod))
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
        self._evicted.discard(key)
        self._set(key, None)

    def keep_only(self, keys: Set[str]) -> None:
        for key in self._users.keys() - keys:
            self.forget(key)

    def see_reserved(self, claim: Name, consumers: Iterable[Consumer]) -> None:
        before, now = self._reserved.pop(claim, {}), {each.uid: each.name for each in consumers}
        if now:
            self._reserved[claim] = now
        if now != before:
            self._outdate([claim])
        for key in before.keys() ^ now.keys():
            self._outdate(self._users[key].claims if key in self._users else ())

    def mark_evicted(self, key: str, is_evicted: bool) -> None:
        if user := self._users.get(key):
            self._evicted.add(key) if is_evicted else self._evicted.discard(key)
            self._outdate(user.claims)

    def sharer(self, pod: Pod) -> Sharer:
        claims = ((pod.namespace, name) for _, name in own_claims(pod))
        return self._as_it_stands(sharer_of(key_of(pod), pod), claims)

    def company(self, claim: Name, asking: str) -> Company:
        """Of a pending pod, which the watch may not have shown yet, or shown as bound already."""
        keys = self.of_claim.get(claim, set())
        if not keys or (asking in keys and asking not in self._pending):
            return self._company_of(claim, keys - {asking})
        if claim in self._stale:
            self._stale.remove(claim)
            self._renew(claim)
        return self._companies[claim]

    def note(self, keys: Iterable[str]) -> None:
        self._changed.update(key for key in keys if key in self._pending)

    def note_all(self) -> None:
        self._changed.update(self._pending)

    def take_changed(self) -> list[Pod]:
        while self._stale:
            self._renew(self._stale.pop())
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
        if user is not None:
            self._users[key] = user
            for users, name in self._entries(user):
                users.setdefault(name, set()).add(key)
        self._outdate(name for each in (before, user) if each for name in each.claims)

    def _outdate(self, claims: Iterable[Name]) -> None:
        for claim in claims:
            if claim in self.of_claim:
                self._stale.add(claim)
            else:
                self._stale.discard(claim)
                self._companies.pop(claim, None)

    def _renew(self, claim: Name) -> None:
        """Most pods come and go without changing any other's turn."""
        before, keys = self._companies.get(claim), self.of_claim[claim]
        self._companies[claim] = company = self._company_of(claim, keys)
        if company != before and (before is not None or len(keys) > 1):
            self.note(keys)

    def _company_of(self, claim: Name, keys: Iterable[str]) -> Company:
        users = (self._users[key] for key in keys)
        sharers = [self._as_it_stands(each.sharer, each.claims) for each in users]
        return company_of(sharers, self._reserved.get(claim, {}))

    def _as_it_stands(self, sharer: Sharer, claims: Iterable[Name]) -> Sharer:
        if sharer.key in self._evicted:
            sharer = replace(sharer, is_leaving=True)
        for claim in claims:
            if sharer.key in self._reserved.get(claim, ()):
                return replace(sharer, is_reserved=True)
        return sharer

    def _entries(self, user: _User) -> Iterator[tuple[ByName, Name]]:
        yield from ((self.of_claim, name) for name in user.claims)
        yield from ((self.of_template, name) for name in user.templates if name[1])


def own_claims(pod: Pod) -> Iterator[tuple[PodClaim, str]]:
    """All but the one that the webhook adds, each with its ResourceClaim's name if it has one."""
    names = pod.claim_names()
    for each in pod.spec.resource_claims:
        if each.name != native.DELIVERY_CLAIM or delivery_claim(pod) is None:
            yield each, names[each.name]
