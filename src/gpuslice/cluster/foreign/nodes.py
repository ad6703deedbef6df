"""A node's cards, from the best record of them that it carries."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.foreign import hami, koordinator, mig_resources, volcano
from gpuslice.cluster.foreign.clouds import cloud_cards
from gpuslice.cluster.outages.withheld import CARDS, Withheld, withheld
from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance
from gpuslice.core.model.units import MIB, Quantity
from gpuslice.dialects import aliyun, labels, nvidia, tencent
from gpuslice.dialects.fields import number
from gpuslice.hardware.models import AMPLE_RESERVE_MIB, capability_of, driver_mib
from gpuslice.kube.annotations import Located
from gpuslice.kube.objects import KubeNode

OURS = "gpuslice"
DRA = "dra"
MADE_UP = "?"  # starts the stand-in for a UUID that no record gives

_ALIYUN_COUNT = "aliyun.com/gpu-count"
_REPLICAS = ("nvidia.com/gpu.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
_GKE_PROFILE = "cloud.google.com/gke-gpu-partition-size"
_BY_MODEL = (
    "card sizes are those of the model that the cloud's labels name, with "
    f"{AMPLE_RESERVE_MIB} MiB set aside for the driver"
)
_FEWEST = "no label counts the cards, so the MIG instances are shown on the fewest that hold them"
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
    # The same, for what is not known and has been assumed on the safe side.
    assumption: str | None = None
    withheld: Withheld = {}
    # With NVIDIA's MIG strategy `single`, the profile that each nvidia.com/gpu stands for.
    single_profile: str | None = None
    volcano_factor: int = 1  # the MiB in one unit of the sizes in Volcano's records
    averaged: bool = False  # the sizes are the mean of cards that may differ


def known_uuid(card: Card) -> str | None:
    return None if card.uuid.startswith(MADE_UP) else card.uuid


def our_cards(cards: tuple[Card, ...], located: Located, node: KubeNode | None) -> NodeCards:
    return NodeCards(cards, OURS, located, volcano_factor=volcano.memory_factor(node, cards))


def recorded_cards(node: KubeNode) -> NodeCards:
    """The cards of a node without our agent, from the first other system's readable record."""
    doubt = None
    for read in (_hami, _tencent, _aliyun, _volcano, _koordinator, _nvidia):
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
    cards = hami.with_outages(cards, node, node.metadata.annotations[key])
    found = NodeCards(cards, "hami", withheld=withheld(node, [nvidia.GPU], len(cards)))
    # With deviceMemoryScaling HAMi registers memory that is not there. The label is one card's.
    real = _labelled_mib(node)
    sizes = {card.total_mib for card in cards}
    if real and len(sizes) == 1 and (sizes.pop() or 0) > real and not any(c.mig for c in cards):
        doubt = f"HAMi registers more memory than the label {labels.MEMORY}, which is used instead"
        return replace(found, cards=tuple(replace(c, total_mib=real) for c in cards), doubt=doubt)
    return found if cards else None


def _tencent(node: KubeNode) -> NodeCards | None:
    count = _offered(node, tencent.CORE) // FULL_COMPUTE
    if not count:
        return None
    size = _offered(node, tencent.MEMORY) // count * tencent.BLOCK_MIB
    out = withheld(node, [tencent.CORE], count)
    return NodeCards(_alike(node, count, size), "tencent", withheld=out)


def _aliyun(node: KubeNode) -> NodeCards | None:
    count, memory = _offered(node, _ALIYUN_COUNT), _offered(node, aliyun.MEMORY)
    if not memory:
        return None
    count = count or _labelled(node.metadata.labels, labels.COUNT)
    if not count:
        raise InputError(f"it offers {aliyun.MEMORY} without {_ALIYUN_COUNT}")
    size = memory // count
    cards = _alike(node, count, size * aliyun.UNITS_MIB[aliyun_unit(size)])
    return NodeCards(cards, "aliyun", withheld=withheld(node, [aliyun.MEMORY], count))


def aliyun_unit(size: int) -> str:
    """Guesses the unit of an Aliyun size: no card has over 300 GiB, and nothing runs in 300 MiB."""
    return "MiB" if size > 300 else "GiB"


def _volcano(node: KubeNode) -> NodeCards | None:
    if _offered(node, nvidia.GPU):  # what is left of Volcano's record is stale
        return None
    if not (cards := volcano.registered_cards(node)):
        count, size = volcano.old_count_and_size(node)
        cards = volcano.with_old_faults(node, _alike(node, count, size or _labelled_mib(node)))
    if not cards:
        return None
    cards, factor, doubt = volcano.in_mib(cards, _labelled_mib(node))
    out = withheld(node, volcano.SLOTS, len(cards))
    return NodeCards(cards, "volcano", doubt=doubt, withheld=out, volcano_factor=factor)


def _koordinator(node: KubeNode) -> NodeCards | None:
    healthy, size = koordinator.healthy_count_and_size(node)
    if not healthy or _offered(node, nvidia.GPU) or _mixed(node)[0]:
        return None
    count = max(healthy, _labelled(node.metadata.labels, labels.COUNT))
    cards = koordinator.with_model(node, _alike(node, count, size))
    out = {CARDS: count - healthy} if count > healthy else {}
    found = NodeCards(cards, "koordinator", doubt=koordinator.ONLY_TOTALS, withheld=out)
    return replace(found, averaged=healthy > 1 and size != _labelled_mib(node))


def with_koordinators(recorded: NodeCards, cards: tuple[Card, ...]) -> NodeCards:
    """A node's record, with the cards of its Device object where those say more."""
    if cards and recorded.source in (None, "koordinator"):
        return NodeCards(cards, "koordinator", published=recorded.published)
    if recorded.source == "nvidia" and len(cards) == len(recorded.cards):
        return replace(recorded, cards=koordinator.without_names(cards, recorded.cards))
    return recorded


def _nvidia(node: KubeNode) -> NodeCards | None:
    node_labels = node.metadata.labels
    # HAMi offers several of these resources for each card.
    by_hami = any(key in node.metadata.annotations for key in hami.REGISTERS)
    resources = () if by_hami else nvidia.WHOLE_CARD_LIMITS
    offered = sum(_offered(node, key) for key in resources)
    replicas = max(1, *(_labelled(node_labels, key) for key in _REPLICAS))
    whole = offered // replicas
    if profile := _product(node)[1] or node_labels.get(_GKE_PROFILE):
        return _single(node, profile, _labelled(node_labels, labels.COUNT) or whole, replicas)

    cloud, (instances, out, shares_instances) = cloud_cards(node_labels), _mixed(node)
    count = _labelled(node_labels, labels.COUNT)
    if not count:
        count = cloud.count if cloud.count and (instances or whole > cloud.count) else whole
    if not count:
        doubt = f"labels say that it has {cloud.model}, and kubelet offers no {nvidia.GPU}"
        return None if cloud.model == "unknown" else NodeCards(source="nvidia", doubt=doubt)
    cards, assumption = _alike(node, count, _labelled_mib(node)), None
    # More devices than cards, with no label to say why, may as well be MIG instances.
    if not cards[0].total_mib and cloud.total_mib and whole <= count:
        size = {"total_mib": cloud.total_mib, "reserved_mib": AMPLE_RESERVE_MIB}
        cards, assumption = tuple(replace(card, **size) for card in cards), _BY_MODEL
    if instances:
        cards = (*cards[:whole], *mig_resources.dealt(cards[whole:], instances))
    return NodeCards(
        cards,
        "nvidia",
        anonymous=True,
        time_sliced=replicas > 1 or offered > count or shares_instances,
        doubt=None if cards[0].total_mib else f"no label {labels.MEMORY} gives the cards' size",
        assumption=assumption,
        withheld=out | withheld(node, resources, sum(not c.mig for c in cards), replicas=replicas),
    )


def _mixed(node: KubeNode) -> tuple[dict[str, int], dict[str, int], bool]:
    """The MIG instances by profile, those withheld, and whether any are time-sliced."""
    counts: dict[str, int] = {}
    out: dict[str, int] = {}
    is_shared = False
    for name, offered in nvidia.mig_limits(node.status.capacity, _MOST_INSTANCES).items():
        profile = name.removesuffix(".shared")
        replicas = _labelled(node.metadata.labels, f"{nvidia.MIG_PREFIX}{profile}.replicas") or 1
        counts[profile] = offered // replicas
        out |= withheld(node, [nvidia.MIG_PREFIX + name], counts[profile], profile)
        is_shared |= replicas > 1
    return counts, out, is_shared


def _single(node: KubeNode, profile: str, count: int, replicas: int) -> NodeCards:
    """Under the MIG strategy `single`, the labels' count and memory are those of instances."""
    model, cloud = _model(node), cloud_cards(node.metadata.labels)
    full = mig_resources.filling(model, profile, _labelled_mib(node))
    if not (full and count):
        doubt = f"its MIG instances ({profile[:40]}) are not known, and so nor are its cards"
        return NodeCards(source="nvidia", doubt=doubt)
    fewest = -(-count // len(full))
    cards = _alike(node, max(fewest, cloud.count or 0), driver_mib(model) or 0)
    offered = sum(_offered(node, key) for key in nvidia.WHOLE_CARD_LIMITS)
    return NodeCards(
        mig_resources.spread(cards, full, count),
        "nvidia",
        anonymous=True,
        time_sliced=replicas > 1 or offered > count,
        assumption=None if cloud.count else _FEWEST,
        withheld=withheld(node, nvidia.WHOLE_CARD_LIMITS, count, profile, replicas),
        single_profile=full[0].profile,
    )


def _product(node: KubeNode) -> tuple[str, str]:
    """The model and the MIG profile in feature discovery's label. Either may be empty."""
    product = node.metadata.labels.get(labels.PRODUCT, "").removesuffix("-SHARED")
    model, _, profile = product.partition("-MIG-")
    return model, profile


def _model(node: KubeNode) -> str:
    return _product(node)[0] or cloud_cards(node.metadata.labels).model


def _alike(node: KubeNode, count: int, size_mib: int) -> tuple[Card, ...]:
    if count > _MOST_CARDS:
        raise InputError(f"it gives {count} cards, and the most is {_MOST_CARDS}")
    model = _model(node)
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
