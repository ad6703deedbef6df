"""A snapshot to plan on: from files, from a live cluster, or from this machine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.cards import Node
from gpuslice.core.errors import InputError
from gpuslice.core.ledger import Booking
from gpuslice.core.units import capacity_mib, counted
from gpuslice.dialects.foreign import foreign_field
from gpuslice.dialects.holdings import holding
from gpuslice.files.reading import convert, parse_documents, read_text
from gpuslice.hardware import smi
from gpuslice.kube import resources
from gpuslice.kube.annotations import Inventory, read_inventory
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.offline.cluster_file import cpu_capacity_milli, nodes_from_document, optional_field
from gpuslice.offline.manifests import manifests


@dataclass
class Cluster:
    nodes: dict[str, Node] = field(default_factory=dict)
    bookings: dict[str, Booking] = field(default_factory=dict)
    # Labels and taints, for the nodes that came from Kubernetes.
    kube_nodes: dict[str, KubeNode] = field(default_factory=dict)
    without_agent: list[str] = field(default_factory=list)

    def add_node(self, node: Node, source: str) -> None:
        if node.name in self.nodes:
            raise InputError(f"{source}: there is already a node named {node.name}")
        if len({card.index for card in node.cards}) < len(node.cards):
            raise InputError(f"{source}: node {node.name} lists a card index twice")
        if len({card.uuid for card in node.cards}) < len(node.cards):
            raise InputError(f"{source}: node {node.name} lists a card UUID twice")
        self.nodes[node.name] = node

    def add_kube_node(self, kube_node: KubeNode, source: str) -> None:
        name, allocatable = kube_node.metadata.name, kube_node.status.allocatable
        try:
            inventory = read_inventory(kube_node)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        if inventory is None:
            self.without_agent.append(name)
            inventory = Inventory(cards=())
        place = f"{source}: status.allocatable"
        cpu = optional_field(cpu_capacity_milli, allocatable.get("cpu"), f"{place}.cpu")
        memory = optional_field(capacity_mib, allocatable.get("memory"), f"{place}.memory")
        self.add_node(Node(name, inventory.cards, cpu, memory), source)
        self.kube_nodes[name] = kube_node
        for lingering in inventory.lingering:
            self.bookings.setdefault(lingering.uid, lingering.booking(name))

    def add_running_pod(self, pod: Pod, source: str) -> None:
        if not pod.spec.node_name or pod.finished:
            return
        booking = holding(pod) or Booking(
            owner=pod.full_name,
            node=pod.spec.node_name,
            cards_unknown=foreign_field(pod) is not None,
        )
        try:
            cpu, memory = resources.cpu_milli(pod), resources.host_memory_mib(pod)
        except InputError as error:
            raise InputError(f"{source}: pod {pod.full_name}: {error}") from error
        key = pod.metadata.uid or pod.full_name
        self.bookings[key] = replace(booking, cpu_milli=cpu, host_memory_mib=memory)

    def notes(self) -> list[str]:
        if not self.without_agent:
            return []
        nodes = f"{counted(len(self.without_agent), 'node')} ({self.without_agent[0]} is one)"
        return [f"no gpuslice agent has published cards for {nodes}, so none are counted there"]


def read_cluster(paths: Iterable[Path]) -> Cluster:
    cluster = Cluster()
    for path in paths:
        _read_into(cluster, path)
        source = path
    if not cluster.nodes:
        raise InputError(f"{source}: holds no nodes; save `kubectl get nodes,pods -A -o json`")
    return cluster


def from_objects(nodes: Sequence[KubeNode], pods: Sequence[Pod]) -> Cluster:
    cluster = Cluster()
    for node in nodes:
        cluster.add_kube_node(node, "the cluster")
    for pod in pods:
        cluster.add_running_pod(pod, "the cluster")
    return cluster


def _read_into(cluster: Cluster, path: Path) -> None:
    text, source = read_text(path), str(path)
    if failure := smi.reported_failure(text):
        raise InputError(f"{source}: holds no cards: nvidia-smi said {failure!r}")
    if smi.is_xml(text) or smi.is_csv(text):
        read_cards = smi.cards_from_xml if smi.is_xml(text) else smi.cards_from_csv
        try:
            node = Node(path.stem, read_cards(text, path.stem))
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        cluster.add_node(node, source)
        return

    documents = parse_documents(text, source)
    if not documents or not all(map(_is_recognised, documents)):
        raise InputError(
            f"{source}: not a cluster file. Expected `nodes:` in YAML or JSON, or the output of "
            "`nvidia-smi -q -x`, `nvidia-smi --query-gpu=name,memory.total --format=csv` or "
            "`kubectl get nodes,pods -A -o json`"
        )
    for document in documents:
        if "kind" not in document:
            for node in nodes_from_document(document, source):
                cluster.add_node(node, source)
    for manifest in manifests([each for each in documents if "kind" in each], source):
        place = manifest.place
        if manifest.kind == "Node":
            cluster.add_kube_node(convert(manifest.body, KubeNode, place), place)
        elif manifest.kind == "Pod":
            cluster.add_running_pod(convert(manifest.body, Pod, place), place)


def _is_recognised(document: object) -> bool:
    return isinstance(document, dict) and ("nodes" in document or "kind" in document)
