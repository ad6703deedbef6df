"""The slots that we advertise, and the NUMA node that each is said to be on.

A slot only lets a container ask. It does not decide which card the container gets. But kubelet
takes exclusive CPUs from the slot's NUMA node, so saying that all free slots are on one steers it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set

from gpuslice.agent.device_plugin.kubelet import Pinned
from gpuslice.agent.grants.records import Record
from gpuslice.core.model.cards import Card

Slots = dict[str, int | None]


def as_they_are(cards: Sequence[Card], records: Iterable[Record]) -> Slots:
    """Each card's slots on its own NUMA node, and those of lost cards that pods still hold."""
    held = (slot for record in records for ids in record.slots.values() for slot in sorted(ids))
    own = {f"{card.uuid}::{n}": card.numa for card in cards for n in range(card.max_tenants)}
    return own | {slot: None for slot in held if slot not in own}


def without_topology(slots: Slots) -> Slots:
    """All slots with no NUMA node. If any had one, kubelet would use none of the others."""
    return dict.fromkeys(slots)


def as_held(pods: Collection[Pinned], cpus_by_numa: Mapping[int, Set[int]]) -> Slots:
    """Where held slots must be said to be, or a restarted kubelet would fail their pods.

    So they stay where it recorded them. If it recorded none, they go where the pod's CPUs are.
    """
    held: Slots = {}
    for pod in pods:
        near = [numa for numa, cpus in sorted(cpus_by_numa.items()) if cpus >= pod.cpus]
        for slot, numa in pod.slots.items():
            if numa is not None or pod.cpus or len(pod.slots) > 1:
                held[slot] = next(iter(near), None) if numa is None else numa
    return held


def steered_to(numa: int, slots: Slots, held: Slots) -> Slots:
    return {slot: numa if held.get(slot) is None else held[slot] for slot in slots}


def at_rest(slots: Slots, held: Slots) -> Slots:
    """The slots while no pod is steered. A pod whose CPUs span NUMA nodes keeps topology off."""
    if None in held.values():
        return without_topology(slots)
    return {slot: held.get(slot, numa) for slot, numa in slots.items()}
