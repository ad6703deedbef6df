"""Small random clusters, and the most cards that any moves could free on each.

The search shares no code with the planner: it has its own sums and its own rule for spreading.
"""

import random
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from gpuslice.core.defrag.moves import Aim, Goal, Mobility, Move
from gpuslice.core.defrag.planner import plan
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.grants import grant_for
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.queueing.waiters import Scope, Waiter

CPU = 8
Places = tuple[int, ...]  # each pod's card


class Tenant(NamedTuple):
    gib: int
    compute: int
    cpu: int
    workload: str
    nodes: tuple[str, ...] | None  # that its selector allows
    is_movable: bool


@dataclass(slots=True, eq=False, kw_only=True)
class _Selective(Waiter):
    nodes: tuple[str, ...] | None

    def scope(self, within: Set[str] | None = None) -> Scope:
        return Scope(self.request, self.nodes)


class Case(NamedTuple):
    cards: tuple[tuple[str, int], ...]  # each one's node and GiB
    pods: tuple[Tenant, ...]
    places: Places

    def has_room(self, places: Places, pod: int, card: int) -> bool:
        tenant, (node, gib) = self.pods[pod], self.cards[card]
        others = [(self.pods[n], at) for n, at in enumerate(places) if n != pod]
        return (
            (tenant.nodes is None or node in tenant.nodes)
            and tenant.gib + sum(e.gib for e, at in others if at == card) <= gib
            and tenant.compute + sum(e.compute for e, at in others if at == card) <= 100
            and tenant.cpu + sum(e.cpu for e, at in others if self.cards[at][0] == node) <= CPU
        )

    def allows(self, places: Places, pod: int, card: int) -> bool:
        """Whether the pod can move to the card now."""
        tenant, node = self.pods[pod], self.cards[card][0]
        if not tenant.is_movable or places[pod] != self.places[pod] or card == places[pod]:
            return False
        alike = [at for n, at in enumerate(places) if self.pods[n].workload == tenant.workload]
        half, by_node = -(-len(alike) // 2), Counter(self.cards[at][0] for at in alike)
        if alike.count(card) >= half or (
            node != self.cards[places[pod]][0] and by_node[node] >= half
        ):
            return False
        return self.has_room(places, pod, card)

    def after(self, moves: list[Move]) -> Places | None:
        """None if one of the moves is not allowed."""
        places = self.places
        for move in moves:
            pod, card = int(move.key), int(move.to.grants[0].uuid)
            if not self.allows(places, pod, card):
                return None
            places = (*places[:pod], card, *places[pod + 1 :])
        return places

    def freed(self, places: Places) -> int:
        return len(set(self.places)) - len(set(places))

    def best(self) -> dict[int, int]:
        """The fewest moves for each number of cards freed, by every order of every set of moves."""
        fewest, level, moves = {0: 0}, {self.places}, 0
        while level:
            moves += 1
            level = {
                (*places[:pod], card, *places[pod + 1 :])
                for places in level
                for pod in range(len(self.pods))
                if self.pods[pod].is_movable and places[pod] == self.places[pod]
                for card in range(len(self.cards))
                if self.allows(places, pod, card)
            }
            for places in level:
                fewest.setdefault(self.freed(places), moves)
        return fewest

    def as_planned(self) -> tuple[Ledger, Mobility]:
        cards = [
            Card(index=at, uuid=str(at), model="L4", total_mib=1024 * gib)
            for at, (_, gib) in enumerate(self.cards)
        ]
        names = dict.fromkeys(node for node, _ in self.cards)
        ledger = Ledger(
            Node(name, tuple(c for c in cards if self.cards[c.index][0] == name), 1000 * CPU)
            for name in names
        )
        waiters = {}
        for number, (pod, at) in enumerate(zip(self.pods, self.places, strict=True)):
            asked = Request(container="main", memory_mib=1024 * pod.gib, compute=pod.compute)
            booking = Booking(
                owner=(key := str(number)),
                node=self.cards[at][0],
                grants=(grant_for(asked, cards[at]),),
                cpu_milli=1000 * pod.cpu,
                standing=Standing(workload=pod.workload),
            )
            ledger.book(key, booking)
            request = PodRequest(requests=(asked,), cpu_milli=booking.cpu_milli)
            if pod.is_movable:
                waiters[key] = _Selective(
                    key=key, request=request, booking=booking, arrival=0, nodes=pod.nodes
                )
        return ledger, Mobility(keys=waiters.keys(), replacement=waiters.get)


def case(seed: int, most_pods: int = 7) -> Case:
    """Three to six cards on up to three nodes. Every other case has cards of several sizes."""
    chance = random.Random(seed)
    names, sizes = "abc"[: chance.randint(1, 3)], (16, 24, 40) if seed % 2 else (24,)
    count = chance.randint(3, 6)
    cards = tuple(sorted((chance.choice(names), chance.choice(sizes)) for _ in range(count)))
    made = Case(cards, (), ())
    for number in range(chance.randint(4, most_pods)):
        tenant = Tenant(
            gib=chance.choice((2, 4, 6, 8, 10, 12, 14, 18)),
            compute=chance.choice((0, 0, 0, 30, 60)),
            cpu=chance.choice((0, 1, 1, 2, 3)),
            workload=chance.choice(("web", "api", f"own{number}", f"own{number}")),
            nodes=tuple(chance.sample(names, len(names) // 2 + 1))
            if chance.random() < 0.2
            else None,
            is_movable=chance.random() < 0.85,
        )
        tried = made._replace(pods=(*made.pods, tenant))
        if open_ := [at for at in range(count) if tried.has_room(made.places, len(made.pods), at)]:
            made = tried._replace(places=(*made.places, chance.choice(open_)))
    return made


class Judged(NamedTuple):
    freed: int
    best: int
    moves: int
    fewest: int  # that free as many cards
    needless: int  # moves without which the rest would free as many


def judged(made: Case) -> Judged:
    steps = plan(*made.as_planned(), Goal(Aim.CARDS))
    moves, best = [move for step in steps for move in step.moves], made.best()
    places = made.after(moves)
    assert places is not None, "a planned move is not allowed"
    freed = made.freed(places)
    without = (made.after(moves[:at] + moves[at + 1 :]) for at in range(len(moves)))
    needless = sum(each is not None and made.freed(each) >= freed for each in without)
    return Judged(freed, max(best), len(moves), best[freed], needless)
