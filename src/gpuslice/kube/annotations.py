"""The annotations we write on nodes and pods. docs/formats.md describes them."""

from msgspec import Struct

from gpuslice.core.cards import Card
from gpuslice.core.grants import Grants
from gpuslice.core.ledger import Booking
from gpuslice.files import stored
from gpuslice.kube.objects import KubeNode, Pod

INVENTORY = "gpuslice.io/inventory"
ASSIGNMENT = "gpuslice.io/assignment"
USAGE_SOURCE = "gpuslice.io/usage-source"
RETRY = "gpuslice.io/retry"
AGENT_LEASE_LABEL = "gpuslice.io/agent"

Located = dict[str, dict[str, tuple[str, ...]]]


class Assignment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A pod's cards. It names the pod's UID, so a copy on another pod means nothing."""

    uid: str
    grants: Grants
    waiting: bool = False


class Lingering(Struct, frozen=True, kw_only=True):
    """Grants of a pod that is gone from the API while its processes live."""

    uid: str
    pod: str
    grants: Grants

    def booking(self, node: str) -> Booking:
        namespace = self.pod.partition("/")[0]
        return Booking(owner=self.pod, node=node, grants=self.grants, namespace=namespace)


class Inventory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    cards: tuple[Card, ...]
    lingering: tuple[Lingering, ...] = ()
    # For pods that NVIDIA's plugin served, by UID and container: the cards that kubelet gave them.
    located: Located = {}
    # Other systems' resources of which kubelet has given out devices.
    held_resources: tuple[str, ...] = ()


class UsageSources(Struct, frozen=True, kw_only=True):
    """Where each container's limiter says that it gets its usage from."""

    containers: dict[str, str]


def read_inventory(node: KubeNode) -> Inventory | None:
    text = node.metadata.annotations.get(INVENTORY)
    if text is None:
        return None
    return stored.decode(text, Inventory, f"{INVENTORY} on node {node.metadata.name}")


def read_assignment(pod: Pod) -> Assignment | None:
    text = pod.metadata.annotations.get(ASSIGNMENT)
    if text is None:
        return None
    return stored.decode(text, Assignment, f"{ASSIGNMENT} on pod {pod.full_name}")
