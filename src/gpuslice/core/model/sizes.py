"""The size of a share that can be resized: one container's, and the same on each of its cards."""

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import Role
from gpuslice.core.model.units import Count


class Size(Struct, frozen=True, omit_defaults=True):
    """The field names are part of the stored formats."""

    memory_mib: Count
    compute: Count = 0

    def __or__(self, other: "Size") -> "Size":
        """The least size that covers both."""
        return Size(max(self.memory_mib, other.memory_mib), max(self.compute, other.compute))

    def __and__(self, other: "Size") -> "Size":
        """The largest size that both cover."""
        return Size(min(self.memory_mib, other.memory_mib), min(self.compute, other.compute))

    def covers(self, other: "Size") -> bool:
        return self | other == self

    def describe(self) -> str:
        return f"{self.memory_mib} MiB" + f" and {self.compute}% compute" * bool(self.compute)


def why_fixed(grants: Grants) -> str | None:
    """Why no one size could describe these grants, in words that follow "because"."""
    if any(grant.mig for grant in grants):
        return "it has a MIG instance, whose size the card fixes"
    if any(grant.whole or grant.memory_mib is None for grant in grants):
        return "it has a card to itself"
    if len(names := dict.fromkeys(grant.container for grant in grants)) != 1:
        return f"several of its containers have cards ({', '.join(names)})"
    if grants[0].role is Role.INIT:
        return "only an init container has cards"
    if len({(grant.memory_mib, grant.compute) for grant in grants}) > 1:
        return "its percentage comes to a different size on each of its cards"
    return None


def size_of(grants: Grants) -> Size:
    return Size(grants[0].memory_mib or 0, grants[0].compute)


def sized(grants: Grants, size: Size) -> Grants:
    return tuple(replace(each, memory_mib=size.memory_mib, compute=size.compute) for each in grants)


def growth(grants: Grants, size: Size) -> Grants:
    """What must be booked beside `grants` for them to cover `size`."""
    now = size_of(grants)
    then = now | size
    more = Size(then.memory_mib - now.memory_mib, then.compute - now.compute)
    return tuple(replace(each, role=Role.GROWTH) for each in sized(grants, more))
