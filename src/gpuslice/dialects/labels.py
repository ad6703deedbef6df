"""The node labels of NVIDIA's feature discovery, on which pods select cards."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gpuslice.core.model.cards import Card
from gpuslice.dialects.nvidia import MIG_PREFIX

COUNT = "nvidia.com/gpu.count"
PRODUCT = "nvidia.com/gpu.product"
MEMORY = "nvidia.com/gpu.memory"
_FAMILY = "nvidia.com/gpu.family"
_MAJOR = "nvidia.com/gpu.compute.major"
_MINOR = "nvidia.com/gpu.compute.minor"
_MIG_STRATEGY = "nvidia.com/mig.strategy"
_KEYS = (COUNT, PRODUCT, MEMORY, _FAMILY, _MAJOR, _MINOR, _MIG_STRATEGY)

# From the highest compute capability down, where each family starts.
_FAMILIES = (
    ((13, 0), None),
    ((10, 0), "blackwell"),
    ((9, 0), "hopper"),
    ((8, 9), "ada-lovelace"),
    ((8, 0), "ampere"),
    ((7, 5), "turing"),
    ((7, 0), "volta"),
    ((6, 0), "pascal"),
    ((5, 0), "maxwell"),
    ((3, 0), "kepler"),
)


def is_ours(key: str) -> bool:
    """Whether `node_labels` would give this label if it applied."""
    return key in _KEYS or (key.startswith(MIG_PREFIX) and key.endswith((".count", ".memory")))


def node_labels(cards: Sequence[Card]) -> dict[str, str]:
    """A node's labels: only those true of every card, since a pod may get any of the cards."""
    if not cards:
        return {}
    first, *others = map(_card_labels, cards)
    shared = {
        key: value for key, value in first.items() if all(o.get(key) == value for o in others)
    }
    strategy = "mixed" if any(card.mig for card in cards) else "none"
    return {COUNT: str(len(cards)), **shared, _MIG_STRATEGY: strategy, **_mig_labels(cards)}


def family_of(capability: tuple[int, int]) -> str | None:
    return next((name for start, name in _FAMILIES if capability >= start), None)


def _mig_labels(cards: Sequence[Card]) -> dict[str, str]:
    """The count and memory labels of each profile among the fixed MIG instances."""
    sizes = defaultdict(list)
    for instance in (each for card in cards for each in card.instances if each.devices):
        sizes[MIG_PREFIX + instance.profile.replace("+", ".")].append(instance.memory_mib)
    counts = {f"{name}.count": str(len(each)) for name, each in sizes.items()}
    return counts | {f"{name}.memory": str(min(each)) for name, each in sizes.items()}


def _card_labels(card: Card) -> dict[str, str]:
    product = "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", card.model).split())
    facts: dict[str, object] = {
        PRODUCT: None if product == "unknown" else product[:63].strip("-_.") or None,
        MEMORY: card.total_mib,
    }
    if (capability := card.capability) is not None:
        facts |= {_FAMILY: family_of(capability), _MAJOR: capability[0], _MINOR: capability[1]}
    return {key: str(value) for key, value in facts.items() if value is not None}
