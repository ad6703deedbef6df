"""Victims against brute force, which tries every set of pods on every node."""

import itertools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Alignment, TopologyPolicy
from gpuslice.core.model.requests import CpuWish, PodRequest, Request, Role
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import BestFit, Spread
from gpuslice.core.preemption.on_node import preempt_on
from gpuslice.core.preemption.search import VictimSearch
from gpuslice.core.preemption.victim_table import VictimTable
from gpuslice.core.preemption.victims import Budgets, Preemptor
from tests.builders import node
from tests.core.worlds import booking_of, some_node, some_pod

MOST_ON_A_NODE = 7
APPS = "abcdefgh"
POD = (("pods", 1),)


class ByLabel(Budgets):
    def __init__(self, **allowed):
        super().__init__()
        self.allowed = allowed

    def covering(self, booking):
        return tuple(value for _, value in booking.standing.labels if value in self.allowed)


def full_world(chance, count, idle=0):
    nodes = [some_node(chance, f"n{at}") for at in range(count)]
    nodes = [replace(each, others={"pods": chance.choice([4, 99, 99])}) for each in nodes]
    ledger = Ledger(nodes)
    for number in range(14 * count):
        name, pod = chance.choice(nodes).name, some_pod(chance, nodes * 3)
        found = place([ledger.state(name)], pod, chance.choice([BestFit(), Spread()]))
        is_full = len(ledger.bookings_on(name)) == MOST_ON_A_NODE
        if found and not is_full and not ledger.shortfalls(name, (("pods", 1),)):
            standing = Standing(
                priority=chance.choice([-5, 0, 0, 0, 10, 10, 50, 100]),
                started=number,
                idle=bool(idle) and chance.random() < idle,
                labels=frozenset({("app", chance.choice(APPS))}),
            )
            ledger.book(f"p{number}", booking_of(pod, found, standing=standing, others=POD))
    return nodes, ledger


def fits_without(ledger, name, pod, gone):
    left = {key: each for key, each in ledger.bookings_on(name).items() if key not in gone}
    machine = ledger.node(name)
    state = Ledger([machine], left).state(name)
    return len(left) < machine.others["pods"] and place([state], pod, BestFit()) is not None


def kubernetes_rank(ledger, keys, budgets):
    victims = sorted(
        map(ledger.booking, keys), key=lambda e: (-e.standing.priority, e.standing.started)
    )
    left, broken = dict(budgets.allowed), 0
    for victim in victims:
        for name in budgets.covering(victim):
            left[name] -= 1
            broken += left[name] < 0
    priorities = [each.standing.priority for each in victims]
    total = sum(each + 2**31 for each in priorities)
    working = sum(not each.standing.idle for each in victims)
    return broken, priorities[0], total, len(victims), working, -victims[0].standing.started


def brute_force(ledger, pod, priority, budgets):
    sets = []
    for name in ledger.names():
        lower = [k for k, e in ledger.bookings_on(name).items() if e.standing.priority < priority]
        if fits_without(ledger, name, pod, lower):
            for size in range(1, len(lower) + 1):
                for keys in itertools.combinations(lower, size):
                    sets.append((kubernetes_rank(ledger, keys, budgets), name, keys))
    return next(
        (rank for rank, n, keys in sorted(sets) if fits_without(ledger, n, pod, keys)), None
    )


def test_on_a_thousand_small_cases_no_victim_could_be_spared_and_brute_force_nearly_always_agrees():
    chance, seen = random.Random(20), Counter()
    while seen["cases"] < 1000:
        nodes, ledger = full_world(chance, chance.choice([1, 3, 6, 8]))
        budgets = ByLabel(**{app: chance.randrange(2) for app in APPS[: chance.choice([0, 2, 7])]})
        search = VictimSearch(ledger, budgets)
        for _ in range(20):
            pod, priority = some_pod(chance, nodes * 3), chance.choice([5, 60, 60, 200])
            if any(fits_without(ledger, each.name, pod, ()) for each in nodes):
                continue
            preemptor = Preemptor(request=pod, others=POD, priority=priority, now=0)
            found = search.cheapest(preemptor, None, lambda _: True)
            best = brute_force(ledger, pod, priority, budgets)
            assert (found is None) == (best is None)
            if found is None:
                seen["hopeless"] += 1
                continue
            name, victims = found.placement.node, set(found.victims)
            assert all(ledger.booking(key).standing.priority < priority for key in victims)
            assert fits_without(ledger, name, pod, victims)
            assert not any(fits_without(ledger, name, pod, victims - {key}) for key in victims)
            rank = kubernetes_rank(ledger, victims, budgets)
            assert rank[0] == best[0] or best[0] > 0, "a budget was broken though there was a way"
            seen.update(cases=1, best=rank == best, several=len(victims) > 1, broken=rank[0] > 0)
    print(seen)
    assert seen["best"] >= 0.95 * seen["cases"]
    assert min(seen["hopeless"], seen["several"], seen["broken"]) > 20


def test_among_equals_the_idle_go_first_as_brute_force_has_it():
    chance, seen = random.Random(21), Counter()
    while seen["cases"] < 200:
        nodes, ledger = full_world(chance, chance.choice([3, 8]), idle=0.3)
        search = VictimSearch(ledger, Budgets())
        for _ in range(20):
            pod = some_pod(chance, nodes * 3)
            preemptor = Preemptor(request=pod, others=POD, priority=60, now=0)
            if (found := search.cheapest(preemptor, None, lambda _: True)) and found.victims:
                rank = kubernetes_rank(ledger, found.victims, Budgets())
                best = brute_force(ledger, pod, 60, Budgets())
                seen.update(cases=1, best=rank[:5] == best[:5], idle=rank[4] < rank[3])
    print(seen)
    assert seen["best"] >= 0.95 * seen["cases"]
    assert seen["idle"] > 50


@pytest.mark.parametrize("seed", range(3))
def test_the_table_leaves_out_no_node_and_never_overstates_a_cost_as_the_ledger_changes(seed):
    chance = random.Random(seed)
    nodes, ledger = full_world(chance, 12)
    table, compared = VictimTable(ledger, Budgets()), 0
    for _ in range(60):
        pod = Preemptor(request=some_pod(chance, nodes), others=(), priority=60, now=0)
        leads = {lead.node: lead for lead in table.leads(pod.request, pod.priority)}
        for name in ledger.names():
            if (found := preempt_on(ledger, name, pod, Budgets())) and found.victims:
                lead, compared = leads[name], compared + 1
                assert (lead.top_priority, lead.victims) <= (
                    found.cost.top_priority,
                    len(found.victims),
                )
        machine = chance.choice(nodes)
        if keys := list(ledger.bookings_on(machine.name)):
            ledger.release(chance.choice(keys))
        ledger.remove_node(machine.name) if chance.random() < 0.2 else ledger.set_node(machine)
    assert compared > 30


def share(mib=None, cpu=0, **fields):
    return PodRequest(requests=(Request(container="c", memory_mib=mib, **fields),), cpu_milli=cpu)


def filled(machine, **pods):
    """Each pod is a request and its standing, and they are placed in order."""
    ledger = Ledger([machine])
    for key, (request, standing) in pods.items():
        found = place(ledger.states(), request, BestFit())
        ledger.book(key, booking_of(request, found, standing=Standing(**standing)))
    return ledger


def preempted(ledger, request, priority=10, **options):
    pod = Preemptor(request=request, others=(), priority=priority, now=1000, **options)
    found = preempt_on(ledger, "a", pod, Budgets())
    return found and (set(found.victims), set(found.leaving))


def test_the_victims_are_on_the_one_card_that_needs_fewest():
    small = {f"small{n}": (share(2000), {"started": 9}) for n in range(4)}
    ledger = filled(node(8000, 8000), large=(share(8000), {"started": 1}), **small)
    assert preempted(ledger, share(8000)) == ({"large"}, set())
    assert preempted(ledger, share(3000), priority=0) is None


def test_one_victim_that_has_both_the_cpu_and_the_card_is_preferred_to_two():
    ledger = filled(
        replace(node(8000, 8000), cpu_milli=8000),
        both=(share(cpu=4000), {"started": 1}),
        card=(share(), {"started": 2}),
        cpu=(PodRequest(cpu_milli=4000), {"started": 3}),
    )
    assert preempted(ledger, share(cpu=4000)) == ({"both"}, set())


@pytest.mark.parametrize(
    ("standing", "outcome"),
    [
        ({"priority": 0, "leaves_at": 5000}, (set(), {"ending"})),
        ({"priority": 99, "leaves_at": 1030}, (set(), {"ending"})),
        ({"priority": 99, "leaves_at": 5000}, ({"running"}, set())),
        ({"priority": 0, "leaves_at": 100}, ({"running"}, set())),  # it is stuck
    ],
)
def test_a_terminating_pod_is_waited_for_in_the_place_of_a_new_victim(standing, outcome):
    ledger = filled(node(8000, 8000), ending=(share(), standing), running=(share(), {}))
    assert preempted(ledger, share()) == outcome


def test_nobody_is_evicted_whom_the_pod_needs_or_who_is_not_kubernetes_to_end():
    ledger = filled(node(8000, 8000), fixed=(share(), {"evictable": False}), peer=(share(), {}))
    assert preempted(ledger, share()) == ({"peer"}, set())
    assert preempted(ledger, share(), needs=lambda _: True) is None
    assert preempted(ledger, share(), evicts=False) is None


def test_nobody_is_evicted_on_a_node_where_a_pods_cards_are_not_known():
    ledger = filled(node(8000), victim=(share(), {}))
    ledger.book("unknown", Booking(owner="x", node="a", cards_unknown=True))
    assert preempted(ledger, share()) is None


def test_a_victims_exclusive_cpus_count_as_freed():
    pinned = replace(share(1000), cpu_wishes=(CpuWish(4, Role.APP, True),))
    alignment = Alignment(policy=TopologyPolicy.SINGLE_NUMA_NODE, cpus={0: 4}, free_cpus={0: 4})
    machine = replace(node(8000, numa=0), alignment=alignment)
    ledger = filled(machine, other=(share(1000), {}), pinned=(pinned, {}))
    assert preempted(ledger, pinned) == ({"pinned"}, set())
    counted = replace(alignment, free_cpus={0: 0}, counted=("pinned",))
    ledger.set_node(replace(machine, alignment=counted))
    assert preempted(ledger, pinned) == ({"pinned"}, set())


def test_the_search_follows_a_budget_that_is_used_up_and_then_lets_one_go_again():
    ledger = Ledger(node(8000, name=f"n{at}") for at in range(40))
    for at, state in enumerate(ledger.states()):
        labels = frozenset({("app", "b" if at == 0 else "a")})
        standing = Standing(priority=5 if at == 0 else 0, started=at, labels=labels)
        found = place([state], share(), BestFit())
        ledger.book(f"p{at}", booking_of(share(), found, standing=standing))
    search = VictimSearch(ledger, budgets := ByLabel(a=1))
    pod = Preemptor(request=share(), others=(), priority=10, now=0)
    for budgets.allowed["a"], victim in ((1, "p39"), (0, "p0"), (1, "p39")):
        assert search.cheapest(pod, None, lambda _: True).victims == (victim,)
