"""Pods that go together: a gang that victims would break, and the pods of a victim's claim."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gpuslice.core.ledger.members import Members
from gpuslice.core.ledger.states import Booking

Pods = Mapping[str, Booking]  # by key


def sharers(members: Members, booking: Booking) -> Pods:
    """All the pods that must end before this one's cards are free, if it is not the only one."""
    found: dict[str, Booking] = {}
    for claim in booking.standing.shares if booking.grants else ():
        found |= members.sharing(booking.node, claim)
    return found if len(found) > 1 else {}


def is_idle(members: Members, booking: Booking) -> bool:
    """Whether evicting it ends no work on a card. A gang's member is idle only if all are."""
    standing = booking.standing
    if not standing.gang:
        return standing.idle
    if booking.grants and not standing.idle:
        return False
    with_cards = [each.standing.idle for each in members.of(standing.gang).values() if each.grants]
    return bool(with_cards) and all(with_cards)


def units(members: Members, victims: Pods) -> list[Pods]:
    """The sets of pods that go if these do. No pod is in two, and one that goes alone in none."""
    going = dict(victims)
    while True:
        count, groups = len(going), list(_groups(members, going.values()))
        for group in groups:
            going |= group
        if len(going) == count:
            return _merged(groups)


def _groups(members: Members, going: Iterable[Booking]) -> Iterator[Pods]:
    lost = Counter[str]()
    for each in going:
        standing = each.standing
        if standing.gang and standing.leaves_at is None:
            lost[standing.gang] += 1
        if standing.shares and (found := sharers(members, each)):
            yield found
    for gang, count in lost.items():
        left = members.of(gang)
        if len(left) - count < members.minimum(next(iter(left.values())).standing):
            yield left


def _merged(groups: Iterable[Pods]) -> list[Pods]:
    apart: list[Pods] = []
    for group in groups:
        joined = dict(group)
        for each in [each for each in apart if not joined.keys().isdisjoint(each)]:
            apart.remove(each)
            joined |= each
        apart.append(joined)
    return apart
