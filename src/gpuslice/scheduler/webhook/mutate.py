"""What the webhook does to a new pod: refuse it, or ready it for our scheduler and agent."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuslice.cluster.foreign.hami import ALLOCATED
from gpuslice.cluster.holdings import MIRROR
from gpuslice.cluster.ordinary import direct_name, unusual_field
from gpuslice.cluster.quotas import Quotas
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.requests import PodRequest
from gpuslice.dialects import kai, native
from gpuslice.dialects.pods import FOREIGN, pod_request
from gpuslice.dialects.switches import Switches
from gpuslice.kube.annotations import ASSIGNMENT, EVICT, KEPT_ROOM
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.webhook.patches import (
    Admission,
    Patch,
    hide_cards,
    pinned_affinity,
    put,
    remove,
)

REPLACED_SCHEDULERS = ("", "default-scheduler", *(dialect.scheduler for dialect in FOREIGN))


@dataclass(frozen=True)
class Rules:
    scheduler_name: str
    switches: Switches = field(default_factory=Switches)
    quotas: Quotas = field(default_factory=Quotas)
    quotas_are_known: Callable[[], bool] = lambda: True
    runtime_class: str | None = None  # for GPU pods that name none

    @property
    def our_names(self) -> tuple[str, str]:
        return self.scheduler_name, direct_name(self.scheduler_name)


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
        hide_cards(admission, group, original["spec"], granted)
    if pod.spec.node_name:
        admission.patch += _pin_by_affinity(pod, original["spec"])
        admission.warnings.append("nodeName became a node affinity, so that the pod can wait")
    elif added := rules.switches.tolerations_for(pod):
        tolerations = [*(original["spec"].get("tolerations") or []), *msgspec.to_builtins(added)]
        admission.patch.append(put(tolerations, "spec", "tolerations"))
    if rules.runtime_class and not original["spec"].get("runtimeClassName"):
        admission.patch.append(put(rules.runtime_class, "spec", "runtimeClassName"))
    named = pod.spec.scheduler_name
    ours = rules.our_names
    if pod.spec.node_name or named in (*REPLACED_SCHEDULERS, *ours):
        wanted = ours[0] if unusual_field(original["spec"]) else ours[1]
        admission.patch += [put(wanted, "spec", "schedulerName")] if wanted != named else []
    else:
        if not rules.quotas_are_known():
            raise InvalidRequest(
                f"schedulerName is {named}, and gpuslice has not read the GPU quotas yet; try again"
            )
        if rules.quotas.need_our_scheduler(pod.namespace):
            raise InvalidRequest(
                f"schedulerName is {named}, which would not keep to the GPU quota of namespace "
                f"{pod.namespace}; remove schedulerName to let gpuslice place it"
            )
        admission.warnings.append(
            f"{named} does not know which cards have room, so the pod may wait on its node or "
            "never be placed; remove schedulerName to let gpuslice place it"
        )
    return admission


def _removals(pod: Pod, key: str) -> Patch:
    return [remove("metadata", "annotations", key)] if key in pod.metadata.annotations else []


def _stamps(stamped: Pod, metadata: dict[str, Any]) -> Patch:
    before = metadata.get("annotations") or {}
    added = {key: text for key, text in stamped.metadata.annotations.items() if key not in before}
    if not before:
        return [put(added, "metadata", "annotations")]
    return [put(text, "metadata", "annotations", key) for key, text in added.items()]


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
                patch.append(put(resources, "spec", group, str(at), "resources"))
    return patch


def _pin_by_affinity(pod: Pod, spec: dict[str, Any]) -> Patch:
    """Replaces nodeName with a node affinity, so that the pod can wait in the queue.

    With nodeName, kubelet fails a pod that it has no slot for, and a Deployment remakes it forever.
    """
    # nodeName ignores NoSchedule taints and cordons, and so must its stand-in.
    tolerations = [*(spec.get("tolerations") or []), {"operator": "Exists", "effect": "NoSchedule"}]
    return [
        remove("spec", "nodeName"),
        put(pinned_affinity(pod, spec), "spec", "affinity"),
        put(tolerations, "spec", "tolerations"),
    ]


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
