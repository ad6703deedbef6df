"""What the webhook does to a new pod: refuse it, or ready it for our scheduler and agent."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuslice.core.errors import InvalidRequest
from gpuslice.core.requests import PodRequest
from gpuslice.dialects import native
from gpuslice.dialects.foreign import foreign_field
from gpuslice.kube.annotations import ASSIGNMENT
from gpuslice.kube.objects import NodeSelector, Pod, Requirement, SelectorTerm

_MIRROR = "kubernetes.io/config.mirror"
_STOCK_SCHEDULER = ("", "default-scheduler")

Patch = list[dict[str, Any]]


@dataclass
class Admission:
    patch: Patch = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def admit(pod: Pod, original: dict[str, Any], scheduler_name: str) -> Admission:
    """`original` is the same pod with all its fields. Raises InvalidRequest."""
    request = native.pod_request(pod)
    admission = Admission()
    if ASSIGNMENT in pod.metadata.annotations:
        admission.patch.append(_remove("metadata", "annotations", ASSIGNMENT))
    # A mirror pod only reports a static pod, which kubelet runs as its file says.
    if not request.requests or _MIRROR in pod.metadata.annotations:
        return admission
    if key := foreign_field(pod):
        raise InvalidRequest(f"{key} asks another system for a GPU too; keep only one request")

    admission.patch += _slots(pod, request)
    admission.warnings += _warnings(pod, request)
    if pod.spec.node_name:
        admission.patch += _pin_by_affinity(pod, original["spec"])
        admission.warnings.append("nodeName became a node affinity, so that the pod can wait")
    if pod.spec.node_name or pod.spec.scheduler_name in _STOCK_SCHEDULER:
        admission.patch.append(_set(scheduler_name, "spec", "schedulerName"))
    elif pod.spec.scheduler_name != scheduler_name:
        admission.warnings.append(
            f"{pod.spec.scheduler_name} does not know which cards have room, so the pod may wait "
            "on its node or never be placed; remove schedulerName to let gpuslice place it"
        )
    return admission


def _slots(pod: Pod, request: PodRequest) -> Patch:
    """kubelet calls the agent only for containers with this limit."""
    asking = {each.container for each in request.requests}
    groups = {"initContainers": pod.spec.init_containers, "containers": pod.spec.containers}
    patch = []
    for group, containers in groups.items():
        for at, container in enumerate(containers):
            if container.name in asking and native.GPU not in container.resources.limits:
                resources = ("spec", group, str(at), "resources")
                requests = {**container.resources.requests, native.GPU: "1"}
                patch.append(_set("1", *resources, "limits", native.GPU))
                patch.append(_set(requests, *resources, "requests"))
    return patch


def _pin_by_affinity(pod: Pod, spec: dict[str, Any]) -> Patch:
    """With nodeName, kubelet fails a pod that the node has no slot or no agent for, and a
    Deployment replaces it without end. Pinned by affinity, it waits in the queue with a reason."""
    this_node = Requirement("metadata.name", "In", [pod.spec.node_name])
    required = pod.spec.affinity.node_affinity.required
    terms = [
        SelectorTerm(term.match_expressions, [*term.match_fields, this_node])
        for term in (required.node_selector_terms if required else [SelectorTerm()])
    ]
    affinity = dict(spec.get("affinity") or {})
    affinity["nodeAffinity"] = {
        **(affinity.get("nodeAffinity") or {}),
        "requiredDuringSchedulingIgnoredDuringExecution": msgspec.to_builtins(NodeSelector(terms)),
    }
    # nodeName ignores NoSchedule taints and cordons, and so must its stand-in.
    tolerations = [*(spec.get("tolerations") or []), {"operator": "Exists", "effect": "NoSchedule"}]
    return [
        _remove("spec", "nodeName"),
        _set(affinity, "spec", "affinity"),
        _set(tolerations, "spec", "tolerations"),
    ]


def _warnings(pod: Pod, request: PodRequest) -> list[str]:
    containers = {container.name: container for container, _ in pod.containers()}
    warnings = []
    for each in request.requests:
        container = containers[each.container]
        found = each.warnings()
        if container.security_context.privileged:
            found.append("it is privileged, so it can see every card of the node, not only its own")
        if any(variable.name == "NVIDIA_VISIBLE_DEVICES" for variable in container.env):
            found.append("it sets NVIDIA_VISIBLE_DEVICES, which overrides its grant; remove that")
        warnings += [f"container {container.name}: {warning}" for warning in found]
    return warnings


def _pointer(keys: tuple[str, ...]) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def _set(value: object, *keys: str) -> dict[str, Any]:
    return {"op": "add", "path": _pointer(keys), "value": value}


def _remove(*keys: str) -> dict[str, Any]:
    return {"op": "remove", "path": _pointer(keys)}
