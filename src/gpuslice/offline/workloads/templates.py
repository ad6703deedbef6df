"""What all workloads have in common: a template becomes a pod, perhaps in a group."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.dialects import gangs
from gpuslice.kube.objects import Metadata, Owner, Pod
from gpuslice.kube.pod_groups import CoschedulingGroup, PodGroup, PodGroupSpec, VolcanoGroup

# An operator's own flags decide whether it makes PodGroups, so a manifest only hints at that.
_GROUPS_OF = {"volcano": VolcanoGroup, "scheduler-plugins-scheduler": CoschedulingGroup}
SCHEDULER_OF = {kind: name for name, kind in _GROUPS_OF.items()}


class Made(NamedTuple):
    """It is iterated only once its size has been found to be within the limits."""

    size: int
    pods: Iterable[Pod]
    groups: Iterable[PodGroup] = ()


class Shape(Struct, rename="camel", kw_only=True):
    pass


class Workload(Shape, kw_only=True):
    metadata: Metadata = field(default_factory=Metadata)

    @property
    def name(self) -> str:
        return (self.metadata.name or self.metadata.generate_name).rstrip("-")

    def template(self, pod: Pod, kind: str, name: str = "") -> Pod:
        """The pod in this workload's namespace, owned by the object of that kind and name."""
        if not self.name:
            raise InputError("metadata.name is missing")
        if not pod.spec.containers:
            raise InputError(f"{self.name} has no spec.containers")
        owners = [Owner(kind, name or self.name, controller=True)]
        metadata = replace(pod.metadata, namespace=self.metadata.namespace, owner_references=owners)
        return Pod(metadata, pod.spec)

    def group(self, kind: type[PodGroup], name: str, size: int, timeout: Any = None) -> PodGroup:
        spec = PodGroupSpec(min_member=size, schedule_timeout_seconds=timeout)
        return kind(Metadata(name=name, namespace=self.metadata.namespace), spec)


def named(
    pod: Pod, name: str, labels: Mapping[str, str] = {}, annotations: Mapping[str, str] = {}
) -> Pod:
    old = pod.metadata
    labels = {**old.labels, **labels} if labels else old.labels
    annotations = {**old.annotations, **annotations} if annotations else old.annotations
    return Pod(replace(old, name=name, labels=labels, annotations=annotations), pod.spec)


def in_group(pod: Pod, group: PodGroup | None) -> Pod:
    if group is None:
        return pod
    if isinstance(group, VolcanoGroup):
        return named(pod, pod.name, annotations={gangs.VOLCANO_GROUP: group.metadata.name})
    return named(pod, pod.name, {gangs.COSCHEDULING_GROUP: group.metadata.name})


def is_grouped(templates: Iterable[Pod]) -> bool:
    """Whether the author has named a PodGroup, and so expects none from the operator."""
    return any(link.kind for each in templates for link in gangs.links_of(each))


def hinted_kind(templates: Iterable[Pod]) -> type[PodGroup] | None:
    """The kind of PodGroup that goes with the scheduler that the templates name."""
    kinds = (_GROUPS_OF.get(each.spec.scheduler_name) for each in templates)
    return next(filter(None, kinds), None)
