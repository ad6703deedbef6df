"""The node labels of NVIDIA's feature discovery, on which pods select cards."""

import re
from collections.abc import Sequence

from gpuslice.core.cards import Card

COUNT = "nvidia.com/gpu.count"
PRODUCT = "nvidia.com/gpu.product"
MEMORY = "nvidia.com/gpu.memory"
_FAMILY = "nvidia.com/gpu.family"
_MAJOR = "nvidia.com/gpu.compute.major"
_MINOR = "nvidia.com/gpu.compute.minor"
_MIG_STRATEGY = "nvidia.com/mig.strategy"
KEYS = (COUNT, PRODUCT, MEMORY, _FAMILY, _MAJOR, _MINOR, _MIG_STRATEGY)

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


def node_labels(cards: Sequence[Card]) -> dict[str, str]:
    """Only what is true of every card, since a pod that selects the node may get any of them."""
    if not cards:
        return {}
    first, *others = map(_card_labels, cards)
    shared = {
        key: value for key, value in first.items() if all(o.get(key) == value for o in others)
    }
    return {COUNT: str(len(cards)), **shared}


def _card_labels(card: Card) -> dict[str, str]:
    product = "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", card.model).split())
    facts: dict[str, object] = {
        PRODUCT: None if product == "unknown" else product[:63].strip("-_.") or None,
        MEMORY: card.total_mib,
        _MIG_STRATEGY: None if card.mig else "none",
    }
    if (capability := card.capability) is not None:
        family = next((name for start, name in _FAMILIES if capability >= start), None)
        facts |= {_FAMILY: family, _MAJOR: capability[0], _MINOR: capability[1]}
    return {key: str(value) for key, value in facts.items() if value is not None}
