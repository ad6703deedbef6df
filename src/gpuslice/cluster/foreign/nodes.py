"""A node's cards, from the best record of them that it carries."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.foreign import hami
from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance, named_mib
from gpuslice.core.model.units import MIB, Quantity
from gpuslice.dialects import aliyun, labels, nvidia, tencent
from gpuslice.dialects.fields import number
from gpuslice.hardware.mig_models import fit_together, laid_out, profiles_of, with_devices
from gpuslice.hardware.models import capability_of
from gpuslice.kube.annotations import Inventory, Located
from gpuslice.kube.objects import KubeNode

OURS = "gpuslice"
DRA = "dra"
MADE_UP = "?"  # starts the stand-in for a UUID that no record gives

_ALIYUN_COUNT = "aliyun.com/gpu-count"
_REPLICAS = ("nvidia.com/gpu.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
_MOST_CARDS = 128
_MOST_INSTANCES = 1024


DeviceId = tuple[str, str, str]  # a DRA driver, a pool and a device's name


class Published(Struct, frozen=True):
    """A device in a ResourceSlice."""

    uuid: str  # for a MIG device that is made on demand, its card's
    instance: Instance | None = None


class NodeCards(Struct, frozen=True):
    cards: tuple[Card, ...] = ()
    source: str | None = None
    located: Located = {}
    # Nothing tells one card from another, so a pod may be shown on any that is free.
    anonymous: bool = False
    time_sliced: bool = False
    # Completes "on 3 nodes, ...".
    doubt: str | None = None
    published: dict[DeviceId, Published] = {}


def known_uuid(card: Card) -> str | None:
    return None if card.uuid.startswith(MADE_UP) else card.uuid


def our_cards(inventory: Inventory) -> NodeCards:
    return NodeCards(inventory.cards, OURS, inventory.located)


def recorded_cards(node: KubeNode) -> NodeCards:
    """The cards of a node without our agent, from the first other system's readable record."""
    doubt = None
    for read in (_hami, _tencent, _aliyun, _nvidia):
        try:
            if found := read(node):
                return replace(found, doubt=doubt or found.doubt)
        except InputError as error:
            doubt = doubt or f"the record of the cards is unreadable: {error}"
    return NodeCards(doubt=doubt)


def _hami(node: KubeNode) -> NodeCards | None:
    key = next((key for key in hami.REGISTERS if key in node.metadata.annotations), None)
    if key is None:
        return None
    try:
        cards = hami.registered_cards(node.metadata.annotations[key])
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    # With deviceMemoryScaling HAMi registers memory that is not there. The label is one card's.
    real = _labelled_mib(node)
    sizes = {card.total_mib for card in cards}
    if real and len(sizes) == 1 and (sizes.pop() or 0) > real and not any(c.mig for c in cards):
        doubt = f"HAMi registers more memory than the label {labels.MEMORY}, which is used instead"
        return NodeCards(tuple(replace(c, total_mib=real) for c in cards), "hami", doubt=doubt)
    return NodeCards(cards, "hami") if cards else None


def _tencent(node: KubeNode) -> NodeCards | None:
    count = _offered(node, tencent.CORE) // FULL_COMPUTE
    if not count:
        return None
    size = _offered(node, tencent.MEMORY) // count * tencent.BLOCK_MIB
    return NodeCards(_alike(node, count, size), "tencent")


def _aliyun(node: KubeNode) -> NodeCards | None:
    count, memory = _offered(node, _ALIYUN_COUNT), _offered(node, aliyun.MEMORY)
    if not memory:
        return None
    count = count or _labelled(node.metadata.labels, labels.COUNT)
    if not count:
        raise InputError(f"it offers {aliyun.MEMORY} without {_ALIYUN_COUNT}")
    size = memory // count
    return NodeCards(_alike(node, count, size * aliyun.UNITS_MIB[aliyun_unit(size)]), "aliyun")


def aliyun_unit(size: int) -> str:
    """Guesses the unit of an Aliyun size: no card has over 300 GiB, and nothing runs in 300 MiB."""
    return "MiB" if size > 300 else "GiB"


def _nvidia(node: KubeNode) -> NodeCards | None:
    node_labels = node.metadata.labels
    if "-MIG-" in node_labels.get(labels.PRODUCT, ""):
        return NodeCards(
            doubt="the labels describe MIG instances as cards, so its cards are not known"
        )
    # HAMi offers several of this resource for each card.
    by_hami = any(key in node.metadata.annotations for key in hami.REGISTERS)
    offered = 0 if by_hami else _offered(node, nvidia.GPU)
    replicas = max(1, *(_labelled(node_labels, key) for key in _REPLICAS))
    count = _labelled(node_labels, labels.COUNT) or offered // replicas
    if not count:
        return None
    cards = _alike(node, count, _labelled_mib(node))
    if instances := nvidia.mig_limits(node.status.capacity, _MOST_INSTANCES):
        whole = offered // replicas
        cards = (*cards[:whole], *_with_instances(cards[whole:], instances))
    doubt = None if cards[0].total_mib else f"no label {labels.MEMORY} gives the cards' size"
    time_sliced = replicas > 1 or offered > count
    return NodeCards(cards, "nvidia", anonymous=True, time_sliced=time_sliced, doubt=doubt)


def _with_instances(cards: tuple[Card, ...], counts: Mapping[str, int]) -> list[Card]:
    """Deals MIG instances out to the cards, as no record says where they are. All fit, or none."""
    bare = [replace(card, mig=True) for card in cards]
    profiles = profiles_of(cards[0].model, cards[0].total_mib) if cards else ()
    dealt: list[list[str]] = [[] for _ in cards]
    for name in sorted(counts, key=lambda each: (named_mib(each), each), reverse=True):
        for _ in range(counts[name]):
            by_room = sorted(dealt, key=len)
            hand = next((hand for hand in by_room if fit_together(profiles, [*hand, name])), None)
            if hand is None:
                return bare
            hand.append(name)
    return [
        replace(card, instances=with_devices(laid_out(profiles, names), card.uuid))
        for card, names in zip(bare, dealt, strict=True)
    ]


def _alike(node: KubeNode, count: int, size_mib: int) -> tuple[Card, ...]:
    if count > _MOST_CARDS:
        raise InputError(f"it gives {count} cards, and the most is {_MOST_CARDS}")
    model = node.metadata.labels.get(labels.PRODUCT, "unknown").removesuffix("-SHARED")
    capability = capability_of(model)
    return tuple(
        Card(
            index=index,
            uuid=f"{MADE_UP}{index}",
            model=model,
            total_mib=size_mib or None,
            capability=capability,
        )
        for index in range(count)
    )


def _offered(node: KubeNode, resource: str) -> int:
    return number(node.status.capacity, resource) or number(node.status.allocatable, resource) or 0


def _labelled(node_labels: Mapping[str, Quantity], key: str) -> int:
    return (number(node_labels, key) or 0) if node_labels.get(key) else 0


def _labelled_mib(node: KubeNode) -> int:
    """One card's MiB by the node's memory label, which one old release wrote in bytes."""
    size = _labelled(node.metadata.labels, labels.MEMORY)
    return size // MIB if size >= MIB else size
