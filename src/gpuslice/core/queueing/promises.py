"""The room that is kept for waiting pods, and when that has come to nothing."""

from collections.abc import Iterable, Iterator, Mapping

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.preemption.victims import is_leaving
from gpuslice.core.queueing.waiters import Promise

# An agent needs a moment to report what a victim has given back, such as its exclusive CPUs.
SETTLE_SECONDS = 10.0


class Promises:
    """A gang's promises stand and fall together."""

    def __init__(self, ledger: Ledger) -> None:
        self.by_key: dict[str, Promise] = {}  # by the waiter's key
        self._ledger = ledger
        self._by_node: dict[str, dict[str, Promise]] = {}
        self._by_gang: dict[str, dict[str, Promise]] = {}

    def on(self, node: str) -> Mapping[str, Promise]:
        return self._by_node.get(node, {})

    def of_gang(self, gang: str) -> Mapping[str, Promise]:
        return self._by_gang.get(gang, {})

    def beside(self, key: str) -> list[Promise]:
        """The pod's promise, with the others of its gang."""
        if (promise := self.by_key.get(key)) is None:
            return []
        gang = promise.waiter.gang
        return list(self._by_gang[gang.name].values()) if gang else [promise]

    def sets(self) -> Iterator[list[Promise]]:
        yield from [[each] for each in self.by_key.values() if not each.waiter.gang]
        yield from [list(each.values()) for each in self._by_gang.values()]

    def add(self, promise: Promise) -> None:
        key, gang = promise.waiter.key, promise.waiter.gang
        self.by_key[key] = self._by_node.setdefault(promise.placement.node, {})[key] = promise
        if gang:
            self._by_gang.setdefault(gang.name, {})[key] = promise
        self._ledger.book(promise.key, promise.booking)

    def pop(self, key: str) -> Promise | None:
        if (promise := self.by_key.pop(key, None)) is not None:
            _discard(self._by_node, promise.placement.node, key)
            if gang := promise.waiter.gang:
                _discard(self._by_gang, gang.name, key)
            self._ledger.release(promise.key)
        return promise

    def is_under_way(self, promises: Iterable[Promise], now: float) -> bool:
        """Whether a pod that they wait for is still on its way out."""
        awaited = (self._ledger.booking(key) for each in promises for key in each.awaited)
        return any(each and is_leaving(each.standing, now) for each in awaited)

    def have_run_out(self, together: list[Promise], now: float) -> bool:
        first = together[0]
        is_busy = first.is_hold or self.is_under_way(together, now)
        if is_busy and all(map(self._is_usable, together)):
            first.idle_since = None
            return False
        if first.idle_since is None:
            first.idle_since = now
        return now - first.idle_since >= SETTLE_SECONDS

    def _is_usable(self, promise: Promise) -> bool:
        """Whether the pod could still start there, as far as its node and its quotas go."""
        node = promise.placement.node
        if node not in self._ledger.names() or (scope := promise.waiter.scope({node})) is None:
            return False
        return scope.admits(node) and all(e.granted <= e.limit for e in scope.request.allowances)


def _discard(index: dict[str, dict[str, Promise]], name: str, key: str) -> None:
    del index[name][key]
    if not index[name]:
        del index[name]
