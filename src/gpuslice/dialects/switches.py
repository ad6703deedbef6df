"""Which dialects are served where, so that gpuslice can run beside another system."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from msgspec.structs import replace

from gpuslice.core.model.errors import InputError, InvalidRequest
from gpuslice.core.model.units import is_zero
from gpuslice.dialects import aliyun, hami, kai, native, nvidia
from gpuslice.dialects.fields import hint
from gpuslice.dialects.opt_in import koordinator, volcano
from gpuslice.dialects.pods import FOREIGN, dialect_of, foreign_limits, opt_in_dialects
from gpuslice.kube.objects import Pod, Toleration

_NAMES = frozenset(dialect.name for dialect in FOREIGN)
_BY_DEFAULT = frozenset(dialect.name for dialect in FOREIGN if not dialect.is_opt_in)
DEFAULT_SCHEDULERS = ("", "default-scheduler")
REPLACED_SCHEDULERS = (
    *DEFAULT_SCHEDULERS,
    *(each.scheduler for each in FOREIGN if each.scheduler and not each.is_opt_in),
)


@dataclass(frozen=True)
class Switches:
    served: frozenset[str] = _BY_DEFAULT
    by_namespace: Mapping[str, frozenset[str]] = field(default_factory=dict)
    aliyun_unit: str = aliyun.DEFAULT_UNIT
    tolerated: tuple[str, ...] = ()  # the taints of GPU nodes, by key
    taken_from: frozenset[str] = frozenset()  # other schedulers, by `schedulerName`
    volcano_factor: int = 1  # the MiB in one unit of Volcano's memory limits

    @classmethod
    def from_flags(
        cls,
        dialects: str,
        by_namespace: Iterable[str] | None,
        aliyun_unit: str,
        tolerated: Iterable[str] | None = None,
        taken_from: Iterable[str] | None = None,
        volcano_factor: int = 1,
    ) -> Self:
        exceptions = {}
        for text in by_namespace or ():
            namespace, equals, names = text.partition("=")
            if not (namespace.strip() and equals):
                raise InputError(f"--namespace-dialects is {text!r}; write it like ml=hami,kai")
            exceptions[namespace.strip()] = _listed("--namespace-dialects", names)
        for name in (schedulers := frozenset(filter(None, taken_from or ()))):
            if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name):
                raise InputError(f"--take-from is {name!r}; give one schedulerName, like volcano")
        served, taints = _listed("--dialects", dialects), tuple(filter(None, tolerated or ()))
        return cls(served, exceptions, aliyun_unit, taints, schedulers, volcano_factor)

    def served_in(self, namespace: str) -> frozenset[str]:
        return self.by_namespace.get(namespace, self.served)

    def replaces(self, pod: Pod) -> bool:
        """Whether a pod that we serve comes to us, whichever scheduler it names."""
        return pod.spec.scheduler_name in self.taken_from or is_redirected(pod)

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
        if self.volcano_factor != 1 and volcano.DIALECT in opt_in_dialects(pod):
            stamps[native.VOLCANO_FACTOR] = str(self.volcano_factor)
        if self._takes_koordinators_gang(pod):
            stamps |= koordinator.gang_annotations(pod)
        if kai.asks_for_pod(pod):
            # A later webhook may put a proxy before the first container.
            stamps[kai.CONTAINER] = kai.sharing_container(pod)
        if not stamps:
            return pod
        annotations = stamps | pod.metadata.annotations
        return replace(pod, metadata=replace(pod.metadata, annotations=annotations))

    def _takes_koordinators_gang(self, pod: Pod) -> bool:
        is_served = koordinator.DIALECT.name in self.served_in(pod.namespace)
        names_us = pod.spec.scheduler_name.startswith(native.DIALECT.name)
        return is_served and koordinator.has_gang(pod) and (names_us or self.replaces(pod))


def about_leaving(subject: str, system: str) -> str:
    said = f"{subject} is left to another system, since it is {system}'s."
    if system in _BY_DEFAULT:
        return said
    return f"{said} To have gpuslice place it, name that dialect: --dialects all,{system}."


def slips_in(pod: Pod) -> Iterator[str]:
    """For a pod that is left alone, the opt-in dialects' limits that are misspelt or misplaced."""
    limits = foreign_limits(pod)
    for dialect in (each for each in FOREIGN if each.is_opt_in):
        for key in limits:
            if key.startswith(dialect.prefixes) and key not in dialect.limits:
                yield f"{key} is not a limit that gpuslice knows{hint(key, dialect.limits)}"
        for key in dialect.limits:
            if key in pod.metadata.annotations:
                yield f"{key} is written as an annotation; move it to resources.limits"


def is_redirected(pod: Pod) -> bool:
    """Whether the scheduler that a GPU pod names gives way to ours, if its dialect is served."""
    named = pod.spec.scheduler_name
    return named in REPLACED_SCHEDULERS or any(
        each.scheduler == named for each in opt_in_dialects(pod)
    )


def _listed(flag: str, text: str) -> frozenset[str]:
    names = frozenset(name.strip().lower() for name in text.split(","))
    if names == {"none"}:
        return frozenset()
    if "all" in names:
        names = names - {"all"} | _BY_DEFAULT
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
    owners = {key: dialect_of(key) for key in limits}
    for dialect in FOREIGN:
        named = [key for key in limits if owners[key] is dialect]
        asking = [key for key in named if not is_zero(limits[key])]
        asking += dialect.asking_in(annotations)
        hinted = not annotations.keys().isdisjoint(dialect.limits)
        if not dialect.is_opt_in:
            hinted |= not annotations.keys().isdisjoint(dialect.option_annotations)
            hinted |= bool(limits) and pod.spec.scheduler_name == dialect.scheduler
        if asking or hinted:
            spoken[dialect.name] = asking[0] if asking else ""
    if any(spoken.values()):  # a misplaced limit of an opt-in dialect takes no other's pod away
        spoken = {name: key for name, key in spoken.items() if key or name in _BY_DEFAULT}
    # Volcano reads HAMi's annotations for models too.
    if spoken.get(volcano.DIALECT.name) and spoken.get(hami.DIALECT.name) == "":
        del spoken[hami.DIALECT.name]
    # Beside a sign of HAMi or KAI, the count of cards is theirs.
    owner = next((each.name for each in (hami.DIALECT, kai.DIALECT) if each.name in spoken), None)
    if owner and spoken.get(nvidia.DIALECT.name) == nvidia.GPU:
        spoken[owner] = spoken[owner] or nvidia.GPU
        del spoken[nvidia.DIALECT.name]
    return spoken
