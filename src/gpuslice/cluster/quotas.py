"""GPU limits in ResourceQuotas. Kubernetes stores these keys, and does not enforce them."""

from collections.abc import Iterable

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.quotas import Allowance, Metered
from gpuslice.dialects import hami, native
from gpuslice.dialects.fields import Limits, number
from gpuslice.kube.objects import Pod, QuotaSpec, ResourceQuota, ScopeRequirement

_NATIVE_MEMORY = f"limits.{native.MEMORY}"
_HAMI_MEMORY = f"limits.{hami.MEMORY}"
_KEYS = {
    _NATIVE_MEMORY: Metered.MEMORY,
    _HAMI_MEMORY: Metered.MEMORY,
    f"limits.{native.COMPUTE}": Metered.COMPUTE,
    f"limits.{hami.CORES}": Metered.COMPUTE,
}
_KNOWN_SCOPES = ("Terminating", "NotTerminating", "BestEffort", "NotBestEffort", "PriorityClass")
# 256Mi as a count of MiB would be the memory of a thousand of the largest cards.
_LEAST_MISTAKEN_MIB = 256 * units.MIB


class UnreadableQuota(InputError):
    """A quota with a limit that cannot be read. Its namespace gets nothing until it is mended."""


def traits(pod: Pod) -> frozenset[str]:
    """The ResourceQuota scopes that the pod is in."""
    spec = pod.spec
    resources = [spec.resources, *(container.resources for container, _ in pod.containers())]
    sized = any(
        key in r.limits or key in r.requests for r in resources for key in ("cpu", "memory")
    )
    found = [
        "NotTerminating" if spec.active_deadline_seconds is None else "Terminating",
        "NotBestEffort" if sized else "BestEffort",
    ]
    if spec.priority_class_name:
        found += ["PriorityClass", f"PriorityClass={spec.priority_class_name}"]
    return frozenset(found)


class Quotas:
    def __init__(self) -> None:
        self._specs: dict[str, dict[str, QuotaSpec]] = {}

    def namespaces(self) -> set[str]:
        return set(self._specs)

    def limits(self, namespace: str) -> bool:
        return namespace in self._specs

    def replace_all(self, quotas: Iterable[ResourceQuota]) -> None:
        self._specs = {}
        for quota in quotas:
            self.see(quota)

    def see(self, quota: ResourceQuota) -> bool:
        """Notes a quota, and returns whether limits that we knew have changed."""
        before = self.forget(quota)
        if any(key in quota.spec.hard for key in _KEYS):
            self._specs.setdefault(quota.namespace, {})[quota.metadata.name] = quota.spec
        return before not in (None, quota.spec)

    def forget(self, quota: ResourceQuota) -> QuotaSpec | None:
        specs = self._specs.get(quota.namespace, {})
        before = specs.pop(quota.metadata.name, None)
        if before is not None and not specs:
            del self._specs[quota.namespace]
        return before

    def allowances(self, pod: Pod, ledger: Ledger) -> tuple[Allowance, ...]:
        """Each GPU limit that covers the pod, with what is granted. Raises UnreadableQuota."""
        found = []
        for name, spec in sorted(self._specs.get(pod.namespace, {}).items()):
            if not _covers(spec, traits(pod)):
                continue
            quota = f"ResourceQuota {pod.namespace}/{name}"
            charges = [c for of, c in ledger.charges(pod.namespace).items() if _covers(spec, of)]
            for key in sorted(_KEYS.keys() & spec.hard.keys()):
                granted = sum(charge.of(_KEYS[key]) for charge in charges)
                limit = _limit(spec.hard, key, quota)
                found.append(Allowance(f"{key} in {quota}", _KEYS[key], limit, granted))
        return tuple(found)


def _limit(hard: Limits, key: str, quota: str) -> int:
    parse = units.capacity_mib if key == _NATIVE_MEMORY else units.whole_number
    try:
        limit = number(hard, key, parse=parse) or 0
    except InputError as error:
        raise UnreadableQuota(f"{quota} is unusable: {error}") from error
    if key == _HAMI_MEMORY and limit >= _LEAST_MISTAKEN_MIB:
        raise UnreadableQuota(
            f"{quota} is unusable: {key} is {hard[key]}, but it is a plain number of MiB; write "
            f"{limit // units.MIB}"
        )
    return limit


def _covers(spec: QuotaSpec, pod_traits: frozenset[str]) -> bool:
    """Whether a quota's scopes cover a pod. A lingering pod has no traits, and is in them all."""
    wanted = [*map(ScopeRequirement, spec.scopes), *spec.scope_selector.match_expressions]
    return not pod_traits or all(_holds(each, pod_traits) for each in wanted)


def _holds(requirement: ScopeRequirement, pod_traits: frozenset[str]) -> bool:
    scope, operator = requirement.scope_name, requirement.operator
    if scope not in _KNOWN_SCOPES:
        return True
    if operator in ("In", "NotIn"):
        listed = any(f"{scope}={value}" in pod_traits for value in requirement.values)
        return listed == (operator == "In")
    return (scope in pod_traits) == (operator != "DoesNotExist")
