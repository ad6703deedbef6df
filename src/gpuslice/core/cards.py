"""Cards and the nodes that hold them."""

from msgspec import Struct

from gpuslice.core.units import Count

DEFAULT_TENANTS = 32
FULL_COMPUTE = 100


class Card(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A physical GPU. The field names are part of the stored inventory format."""

    index: Count
    uuid: str
    model: str
    total_mib: Count | None
    reserved_mib: Count = 0
    unmanaged_mib: Count = 0
    headroom_mib: Count = 0
    max_tenants: Count = DEFAULT_TENANTS
    numa: Count | None = None
    mig: bool = False
    minor: Count | None = None  # the N of /dev/nvidiaN, which need not be the index
    capability: tuple[Count, Count] | None = None

    @property
    def device_number(self) -> int:
        return self.index if self.minor is None else self.minor

    @property
    def usable_mib(self) -> int | None:
        """What percentages are taken of."""
        if self.total_mib is None:
            return None
        return max(0, self.total_mib - self.reserved_mib - self.headroom_mib)

    @property
    def bookable_mib(self) -> int | None:
        if self.mig:
            return 0
        usable = self.usable_mib
        return None if usable is None else max(0, usable - self.unmanaged_mib)

    @property
    def tolerated_mib(self) -> int:
        """How much unmanaged memory, such as a desktop's, still lets the card be given whole."""
        return 2048 if self.total_mib is None else min(2048, self.total_mib // 8)


class Node(Struct, frozen=True):
    """A machine. CPU and host memory of None are not limited."""

    name: str
    cards: tuple[Card, ...] = ()
    cpu_milli: int | None = None
    host_memory_mib: int | None = None
