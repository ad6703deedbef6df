"""The members of each gang that have room, and the pods of each claim."""

from collections.abc import Callable, Mapping

from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Booking


class Members:
    def __init__(self) -> None:
        # For gangs whose size is not on their pods. It may change while they run.
        self.size_of: Callable[[str], int | None] = lambda _: None
        self._by_gang: dict[str, dict[str, Booking]] = {}
        self._by_claim: dict[tuple[str, str], dict[str, Booking]] = {}  # after its node

    def of(self, gang: str) -> Mapping[str, Booking]:
        """Not those that are terminating, nor those for which room is only kept."""
        return self._by_gang.get(gang, {})

    def minimum(self, standing: Standing) -> int:
        """The fewest members with which the pod's gang can run."""
        return (standing.gang and (standing.gang_size or self.size_of(standing.gang))) or 1

    def sharing(self, node: str, claim: str) -> Mapping[str, Booking]:
        """Those that are terminating too, since they keep its cards until they have ended."""
        return self._by_claim.get((node, claim), {})

    def count_sharer(self, key: str, booking: Booking, sign: int) -> None:
        for claim in () if booking.standing.promised else booking.standing.shares:
            sharers = self._by_claim.setdefault((booking.node, claim), {})
            if sign > 0:
                sharers[key] = booking
            elif sharers.pop(key) and not sharers:
                del self._by_claim[booking.node, claim]

    def count(self, key: str, booking: Booking, sign: int) -> None:
        standing = booking.standing
        if standing.leaves_at is not None or standing.promised:
            return
        members = self._by_gang.setdefault(standing.gang, {})
        if sign > 0:
            members[key] = booking
        elif members.pop(key) and not members:
            del self._by_gang[standing.gang]
