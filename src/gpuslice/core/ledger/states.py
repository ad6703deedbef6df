"""A booking, and what a card and a node look like with their bookings."""

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.standing import FIXED, Standing
from gpuslice.core.model.cards import FULL_COMPUTE, Alignment, Card
from gpuslice.core.model.grants import NO_LOAD, Grants, Load
from gpuslice.core.model.mig import Instance, overlap, places, slices_of

Amounts = tuple[tuple[str, int], ...]  # of a node's other resources, by name


class Booking(Struct, frozen=True, kw_only=True):
    owner: str
    node: str
    grants: Grants = ()
    cpu_milli: int = 0
    host_memory_mib: int = 0
    exclusive_cpus: int = 0
    others: Amounts = ()
    standing: Standing = FIXED
    # The owner is held until its cards have room. Nothing is booked, but newcomers keep clear.
    waiting: bool = False
    # The owner may be using any card of the node, so the node takes no more.
    cards_unknown: bool = False
    # The same, for its cards in MIG mode alone.
    instances_unknown: bool = False
    # Whose quotas it counts against, and the traits by which a quota may leave it out.
    namespace: str = ""
    traits: frozenset[str] = frozenset()


class CardState(Struct, frozen=True):
    card: Card
    booked: Load = NO_LOAD
    queued: Load = NO_LOAD
    # The MIG instances among those.
    held: tuple[Instance, ...] = ()
    awaited: tuple[Instance, ...] = ()
    unknown_owner: str | None = None  # who may have any of its instances

    @property
    def taken(self) -> Load:
        return self.booked if self.queued is NO_LOAD else self.booked + self.queued

    @property
    def booked_mib(self) -> int | None:
        """The memory booked, or None where tenants have all or part of a card of unknown size."""
        booked = self.booked
        unsized = booked.whole or (booked.tenants and not booked.memory_mib)
        return None if unsized and self.card.total_mib is None else booked.memory_mib

    @property
    def free_mib(self) -> int | None:
        """Bookable less booked memory: negative if oversold, and None if the size is unknown."""
        bookable = self.card.bookable_mib
        return None if bookable is None else bookable - self.booked.memory_mib

    def free_in_service_mib(self, node_closed: bool) -> int | None:
        """The free memory that reports show: none on a card that takes no new pods."""
        if node_closed or self.card.out_of_service:
            return min(self.free_mib or 0, 0)
        return self.free_mib

    @property
    def oversold(self) -> bool:
        return (self.free_mib or 0) < 0 or self.booked.compute > FULL_COMPUTE or overlap(self.held)

    @property
    def taken_slices(self) -> int:
        return slices_of((*self.held, *self.awaited))

    @property
    def blocked_slices(self) -> int:
        """The slices where no instance can be made: taken ones, and those of existing instances."""
        return self.taken_slices | slices_of(self.card.instances)

    @property
    def offered(self) -> list[Instance]:
        """The MIG instances that are free, and every place where one could be made."""
        card, taken, blocked = self.card, self.taken_slices, self.blocked_slices
        fixed = [each for each in card.instances if not (each.unusable or each.slices & taken)]
        return fixed + [e for each in card.profiles for e in places(each) if not e.slices & blocked]

    @property
    def room_mib(self) -> int:
        """The memory that a newcomer could have: what is free, less what held pods wait for."""
        return (self.free_mib or 0) - self.queued.memory_mib


class NodeState(Struct, frozen=True):
    name: str
    cards: tuple[CardState, ...]
    free_cpu_milli: int | None = None
    free_host_memory_mib: int | None = None
    unknown_owners: tuple[str, ...] = ()
    alignment: Alignment | None = None

    def emptied(self) -> "NodeState":
        """The same cards once every booking has ended."""
        return NodeState(self.name, tuple(CardState(state.card) for state in self.cards))

    def idle(self) -> "NodeState":
        """The node with no booking, stranger, fault or cordon, to tell "not now" from "never"."""
        cards = (
            replace(
                state.card,
                unmanaged_mib=0,
                fault=None,
                cordoned=False,
                instances=()
                if state.card.profiles
                else tuple(replace(e, unusable=not e.devices) for e in state.card.instances),
            )
            for state in self.cards
        )
        return NodeState(self.name, tuple(map(CardState, cards)))
