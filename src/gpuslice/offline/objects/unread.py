"""Words for a request that reached no pod, and the kinds that only talk about accelerators."""

import difflib
import re
from typing import Any

from msgspec import Struct

from gpuslice.dialects.pods import FOREIGN
from gpuslice.dialects.stray import nearest
from gpuslice.kube.objects import Pod
from gpuslice.offline.objects.requests import Found, Sign
from gpuslice.offline.workloads.kinds import WORKLOADS
from gpuslice.offline.workloads.templates import Workload

# They limit, describe, offer or check accelerators, and make no pod that holds one.
_ONLY_MENTIONS = re.compile(
    r"(Node|Event|Secret|LimitRange|ControllerRevision|kubeflow\.org/Profile)$|"
    r"[^/]*\b(apiextensions\.k8s\.io|admissionregistration\.k8s\.io|authorization\.k8s\.io|"
    r"events\.k8s\.io|metrics\.k8s\.io|kueue\.x-k8s\.io|nfd\.k8s-sigs\.io|cluster\.x-k8s\.io|"
    r"gatekeeper\.sh|kyverno\.io|kubewarden\.io|karpenter\.[a-z0-9.]+|monitoring\.coreos\.com|"
    r"scheduling\.(volcano\.sh|run\.ai)|machine\.openshift\.io)/|keda\.sh/ScaledObject$"
)
# Anyone may name a kind so, and then it is only a mention if it has no containers.
_MENTION_ENDINGS = (
    *("Quota", "QuotaTree", "Queue", "Policy", "PolicyReport", "Class", "Flavor", "NodePool"),
    *("NodeGroup", "Autoscaler"),
)
_USED_BY = {
    "ServingRuntime": "InferenceService",
    "TrainingRuntime": "TrainJob",
    "LLMInferenceServiceConfig": "LLMInferenceService",
}
_FIELDS = {
    each.lower(): each
    for each in (
        *("limits", "requests", "resources", "containers", "container", "initContainers"),
        *("annotations", "metadata", "resourceClaims"),
    )
}
_ANNOTATIONS = {key for dialect in FOREIGN for key in dialect.asking_annotations}


class Unread(Struct):
    """An object that asks for an accelerator and was not planned. The field names are public."""

    kind: str
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name or 'with no name'} is not planned: {self.reason}"


class MiswrittenPod(Pod):
    """Its manifest has a request that would never reach it."""

    flaw: str = ""


def only_mentions(kind: str, body: dict[str, Any]) -> bool:
    if _ONLY_MENTIONS.match(kind):
        return True
    return kind.endswith(_MENTION_ENDINGS) and not has_containers(body)


def lost_requests(workload: Workload) -> list[Found]:
    read = workload.files.read_marks
    lost = [each for each in workload.requests if id(each.mark) not in read]
    if not lost:
        return lost
    arrived = {each.key for each in workload.requests if id(each.mark) in read}
    return [
        each
        for each in lost
        if not (each.sign is Sign.HINT and arrived)
        and not (each.sign is Sign.COPY and each.key in arrived)
    ]


def about_misplaced(found: Found) -> str:
    fact = f"{found.key} is in {found.where}, where nothing reads it"
    for step in map(str, found.path):
        close = difflib.get_close_matches(step.lower(), _FIELDS, n=1, cutoff=0.8)
        if close and step != _FIELDS[close[0]]:
            return f"{fact}; did you mean {_FIELDS[close[0]]} for {step}?"
    if found.sign is Sign.UNKEYED:
        return f"{fact}; write resources.limits as a map, with `{found.key}: AMOUNT`"
    if found.sign is Sign.CLAIM:
        place = "the pod's spec.resourceClaims"
    elif nearest(found.key) in _ANNOTATIONS:
        place = "the pod's metadata.annotations"
    else:
        place = "a container's resources.limits"
    return f"{fact}; move it to {place}"


def unread(workload: Workload, found: Found) -> Unread:
    kind, asks = workload.short_kind, f"it asks for {found.key} in {found.where}"
    user = _USED_BY.get(kind.removeprefix("Cluster"))
    if found.sign is Sign.TEXT:
        reason = f"{asks}, which is text; plan the manifest in it as a file of its own"
    elif workload.kind in WORKLOADS or workload.kind == "Pod" or workload.is_used:
        reason = about_misplaced(found)
    elif user:
        reason = f"{asks}, and no {user} in the files uses it"
    elif any(str(step).startswith(("values", "helm")) for step in found.path):
        reason = f"{asks}, a value for a chart; plan the output of `helm template` instead"
    else:
        reason = f"{asks}, and the kind {workload.kind} is not read{_hint(workload)}"
    return Unread(kind, workload.name, reason)


def _hint(workload: Workload) -> str:
    known = {kind.rpartition("/")[2]: kind for kind in (*reversed(WORKLOADS), "Pod")}
    if not (close := difflib.get_close_matches(workload.short_kind, known, n=1, cutoff=0.9)):
        return ""
    group, _, kind = known[close[0]].rpartition("/")
    return f"; did you mean the {kind} of {group or 'Kubernetes itself'}?"


def has_containers(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("containers"), list) or has_containers(list(value.values()))
    return isinstance(value, list) and any(map(has_containers, value))
