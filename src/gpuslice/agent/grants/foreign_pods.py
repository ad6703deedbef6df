"""The pods on this node that another system placed, and what kubelet knows of their cards."""

from collections.abc import Callable, Mapping

from gpuslice.cluster.foreign.bookings import holdings
from gpuslice.cluster.foreign.nodes import our_cards
from gpuslice.cluster.foreign.pods import ForeignPod, foreign_pod
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Card
from gpuslice.dialects import nvidia
from gpuslice.dialects.pods import FOREIGN_PREFIXES
from gpuslice.kube.annotations import Located
from gpuslice.kube.objects import KubeNode, Pod

# Device IDs, by a pod's namespace/name, its container, and the resource.
Devices = Mapping[str, Mapping[str, Mapping[str, frozenset[str]]]]


class ForeignPods:
    """The node's foreign pods. Its dictionaries are replaced, not changed: a thread reads them."""

    def __init__(self, node: str) -> None:
        self.by_uid: dict[str, ForeignPod] = {}
        self.labels: dict[str, dict[str, str]] = {}
        self.located: Located = {}
        self.held_resources: tuple[str, ...] = ()
        self.kube_node: Callable[[], KubeNode | None] = lambda: None  # with the old system's record
        self._node = node

    def see(self, pod: Pod) -> None:
        if found := foreign_pod(pod):
            self.by_uid = {**self.by_uid, pod.metadata.uid: found}
            self.labels = {**self.labels, pod.metadata.uid: pod.metadata.labels}
        else:
            self._forget(pod.metadata.uid)

    def remove(self, uid: str, cards: tuple[Card, ...]) -> Booking | None:
        booking = self.bookings(cards)[uid] if uid in self.by_uid else None
        self._forget(uid)
        return booking

    def bookings(self, cards: tuple[Card, ...]) -> dict[str, Booking]:
        held = holdings(self._node, our_cards(cards, self.located, self.kube_node()), self.by_uid)
        return {uid: each.booking for uid, each in held.items()}

    def recover(self, located: Located, held_resources: tuple[str, ...]) -> None:
        self.located = {uid: cards for uid, cards in located.items() if uid in self.by_uid}
        self.held_resources = held_resources

    def see_devices(self, devices: Devices) -> None:
        """Locates pods' cards from kubelet's list, for good, since kubelet may forget them."""
        containers = [each for pod in devices.values() for each in pod.values()]
        held = {key for each in containers for key in each if key.startswith(FOREIGN_PREFIXES)}
        self.held_resources = tuple(sorted(held))
        for uid, each in self.by_uid.items():
            if each.system in ("nvidia", "koordinator") and (
                cards := _cards(devices.get(each.owner, {}))
            ):
                self.located = {**self.located, uid: cards}

    def _forget(self, uid: str) -> None:
        if uid in self.by_uid:
            self.by_uid = {key: each for key, each in self.by_uid.items() if key != uid}
            self.labels = {key: each for key, each in self.labels.items() if key != uid}
            self.located = {key: each for key, each in self.located.items() if key != uid}


def _cards(containers: Mapping[str, Mapping[str, frozenset[str]]]) -> dict[str, tuple[str, ...]]:
    """Each container's card UUIDs, from NVIDIA's device IDs, which end in `::N` if time-sliced."""
    found = {}
    for name, by_resource in containers.items():
        keys = (
            k
            for k in by_resource
            if k in nvidia.WHOLE_CARD_LIMITS or k.startswith(nvidia.MIG_PREFIX)
        )
        ids = [each for key in keys for each in by_resource[key]]
        if ids:
            found[name] = tuple(sorted({each.partition("::")[0] for each in ids}))
    return found
