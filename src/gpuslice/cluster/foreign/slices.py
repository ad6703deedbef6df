"""The cards that NVIDIA's and HAMi's DRA drivers publish in ResourceSlices."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gpuslice.cluster.foreign.nodes import DRA, DeviceId, NodeCards, Published
from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance, named_mib
from gpuslice.core.model.mig_candidates import same_profile
from gpuslice.core.model.units import capacity_mib
from gpuslice.dialects.dra.devices import PCIE_ROOT
from gpuslice.hardware.mig_models import MODELS, profiles_of
from gpuslice.hardware.models import capability_of
from gpuslice.kube.claims import HAMI_DRIVER, NVIDIA_DRIVER, Device, ResourceSlice, SliceSpec

OTHER_DRIVERS = (NVIDIA_DRIVER, HAMI_DRIVER)

_NUMBER = re.compile(r"gpu-(?:vfio-)?([0-9]{1,3})\b")
_MEMORY_SLICE = re.compile(r"memorySlice([0-9])")
_VERSION = re.compile(r"([0-9]{1,3})\.([0-9]{1,3})")
_COMPUTE_SLICES = re.compile(r"([1-7])g\.")
_MOST_INSTANCES = 8


class Slices:
    """The slices of those two drivers, by node. Each change returns the nodes that it touches."""

    def __init__(self) -> None:
        self._on: dict[str, dict[str, SliceSpec]] = {}
        self._nodes: dict[str, str] = {}  # by the slice's name
        self._read: dict[str, NodeCards] = {}

    def see(self, found: ResourceSlice) -> set[str]:
        name, spec = found.metadata.name, found.spec
        touched = self.forget(found)
        if spec.driver in OTHER_DRIVERS and spec.node_name:
            self._on.setdefault(spec.node_name, {})[name] = spec
            self._nodes[name] = spec.node_name
            self._read.pop(spec.node_name, None)
            touched.add(spec.node_name)
        return touched

    def forget(self, found: ResourceSlice) -> set[str]:
        if (node := self._nodes.pop(found.metadata.name, None)) is None:
            return set()
        del self._on[node][found.metadata.name]
        if not self._on[node]:
            del self._on[node]
        self._read.pop(node, None)
        return {node}

    def replace_all(self, slices: Iterable[ResourceSlice]) -> set[str]:
        before = set(self._on)
        self._on, self._nodes, self._read = {}, {}, {}
        return before.union(*map(self.see, slices))

    def has(self, driver: str) -> bool:
        return any(each.driver == driver for specs in self._on.values() for each in specs.values())

    def beside(self, node: str, recorded: NodeCards) -> NodeCards:
        """The node's record with its slices' devices, and with their cards if it has no better."""
        if node not in self._on:
            return recorded
        if node not in self._read:
            self._read[node] = _cards_in([spec for _, spec in sorted(self._on[node].items())])
        found = self._read[node]
        # NVIDIA's labels only count the cards. But an unreadable inventory must stay in doubt.
        if recorded.source == "nvidia" and found.cards:
            return replace(found, time_sliced=recorded.time_sliced)
        if recorded.source is None and (found.cards or not recorded.doubt):
            return replace(found, doubt=found.doubt or recorded.doubt)
        return replace(recorded, published=found.published)


def _cards_in(specs: list[SliceSpec]) -> NodeCards:
    pools: dict[tuple[str, str], list[SliceSpec]] = {}
    for spec in specs:
        pools.setdefault((spec.driver, spec.pool.name), []).append(spec)
    devices: dict[DeviceId, Device] = {}
    doubt = None
    for (driver, pool), parts in sorted(pools.items()):
        generation = max(each.pool.generation for each in parts)
        newest = [each for each in parts if each.pool.generation == generation]
        if len(newest) < newest[0].pool.resource_slice_count:
            doubt = f"some ResourceSlices of {driver} are missing, so there may be more cards"
        devices |= {(driver, pool, e.name): e for each in newest for e in each.devices}
    try:
        return replace(_read(devices), doubt=doubt)
    except InputError as error:
        return NodeCards(doubt=f"a ResourceSlice is unreadable: {error}")


def _read(devices: dict[DeviceId, Device]) -> NodeCards:
    published: dict[DeviceId, Published] = {}
    by_card: dict[str, list[Device]] = {}
    for key, device in devices.items():
        uuid, is_mig = _text(device, "uuid"), _is_mig(device)
        card = _text(device, "parentUUID") if is_mig else uuid
        if not card:
            raise InputError(
                f"the device {device.name} has no {'parentUUID' if is_mig else 'uuid'}"
            )
        by_card.setdefault(card, []).append(device)
        published[key] = Published(uuid or card, _instance(device, 0) if is_mig else None)
    numbers = [_NUMBER.search(own[0].name) for own in by_card.values()]
    indexes = [int(number[1]) for number in numbers if number]
    if len(set(indexes)) < len(by_card):
        indexes = list(range(len(by_card)))
    cards = [_card(at, *each) for at, each in zip(indexes, by_card.items(), strict=True)]
    cards.sort(key=lambda card: card.index)
    return NodeCards(tuple(cards), DRA if cards else None, published=published)


def _card(index: int, uuid: str, devices: list[Device]) -> Card:
    """A MIG device without a UUID is made on demand, and its card counts as outside MIG mode."""
    wholes = [each for each in devices if not _is_mig(each)]
    fixed = [each for each in devices if _is_mig(each) and _text(each, "uuid")]
    if len(fixed) > _MOST_INSTANCES:
        raise InputError(f"the card {uuid} has {len(fixed)} MIG devices")
    first = (wholes or devices)[0]
    model = _text(first, "productName") or "unknown"
    version = _VERSION.match(_text(first, "cudaComputeCapability"))
    sizes = filter(None, map(_memory_mib, wholes))
    taint = next((key for each in wholes for key in _taints(each)), None)
    return Card(
        index=index,
        uuid=uuid,
        model=model,
        total_mib=next(sizes, None) or (_size_of(model) if fixed or not wholes else None),
        mig=bool(fixed),
        capability=(int(version[1]), int(version[2])) if version else capability_of(model),
        brand=_text(first, "brand"),
        driver=_text(first, "driverVersion"),
        cuda=_text(first, "cudaDriverVersion"),
        pcie_root=_text(first, PCIE_ROOT),
        instances=tuple(_instance(each, at) for at, each in enumerate(fixed)),
        fault=taint and f"tainted {taint}",
    )


def _instance(device: Device, ordinal: int) -> Instance:
    name, uuid = _text(device, "profile"), _text(device, "uuid")
    profiles = profiles_of(_text(device, "productName"), None)
    compute = next((each.compute for each in profiles if same_profile(each.name, name)), None)
    if compute is None:
        slices = _COMPUTE_SLICES.search(name)
        compute = FULL_COMPUTE * int(slices[1]) // 7 if slices else 0
    covered = [int(found[1]) for key in device.capacity if (found := _MEMORY_SLICE.fullmatch(key))]
    return Instance(
        profile=name,
        memory_mib=_memory_mib(device) or named_mib(name),
        compute=compute,
        start=min(covered, default=ordinal),
        size=len(covered) or 1,
        devices=(uuid,) if uuid else (),
        unusable=any(_taints(device)),
    )


def _size_of(model: str) -> int | None:
    """The driver publishes no device for a card in MIG mode, and so not its size."""
    profiles = profiles_of(model, None)
    return next((size for (_, size), each in MODELS.items() if each is profiles), None)


def _memory_mib(device: Device) -> int | None:
    memory = device.capacity.get("memory")
    try:
        return None if memory is None else capacity_mib(memory.value) or None
    except InputError as error:
        raise InputError(f"the memory of the device {device.name}: {error}") from error


def _is_mig(device: Device) -> bool:
    return _text(device, "type") == "mig"


def _taints(device: Device) -> Iterator[str]:
    return (each.key for each in device.taints if each.effect in ("NoSchedule", "NoExecute"))


def _text(device: Device, attribute: str) -> str:
    value = device.attributes.get(attribute, {})
    return str(value.get("string") or value.get("version") or "")
