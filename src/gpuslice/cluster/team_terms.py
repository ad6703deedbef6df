"""Each namespace's guarantee and weight, from its ResourceQuotas. Kubernetes only stores them."""

from collections.abc import Iterator, Mapping

from gpuslice.core.ledger.teams import Terms
from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.dialects import native
from gpuslice.dialects.fields import Limits, number
from gpuslice.kube.objects import ResourceQuota

GUARANTEE = f"guaranteed.{native.MEMORY}"
WEIGHT = f"{native.PREFIX}weight"
_MOST_WEIGHT = 1_000_000


class TeamTerms:
    def __init__(self) -> None:
        self._hard: dict[tuple[str, str], Limits] = {}  # by namespace and name
        self._read: tuple[Mapping[str, Terms], list[str]] | None = None

    def terms(self) -> Mapping[str, Terms]:
        """Of several quotas in a namespace, the largest guarantee and the least weight count."""
        return self._current()[0]

    def mistakes(self) -> list[str]:
        """The values that are left out."""
        return self._current()[1]

    def see(self, quota: ResourceQuota) -> None:
        hard = {key: value for key, value in quota.spec.hard.items() if key in (GUARANTEE, WEIGHT)}
        if hard != self._hard.get(name := (quota.namespace, quota.metadata.name), {}):
            self.forget(quota)
            self._hard |= {name: hard} if hard else {}
            self._read = None

    def forget(self, quota: ResourceQuota) -> None:
        if self._hard.pop((quota.namespace, quota.metadata.name), None):
            self._read = None

    def _current(self) -> tuple[Mapping[str, Terms], list[str]]:
        if self._read is None:
            found: dict[str, dict[str, list[int]]] = {}
            mistakes: list[str] = []
            for namespace, key, value in self._values(mistakes):
                found.setdefault(namespace, {}).setdefault(key, []).append(value)
            terms = {
                namespace: Terms(max(of.get(GUARANTEE, [0])), min(of.get(WEIGHT, [1])))
                for namespace, of in found.items()
            }
            self._read = terms, mistakes
        return self._read

    def _values(self, mistakes: list[str]) -> Iterator[tuple[str, str, int]]:
        for (namespace, name), hard in sorted(self._hard.items()):
            for key in hard:
                try:
                    parse = units.capacity_mib if key == GUARANTEE else _weight
                    yield namespace, key, number(hard, key, parse=parse) or 0
                except InputError as error:
                    mistakes.append(f"ResourceQuota {namespace}/{name}: {error}")


def _weight(quantity: units.Quantity) -> int:
    if not 0 <= (weight := units.whole_number(quantity)) <= _MOST_WEIGHT:
        raise InputError(f"a weight is a whole number from 0 to {_MOST_WEIGHT}")
    return weight
