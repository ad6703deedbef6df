"""MIG instances from what NVIDIA's device plugin offers. No record says which card each is on."""

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.mig import Instance, named_mib
from gpuslice.core.model.mig_candidates import same_profile
from gpuslice.hardware.mig_models import fit_together, laid_out, profiles_of, with_devices

# Not a compute instance's, such as 1c.3g.20gb, which shares its memory with others.
_GPU_INSTANCE = re.compile(r"([1-7])g\.[0-9]{1,4}gb(?P<suffix>[.+-][a-z.]{1,12})?")
_COMPUTE_SLICES = 7


def dealt(cards: Sequence[Card], counts: Mapping[str, int]) -> list[Card]:
    """Deals instances out to the cards, for the strategy `mixed`. All fit, or none."""
    bare = [replace(card, mig=True) for card in cards]
    profiles = profiles_of(cards[0].model, cards[0].total_mib) if cards else ()
    hands: list[list[str]] = [[] for _ in cards]
    for name in sorted(counts, key=lambda each: (named_mib(each), each), reverse=True):
        for _ in range(counts[name]):
            by_room = sorted(hands, key=len)
            hand = next((hand for hand in by_room if fit_together(profiles, [*hand, name])), None)
            if hand is None:
                return bare
            hand.append(name)
    return [
        replace(card, instances=with_devices(laid_out(profiles, names), card.uuid))
        for card, names in zip(bare, hands, strict=True)
    ]


def filling(model: str, name: str, memory_mib: int) -> list[Instance]:
    """The instances of a card that is full of one profile, as with the strategy `single`.

    `memory_mib` is one instance's, or 0 if no label gives it. Empty if they cannot be known.
    """
    if not (found := _GPU_INSTANCE.fullmatch(name)):
        return []
    profiles = profiles_of(model, None)
    if known := next((each for each in profiles if same_profile(each.name, name)), None):
        instances = laid_out(profiles, [name] * known.most)
        return [replace(each, memory_mib=memory_mib or each.memory_mib) for each in instances]
    slices = int(found[1])
    compute = FULL_COMPUTE * slices // _COMPUTE_SLICES
    most = 1 if "me" in (found["suffix"] or "") else _COMPUTE_SLICES // slices
    # Their places only tell them apart.
    return [
        Instance(profile=name, memory_mib=memory_mib, compute=compute, start=at, size=1)
        for at in range(most if memory_mib else 0)
    ]


def spread(cards: Sequence[Card], full: Sequence[Instance], count: int) -> tuple[Card, ...]:
    """The cards with `count` instances between them, each with the first few of `full`."""
    return tuple(
        replace(
            card,
            mig=True,
            instances=with_devices(full[: len(range(at, count, len(cards)))], card.uuid),
        )
        for at, card in enumerate(cards)
    )
