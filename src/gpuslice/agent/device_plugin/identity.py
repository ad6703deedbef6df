"""Which container is kubelet talking about? Its calls name only slot IDs.

kubelet admits one pod at a time, and serves its containers in order. Meanwhile its pod-resources
list shows that pod without slots, which identifies it. Before a container starts the list shows
who really has the slots, which verifies it. Plain init containers are never listed.

The list has only names, and a kubelet that lags may admit a deleted pod whose name has passed on.
Its checkpoint shows that once we have answered, which is in time to refuse that pod's containers.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from gpuslice.agent.grants.guard import Refusal
from gpuslice.agent.grants.records import Record
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Role
from gpuslice.core.model.units import whole_number
from gpuslice.dialects import native
from gpuslice.kube.objects import Container, Pod

Slots = frozenset[str]
# For each pod's namespace/name, the slots of each container that kubelet lists.
Listing = Mapping[str, Mapping[str, Slots]]
# For each slot in kubelet's checkpoint, the UIDs of the pods that have it.
Owners = Mapping[str, Set[str]]


@dataclass(frozen=True)
class Turn:
    pod: Pod
    container: str
    earlier: dict[str, Slots]  # what the pod's containers before this one were given
    listing: Listing


def turns(
    listing: Listing, owners: Owners, pods: Iterable[Pod], records: Mapping[str, Record], slots: int
) -> list[Turn]:
    """Every container that an Allocate for this many slots could be for."""
    found = []
    for pod in pods:
        if pod.full_name in listing and not _namesake_is_listed(pod, listing, owners):
            turn = _next_turn(pod, listing, records.get(pod.metadata.uid), slots)
            found += [turn] if turn else []
    return found


def _namesake_is_listed(pod: Pod, listing: Listing, owners: Owners) -> bool:
    listed = listing[pod.full_name].values()
    return any(_went_to_another(slots, pod.metadata.uid, owners) for slots in listed)


def _went_to_another(slots: Slots, uid: str, owners: Owners) -> bool:
    """Whether the checkpoint gives a slot to another pod. A slot it lacks may be unwritten yet."""
    return any(uid not in owners[slot] for slot in slots if slot in owners)


def answered_for_another(record: Record, owners: Owners) -> bool:
    return any(_went_to_another(slots, record.uid, owners) for slots in record.slots.values())


def confirmed_slots(record: Record, owners: Owners) -> dict[str, Slots]:
    return {
        name: slots
        for name, slots in record.slots.items()
        if all(record.uid in owners.get(slot, ()) for slot in slots)
    }


def _next_turn(pod: Pod, listing: Listing, record: Record | None, slots: int) -> Turn | None:
    listed = listing[pod.full_name]
    asking = [(container, role) for container, role in pod.containers() if _slots_asked(container)]
    earlier = dict(record.slots) if record else {}
    if any(name in listed and not listed[name] for name in earlier):
        earlier = {}  # kubelet has lost its checkpoint, and starts the pod again
    done = [
        at for at, (each, _) in enumerate(asking) if each.name in earlier or listed.get(each.name)
    ]
    remaining = asking[max(done, default=-1) + 1 :]
    if not remaining or _slots_asked(remaining[0][0]) != slots:
        return None
    if pod.admitted and all(role is Role.INIT for _, role in remaining):
        return None  # served long ago, though neither the list nor our record shows it
    return Turn(pod, remaining[0][0].name, earlier, listing)


def _slots_asked(container: Container) -> int:
    try:
        return whole_number(container.resources.limits.get(native.GPU, 0))
    except InputError:
        return 0


def holders_of(listing: Listing, slots: Slots) -> list[str]:
    """The pods that kubelet lists with any of these slots.

    There can be two: our question in Allocate makes kubelet count its slots afresh if a pod has
    just ended, and it then forgets those that it is handing out.
    """
    return [name for name, listed in listing.items() if slots & frozenset().union(*listed.values())]


def verify(
    listing: Listing,
    owners: Owners,
    pods: Iterable[Pod],
    records: Mapping[str, Record],
    slots: Slots,
) -> list[Record]:
    """The record of the pod whose container is about to start with `slots`.

    There are several when any may be the one: for an init container after a wiped disk, and for
    slots that two pods have.
    """
    by_name = {pod.full_name: pod for pod in pods if pod.full_name in listing}
    holders = holders_of(listing, slots)
    answered = [record for record in records.values() if slots in record.slots.values()]

    if not holders:
        uids = (pod.metadata.uid for pod in by_name.values())
        live = {uid for uid in uids if not _went_to_another(slots, uid, owners)}
        candidates = answered or [record for record in records.values() if record.recovered]
        found = [record for record in candidates if record.uid in live and _has_init(record)]
        if found:
            return found
        raise Refusal("no pod on this node is known to have this container's slots")

    found = []
    for name in holders:
        if name not in by_name or (record := records.get(by_name[name].metadata.uid)) is None:
            raise Refusal(f"the cards of pod {name} are not known; delete it and create it again")
        if _namesake_is_listed(by_name[name], listing, owners):
            raise Refusal(f"this container's slots were given to an earlier pod named {name}")
        found.append(record)
    for record in found:
        mistaken = [other.pod for other in answered if other not in found]
        for container, given in listing[record.pod].items():
            if given and record.slots.get(container, given if record.recovered else None) != given:
                mistaken.append(f"another container than {container}")
        if mistaken:
            raise Refusal(
                f"pod {record.pod} was mistaken for {mistaken[0]} when it was admitted; delete it "
                "and create it again"
            )
    return found


def _has_init(record: Record) -> bool:
    return any(grant.role is Role.INIT for grant in record.grants)
