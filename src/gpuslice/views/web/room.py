"""The largest share or MIG instance that each card would give a new pod now."""

from collections.abc import Iterator

from msgspec import Struct

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import CardState
from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.grants import Grant, grant_for, instance_grant
from gpuslice.core.model.requests import CardFilter, Request
from gpuslice.core.placing.fit import misfit
from gpuslice.kube.selectors import SOFT
from gpuslice.local.queue.holds import with_grants
from gpuslice.views.overview.build import Worked

_ANY_CARD = CardFilter()
_ONE_POD = (("pods", 1),)


class Room(Struct, frozen=True):
    node: str
    card: int
    memory_mib: int
    compute: int  # the most that it could book with that
    profile: str | None  # of a MIG instance
    taints: list[str]  # that the pod would have to tolerate


def rooms(worked: Worked) -> Iterator[Room]:
    """Of the cards that have any. Room that a waiting pod has or will get is not on offer."""
    snapshot, cluster = worked.snapshot, worked.snapshot.cluster
    if worked.lineup is None:
        ledger = Ledger(cluster.nodes.values(), cluster.bookings)
    else:
        ledger = worked.lineup.forecast.ledger
    for booked in ledger.states():
        node = booked
        for turn in snapshot.queue:  # on one machine
            node = with_grants(node, turn.hold.grants if turn.hold else turn.grants, held=True)
        name = node.name
        is_closed = name in cluster.closed or name in snapshot.silent
        if is_closed or node.unknown_owners or ledger.shortfalls(name, _ONE_POD):
            continue
        on_node = cluster.kube_nodes[name].spec.taints if name in cluster.kube_nodes else []
        taints = [each.key for each in on_node if each.effect != SOFT]
        for state in node.cards:
            if grant := _instance(state) if state.card.mig else _share(state):
                profile = grant.mig.profile if grant.mig else None
                yield Room(name, grant.index, grant.memory_mib or 0, grant.compute, profile, taints)


def _share(state: CardState) -> Grant | None:
    memory, compute = state.room_mib, max(FULL_COMPUTE - state.taken.compute, 0)
    if memory <= 0:
        return None
    grant = grant_for(Request(container="", memory_mib=memory, compute=compute), state.card)
    return None if misfit(state, [grant], _ANY_CARD) else grant


def _instance(state: CardState) -> Grant | None:
    request = Request(container="", mig=True)
    offered = sorted(state.offered, key=lambda each: (-each.memory_mib, -each.compute))
    grants = (instance_grant(request, state.card, each) for each in offered)
    return next((each for each in grants if not misfit(state, [each], _ANY_CARD)), None)
