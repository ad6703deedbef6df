"""Cards and MIG instances that kubelet withholds, by keeping allocatable below capacity.

Kubelet does not say which they are. Pods are taken to run on the good ones, which leaves as many
free as kube-scheduler sees, and never more.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grant
from gpuslice.core.model.mig_candidates import same_profile
from gpuslice.core.model.units import counted
from gpuslice.dialects.fields import number
from gpuslice.kube.objects import KubeNode

Withheld = Mapping[str, int]  # how many, by MIG profile or CARDS
CARDS = ""


def withheld(
    node: KubeNode, resources: Iterable[str], count: int, kind: str = CARDS, replicas: int = 1
) -> dict[str, int]:
    """How many of `count` devices are out. Each is an equal part of the `resources`, of at least
    `replicas` units, and is out if any of its part is."""
    capacity, allocatable = node.status.capacity, node.status.allocatable
    keys = [key for key in resources if key in capacity or key in allocatable]
    if not (keys and count):
        return {}
    offered = sum(number(allocatable if key in allocatable else capacity, key) or 0 for key in keys)
    whole = max(offered, sum(number(capacity, key) or 0 for key in keys))
    # A plugin that restarts no longer counts a card that is lost.
    present = min(count, -(-whole // replicas))
    out = count - (present * offered // whole if whole else 0)
    return {kind: out} if out else {}


def without(cards: Sequence[Card], out: Withheld, grants: Sequence[Grant]) -> tuple[Card, ...]:
    """The cards, with as many marked as are out: the idlest, and of those the last."""
    marked = list(cards)
    for kind, count in out.items():
        if kind == CARDS:
            marked = _without_cards(marked, count, grants)
        else:
            marked = _without_instances(marked, kind, count, grants)
    return tuple(marked)


def _without_cards(cards: list[Card], count: int, grants: Sequence[Grant]) -> list[Card]:
    tenants = Counter(grant.uuid for grant in grants)
    among = [card for card in cards if not card.mig] or cards
    suspects = sorted(among, key=lambda c: (c.fault is None, tenants[c.uuid], -c.index))[:count]
    if count >= len(among):
        fault = "kubelet does not offer it"
    else:
        fault = (
            f"kubelet offers only {len(among) - count} of {counted(len(among), 'card')}, "
            "and does not say which"
        )
    return [replace(c, fault=c.fault or fault) if c in suspects else c for c in cards]


def _without_instances(
    cards: list[Card], profile: str, count: int, grants: Sequence[Grant]
) -> list[Card]:
    held = {(grant.uuid, grant.mig.start) for grant in grants if grant.mig}
    idle = [
        (card.uuid, each.start)
        for card in cards
        for each in card.instances
        if same_profile(each.profile, profile) and (card.uuid, each.start) not in held
    ]
    suspects, marked = set(idle[-count:]), []
    for card in cards:
        instances = tuple(
            replace(each, unusable=True) if (card.uuid, each.start) in suspects else each
            for each in card.instances
        )
        is_out = instances and all(each.unusable for each in instances)
        fault = "kubelet withholds as many MIG instances as it has" if is_out else card.fault
        marked.append(replace(card, instances=instances, fault=fault))
    return marked
