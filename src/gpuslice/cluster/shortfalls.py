"""The nodes that lack a resource other than cards, CPU and memory, kept current for each ask."""

from collections.abc import Iterable, Mapping

from cachetools import LRUCache

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Amounts

_MOST_KEPT = 16


class Shortfalls:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._changed = ledger.follow()
        self._kept: LRUCache[Amounts, dict[str, str]] = LRUCache(_MOST_KEPT)

    def of(self, wanted: Amounts) -> Mapping[str, str]:
        """The nodes that are short, each with a phrase that completes "2 nodes ..."."""
        for asked, short in list(self._kept.items()) if self._changed else ():
            self._update(short, asked, self._changed)
        self._changed.clear()
        if wanted not in self._kept:
            self._update(self._kept.setdefault(wanted, {}), wanted, self._ledger.names())
        return self._kept[wanted]

    def _update(self, short: dict[str, str], wanted: Amounts, names: Iterable[str]) -> None:
        for name in names:
            short.pop(name, None)
            if name in self._ledger.names() and (lacking := self._ledger.shortfalls(name, wanted)):
                why = min(lacking)
                short[name] = "at its pod limit" if why == "pods" else f"short of {why}"
