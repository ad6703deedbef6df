"""The fewest moves after which a waiting pod, or each member of a gang, has a place."""

from collections.abc import Generator, Iterator, Sequence
from itertools import chain, combinations, islice

import numpy as np
from msgspec.structs import replace

from gpuslice.core.defrag.board import Board
from gpuslice.core.defrag.emptying import Planning
from gpuslice.core.defrag.evacuation import evacuate
from gpuslice.core.defrag.moves import Step
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.grants import grant_for
from gpuslice.core.model.requests import Request
from gpuslice.core.placing.one_node import Placement
from gpuslice.core.preemption.on_node import place_in, spare
from gpuslice.core.queueing.earmarks import earmark_key
from gpuslice.core.queueing.waiters import Scope, Waiter, promise_key

_NODES = 16  # that can serve, and are compared
_SMALL_SETS = 40  # of a node's pods, tried from the smallest up
_MOST_TRIES = 48

_Way = tuple[tuple[str, ...], Placement]  # the pods that must go, and the place that they leave


def has_enough_memory(ledger: Ledger, waiters: Sequence[Waiter]) -> bool:
    """Moves only gather free memory, so on a full cluster there is nothing to search for."""
    cards = [each for node in ledger.states() for each in node.cards]
    kinds = {(each.card.total_mib, each.card.bookable_mib): each.card for each in cards}.values()

    def least(request: Request) -> int:
        sizes = (grant_for(request, card).memory_mib or 0 for card in kinds)
        return 0 if request.mig else request.cards * min(sizes, default=0)

    wanted = sum(max(map(least, each.request.requests), default=0) for each in waiters)
    return wanted <= sum(max(0, each.free_mib or 0) for each in cards)


def make_room(board: Board, waiters: Sequence[Waiter]) -> Planning:
    """One step, which has no moves if there is room already, or none if room cannot be made."""
    for waiter in waiters:
        board.put(promise_key(waiter.key), None)
        board.put(earmark_key(waiter.key), None)
    seats = {}
    for waiter in waiters:
        if (placement := (yield from _seat(board, waiter))) is None:
            return []
        seats[waiter.key] = placement
    return [Step(list(board.log), seats=seats)] if seats else []


def _seat(board: Board, waiter: Waiter) -> Generator[None, None, Placement | None]:
    if not waiter.request.requests or (scope := waiter.scope()) is None:
        return None
    ways: list[_Way] = []
    nodes = 0
    for node in _likeliest_first(board, waiter, scope):
        ways += (found := list(_ways_on(board, node, waiter, scope)))
        if (nodes := nodes + bool(found)) == _NODES or (found and not found[0][0]):
            break
        yield
    ways.sort(key=lambda way: (len(way[0]), sum(map(board.size, way[0]))))
    for helps in (False, True):
        for keys, placement in ways[:_MOST_TRIES]:
            # As the scheduler keeps it: nobody else's replacement may take that room.
            board.put(waiter.key, replace(waiter.booked(placement), waiting=True))
            if not keys or evacuate(board, keys, helps):
                return placement
            board.put(waiter.key, None)
            yield
    return None


def _likeliest_first(board: Board, waiter: Waiter, scope: Scope) -> Iterator[str]:
    """The nodes that it may use, by a guess at how many pods must leave their cards."""
    request, needs = waiter.request.requests[0], board.needs(waiter)
    is_alone = (request.whole or request.exclusive) and not request.mig

    def in_the_way(at: int) -> float:
        keys = board.keys_on[at]
        if needs[at] == np.inf or board.cards[at].out_of_service:
            return np.inf
        if is_alone:
            return len(keys) if all(map(board.may_move, keys)) else np.inf
        room = board.cards[at].bookable_mib or 0
        sizes = {key: _on_card(board, key, at) for key in keys}
        short = needs[at] - room + sum(sizes.values())
        freed = np.cumsum([0, *sorted((sizes[k] for k in keys if board.may_move(k)), reverse=True)])
        return float(np.argmax(freed >= short)) if freed[-1] >= short else np.inf

    cards = 1 if request.mig else request.cards
    guesses = {
        node: sum(sorted(map(in_the_way, span))[:cards])
        for node, span in board.span.items()
        if len(span) >= cards and (scope.among is None or node in scope.among)
    }
    ordered = sorted((node for node in guesses if guesses[node] < np.inf), key=guesses.__getitem__)
    return filter(scope.admits, ordered)


def _on_card(board: Board, key: str, at: int) -> int:
    grants, uuid = board.booking(key).grants, board.cards[at].uuid
    return max(grant.memory_mib or 0 for grant in grants if grant.uuid == uuid)


def _ways_on(board: Board, node: str, waiter: Waiter, scope: Scope) -> Iterator[_Way]:
    """Sets of pods, none of which could stay as well."""
    request, others, here = scope.request, waiter.booking.others, board.ledger.bookings_on(node)
    trial = board.ledger.trial(node)
    if placement := place_in(trial, request, others):
        yield (), placement
        return
    movable = [key for key, each in here.items() if board.may_move(key) and not scope.needs(each)]
    trial.remove(movable)
    if place_in(trial, request, others) is None:
        return
    trial.restore(movable)

    def crowd(key: str) -> tuple[int, list[int]]:
        cards = board.cards_of(board.booking(key))
        return -min((len(board.keys_on[at]) for at in cards), default=0), cards

    found: list[set[str]] = []
    if len(request.requests) == 1 and request.requests[0].cards == 1:
        by_card = (sorted(board.keys_on[at].intersection(movable)) for at in board.span[node])
        for keys in by_card:
            sets = chain.from_iterable(combinations(keys, n) for n in range(1, 4))
            for leaving in islice(sets, _SMALL_SETS):
                if not any(each.issubset(leaving) for each in found):
                    trial.remove(leaving)
                    if placement := place_in(trial, request, others):
                        found.append(set(leaving))
                        yield leaving, placement
                    trial.restore(leaving)
    # Those that are spared first: pods with nowhere to go, and then by three measures.
    stuck = {key for key in movable if not board.places(key, 1)}
    for measure in (crowd, board.size, lambda key: -board.size(key)):
        order = sorted(sorted(movable, key=measure), key=lambda key: key not in stuck)
        trial.remove(order)
        if (placement := spare(trial, order, request, others)) and set(trial.removed) not in found:
            found.append(set(trial.removed))
            yield tuple(trial.removed), placement
        trial.restore(list(trial.removed))
