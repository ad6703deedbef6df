"""Narrowing an overview."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.views.overview.report import Overview, TenantView


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which nodes and tenants to show. A card's own figures stay those of all its tenants."""

    nodes: Collection[str] = ()
    namespace: str | None = None
    oversized: bool = False
    idle: bool = False

    def of(self, overview: Overview) -> Overview:
        cards = [card for card in overview.cards if not self.nodes or card.node in self.nodes]
        missing = sorted(set(self.nodes) - {card.node for card in cards})
        wanted = ["is idle"] * self.idle + ["could be smaller"] * self.oversized
        if self.namespace is not None or wanted:
            cards = [
                replace(card, tenants=kept)
                for card in cards
                if (kept := list(filter(self._has, card.tenants)))
            ]
        waiting = [each for each in overview.waiting if self.namespace in (None, each.namespace)]
        teams = [each for each in overview.teams if self.namespace in (None, each.namespace)]
        notes = [f"No node named {name} has cards." for name in missing]
        if overview.cards and not (cards or missing):
            where = "" if self.namespace is None else f" in the namespace {self.namespace}"
            notes.append(f"No tenant{where} {' and '.join(wanted) or 'has a card'}.")
        return replace(
            overview,
            cards=cards,
            waiting=[] if wanted else waiting,
            teams=[] if wanted else teams,
            notes=overview.notes + notes,
        )

    def _has(self, tenant: TenantView) -> bool:
        small_enough = self.oversized and tenant.suggested_mib is None
        at_work = self.idle and not tenant.idle
        return self.namespace in (None, tenant.namespace) and not (small_enough or at_work)
