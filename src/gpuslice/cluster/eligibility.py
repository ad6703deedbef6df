"""Which nodes a pod may use, whatever room they have: by selectors, taints and kubelet."""

from collections import Counter
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from gpuslice.cluster.kubelets import Kubelet, has_init_share, would_fail
from gpuslice.core.model.cards import Node
from gpuslice.dialects import labels
from gpuslice.dialects.pods import foreign_limits
from gpuslice.kube.objects import KubeNode, Metadata, Pod
from gpuslice.kube.selectors import unselected, untolerated

_MOST_KEPT = 64


class Candidates(NamedTuple):
    names: dict[str, None]  # in the order in which the nodes were first seen
    skipped: Counter[str]  # the other nodes, by a phrase that completes "2 nodes ..."


class _Target(NamedTuple):
    node: KubeNode
    kubelet: Kubelet | None
    has_all_labels: bool

    def why_not(self, pod: Pod) -> str | None:
        name, found = self.node.metadata.name, self.node.metadata.labels
        return (
            unselected(pod, name, found, only=None if self.has_all_labels else labels.is_ours)
            or untolerated(pod, self.node, pinned=bool(pod.spec.node_name))
            or (None if self.kubelet is None else would_fail(self.kubelet, pod))
        )


class Eligibility:
    """Finds the nodes that a pod may use. Pods that choose alike share one answer, kept current."""

    def __init__(self) -> None:
        self._targets: dict[str, _Target] = {}
        self._kept: LRUCache[bytes, tuple[Pod, Candidates]] = LRUCache(_MOST_KEPT)
        self._asked: LRUCache[bytes, bool] = LRUCache(_MOST_KEPT)

    def see_node(self, node: KubeNode, kubelet: Kubelet | None) -> None:
        name = node.metadata.name
        needed = KubeNode(Metadata(name=name, labels=node.metadata.labels), node.spec)
        self._set(name, _Target(needed, kubelet, has_all_labels=True))

    def see_machine(self, node: Node) -> None:
        """Adds a node from outside Kubernetes, with just the labels that its agent would set."""
        metadata = Metadata(name=node.name, labels=labels.node_labels(node.cards))
        self._set(node.name, _Target(KubeNode(metadata), None, has_all_labels=False))

    def forget_node(self, name: str) -> None:
        self._set(name, None)

    def candidates(self, pod: Pod) -> Candidates:
        if pinned := pod.spec.node_name:
            found = Candidates({}, Counter())
            _count(found, pod, pinned, self._targets.get(pinned), 1)
            return found
        if (key := _kind(pod)) not in self._kept:
            found = Candidates({}, Counter())
            for name, target in self._targets.items():
                _count(found, pod, name, target, 1)
            self._kept[key] = pod, found
        return self._kept[key][1]

    def is_usual(self, pod: Pod) -> bool:
        """Whether such a pod was seen before: a look at every node pays only if others follow."""
        key = _kind(pod)
        usual, self._asked[key] = key in self._asked, True
        return usual

    def _set(self, name: str, target: _Target | None) -> None:
        if (before := self._targets.get(name)) == target:
            return
        if target is None:
            del self._targets[name]
        else:
            self._targets[name] = target
        for pod, found in list(self._kept.values()):
            _count(found, pod, name, before, -1)
            _count(found, pod, name, target, 1)


def _count(found: Candidates, pod: Pod, name: str, target: _Target | None, sign: int) -> None:
    if target is None:
        return
    if why := target.why_not(pod):
        found.skipped[why] += sign
        if not found.skipped[why]:
            del found.skipped[why]
    elif sign > 0:
        found.names[name] = None
    else:
        del found.names[name]


def _kind(pod: Pod) -> bytes:
    spec = pod.spec
    chooses = spec.node_selector, spec.affinity.node_affinity.required, spec.tolerations
    return msgspec.json.encode((chooses, sorted(foreign_limits(pod)), has_init_share(pod)))
