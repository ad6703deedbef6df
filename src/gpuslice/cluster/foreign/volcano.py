"""Volcano's records of a node's cards. Its sizes are in units of the plugin's memory factor."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.dialects import labels
from gpuslice.dialects.fields import number
from gpuslice.dialects.opt_in.volcano import NUMBER, OLD_MEMORY, OLD_NUMBER
from gpuslice.hardware.models import capability_of
from gpuslice.kube.objects import KubeNode

REGISTER = "volcano.sh/node-vgpu-register"
ALLOCATED = "volcano.sh/vgpu-ids-new"
OLD_ALLOCATED = "volcano.sh/gpu-index"  # NVML's indexes
SLOTS = (NUMBER, OLD_NUMBER)  # kubelet counts as many of these for each card

_OLD_UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"
_FAULT = "Volcano's device plugin reports it as unhealthy"
_UNSIZED = f"Volcano's sizes are missing or scaled, and no label {labels.MEMORY} gives real ones"
_LEAST_CARD_MIB = 4000


def registered_cards(node: KubeNode) -> tuple[Card, ...]:
    text = node.metadata.annotations.get(REGISTER, "")
    entries = filter(None, map(str.strip, text.split(":")))
    cards = tuple(_card(entry, at) for at, entry in enumerate(entries))
    if len({card.uuid for card in cards}) < len(cards):
        raise InputError(f"{REGISTER} lists a card twice")
    return cards


def _card(entry: str, index: int) -> Card:
    # Early releases have no mode.
    uuid, _, size, kind, health, mode, *_ = (*entry.split(","), *[""] * 5)
    if not (uuid and size.isdecimal() and len(size) < 10 and health in ("true", "false")):
        raise InputError(f"{REGISTER} has {entry[:80]!r}, which is not UUID,count,MiB,type,health")
    model = kind.removeprefix("NVIDIA-") or "unknown"
    return Card(
        index=index,
        uuid=uuid,
        model=model,
        total_mib=int(size) or None,
        mig=mode == "mig",
        capability=capability_of(model),
        fault=None if health == "true" else _FAULT,
    )


def old_count_and_size(node: KubeNode) -> tuple[int, int]:
    """By the older plugin, which offers no memory if it gives out whole cards."""
    offered = node.status.allocatable | node.status.capacity
    count = number(offered, OLD_NUMBER) or 0
    return count, (number(offered, OLD_MEMORY) or 0) // max(1, count)


def with_old_faults(node: KubeNode, cards: Iterable[Card]) -> tuple[Card, ...]:
    sick = {each.strip() for each in node.metadata.annotations.get(_OLD_UNHEALTHY, "").split(",")}
    return tuple(replace(card, fault=_FAULT) if str(card.index) in sick else card for card in cards)


def memory_factor(node: KubeNode | None, real: Sequence[Card]) -> int:
    """The MiB in one of Volcano's units. Nothing records it, but it shrinks the cards' sizes."""
    if node is None:
        return 1
    with suppress(InputError):
        recorded = [card.total_mib or 0 for card in registered_cards(node)]
        largest = max(recorded, default=0) or old_count_and_size(node)[1]
        return _factor(largest, max((card.total_mib or 0 for card in real), default=0))
    return 1


def in_mib(cards: Sequence[Card], real_mib: int) -> tuple[tuple[Card, ...], int, str | None]:
    """The cards at their real sizes, the memory factor, and any doubt about those."""
    largest = max(card.total_mib or 0 for card in cards)
    factor = _factor(largest, real_mib)
    scaled = tuple(replace(c, total_mib=c.total_mib and c.total_mib * factor) for c in cards)
    return scaled, factor, _UNSIZED if not real_mib and largest < _LEAST_CARD_MIB else None


def _factor(recorded: int, real_mib: int) -> int:
    return max(1, round(real_mib / recorded)) if recorded else 1
