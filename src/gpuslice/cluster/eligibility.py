"""The nodes that a pod's selectors and tolerations allow, kept up to date for the usual ones."""

from collections.abc import Set

import msgspec

from gpuslice.kube.objects import KubeNode, Metadata, Pod
from gpuslice.kube.selectors import unselected, untolerated

_MOST_KEPT = 32


class Selections:
    def __init__(self) -> None:
        self._nodes: dict[str, KubeNode] = {}
        self._kept: dict[bytes, tuple[Pod, set[str]]] = {}
        self._seen_once: dict[bytes, None] = {}

    def see_node(self, node: KubeNode) -> None:
        name = node.metadata.name
        node = KubeNode(Metadata(name=name, labels=node.metadata.labels), node.spec)
        if node == self._nodes.get(name):
            return
        self._nodes[name] = node
        for pod, names in self._kept.values():
            (names.add if _allows(node, pod) else names.discard)(name)

    def forget_node(self, name: str) -> None:
        self._nodes.pop(name, None)
        for _, names in self._kept.values():
            names.discard(name)

    def nodes_for(self, pod: Pod) -> Set[str] | None:
        """None for the first pod of its kind: a look at every node pays only if others follow."""
        spec = pod.spec
        key = msgspec.json.encode((spec.node_selector, spec.affinity, spec.tolerations))
        kept = self._kept.pop(key, None)
        if kept is None and key not in self._seen_once:
            self._seen_once[key] = None
            if len(self._seen_once) > _MOST_KEPT:
                del self._seen_once[next(iter(self._seen_once))]
            return None
        if kept is None:
            del self._seen_once[key]
            kept = pod, {name for name, node in self._nodes.items() if _allows(node, pod)}
        self._kept[key] = kept
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return kept[1]


def _allows(node: KubeNode, pod: Pod) -> bool:
    name, labels = node.metadata.name, node.metadata.labels
    return not (unselected(pod, name, labels) or untolerated(pod, node, pinned=False))
