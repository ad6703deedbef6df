"""What a refusal needs to know of the nodes, and the plain way to find it: by looking at each."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import possible_grants
from gpuslice.core.model.requests import CardFilter, PodRequest, Request
from gpuslice.core.placing.fit import Misfit, lacks_cpu, lacks_host_memory, misfit, node_is_open
from gpuslice.core.placing.one_node import Placement, place
from gpuslice.core.placing.policies import Policy
from gpuslice.core.refusals.mig import Miss, at_once


class Shortage(Struct, frozen=True):
    nodes: int
    most_free: int


class Closed(Struct, frozen=True, kw_only=True):
    """What keeps the pod off some nodes, whatever their cards, and what is left."""

    nodes: int
    open_nodes: int
    open_cards: int
    cpu: Shortage
    host_memory: Shortage
    unsure_nodes: int
    first_unsure: NodeState | None


class Cards(Struct, frozen=True):
    """The cards of the open nodes, as one request finds them."""

    misses: list[Miss]  # in order; of cards that are alike, it may have only the roomiest
    tally: Counter[Misfit]
    most_on_a_node: tuple[str, int] | None


class Survey(Protocol):
    """What a refusal asks about the nodes, for one pod. `Scan` and `IndexedScan` answer it."""

    def closed(self) -> Closed: ...

    def cards(self, request: Request) -> Cards: ...

    def roomiest(self) -> NodeState: ...

    def place(
        self, pod: PodRequest, policy: Policy, only: Callable[[NodeState], bool] | None = None
    ) -> Placement | None: ...

    def node(self, name: str) -> NodeState: ...


def verdict(request: Request, state: CardState, accepted: CardFilter) -> Misfit | int:
    """Why the card cannot serve the request, or else how many cards or instances it could give."""
    grants = possible_grants(request, state.card)
    whys = [misfit(state, [grant], accepted) for grant in grants] or [misfit(state, [], accepted)]
    if whys[0] is not None and None not in whys:
        # An instance that the selectors accept, but that is taken, says more than the others.
        return next((why for why in whys if why and why is not Misfit.UNSELECTED), whys[0])
    return at_once(state, [grant for grant, why in zip(grants, whys, strict=True) if not why])


class Scan:
    def __init__(self, pod: PodRequest, nodes: Sequence[NodeState]) -> None:
        self._pod = pod
        self._nodes = nodes
        self._open = [node for node in nodes if node_is_open(node, pod)]

    def closed(self) -> Closed:
        pod, nodes = self._pod, self._nodes
        unsure = [node for node in nodes if node.unknown_owners]
        return Closed(
            nodes=len(nodes),
            open_nodes=len(self._open),
            open_cards=sum(len(node.cards) for node in self._open),
            cpu=_shortage(n.free_cpu_milli for n in nodes if lacks_cpu(n, pod)),
            host_memory=_shortage(
                n.free_host_memory_mib for n in nodes if lacks_host_memory(n, pod)
            ),
            unsure_nodes=len(unsure),
            first_unsure=next(iter(unsure), None),
        )

    def cards(self, request: Request) -> Cards:
        misses: list[Miss] = []
        fitting: Counter[str] = Counter()
        for node in self._open:
            for state in node.cards:
                if isinstance(found := verdict(request, state, self._pod.filter), Misfit):
                    misses.append((node, state, found))
                else:
                    fitting[node.name] += found
        tally = Counter(why for _, _, why in misses)
        return Cards(misses, tally, next(iter(fitting.most_common(1)), None))

    def roomiest(self) -> NodeState:
        return max(self._open, key=lambda node: sum(state.room_mib for state in node.cards))

    def place(
        self, pod: PodRequest, policy: Policy, only: Callable[[NodeState], bool] | None = None
    ) -> Placement | None:
        return place(filter(only, self._open), pod, policy)

    def node(self, name: str) -> NodeState:
        return next(node for node in self._nodes if node.name == name)


def _shortage(free: Iterable[int | None]) -> Shortage:
    amounts = [each or 0 for each in free]
    return Shortage(len(amounts), max(amounts, default=0))
