"""The slots that we advertise, and the NUMA node that each is said to be on.

A slot only lets a container ask. It does not decide which card the container gets. But kubelet
takes exclusive CPUs from the slot's NUMA node, so saying that all free slots are on one steers it.
"""

from collections.abc import Collection, Sequence

from gpuslice.agent.kubelet import Pinned
from gpuslice.core.cards import Card

Slots = dict[str, int | None]


def as_they_are(cards: Sequence[Card]) -> Slots:
    """A card that is out of use keeps its slots, which pods on other cards may hold."""
    return {f"{card.uuid}::{n}": card.numa for card in cards for n in range(card.max_tenants)}


def without_topology(cards: Sequence[Card]) -> Slots:
    """It must be all of them: beside one that has a NUMA node, kubelet uses none that has not."""
    return dict.fromkeys(as_they_are(cards))


def steered_to(numa: int, cards: Sequence[Card], pods: Collection[Pinned]) -> Slots:
    return _as_given(dict.fromkeys(as_they_are(cards), numa), pods)


def at_rest(cards: Sequence[Card], pods: Collection[Pinned]) -> Slots:
    """A restarted kubelet fails a pod whose slots are no longer where its CPUs or its other slots
    are. So a pod that was admitted with no regard to NUMA keeps topology off while it lives."""
    if any(None in pod.slots.values() and (pod.cpus or len(pod.slots) > 1) for pod in pods):
        return without_topology(cards)
    return _as_given(as_they_are(cards), pods)


def _as_given(slots: Slots, pods: Collection[Pinned]) -> Slots:
    given = {slot: numa for pod in pods for slot, numa in pod.slots.items() if numa is not None}
    return {slot: given.get(slot, numa) for slot, numa in slots.items()}
