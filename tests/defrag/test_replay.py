"""Moves on simulated time."""

from dataclasses import replace

from gpuslice.core.defrag.moves import Aim
from gpuslice.core.defrag.rules import DefragRules
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.placing.policies import SPREAD
from gpuslice.offline.arrivals import Arrival, Arrivals
from gpuslice.offline.moves.simulated import Moves
from gpuslice.offline.queue_replay import Contender, run_queue
from tests.builders import node


def test_a_move_ends_a_large_pods_wait_once_the_old_room_is_free():
    share = PodRequest(requests=(Request(container="main", memory_mib=4000),))
    whole = PodRequest(requests=(Request(container="main"),))
    pods = [Arrival(0, share, 10_000), Arrival(0, share, 10_000), Arrival(2000, whole, 100)]
    plain = Contender(name="", policy=SPREAD)

    def outcome(may_move):
        moves = Moves(rules=DefragRules(aim=Aim.POD), may_move=lambda _: may_move)
        found = run_queue([node(16000, 16000)], Arrivals(pods, 3000), replace(plain, moves=moves))
        return found.moves, found.fates[2].waited

    assert outcome(False) == (0, 8000)
    assert outcome(True) == (1, 100 + 30)  # the next round, and the grace period
