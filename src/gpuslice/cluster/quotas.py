"""GPU limits in ResourceQuotas, held against what is granted.

Kubernetes only stores the `limits.` keys. It checks a `requests.` key when a pod is created, but
sees only the pods that ask by that very name, and not what they get.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from gpuslice.cluster.team_terms import TeamTerms
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.quotas import ONE_CARD, ONE_PERCENT, Allowance, Charge, Metered
from gpuslice.dialects import hami, native, nvidia
from gpuslice.dialects.fields import Limits, number
from gpuslice.kube.objects import Pod, QuotaSpec, ResourceQuota, ScopeRequirement

_HAMI_MEMORY = f"limits.{hami.MEMORY}"
_SLOTS = f"requests.{native.GPU}"
_KEYS = {
    f"limits.{native.MEMORY}": Metered.MEMORY,
    _HAMI_MEMORY: Metered.MEMORY,
    f"limits.{native.COMPUTE}": Metered.COMPUTE,
    f"limits.{hami.CORES}": Metered.COMPUTE,
    f"requests.{nvidia.GPU}": Metered.CARDS,
    f"requests.{native.MEMORY}": Metered.MEMORY,
    f"requests.{native.PERCENT}": Metered.MEMORY_PERCENT,
    f"requests.{native.COMPUTE}": Metered.COMPUTE,
    _SLOTS: Metered.SLOTS,
}
# What 1 in a quota is to the ledger, where that is not 1.
_SCALES = {Metered.CARDS: ONE_CARD, Metered.MEMORY_PERCENT: ONE_PERCENT}
_SIZING = frozenset({"cpu", "memory"})
_KNOWN_SCOPES = ("Terminating", "NotTerminating", "BestEffort", "NotBestEffort", "PriorityClass")
# 256Mi as a count of MiB would be the memory of a thousand of the largest cards.
_LEAST_MISTAKEN_MIB = 256 * units.MIB


class UnreadableQuota(InputError):
    """A quota with a limit that cannot be read. Its namespace gets nothing until it is mended."""


def traits(pod: Pod) -> frozenset[str]:
    """The ResourceQuota scopes that the pod is in."""
    spec = pod.spec
    resources = [spec.resources, *(container.resources for container, _ in pod.containers())]
    sized = not all(_SIZING.isdisjoint((*r.limits, *r.requests)) for r in resources)
    return _scopes(spec.active_deadline_seconds is not None, sized, spec.priority_class_name)


@lru_cache(maxsize=1024)
def _scopes(is_terminating: bool, sized: bool, priority_class: str) -> frozenset[str]:
    """One object for all pods that are alike in these."""
    found = [
        "Terminating" if is_terminating else "NotTerminating",
        "NotBestEffort" if sized else "BestEffort",
    ]
    if priority_class:
        found += ["PriorityClass", f"PriorityClass={priority_class}"]
    return frozenset(found)


class Quotas:
    def __init__(self) -> None:
        self.teams = TeamTerms()
        self._specs: dict[str, dict[str, QuotaSpec]] = {}

    def namespaces(self) -> set[str]:
        return set(self._specs)

    def limits(self, namespace: str) -> bool:
        return namespace in self._specs

    def memory_limit(self, namespace: str) -> int | None:
        """The tightest, in MiB. A quota with scopes is left out, as it covers only some pods."""
        found = []
        for name, spec in self._specs.get(namespace, {}).items():
            if not (spec.scopes or spec.scope_selector.match_expressions):
                for key in (key for key in spec.hard if _KEYS.get(key) is Metered.MEMORY):
                    with suppress(UnreadableQuota):
                        found.append(_limit(spec.hard, key, name))
        return min(found, default=None)

    def need_our_scheduler(self, namespace: str, by_claim: bool = False) -> bool:
        """Whether a pod that another scheduler places could pass a limit. That on slots only by
        claim: any other GPU pod asks for those by name, so Kubernetes' own check is enough."""
        specs = self._specs.get(namespace, {}).values()
        keys = (key for spec in specs for key in spec.hard if key in _KEYS)
        return any(by_claim or key != _SLOTS for key in keys)

    def replace_all(self, quotas: Iterable[ResourceQuota]) -> None:
        self._specs, self.teams = {}, TeamTerms()
        for quota in quotas:
            self.see(quota)

    def see(self, quota: ResourceQuota) -> bool:
        """Notes a quota, and returns whether limits that we knew have changed."""
        self.teams.see(quota)
        before = self._drop(quota)
        if any(key in quota.spec.hard for key in _KEYS):
            self._specs.setdefault(quota.namespace, {})[quota.metadata.name] = quota.spec
        return before not in (None, quota.spec)

    def forget(self, quota: ResourceQuota) -> QuotaSpec | None:
        self.teams.forget(quota)
        return self._drop(quota)

    def _drop(self, quota: ResourceQuota) -> QuotaSpec | None:
        specs = self._specs.get(quota.namespace, {})
        before = specs.pop(quota.metadata.name, None)
        if before is not None and not specs:
            del self._specs[quota.namespace]
        return before

    def allowances(self, pod: Pod, ledger: Ledger) -> tuple[Allowance, ...]:
        """Each GPU limit that covers the pod, with what is granted. Raises UnreadableQuota."""
        found = []
        by_traits = ledger.charges(pod.namespace, pod.priority)
        for name, spec in sorted(self._specs.get(pod.namespace, {}).items()):
            if not _covers(spec, traits(pod)):
                continue
            quota = f"ResourceQuota {pod.namespace}/{name}"
            charges = [charge for of, charge in by_traits.items() if _covers(spec, of)]
            for key in sorted(_KEYS.keys() & spec.hard.keys()):
                granted = sum(charge.of(_KEYS[key]) for charge in charges)
                limit = _limit(spec.hard, key, quota)
                found.append(Allowance(f"{key} in {quota}", _KEYS[key], limit, granted))
        return tuple(found)


def enough_for(allowance: Allowance, more: Charge) -> str:
    """The least whole value of the allowance's key that would admit `more`."""
    metered = allowance.metered
    needed = -(-(allowance.granted + more.of(metered)) // _SCALES.get(metered, 1))
    has_unit = metered is Metered.MEMORY and not allowance.source.startswith(_HAMI_MEMORY)
    return f"{needed}Mi" if has_unit else str(needed)


def _limit(hard: Limits, key: str, quota: str) -> int:
    def parse(quantity: units.Quantity) -> int:
        if key.endswith(native.MEMORY):
            return units.capacity_mib(quantity)
        if key.startswith("limits."):
            return units.whole_number(quantity)
        # Kubernetes takes a fraction here, and half a card is a fair limit.
        return math.floor(units.parse_quantity(quantity) * _SCALES.get(_KEYS[key], 1))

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
