"""How a pod says which gang it is in, in our annotations or in five other systems' ways."""

import re
from collections.abc import Iterator

from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.dialects.native import GANG, GANG_SIZE, GANG_TIMEOUT
from gpuslice.kube.objects import Pod
from gpuslice.kube.pod_groups import (
    CoschedulingGroup,
    KaiGroup,
    KubernetesGroup,
    PodGroup,
    VolcanoGroup,
)

COSCHEDULING_GROUP = "scheduling.x-k8s.io/pod-group"
VOLCANO_GROUP = "scheduling.k8s.io/group-name"
KAI_GROUP = "pod-group-name"
KAI_JOB_SIZE = "kai.scheduler/batch-min-member"
KUEUE_GROUP = "kueue.x-k8s.io/pod-group-name"
KUEUE_SIZE = "kueue.x-k8s.io/pod-group-total-count"
KUEUE_FAST = "kueue.x-k8s.io/pod-group-fast-admission"
LWS_NAME = "leaderworkerset.sigs.k8s.io/name"
LWS_GROUP = "leaderworkerset.sigs.k8s.io/group-index"
LWS_WORKER = "leaderworkerset.sigs.k8s.io/worker-index"
LWS_REVISION = "leaderworkerset.sigs.k8s.io/template-revision-hash"
RAY_CLUSTER = "ray.io/cluster"

LINKING_ANNOTATIONS = frozenset({GANG, GANG_SIZE, KUEUE_GROUP, VOLCANO_GROUP, KAI_GROUP})
LINKING_LABELS = frozenset({KUEUE_GROUP, COSCHEDULING_GROUP})
MOST_MEMBERS = 150_000  # Kubernetes' own limit on the pods of a cluster
MOST_TIMEOUT_SECONDS = 86_400

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
_DURATION = re.compile(r"([0-9]{1,9})([smh]?)")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


class UnreadableGang(InputError):
    """Its text says why the pod waits."""


class Link(Struct, frozen=True):
    name: str  # unique in the cluster
    # The size is in a PodGroup of this kind, or else in this annotation of the pod.
    kind: type[PodGroup] | None = None
    size_key: str = ""

    @property
    def is_ours(self) -> bool:
        return self.size_key == GANG_SIZE


def link_of(pod: Pod) -> Link | None:
    """The link that decides which gang the pod is in."""
    metadata = pod.metadata
    if (
        pod.spec.scheduling_group is None
        and metadata.annotations.keys().isdisjoint(LINKING_ANNOTATIONS)
        and metadata.labels.keys().isdisjoint(LINKING_LABELS)
    ):
        return None
    return next(links_of(pod), None)


def links_of(pod: Pod) -> Iterator[Link]:
    """Those with a size of their own come first, since Volcano and KAI give every pod a group."""
    annotations, labels, namespace = pod.metadata.annotations, pod.metadata.labels, pod.namespace
    if GANG in annotations or GANG_SIZE in annotations:
        name = (annotations.get(GANG) or pod.name)[:253]
        yield Link(f"{namespace}/{name}{_copy(pod)}", size_key=GANG_SIZE)
    queued = labels.get(KUEUE_GROUP) or annotations.get(KUEUE_GROUP)
    # With fast admission, the next pod may be created only once this one runs.
    if queued and annotations.get(KUEUE_FAST) != "true":
        yield Link(f"{namespace}/{queued[:253]} (Kueue)", size_key=KUEUE_SIZE)
    for kind, group in (
        (KubernetesGroup, pod.spec.scheduling_group and pod.spec.scheduling_group.pod_group_name),
        (CoschedulingGroup, labels.get(COSCHEDULING_GROUP)),
        (VolcanoGroup, annotations.get(VOLCANO_GROUP)),
        (KaiGroup, annotations.get(KAI_GROUP)),
    ):
        if isinstance(group, str) and group:
            yield Link(group_name(kind, namespace, group), kind)


def group_name(kind: type[PodGroup], namespace: str, name: str) -> str:
    return f"{namespace or 'default'}/{name[:253]} ({kind.SYSTEM})"


def _copy(pod: Pod) -> str:
    """Tells apart the gangs that a controller makes from one template.

    A Job's or a Deployment's pods get nothing here: a gang may span Jobs, and a rolling update
    would never make a whole gang of the new revision.
    """
    labels = pod.metadata.labels
    if LWS_NAME in labels:
        revision = f", revision {labels[LWS_REVISION]}" if LWS_REVISION in labels else ""
        return f" (group {labels[LWS_NAME]}-{labels.get(LWS_GROUP, '')}{revision})"
    # A RayService runs two clusters while it upgrades.
    return f" (Ray cluster {labels[RAY_CLUSTER]})" if RAY_CLUSTER in labels else ""


def is_leader(pod: Pod) -> bool:
    return pod.metadata.labels.get(LWS_WORKER) == "0"


def stated_size(pod: Pod, link: Link) -> int:
    """For a link that has no PodGroup."""
    annotations = pod.metadata.annotations
    if link.is_ours and GANG not in annotations:
        raise UnreadableGang(f"{GANG_SIZE} needs {GANG} beside it, with the gang's name")
    if link.is_ours and not _NAME.fullmatch(annotations[GANG]):
        raise UnreadableGang(
            f"{GANG} is {annotations[GANG][:40]!r}; it must be a name of up to 253 letters, "
            "digits, dots, dashes and underscores, like train-1"
        )
    if link.size_key not in annotations:
        raise UnreadableGang(f"gang {link.name} has no size; add the annotation {link.size_key}")
    return size_in(annotations[link.size_key], link.size_key)


def size_in(text: str, key: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text.strip()) and 0 < int(text) <= MOST_MEMBERS):
        raise UnreadableGang(
            f"{key} is {text[:40]!r}; it must be a number of pods from 1 to {MOST_MEMBERS}"
        )
    return int(text)


def job_annotations(job: str, size: str) -> dict[str, str]:
    """What stands on a pod for KAI's size on its Job."""
    return {GANG: job, GANG_SIZE: str(size_in(size, f"{KAI_JOB_SIZE} on the Job {job}"))}


def stated_timeout(pod: Pod) -> float | None:
    if (text := pod.metadata.annotations.get(GANG_TIMEOUT)) is None:
        return None
    found = _DURATION.fullmatch(text.strip())
    seconds = int(found[1]) * _UNIT_SECONDS[found[2]] if found else 0
    if not 0 < seconds <= MOST_TIMEOUT_SECONDS:
        raise UnreadableGang(
            f"{GANG_TIMEOUT} is {text[:40]!r}; it must be from 1s to 24h, like 90s or 5m"
        )
    return float(seconds)


def check(pod: Pod) -> None:
    """Raises UnreadableGang for a mistake in our own annotations."""
    if (link := link_of(pod)) and link.is_ours:
        stated_size(pod, link)
    stated_timeout(pod)
