"""The ledger's charges, and placement under limits on parts of cards."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import NO_CHARGE, ONE_CARD, Allowance, Metered
from gpuslice.core.placing.one_node import place, placements
from gpuslice.core.placing.policies import BestFit, FirstFit
from tests.core.test_placer import events
from tests.core.worlds import booking_of, some_node, some_pod


@pytest.mark.parametrize("seed", range(3))
def test_charges_are_those_of_todays_bookings_on_todays_cards(seed):
    chance = random.Random(seed)
    nodes = [some_node(chance, f"n{at}") for at in range(5)]
    ledger, booked, compared = Ledger(nodes), {}, 0
    for _ in range(300):
        key, pod = str(chance.randrange(20)), some_pod(chance, nodes)
        standing = Standing(priority=chance.randrange(3), promised=chance.random() < 0.3)
        if chance.random() < 0.1:
            ledger.remove_node(chance.choice(nodes).name)
        elif chance.random() < 0.3:
            ledger.set_node(some_node(chance, chance.choice(nodes).name))
        elif found := place(ledger.states(), pod, FirstFit()):
            booked[key] = replace(booking_of(pod, found), namespace="ml", standing=standing)
            ledger.book(key, booked[key])
        elif booked.pop(key, None):
            ledger.release(key)
        if chance.random() < 0.3:
            priority, total = chance.choice([None, 1, 2]), NO_CHARGE
            for each in booked.values():
                if not (each.standing.promised and each.standing.priority < (priority or 0)):
                    node = ledger.node(each.node)
                    total = total.plus(charge(each.grants, node.cards if node else ()))
            assert ledger.charges("ml", priority).get(frozenset(), NO_CHARGE) == total
            compared += total != NO_CHARGE
    for key in booked:
        ledger.release(key)
    assert (ledger.charges("ml"), compared > 50) == ({}, True)


@pytest.mark.parametrize("seed", range(3))
def test_the_index_finds_every_node_on_which_a_quota_admits_the_pod(seed):
    chance, outcomes = random.Random(seed), Counter()
    for placer, free, among, states in events(seed, BestFit()):
        metered = chance.choice([Metered.CARDS, Metered.MEMORY_PERCENT, Metered.SLOTS])
        limit = 1 if metered is Metered.SLOTS else int(ONE_CARD * chance.choice([0.1, 0.3, 1, 2]))
        pod = replace(free, allowances=(allowance := Allowance("quota q", metered, limit, 0),))
        possible = [each.node for each in placements(states, pod, FirstFit())]
        assert placer.fitting(pod, among) == possible
        if found := placer.place(pod, among):
            node = next(each for each in states if each.name == found.node)
            assert allowance.admits(charge(found.grants, [each.card for each in node.cards]))
        assert bool(found) == bool(possible)
        outcomes[bool(found), bool(placer.place(free, among))] += 1
    assert min(outcomes[True, True], outcomes[False, True]) > 20
