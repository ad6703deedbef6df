"""Kubernetes' selectors and tolerations, and whether a pod's let it onto a node."""

import re
from collections.abc import Callable, Mapping

from gpuslice.kube.objects import (
    KubeNode,
    LabelSelector,
    NodeSelector,
    Pod,
    Requirement,
    SelectorTerm,
    Taint,
    Toleration,
)

Known = Callable[[str], bool]

SOFT = "PreferNoSchedule"
CORDON = Taint(key="node.kubernetes.io/unschedulable", effect="NoSchedule")


def unselected(
    pod: Pod, name: str, labels: Mapping[str, str], only: Known | None = None
) -> str | None:
    """A phrase that completes "2 nodes ...". `only` tells the labels that are known, if not all."""
    for key, value in pod.spec.node_selector.items():
        if (only is None or only(key)) and labels.get(key) != value:
            return "not matching its nodeSelector"
    required = pod.spec.affinity.node_affinity.required
    if required and not selects_node(required, name, labels, only):
        return "not matching its node affinity"
    return None


def selects_node(
    selector: NodeSelector, name: str, labels: Mapping[str, str], only: Known | None = None
) -> bool:
    return any(_matches(term, name, labels, only) for term in selector.node_selector_terms)


def untolerated(pod: Pod, node: KubeNode, pinned: bool) -> str | None:
    """Such a phrase too. A pod `pinned` by nodeName ignores NoSchedule."""
    effects = ("NoExecute",) if pinned else ("NoExecute", "NoSchedule")
    for taint in [*([CORDON] if node.spec.unschedulable else []), *node.spec.taints]:
        if taint.effect in effects and not any(_tolerates(t, taint) for t in pod.spec.tolerations):
            return "cordoned" if taint is CORDON else f"with the taint {taint.key}"
    return None


def is_discouraged(pod: Pod, node: KubeNode) -> bool:
    return any(
        taint.effect == SOFT and not any(_tolerates(each, taint) for each in pod.spec.tolerations)
        for taint in node.spec.taints
    )


def selects(selector: LabelSelector | None, labels: Mapping[str, str]) -> bool:
    """An absent selector selects nothing, and an empty one everything."""
    return (
        selector is not None
        and selector.match_labels.items() <= labels.items()
        and all(_holds(each, labels) for each in selector.match_expressions)
    )


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and _tolerates_value(toleration, taint.value)
    )


def _tolerates_value(toleration: Toleration, value: str) -> bool:
    if toleration.operator in ("Gt", "Lt"):
        return _holds(Requirement("", toleration.operator, [toleration.value]), {"": value})
    return toleration.operator == "Exists" or toleration.value == value


def _matches(term: SelectorTerm, name: str, labels: Mapping[str, str], only: Known | None) -> bool:
    if only is not None:
        return all(_holds(each, labels) for each in term.match_expressions if only(each.key))
    results = [_holds(each, labels) for each in term.match_expressions]
    results += [_holds(each, {"metadata.name": name}) for each in term.match_fields]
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
