"""Emptying as many cards or nodes as can be, in the fewest moves.

That is bin packing. The targets with the fewest pods go first, and their pods go to the cards that
are least likely to be emptied. A small cluster is planned in several orders, and the best is kept.
"""

import math
import random
from collections.abc import Generator, Iterable, Mapping, Sequence

from gpuslice.core.defrag.board import Board
from gpuslice.core.defrag.evacuation import evacuate
from gpuslice.core.defrag.moves import Step

Planning = Generator[None, None, list[Step]]  # it pauses often, so that a service can go on

_MOST_ORDERS = 8
_WORK_FOR_ORDERS = 2000
_WORK_FOR_HELP = 3000
_WORK_FOR_TRADES = 1000


def empty_most(board: Board, targets: Sequence[range]) -> Planning:
    """Each target is a card or a node's cards, and is a gain only if all of it is empty."""
    targets = [each for each in targets if board.is_gain[each.start]]
    wanted = [each for each in targets if _may_empty(board, each)]
    idle = [each for each in targets if not _keys(board, each)]
    target_of = {at: each for each in targets for at in each}
    for target in idle:
        board.is_barred[target.start : target.stop] = True
    barred, chance = board.is_barred.copy(), random.Random(0)
    best: list[Step] = []
    best_score = (len(idle), 0)
    for turn in range(_MOST_ORDERS if wanted else 0):
        if turn and board.work > _WORK_FOR_ORDERS:
            break
        board.undo(0)
        board.is_barred[:] = barred
        ordered = _ordered(board, wanted, turn, chance)
        for place, target in enumerate(ordered):
            board.rank[target.start : target.stop] = len(ordered) - place
        steps = yield from _each(board, ordered, target_of, math.inf, helps=False)
        steps += yield from _each(board, ordered, target_of, board.work + _WORK_FOR_HELP)
        steps += yield from _trades(board, ordered, idle, target_of)
        if (score := (sum(not _keys(board, e) for e in targets), -len(board.log))) > best_score:
            best, best_score = steps, score
    return best


def empty_named(board: Board, targets: Sequence[range]) -> Planning:
    """Each of them that can be emptied. None takes the pods of another."""
    for target in targets:
        board.is_barred[target.start : target.stop] = True
    target_of = {at: each for each in targets for at in each}
    steps = yield from _each(board, targets, target_of, math.inf, helps=False)
    return steps + (yield from _each(board, targets, target_of, math.inf))


def _keys(board: Board, target: range) -> set[str]:
    return {key for at in target for key in board.keys_on[at]}


def _may_empty(board: Board, target: range) -> bool:
    return bool(keys := _keys(board, target)) and all(map(board.may_move, keys))


def _mib(board: Board, cards: Iterable[int]) -> int:
    return sum(board.cards[at].bookable_mib or 0 for at in cards)


def _ordered(
    board: Board, targets: Sequence[range], turn: int, chance: random.Random
) -> list[range]:
    def cost(target: range) -> tuple[float, float]:
        pods, mib = len(keys := _keys(board, target)), sum(map(board.size, keys))
        by_turn = (pods, mib), (mib, pods), (_mib(board, target), mib)
        return by_turn[turn] if turn < len(by_turn) else (chance.random(), 0)

    return sorted(targets, key=cost)


def _each(
    board: Board,
    targets: Sequence[range],
    target_of: Mapping[int, range],
    limit: float,
    helps: bool = True,
) -> Planning:
    steps = []
    for target in targets:
        if board.work >= limit or not _may_empty(board, target):
            continue
        start, cards = len(board.log), slice(target.start, target.stop)
        barred = board.is_barred[cards].copy()
        board.is_barred[cards] = True
        if evacuate(board, _keys(board, target), helps):
            moves = board.log[start:]
            # A pod with several cards may leave more than the target empty.
            left = {target_of.get(at) for each in moves for at in board.cards_of(each.before)}
            emptied = sorted(at for e in left if e and not _keys(board, e) for at in e)
            board.is_barred[emptied] = True
            steps.append(Step(moves, {board.cards[at].uuid: board.node_of[at] for at in emptied}))
        else:
            board.is_barred[cards] = barred
        yield
    return steps


def _trades(
    board: Board, targets: Sequence[range], idle: Sequence[range], target_of: Mapping[int, range]
) -> Planning:
    """Gives up one that is free for two or more, if they have at least as much memory."""
    steps, limit = [], board.work + _WORK_FOR_TRADES
    for free in sorted(idle, key=lambda each: -_mib(board, each)):
        if board.work >= limit or sum(_may_empty(board, each) for each in targets) < 2:
            break
        start, barred = len(board.log), board.is_barred.copy()
        board.is_barred[free.start : free.stop] = False
        parts = yield from _each(board, targets, target_of, limit)
        emptied = {uuid: node for each in parts for uuid, node in each.emptied.items()}
        mib = _mib(board, (board.at[node, uuid] for uuid, node in emptied.items()))
        if len(parts) > 1 and mib >= _mib(board, free):
            steps.append(Step(board.log[start:], emptied))
        else:
            board.undo(start)
            board.is_barred[:] = barred
    return steps
