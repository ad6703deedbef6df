"""Cards and the nodes that hold them."""

import enum

from msgspec import Struct

from gpuslice.core.model.mig import Instance, Profile
from gpuslice.core.model.units import Count

DEFAULT_TENANTS = 32
FULL_COMPUTE = 100
TYPICAL_CARD_MIB = 40960  # for ranking where a size is not known; never for booking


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
    # For claims' selectors, as NVML and sysfs spell them. Empty where not known.
    brand: str = ""
    driver: str = ""
    cuda: str = ""
    pcie_root: str = ""
    # Its row of `nvidia-smi topo -m`, such as "X NV12 SYS": a word for each card index.
    links: str = ""
    # In MIG mode: the instances that it has, other than those made for pods, and those that it may
    # make. Only a card marked for dynamic MIG has profiles.
    instances: tuple[Instance, ...] = ()
    profiles: tuple[Profile, ...] = ()
    # Either keeps new workloads off it.
    fault: str | None = None
    cordoned: bool = False

    @property
    def out_of_service(self) -> bool:
        return self.fault is not None or self.cordoned

    @property
    def device_number(self) -> int:
        return self.index if self.minor is None else self.minor

    @property
    def traits(self) -> "Card":
        """An idle card with only what it has in common with others of its model and driver."""
        return Card(
            index=0,
            uuid="",
            model=self.model,
            total_mib=self.total_mib,
            reserved_mib=self.reserved_mib + self.headroom_mib,
            capability=self.capability,
            brand=self.brand,
            driver=self.driver,
            cuda=self.cuda,
        )

    @property
    def mig_kind(self) -> str | None:
        return "dynamic" if self.profiles else "fixed" if self.mig else None

    @property
    def is_bare_mig(self) -> bool:
        return self.mig and not (self.instances or self.profiles)

    @property
    def usable_mib(self) -> int | None:
        """The total less the driver's reserve and headroom. Percentages are taken of this."""
        if self.total_mib is None:
            return None
        usable = self.total_mib - self.reserved_mib - self.headroom_mib
        return usable if usable > 0 else 0

    @property
    def bookable_mib(self) -> int | None:
        if self.profiles:
            lost = sum(each.memory_mib for each in self.instances if each.unusable)
            return max(0, max(profile.memory_mib for profile in self.profiles) - lost)
        if self.mig:
            return sum(each.memory_mib for each in self.instances if not each.unusable)
        usable = self.usable_mib
        return max(0, usable - self.unmanaged_mib) if usable and self.unmanaged_mib else usable

    @property
    def tolerated_mib(self) -> int:
        """How much unmanaged memory, such as a desktop's, still lets the card be given whole."""
        return 2048 if self.total_mib is None else min(2048, self.total_mib // 8)


class TopologyPolicy(enum.StrEnum):
    """The policies of kubelet's topology manager, by kubelet's names."""

    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"


class Alignment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A kubelet that aligns CPUs with devices. The field names are part of the inventory format."""

    policy: TopologyPolicy
    pod_scope: bool = False
    # By NUMA node: all its CPUs, and those that kubelet can still give. Empty if it pins none.
    cpus: dict[int, Count] = {}
    free_cpus: dict[int, int] = {}
    # The UIDs of our pods whose CPUs `free_cpus` leaves out already.
    counted: tuple[str, ...] = ()


class Node(Struct, frozen=True):
    """A machine. CPU, host memory and other resources of None are not limited."""

    name: str
    cards: tuple[Card, ...] = ()
    cpu_milli: int | None = None
    host_memory_mib: int | None = None
    alignment: Alignment | None = None
    others: dict[str, int] | None = None  # such as pods, huge pages and NICs, by name
