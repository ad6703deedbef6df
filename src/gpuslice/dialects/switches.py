"""Which dialects are served where, so that gpuslice can run beside another system."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from msgspec.structs import replace

from gpuslice.core.model.errors import InputError, InvalidRequest
from gpuslice.core.model.units import is_zero
from gpuslice.dialects import aliyun, hami, kai, native, nvidia
from gpuslice.dialects.pods import FOREIGN, dialect_of, foreign_limits
from gpuslice.kube.objects import Pod, Toleration

_NAMES = frozenset(dialect.name for dialect in FOREIGN)
DEFAULT_SCHEDULERS = ("", "default-scheduler")
REPLACED_SCHEDULERS = (*DEFAULT_SCHEDULERS, *(each.scheduler for each in FOREIGN if each.scheduler))


@dataclass(frozen=True)
class Switches:
    served: frozenset[str] = _NAMES
    by_namespace: Mapping[str, frozenset[str]] = field(default_factory=dict)
    aliyun_unit: str = aliyun.DEFAULT_UNIT
    tolerated: tuple[str, ...] = ()  # the taints of GPU nodes, by key
    taken_from: frozenset[str] = frozenset()  # other schedulers, by `schedulerName`

    @classmethod
    def from_flags(
        cls,
        dialects: str,
        by_namespace: Iterable[str],
        aliyun_unit: str,
        tolerated: Iterable[str] = (),
        taken_from: Iterable[str] = (),
    ) -> Self:
        exceptions = {}
        for text in by_namespace:
            namespace, equals, names = text.partition("=")
            if not (namespace.strip() and equals):
                raise InputError(f"--namespace-dialects is {text!r}; write it like ml=hami,kai")
            exceptions[namespace.strip()] = _listed("--namespace-dialects", names)
        for name in (schedulers := frozenset(filter(None, taken_from))):
            if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name):
                raise InputError(f"--take-from is {name!r}; give one schedulerName, like volcano")
        served, taints = _listed("--dialects", dialects), tuple(filter(None, tolerated))
        return cls(served, exceptions, aliyun_unit, taints, schedulers)

    def served_in(self, namespace: str) -> frozenset[str]:
        return self.by_namespace.get(namespace, self.served)

    def replaces(self, scheduler: str) -> bool:
        """Whether a pod that we serve comes to us though it names this scheduler."""
        return scheduler in REPLACED_SCHEDULERS or scheduler in self.taken_from

    def left_to(self, pod: Pod) -> str | None:
        """The other system that keeps this pod, if any. Raises InvalidRequest if it asks us too."""
        served = self.served_in(pod.namespace)
        off = {name: key for name, key in _spoken(pod).items() if name not in served}
        if _has_native_limit(pod):
            # Naming a scheduler or an option is no request, and such a pod is ours.
            for name, key in off.items():
                if key:
                    raise InvalidRequest(
                        f"{key} asks another system for a GPU too, since the {name} dialect is "
                        f"off in namespace {pod.namespace}; keep only one request"
                    )
            return None
        return kai.DIALECT.name if kai.is_reservation(pod) else next(iter(off), None)

    def tolerations_for(self, pod: Pod) -> list[Toleration]:
        """The GPU tolerations that the pod lacks. Kubernetes adds only those of its resources."""
        wanted = (Toleration(key, "Exists", effect="NoSchedule") for key in self.tolerated)
        return [each for each in wanted if each not in pod.spec.tolerations]

    def stamped(self, pod: Pod) -> Pod:
        """The pod, with annotations that pin the defaults which must not change under it later."""
        stamps = {}
        if self.aliyun_unit != aliyun.DEFAULT_UNIT and aliyun.MEMORY in foreign_limits(pod):
            stamps[native.ALIYUN_UNIT] = self.aliyun_unit
        if kai.asks_for_share(pod):
            # A later webhook may put a proxy before the first container.
            stamps[kai.CONTAINER] = kai.sharing_container(pod)
        if not stamps:
            return pod
        annotations = stamps | pod.metadata.annotations
        return replace(pod, metadata=replace(pod.metadata, annotations=annotations))


def _listed(flag: str, text: str) -> frozenset[str]:
    names = frozenset(name.strip().lower() for name in text.split(","))
    if names in ({"all"}, {"none"}):
        return _NAMES if "all" in names else frozenset()
    if unknown := sorted(names - _NAMES):
        choices = ", ".join(sorted(_NAMES))
        raise InputError(f"{flag} has {unknown[0]!r}; write all, none, or some of {choices}")
    return names


def _has_native_limit(pod: Pod) -> bool:
    return any(
        key.startswith(native.PREFIX) and not is_zero(value)
        for container, _ in pod.containers()
        for key, value in container.resources.limits.items()
    )


def _spoken(pod: Pod) -> dict[str, str]:
    """The other systems' dialects that the pod uses, each with the field that asks for a card."""
    annotations = pod.metadata.annotations
    limits = foreign_limits(pod)
    spoken: dict[str, str] = {}
    for dialect in FOREIGN:
        named = [key for key in limits if dialect_of(key) is dialect]
        asking = [key for key in named if not is_zero(limits[key])]
        asking += [key for key in dialect.asking_annotations if key in annotations]
        hinted = any(key in annotations for key in (*dialect.limits, *dialect.option_annotations))
        if asking or hinted or (limits and pod.spec.scheduler_name == dialect.scheduler):
            spoken[dialect.name] = asking[0] if asking else ""
    # Beside a sign of HAMi or KAI, the count of cards is theirs.
    owner = next((each.name for each in (hami.DIALECT, kai.DIALECT) if each.name in spoken), None)
    if owner and spoken.get(nvidia.DIALECT.name) == nvidia.GPU:
        spoken[owner] = spoken[owner] or nvidia.GPU
        del spoken[nvidia.DIALECT.name]
    return spoken
