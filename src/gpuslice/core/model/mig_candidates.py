"""Which MIG instances of a card would serve a request, whether or not they are free."""

from collections.abc import Sequence

from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.mig import Instance, Profile, places
from gpuslice.core.model.requests import Request

EIGHTHS = 8


def instances_for(request: Request, card: Card, own: Sequence[Instance] = ()) -> list[Instance]:
    """The card's instances that serve `request`, and each place for the smallest profile that does.

    A larger one is made only for another container of the pod, and then is among `own`.
    """
    there = (*card.instances, *own)
    found = [each for each in there if not each.unusable and _serves(request, card, each)]
    enough = [
        profile
        for profile in card.profiles
        if (request.profile or profile.is_plain) and _serves(request, card, profile)
    ]
    if request.any_profile:
        found += (place for profile in enough for place in places(profile))
    elif enough:
        found += places(min(enough, key=lambda profile: (profile.memory_mib, profile.compute)))
    return list(dict.fromkeys(found)) if own else found


def same_profile(first: str, second: str) -> bool:
    """Whether two names mean one profile. A resource's name has a dot for the + of 1g.5gb+me."""
    return first.replace("+", ".") == second.replace("+", ".")


def eighths(card: Card, kind: Instance | Profile) -> int:
    """Its part of the card, by slices. No instance has quite that part of the memory."""
    return round(EIGHTHS * kind.memory_mib / card.total_mib) if card.total_mib else kind.size


def _serves(request: Request, card: Card, kind: Instance | Profile) -> bool:
    if request.profile is not None:
        name = kind.name if isinstance(kind, Profile) else kind.profile
        return same_profile(name, request.profile)
    is_all = kind.compute >= FULL_COMPUTE
    if request.whole or kind.compute < request.compute:
        return is_all
    if request.memory_mib is not None:
        within_total = request.up_to_total and request.memory_mib <= (card.total_mib or 0)
        return kind.memory_mib >= request.memory_mib or (is_all and within_total)
    return is_all or 100 * eighths(card, kind) >= EIGHTHS * (request.memory_percent or 0)
