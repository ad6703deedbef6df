"""The bound pods that have ResourceClaims of their own, and which of them carries each claim.

Pods may share a claim. Its devices are booked once, on its carrier: the pod whose stamp names it,
or else the oldest that is not terminating. Carrying passes on when that pod ends.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.claims.index import Claims
from gpuslice.cluster.foreign.allocations import ClaimId, Unread, Use, allocated
from gpuslice.cluster.foreign.nodes import DRA
from gpuslice.cluster.foreign.pods import ForeignPod
from gpuslice.cluster.foreign.records import Claim
from gpuslice.cluster.holdings import sharing
from gpuslice.cluster.quotas import traits
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.errors import InputError
from gpuslice.dialects import native
from gpuslice.dialects.delivery import delivery_claim
from gpuslice.kube.annotations import read_claimed
from gpuslice.kube.objects import Pod, epoch_seconds


class User(Struct, frozen=True, kw_only=True):
    uses: tuple[Use, ...]
    created: float
    has_started: bool
    traits: frozenset[str]
    host: Booking
    # What it holds apart from these claims: from us, or from another system.
    ours: Booking | None
    foreign: ForeignPod | None


class Held(Struct, frozen=True):
    """What a user is booked as. At most one of the first two is set."""

    host: Booking
    ours: Booking | None = None
    foreign: ForeignPod | None = None
    doubt: str | None = None  # about `ours`


def user_of(
    pod: Pod, host: Booking, ours: Booking | None, foreign: ForeignPod | None
) -> User | None:
    """None if it has no claim but the one that only delivers its cards."""
    names, extended = pod.claim_names(), pod.status.extended_resource_claim_status
    if delivery_claim(pod) is not None:
        del names[native.DELIVERY_CLAIM]
    for each in pod.status.resource_claim_statuses:
        if not each.resource_claim_name:  # Kubernetes has found that it needs none
            names.pop(each.name, None)
    uses = []
    if names:
        stamped = _stamped(pod, names) if ours else ()
        uses = [
            Use((pod.namespace, name), own in stamped, _containers(pod, own))
            for own, name in names.items()
        ]
    if extended is not None:
        containers = {each.request_name: each.container_name for each in extended.request_mappings}
        uses.append(Use((pod.namespace, extended.resource_claim_name), False, containers, True))
    if not uses:
        return None
    created = epoch_seconds(pod.metadata.creation_timestamp) or math.inf
    return User(
        uses=tuple(uses),
        created=created,
        has_started=pod.started or pod.status.phase != "Pending",  # a file may give no phase
        traits=traits(pod),
        host=host,
        ours=ours,
        foreign=foreign,
    )


def _stamped(pod: Pod, names: Iterable[str]) -> set[str]:
    """A pod with an unreadable stamp closes its node, and so may as well hold all its claims."""
    with suppress(InputError):
        claimed = read_claimed(pod)
        return {each.claim for each in claimed.requests} if claimed else set()
    return set(names)


def _containers(pod: Pod, own_name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for container, _ in pod.containers():
        for each in container.resources.claims:
            if each.name == own_name:
                found.setdefault(each.request, container.name)
    return found


class _Company(Struct, frozen=True):
    """The pods of one claim on one node."""

    carrier: User
    is_in_use: bool  # one of them is not terminating


class ClaimUsers:
    def __init__(self) -> None:
        self._users: dict[str, User] = {}  # by the pod's key
        self._of: dict[ClaimId, dict[str, User]] = {}
        self._companies: dict[tuple[ClaimId, str], _Company] = {}

    def keys(self) -> list[str]:
        return list(self._users)

    def node_of(self, key: str) -> str:
        return self._users[key].host.node

    def of(self, claim: ClaimId) -> list[str]:
        return list(self._of.get(claim, ()))

    def put(self, key: str, user: User | None) -> list[str]:
        """Notes or drops a pod. Returns the others on its node whose claims that bears on."""
        before = self._users.get(key)
        if before == user:
            return []
        sharers = self._sharers(key, before)
        for each in filter(None, (before, user)):
            for use in each.uses:
                self._companies.pop((use.claim, each.host.node), None)
        for claim in {use.claim for use in before.uses} if before else ():
            del self._of[claim][key]
            if not self._of[claim]:
                del self._of[claim]
        self._users.pop(key, None)
        if user is not None:
            self._users[key] = user
            for use in user.uses:
                self._of.setdefault(use.claim, {})[key] = user
        return list(sharers | self._sharers(key, user))

    def held(self, key: str, known: Claims) -> Held:
        user = self._users[key]
        host, foreign = user.host, user.foreign
        claims: list[Claim] = []
        shared: list[str] = []
        doubt = carried_by = None
        for use in _distinct(user.uses):
            company = self._company(key, use.claim)
            carrier = company.carrier
            if not use.is_stamped:
                if not _is_stamped(carrier, use.claim):
                    try:
                        found = list(allocated(use, known, user.has_started))
                    except Unread as why:
                        # What we have given a pod is in its assignment. Its other claims are NICs.
                        doubt = doubt or (None if user.ours else str(why))
                        continue
                    if not found:
                        continue
                    if use.is_for_limits and foreign is not None:
                        foreign = None
                    claims += found if carrier is user else ()
                if carrier is not user:
                    carried_by = carrier.host.owner
            shared.append(use.claim[1])
            if (use.is_stamped or carrier is user) and company.is_in_use and _is_leaving(user):
                # Its end frees no card while another pod has its claim.
                host = replace(host, standing=replace(host.standing, leaves_at=None))
        host = sharing(host, filter(None, shared))
        if user.ours is not None:
            if claims:
                doubt = "it has a card by a claim that gpuslice did not allocate, beside its own"
            return Held(
                host, replace(user.ours, cards_unknown=True) if doubt else user.ours, None, doubt
            )
        if not (claims or doubt or carried_by):
            return Held(host, foreign=foreign)
        foreign = foreign or ForeignPod(
            owner=host.owner,
            namespace=host.namespace,
            traits=user.traits,
            system=DRA,
            resources=frozenset(),
        )
        foreign = replace(
            foreign,
            claims=(*foreign.claims, *claims),
            unreadable=foreign.unreadable or doubt,
            carried_by=carried_by,
        )
        return Held(host, foreign=foreign)

    def _company(self, key: str, claim: ClaimId) -> _Company:
        user = self._users[key]
        place = claim, user.host.node
        if (company := self._companies.get(place)) is None:
            users = {key: user} | self._beside(key, *place)
            carrier = min(users.items(), key=partial(_rank, claim))[1]
            company = _Company(carrier, not all(map(_is_leaving, users.values())))
            if claim[1]:
                self._companies[place] = company
        return company

    def _sharers(self, key: str, user: User | None) -> dict[str, User]:
        found: dict[str, User] = {}
        if user is not None:
            for use in user.uses:
                found |= self._beside(key, use.claim, user.host.node)
        return found

    def _beside(self, key: str, claim: ClaimId, node: str) -> dict[str, User]:
        users = self._of[claim] if claim[1] else {}
        return {
            other: each for other, each in users.items() if other != key and each.host.node == node
        }


def _distinct(uses: Iterable[Use]) -> Iterable[Use]:
    """A pod may have one claim under two names."""
    return {use.claim: use for use in sorted(uses, key=lambda use: use.is_stamped)}.values()


def _is_stamped(user: User, claim: ClaimId) -> bool:
    return any(use.is_stamped and use.claim == claim for use in user.uses)


def _rank(claim: ClaimId, pod: tuple[str, User]) -> tuple[bool, bool, float, str]:
    key, user = pod
    return not _is_stamped(user, claim), _is_leaving(user), user.created, key


def _is_leaving(user: User) -> bool:
    return user.host.standing.leaves_at is not None
