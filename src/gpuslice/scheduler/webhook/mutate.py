"""What the webhook does to a new pod: refuse it, or ready it for our scheduler and agent."""

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuslice.cluster.foreign.hami import ALLOCATED
from gpuslice.cluster.holdings import MIRROR, takes_slots
from gpuslice.cluster.ordinary import direct_name, unusual_field
from gpuslice.cluster.quotas import Quotas
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.requests import PodRequest
from gpuslice.dialects import kai, native
from gpuslice.dialects.pods import FOREIGN, pod_request
from gpuslice.dialects.switches import Switches
from gpuslice.kube.annotations import ASSIGNMENT, EVICT, KEPT_ROOM
from gpuslice.kube.objects import Affinity, NodeSelector, Pod, Requirement, SelectorTerm

_REPLACED_SCHEDULERS = ("", "default-scheduler", *(dialect.scheduler for dialect in FOREIGN))
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_NONE_VISIBLE = {"name": _VISIBLE, "value": "void"}

Patch = list[dict[str, Any]]


class _Container(msgspec.Struct):
    name: str
    env: list[dict[str, Any]] | None = None


@dataclass
class Admission:
    patch: Patch = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    scheduler_name: str
    switches: Switches = field(default_factory=Switches)
    quotas: Quotas = field(default_factory=Quotas)
    quotas_are_known: Callable[[], bool] = lambda: True
    runtime_class: str | None = None  # for GPU pods that name none


def admit(pod: Pod, original: dict[str, Any], rules: Rules) -> Admission:
    """The patch and warnings for a new pod, whose JSON is `original`. Raises InvalidRequest."""
    annotations = pod.metadata.annotations
    # Either would count as the record of a pod that has been placed.
    admission = Admission(_removals(pod, ASSIGNMENT) + _removals(pod, ALLOCATED))
    admission.patch += _removals(pod, EVICT) + _removals(pod, KEPT_ROOM)
    # A mirror pod only reports a static pod, which kubelet runs as its file says.
    if MIRROR in annotations or rules.switches.left_to(pod):
        return admission
    stamped = rules.switches.stamped(pod)
    request = pod_request(stamped)
    if not request.requests:
        return admission

    admission.patch += _stamps(stamped, original.get("metadata", {})) if stamped != pod else []
    admission.patch += _slots(pod, request, original["spec"])
    admission.warnings += _warnings(pod, request)
    granted = {each.container for each in request.requests}
    for group in ("initContainers", "containers"):
        _hide_cards(admission, group, original["spec"], granted)
    if pod.spec.node_name:
        admission.patch += _pin_by_affinity(pod, original["spec"])
        admission.warnings.append("nodeName became a node affinity, so that the pod can wait")
    elif added := rules.switches.tolerations_for(pod):
        tolerations = [*(original["spec"].get("tolerations") or []), *msgspec.to_builtins(added)]
        admission.patch.append(_set(tolerations, "spec", "tolerations"))
    if rules.runtime_class and not original["spec"].get("runtimeClassName"):
        admission.patch.append(_set(rules.runtime_class, "spec", "runtimeClassName"))
    named = pod.spec.scheduler_name
    ours = _our_names(rules)
    if pod.spec.node_name or named in (*_REPLACED_SCHEDULERS, *ours):
        wanted = ours[0] if unusual_field(original["spec"]) else ours[1]
        admission.patch += [_set(wanted, "spec", "schedulerName")] if wanted != named else []
    else:
        if not rules.quotas_are_known():
            raise InvalidRequest(
                f"schedulerName is {named}, and gpuslice has not read the GPU quotas yet; try again"
            )
        if rules.quotas.limits(pod.namespace):
            raise InvalidRequest(
                f"schedulerName is {named}, which would not keep to the GPU quota of namespace "
                f"{pod.namespace}; remove schedulerName to let gpuslice place it"
            )
        admission.warnings.append(
            f"{named} does not know which cards have room, so the pod may wait on its node or "
            "never be placed; remove schedulerName to let gpuslice place it"
        )
    return admission


def admit_ephemeral(pod: Pod, spec: dict[str, Any], before: dict[str, Any]) -> Admission:
    """Hides the cards from containers that `kubectl debug` adds, which `before` does not have."""
    admission = Admission()
    if takes_slots(pod):
        fixed = {each.name for each in _containers(before, "ephemeralContainers")}
        _hide_cards(admission, "ephemeralContainers", spec, set(), fixed)
    return admission


def admit_update(pod: Pod, spec: dict[str, Any], before: dict[str, Any], rules: Rules) -> Admission:
    """Redoes what `admit` did to the spec `before`, where an update would undo it.

    `kubectl apply` sends the manifest's own values again, and Kubernetes lets none of them change.
    """
    redone = Admission()
    if not takes_slots(pod):
        return redone
    ours = _our_names(rules)
    named, had_name = pod.spec.scheduler_name, before.get("schedulerName")
    is_replaced = pod.spec.node_name or named in (*_REPLACED_SCHEDULERS, *ours)
    if had_name in ours and named != had_name and is_replaced:
        redone.patch.append(_set(had_name, "spec", "schedulerName"))
    if pod.spec.node_name and had_name in ours:
        pinned = _pinned_affinity(pod, spec)
        if before.get("affinity") == pinned:
            redone.patch.append(_set(pinned, "spec", "affinity"))
        if not before.get("nodeName") and _is_pinned(before, pod.spec.node_name):
            redone.patch.append(_remove("spec", "nodeName"))
    kept = spec.get("tolerations") or []
    if dropped := [
        each
        for each in before.get("tolerations") or []
        if each not in kept
        and (each.get("operator"), each.get("effect")) == ("Exists", "NoSchedule")
    ]:
        redone.patch.append(_set(kept + dropped, "spec", "tolerations"))
    for group in ("initContainers", "containers"):
        had = {each.name: each.env or [] for each in _containers(before, group)}
        for at, each in enumerate(_containers(spec, group)):
            was, now = had.get(each.name, []), each.env or []
            if was != now and _without_visible(was) == _without_visible(now):
                redone.patch.append(_set(was, "spec", group, str(at), "env"))
    return redone


def _is_pinned(spec: dict[str, Any], node: str) -> bool:
    required = msgspec.convert(spec.get("affinity") or {}, Affinity).node_affinity.required
    this_node = Requirement("metadata.name", "In", [node])
    return required is not None and all(
        this_node in term.match_fields for term in required.node_selector_terms
    )


def _our_names(rules: Rules) -> tuple[str, str]:
    return rules.scheduler_name, direct_name(rules.scheduler_name)


def _without_visible(env: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each for each in env if each.get("name") != _VISIBLE]


def _hide_cards(
    admission: Admission,
    group: str,
    spec: dict[str, Any],
    granted: Set[str],
    fixed: Set[str] = frozenset(),
) -> None:
    """Voids NVIDIA_VISIBLE_DEVICES in containers with no grant, and drops it from the others.

    NVIDIA's runtime gives a container the cards that it names, and CUDA's images set it to `all`.
    `env` outranks the image, `envFrom` and the agent's answer.
    """
    for at, container in enumerate(_containers(spec, group)):
        name, given = container.name, container.env or []
        own = [each for each in given if each.get("name") == _VISIBLE]
        wanted = [] if name in granted else [_NONE_VISIBLE]
        if own == wanted or name in fixed:
            continue
        admission.patch.append(
            _set(_without_visible(given) + wanted, "spec", group, str(at), "env")
        )
        if own:
            admission.warnings.append(
                f"container {name}: {_VISIBLE} is dropped; it gets only the cards that it asks for"
            )


def _containers(spec: dict[str, Any], group: str) -> list[_Container]:
    try:
        return msgspec.convert(spec.get(group) or [], list[_Container])
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"its {group} are malformed: {error}") from error


def _removals(pod: Pod, key: str) -> Patch:
    return [_remove("metadata", "annotations", key)] if key in pod.metadata.annotations else []


def _stamps(stamped: Pod, metadata: dict[str, Any]) -> Patch:
    before = metadata.get("annotations") or {}
    added = {key: text for key, text in stamped.metadata.annotations.items() if key not in before}
    if not before:
        return [_set(added, "metadata", "annotations")]
    return [_set(text, "metadata", "annotations", key) for key, text in added.items()]


def _slots(pod: Pod, request: PodRequest, spec: dict[str, Any]) -> Patch:
    """Adds our slot limit to each GPU container, since kubelet calls the agent only for those."""
    cards = {each.container: str(each.cards) for each in request.requests}
    groups = {"initContainers": pod.spec.init_containers, "containers": pod.spec.containers}
    patch = []
    for group, containers in groups.items():
        for at, container in enumerate(containers):
            if container.name in cards and native.GPU not in container.resources.limits:
                slots = {native.GPU: cards[container.name]}
                resources = {
                    **(spec[group][at].get("resources") or {}),
                    "limits": container.resources.limits | slots,
                    "requests": container.resources.requests | slots,
                }
                patch.append(_set(resources, "spec", group, str(at), "resources"))
    return patch


def _pin_by_affinity(pod: Pod, spec: dict[str, Any]) -> Patch:
    """Replaces nodeName with a node affinity, so that the pod can wait in the queue.

    With nodeName, kubelet fails a pod that it has no slot for, and a Deployment remakes it forever.
    """
    # nodeName ignores NoSchedule taints and cordons, and so must its stand-in.
    tolerations = [*(spec.get("tolerations") or []), {"operator": "Exists", "effect": "NoSchedule"}]
    return [
        _remove("spec", "nodeName"),
        _set(_pinned_affinity(pod, spec), "spec", "affinity"),
        _set(tolerations, "spec", "tolerations"),
    ]


def _pinned_affinity(pod: Pod, spec: dict[str, Any]) -> dict[str, Any]:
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
    return affinity


def _warnings(pod: Pod, request: PodRequest) -> list[str]:
    containers = {container.name: container for container, _ in pod.containers()}
    warnings = []
    if pod.spec.scheduler_name == kai.DIALECT.scheduler:
        warnings.append("gpuslice places this pod, so KAI's queues and pod groups do not apply")
    for each in request.requests:
        container = containers[each.container]
        found = each.warnings()
        if container.security_context.privileged:
            found.append("it is privileged, so it can see every card of the node, not only its own")
        warnings += [f"container {container.name}: {warning}" for warning in found]
    return warnings


def _pointer(keys: tuple[str, ...]) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def _set(value: object, *keys: str) -> dict[str, Any]:
    return {"op": "add", "path": _pointer(keys), "value": value}


def _remove(*keys: str) -> dict[str, Any]:
    return {"op": "remove", "path": _pointer(keys)}
