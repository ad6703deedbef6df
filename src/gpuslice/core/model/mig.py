"""MIG: a card's memory is a row of slices, and an instance covers some that are side by side."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

from gpuslice.core.model.units import Count

_Slices = Annotated[int, Meta(ge=0, le=64)]


class Instance(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A GPU instance, or the place for one. The field names are part of the stored formats."""

    profile: str
    memory_mib: Count
    compute: Count  # percent of the card
    start: _Slices
    size: _Slices
    # The UUIDs of its compute instances, which share its memory. Empty if it is yet to be made.
    devices: tuple[str, ...] = ()
    # It keeps its slices, and cannot be given out: a stranger uses it, or it has no device.
    unusable: bool = False

    @property
    def slices(self) -> int:
        """The memory slices that it covers, as a bit mask."""
        return ((1 << self.size) - 1) << self.start

    @property
    def to_be_made(self) -> bool:
        return not self.devices

    def is_at(self, other: "Instance") -> bool:
        """Whether they are the same instance of a card, whatever else is known of each."""
        return (self.profile, self.start) == (other.profile, other.start)


class Profile(Struct, frozen=True, kw_only=True):
    """A kind of instance that a card can make. The field names are part of the stored formats."""

    name: str
    memory_mib: Count
    compute: Count
    size: _Slices
    starts: tuple[_Slices, ...]
    most: Count

    @property
    def is_plain(self) -> bool:
        """Whether it has no suffix. Those like 1g.5gb+me take engines that the card has few of."""
        return self.name.endswith("gb")

    def at(self, start: int) -> Instance:
        return Instance(
            profile=self.name,
            memory_mib=self.memory_mib,
            compute=self.compute,
            start=start,
            size=self.size,
        )


def named_mib(profile: str) -> int:
    """The MiB that a profile's name states, which is a little more than it has."""
    match = re.search(r"([0-9]{1,4})gb", profile)
    return 1024 * int(match[1]) if match else 0


def slices_of(instances: Iterable[Instance]) -> int:
    taken = 0
    for instance in instances:
        taken |= instance.slices
    return taken


def overlap(instances: Sequence[Instance]) -> bool:
    return slices_of(instances).bit_count() < sum(instance.size for instance in instances)


@lru_cache(maxsize=256)
def places(profile: Profile) -> tuple[Instance, ...]:
    return tuple(map(profile.at, profile.starts))


@lru_cache(maxsize=4096)
def prospects(profiles: tuple[Profile, ...], taken: int) -> int:
    """How much a card could still be asked for: the memory slices of all its open places."""
    return sum(
        place.size
        for profile in profiles
        if profile.is_plain
        for place in places(profile)
        if not place.slices & taken
    )


def lay_out(wanted: Sequence[Profile], beside: tuple[Instance, ...] = ()) -> list[Instance] | None:
    """Legal places for all of `wanted`, in the same order, if there are any."""
    if not wanted:
        return []
    first, taken = wanted[0], slices_of(beside)
    if sum(each.profile == first.name for each in beside) < first.most:
        for place in places(first):
            if not place.slices & taken:
                rest = lay_out(wanted[1:], (*beside, place))
                if rest is not None:
                    return [place, *rest]
    return None
