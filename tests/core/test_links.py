import random
from itertools import combinations

import pytest
from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.cards import Node
from gpuslice.core.model.requests import CardFilter, Numa, PodRequest, Request
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import BestFit
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import container, linked_node
from tests.conftest import CHECKOUT
from tests.core.desk import Desk

MATRICES = sorted((CHECKOUT.parent / "shared/data/nvidia-smi/topo").glob("*.txt"))
WORTH = {"SYS": 1, "NODE": 2, "PHB": 3, "PXB": 4, "PIX": 5} | {f"NV{n}": 10 * n for n in range(19)}
PAIRS = ["X SYS NV4 SYS", "SYS X SYS NV4", "NV4 SYS X SYS", "SYS NV4 SYS X"]


def assert_best(machine, free, size, numa):
    rows = [card.links.split() for card in machine.cards]

    def merit(chosen):
        on_one_node = numa is Numa.PREFER and len({machine.cards[at].numa for at in chosen}) == 1
        return on_one_node, sum(WORTH[rows[a][b]] for a, b in combinations(chosen, 2))

    only = CardFilter(uuids=tuple(machine.cards[at].uuid for at in free))
    pod = PodRequest(requests=(Request(container="c", cards=size),), filter=only, numa=numa)
    chosen = [grant.index for grant in place(Ledger([machine]).states(), pod, BestFit()).grants]
    assert (len(set(chosen) & set(free)), merit(chosen)) == (
        size,
        max(map(merit, combinations(free, size))),
    )


@pytest.mark.parametrize("path", MATRICES, ids=lambda path: path.stem)
@pytest.mark.parametrize("numa", [Numa.PREFER, Numa.NONE])
def test_on_real_machines_every_choice_equals_brute_force(path, numa):
    (machine,) = read_cluster([path]).nodes.values()
    for count in range(2, len(machine.cards) + 1):
        for free in combinations(range(len(machine.cards)), count):
            for size in range(2, count + 1):
                assert_best(machine, free, size, numa)


@pytest.mark.parametrize("seed", range(30))
def test_on_random_machines_of_up_to_16_cards_the_choice_equals_brute_force(seed):
    chance = random.Random(seed)
    count = chance.choice([4, 8, 12, 16])
    links = {
        pair: chance.choice(["SYS", "NODE", "PIX", "NV1", "NV2"])
        for pair in combinations(range(count), 2)
    }
    rows = [
        " ".join(links.get((min(a, b), max(a, b)), "X") for b in range(count)) for a in range(count)
    ]
    machine = linked_node(rows, [chance.randrange(2) for _ in rows])
    for numa in (Numa.PREFER, Numa.NONE):
        free = chance.sample(range(count), chance.randint(count - 2, count))
        assert_best(machine, free, chance.randint(2, len(free)), numa)


def test_small_requests_leave_an_nvlink_pair_whole():
    for small in (container(gpu=1), container(memory=9000)):
        desk = Desk(linked_node(PAIRS))
        assert [desk.add(small), desk.add(small), desk.add(container(gpu=2))] == [[0], [2], [1, 3]]


def test_a_few_stray_mib_do_not_outweigh_a_pair():
    cards = list(linked_node(PAIRS).cards)
    cards[1] = replace(cards[1], unmanaged_mib=3)
    desk = Desk(Node("a", tuple(cards)))
    assert [desk.add(9000), desk.add(9000)] == [[1], [3]]


def test_behind_a_switch_small_requests_fill_one_numa_node_first():
    rows = [" ".join("X" if a == b else "NV12" for b in range(8)) for a in range(8)]
    desk = Desk(linked_node(rows, [0, 1] * 4))
    assert [desk.add(container(gpu=n)) for n in (1, 2, 1, 4)] == [[0], [2, 4], [6], [1, 3, 5, 7]]


def test_among_nodes_one_numa_node_and_then_better_links_come_before_the_policy():
    split, slow = linked_node(["X NV4", "NV4 X"], [0, 1]), linked_node(["X PIX", "PIX X"], name="b")
    desk = Desk(split, slow, linked_node(PAIRS, name="c"))
    assert [desk.add(container(gpu=2)) and desk.last.node for _ in range(4)] == list("ccba")


def test_the_search_goes_on_to_worse_sets_when_a_later_container_needs_it():
    rows = [
        " ".join("X" if a == b else "NV2" if max(a, b) < 4 else "SYS" for b in range(10))
        for a in range(10)
    ]
    cards = [
        replace(card, total_mib=16000 if card.index else 30000) for card in linked_node(rows).cards
    ]
    desk = Desk(Node("a", tuple(cards)))
    assert desk.add(container("many", gpu=4), container("large", 20000)) == [1, 2, 3, 4, 0]


def test_beyond_16_cards_the_least_connected_are_left_out_of_the_comparison():
    rows = [
        " ".join("X" if a == b else "NV2" if min(a, b) >= 20 else "SYS" for b in range(24))
        for a in range(24)
    ]
    assert Desk(linked_node(rows)).add(container(gpu=4)) == [20, 21, 22, 23]


def test_links_that_make_no_sense_count_as_unknown():
    assert Desk(linked_node(["X NV", "?", "- - X NV1", "NV1 - NV1 X"])).add(container(gpu=2)) == [
        2,
        3,
    ]


def test_a_card_that_a_stranger_has_filled_leaves_its_pair_broken():
    cards = list(linked_node(PAIRS).cards)
    cards[3] = replace(cards[3], unmanaged_mib=15000)
    desk = Desk(Node("a", tuple(cards)))
    assert [desk.add(container(gpu=n)) for n in (1, 2)] == [[1], [0, 2]]
    spread = {"gpuslice.io/policy": "spread"}
    assert Desk(Node("a", tuple(cards))).add(500, annotations=spread) == [1]
