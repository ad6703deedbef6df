"""The places that other pods' required anti-affinity keeps a pod out of."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from gpuslice.kube.objects import Namespace, Pod, PodAffinityTerm
from gpuslice.kube.selectors import selects

REPELLED = "where another pod's anti-affinity keeps it out"


@dataclass(slots=True)
class _Term:
    term: PodAffinityTerm
    namespace: str  # of the pods that have it
    nodes: Counter[str] = field(default_factory=Counter)  # where those are


class AntiAffinity:
    def __init__(self) -> None:
        self.label_keys: set[str] = set()  # all that a term has asked about
        self.has_eased = False  # some pod may be let in, since this was last cleared
        self._namespaces: dict[str, Mapping[str, str]] = {}  # with their labels
        self._terms: dict[tuple[str, bytes], _Term] = {}
        self._of_pod: dict[str, tuple[str, list[tuple[str, bytes]]]] = {}

    def list_namespaces(self, namespaces: Iterable[Namespace]) -> None:
        self._namespaces.clear()
        for namespace in namespaces:
            self.see_namespace(namespace)

    def see_namespace(self, namespace: Namespace) -> None:
        self._namespaces[namespace.metadata.name] = namespace.metadata.labels
        self.has_eased |= bool(self._terms)

    def forget_namespace(self, namespace: Namespace) -> None:
        self._namespaces.pop(namespace.metadata.name, None)

    def see_pod(self, key: str, pod: Pod, node: str) -> None:
        """Notes the terms of a pod that is on `node`, or on its way there."""
        terms = pod.spec.affinity.pod_anti_affinity.required
        if not terms or (key in self._of_pod and self._of_pod[key][0] == node):
            return
        self.forget_pod(key)
        self._of_pod[key] = node, [(pod.namespace, msgspec.json.encode(each)) for each in terms]
        for name, term in zip(self._of_pod[key][1], terms, strict=True):
            self._terms.setdefault(name, _Term(term, pod.namespace)).nodes[node] += 1
            if selector := term.label_selector:
                self.label_keys.update(selector.match_labels)
                self.label_keys.update(each.key for each in selector.match_expressions)

    def forget_pod(self, key: str) -> None:
        node, names = self._of_pod.pop(key, ("", []))
        for name in names:
            nodes = self._terms[name].nodes
            nodes[node] -= 1
            if not nodes[node]:
                del nodes[node]
                self.has_eased = True
            if not nodes:
                del self._terms[name]

    def repels(
        self, pod: Pod, labels_of: Callable[[str], Mapping[str, str]]
    ) -> Callable[[str], bool] | None:
        """A test for the nodes that the pod must keep off, unless no term picks it out."""
        taken = {
            (key, labels_of(node)[key])
            for each in self._terms.values()
            if self.picks(each.term, each.namespace, pod.namespace, pod.metadata.labels)
            for key in [each.term.topology_key]
            for node in each.nodes
            if key in labels_of(node)
        }
        return (lambda name: not taken.isdisjoint(labels_of(name).items())) if taken else None

    def picks(
        self, term: PodAffinityTerm, home: str, namespace: str, labels: Mapping[str, str]
    ) -> bool:
        """Whether a term of a pod in `home` is about a pod with this namespace and these labels."""
        if not selects(term.label_selector, labels):
            return False
        if term.namespace_selector is None:
            return namespace in (term.namespaces or [home])
        known = self._namespaces.get(namespace)  # one that is not known may be meant
        return (
            namespace in term.namespaces or known is None or selects(term.namespace_selector, known)
        )
