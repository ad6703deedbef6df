"""Finding new places for a set of pods, all or none."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from gpuslice.core.defrag.board import Board

_PLACES = 3  # that are tried for each pod
_MOST_WORK = 24  # for each pod of the set, before it is given up
_HELPED_CARDS = 6


def evacuate(board: Board, keys: Collection[str], helps: bool) -> bool:
    """Moves the pods, or leaves the board as it was. If it `helps`, others may be moved aside."""
    if not all(map(board.may_move, keys)):
        return False
    ordered = sorted(keys, key=lambda key: (-board.size(key), key))
    limit = board.work + _MOST_WORK * len(ordered) * (4 if helps else 1)
    return _extend(board, ordered, limit, helps)


def _extend(board: Board, keys: Sequence[str], limit: int, helps: bool) -> bool:
    """Depth first. It keeps its own stack, since a node may have hundreds of pods."""
    start, ways = len(board.log), [_ways(board, keys, 0, helps)]
    while ways and board.work < limit:
        if not next(ways[-1], False):
            ways.pop()
        elif len(ways) == len(keys):
            return True
        else:
            ways.append(_ways(board, keys, len(ways), helps))
    board.undo(start)
    return False


def _ways(board: Board, keys: Sequence[str], turn: int, helps: bool) -> Iterator[bool]:
    """Makes each way to move one pod in turn, and takes it back before the next."""
    key, start, tried = keys[turn], len(board.log), 0
    # Mostly the best place serves, and finding the others would cost as much again.
    for most in (1, _PLACES):
        for placement in (places := board.places(key, most))[tried:]:
            board.move(key, placement)
            yield True
            board.undo(start)
        if (tried := len(places)) < most:
            break
    for at, other in _in_the_way(board, key, keys) if helps else ():
        for aside in board.places(other, 1):
            board.move(other, aside)
            for placement in board.places(key, 1, [at]):
                board.move(key, placement)
                yield True
            board.undo(start)


def _in_the_way(board: Board, key: str, keys: Collection[str]) -> Iterator[tuple[int, str]]:
    """Cards that the pod cannot have now, each with a tenant whose leaving may change that."""
    if (waiter := board.waiter(key)) is None or (scope := waiter.scope()) is None:
        return
    short = board.needs(waiter) - board.room
    is_open = board.open_cards() & board.is_used & board.pool(waiter, scope) & (board.room >= 0)
    # A tenant that makes up for what is short must find as much elsewhere.
    found = np.flatnonzero(is_open & (short <= board.room[is_open].max(initial=-1)))
    for at in found[np.argsort(short[found], kind="stable")[:_HELPED_CARDS]].tolist():
        others = [e for e in board.keys_on[at] if board.may_move(e) and e not in keys]
        others = [each for each in others if board.size(each) >= short[at]]
        if others and not board.places(key, 1, [at]):
            yield from ((at, each) for each in sorted(others, key=lambda e: (board.size(e), e)))
