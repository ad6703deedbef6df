"""Whether a pod's selectors and tolerations let it onto a node of a cluster dump."""

import re
from collections.abc import Mapping

from gpuslice.kube.objects import KubeNode, Pod, Requirement, SelectorTerm, Taint, Toleration

_CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


def ruled_out(pod: Pod, node: KubeNode, pinned: bool) -> str | None:
    """A phrase that completes "2 nodes ...". A pod `pinned` by nodeName ignores NoSchedule."""
    labels = node.metadata.labels
    if any(labels.get(key) != value for key, value in pod.spec.node_selector.items()):
        return "not matching its nodeSelector"
    required = pod.spec.affinity.node_affinity.required
    if required and not any(_matches(term, node) for term in required.node_selector_terms):
        return "not matching its node affinity"
    effects = ("NoExecute",) if pinned else ("NoExecute", "NoSchedule")
    for taint in [*([_CORDON] if node.spec.unschedulable else []), *node.spec.taints]:
        if taint.effect in effects and not any(_tolerates(t, taint) for t in pod.spec.tolerations):
            return "cordoned" if taint is _CORDON else f"with the taint {taint.key}"
    return None


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )


def _matches(term: SelectorTerm, node: KubeNode) -> bool:
    fields = {"metadata.name": node.metadata.name}
    results = [_holds(each, node.metadata.labels) for each in term.match_expressions]
    results += [_holds(each, fields) for each in term.match_fields]
    return bool(results) and all(results)


def _holds(requirement: Requirement, labels: Mapping[str, str]) -> bool:
    value, operator = labels.get(requirement.key), requirement.operator
    if operator in ("In", "NotIn"):
        return (value in requirement.values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    numbers = [int(n) for n in (value or "", *requirement.values) if re.fullmatch(r"-?\d{1,18}", n)]
    if len(numbers) != 2:
        return False
    return numbers[0] > numbers[1] if operator == "Gt" else numbers[0] < numbers[1]
