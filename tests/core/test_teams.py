"""Guarantees, borrowing and weights."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuslice.core.ledger.teams import Terms, card_memory
from gpuslice.core.model.gangs import Gang
from gpuslice.core.model.requests import PodRequest, Request
from gpuslice.core.preemption.rights import SYSTEM_CRITICAL
from gpuslice.core.queueing.holds import HoldRules
from gpuslice.core.queueing.seating import Seating
from tests.builders import node
from tests.core.cycles import World

CARD = 8000


def shared(cards, **terms):
    """A number is a guarantee, in cards."""
    world = World(node(*[CARD] * cards))
    world.cycle.set_terms(
        {team: Terms(e * CARD) if isinstance(e, int) else e for team, e in terms.items()}
    )
    return world


def fill(world, team, count, **options):
    for number in range(count):
        world.start(f"{team}{number}", team=team, **options)


def test_an_idle_guarantee_is_lent_and_comes_back_whatever_the_priority():
    world = shared(4, a=2, b=2)
    fill(world, "b", 4, priority=1000)
    world.now += 60
    for number in range(3):
        world.arrive(f"a{number}", team="a")
    assert (world.run(), len(world.evicted)) == ([], 2)
    world.end_victims()
    world.arrive("again", team="b", priority=1000)
    assert (world.run(), len(world.evicted)) == (["a0", "a1"], 2)


def test_a_borrower_has_its_minimum_runtime_and_nobody_slips_in_meanwhile():
    world = shared(1, a=1)
    world.start("young", 4000, team="b")
    world.now = 20
    world.arrive("owed", team="a")
    world.arrive("later", 4000, team="b")
    assert (world.run(), world.evicted) == ([], [])
    while not world.evicted:
        world.now = world.cycle.wakes_at()
        assert world.run() == []
    assert (world.now, world.evicted) == (60, ["young"])
    world.end_victims()
    assert world.run() == ["owed"]


@pytest.mark.parametrize(
    ("holder", "waiter"),
    [({"priority": SYSTEM_CRITICAL}, {}), ({}, {"preempts": False})],
)
def test_nothing_is_reclaimed_from_a_critical_pod_or_for_one_that_never_preempts(holder, waiter):
    world = shared(1, a=1)
    world.start("b0", team="b", **holder)
    world.now += 60
    world.arrive("a0", team="a", **waiter)
    assert (world.run(), world.evicted) == ([], [])


def test_a_pod_that_would_take_its_team_over_the_guarantee_reclaims_nothing():
    world = shared(1, a=Terms(CARD - 1))
    world.start("b0", team="b")
    world.now += 60
    world.arrive("a0", team="a")
    assert (world.run(), world.evicted) == ([], [])


@pytest.mark.parametrize(("barred", "seconds"), [(1, 5), (40, 8)])
def test_pods_that_guarantees_keep_out_are_tried_less_often_the_more_that_costs(barred, seconds):
    world = World(*(node(CARD, name=f"n{at}") for at in range(100)))
    fill(world, "a", 100, wants=CARD - 1000)
    world.start("small", 1000, team="a")
    world.cycle.set_terms({"a": Terms(100 * CARD)})
    for number in range(barred):
        world.arrive(f"high{number}", 2000 + number, team="b", priority=1)
    assert (world.run(), world.evicted) == ([], [])
    world.end("small")
    world.cycle.teams.catch_up(world.now)
    assert world.cycle.wakes_at() == world.now + seconds


def test_priority_takes_what_a_team_has_borrowed_and_no_more():
    world = shared(4, a=2)
    fill(world, "a", 4)
    for number in range(3):
        world.arrive(f"high{number}", team="b", priority=SYSTEM_CRITICAL)
    world.arrive("own", team="a", priority=1)
    world.run()
    evictors = [key for key, each in world.cycle.promises.items() if each.victims]
    assert sorted(evictors) == ["high0", "high1", "own"]


def contest(world, key, gangs=False):
    """Each team has a small pod within its guarantee, and a large important one beyond it."""
    team, size = key.split("-")[:2]
    if size == "small":
        world.arrive(key, 5000, team=team)
    else:
        world.arrive(key, team=team, priority=1, gang=Gang(key, 1) if gangs else None)


def contested_card(gangs=False):
    world = World(node(CARD), node(CARD, name="b"))
    world.cycle.set_terms({"a": Terms(5000), "b": Terms(5000)})
    world.start("fixed", team="c", priority=SYSTEM_CRITICAL)
    for key in ("a-large", "b-large", "a-small", "b-small", "a-large-too"):
        contest(world, key, gangs)
        world.run()
    return world


@pytest.mark.parametrize("gangs", [False, True])
def test_a_team_does_not_reclaim_room_that_its_own_larger_pod_would_take_and_lose_again(gangs):
    world = contested_card(gangs)
    for _ in range(30):
        world.now += 30
        for key in filter(world.ledger.booking, world.evicted):
            world.end(key)
            contest(world, f"{key}-again", gangs)
        world.run()
    assert world.evicted == []
    world.cycle.remove("b-large")
    world.now = world.cycle.wakes_at()
    assert (world.run(), world.evicted) == ([], ["a-large"])


def test_pods_that_take_kept_room_from_each_other_in_a_circle_come_to_rest(monkeypatch):
    monkeypatch.setattr(Seating, "_is_in_vain", lambda *_: False)
    world = contested_card()
    world.now += 60
    kept = []
    for _ in range(60):
        world.cycle.wake()
        world.run()
        kept += world.cycle.promises.values()
    assert world.evicted == ["a-large"]
    assert (len(set(kept[:5])), len(set(kept[-5:]))) == (5, 1)


def test_a_team_takes_its_guarantee_back_before_it_evicts_its_own_pods():
    world = shared(2, a=2)
    world.start("own", team="a")
    world.start("borrower", team="b", priority=5)
    world.now += 60
    world.arrive("high", team="a", priority=10)
    assert (world.run(), world.evicted) == ([], ["borrower"])


@pytest.mark.parametrize(("guarantee", "victims"), [(3, 3), (2, 0)])
def test_a_gang_reclaims_only_if_all_of_it_is_within_the_guarantee(guarantee, victims):
    world = shared(4, a=guarantee)
    fill(world, "b", 4)
    world.now += 60
    world.gang("g", 3, team="a")
    assert (world.run(), len(world.evicted)) == ([], victims)


def test_a_gang_whose_first_member_has_no_card_reclaims():
    world = shared(1, a=1)
    fill(world, "b", 1)
    world.now += 60
    world.arrive("head", PodRequest(cpu_milli=1), team="a", gang=Gang("g", 2))
    world.arrive("worker", team="a", gang=Gang("g", 2))
    assert (world.run(), world.evicted) == ([], ["b0"])


def test_a_gang_larger_than_the_guarantee_does_not_go_first_for_it():
    world = shared(2, a=1)
    world.gang("g", 2, team="a")
    world.arrive("high", team="b", priority=10, preempts=False)
    assert world.run() == ["high"]


def test_a_borrowed_pod_goes_before_a_less_important_gang_that_is_mostly_guaranteed():
    world = shared(4, a=1, b=3)
    world.gang("g", 3, team="b")
    world.run()
    world.start("extra", team="b", priority=1)
    world.now += 60
    world.arrive("owed", team="a")
    assert (world.run(), world.evicted) == ([], ["extra"])


def test_a_gang_without_cards_is_not_evicted_for_a_guarantee():
    world = World(replace(node(CARD, CARD), cpu_milli=2000))
    world.cycle.set_terms({"a": Terms(CARD)})
    world.gang("g", 2, PodRequest(cpu_milli=1000), team="b")
    world.run()
    fill(world, "b", 1)
    world.now += 60
    world.arrive("owed", PodRequest(requests=(Request(container="c"),), cpu_milli=1), team="a")
    assert (world.run(), world.evicted) == ([], [])


def test_guarantees_that_add_up_to_more_than_the_cluster_are_scaled_down():
    world = shared(4, a=6, b=2)
    fill(world, "b", 4)
    world.now += 60
    for number in range(4):
        world.arrive(f"a{number}", team="a")
    world.run()
    assert [world.cycle.teams.guarantee(team) for team in "ab"] == [3 * CARD, CARD]
    assert len(world.evicted) == 3


def backlog(world, teams, pods):
    for team in teams:
        for number in range(pods):
            world.arrive(f"{team}{world.now}-{number}", team=team)
    return world.run()


def test_spare_room_goes_by_weight_and_without_any_terms_by_arrival():
    assert Counter(key[0] for key in backlog(shared(8, b=Terms(weight=3)), "ab", 8)) == {
        "a": 2,
        "b": 6,
    }
    assert Counter(key[0] for key in backlog(shared(8), "ab", 8)) == {"a": 8}


def test_a_team_that_has_lately_had_it_all_gets_less():
    world = shared(8, a=Terms())
    first = backlog(world, "a", 8)
    world.now += 4 * 3600
    for key in first:
        world.end(key)
    placed = Counter(key[0] for key in backlog(world, "ab", 8))
    assert placed["a"] < placed["b"]


class Watched(World):
    """Checks each eviction against the ledger, by sums of its own."""

    def use(self, team):
        bookings = (
            e for name in self.ledger.names() for e in self.ledger.bookings_on(name).values()
        )
        live = (e for e in bookings if e.standing.leaves_at is None and not e.standing.promised)
        return sum(card_memory(each) for each in live if each.namespace == team)

    def run(self):
        self.last = None
        return super().run()

    def on_eviction(self, promise, victim):
        taker, loser, owed = promise.waiter.team, victim.namespace, self.cycle.teams.guarantee
        self.seen[promise.reclaims, taker == loser] += 1
        if (decided := promise.waiter.gang or promise) is not self.last:
            self.last, self.before = decided, {team: self.use(team) for team in "abcd"}
        if taker == loser:
            return
        assert self.before[loser] > owed(loser) or not owed(loser)
        if not promise.reclaims:
            assert self.use(loser) - card_memory(victim) >= owed(loser)
            return
        assert self.now - victim.standing.started >= 60
        # The taker ends up borrowing nothing, so it is never above the team that it took from.
        assert self.use(taker) + card_memory(promise.booking) <= owed(taker)


@pytest.mark.parametrize("seed", range(25))
def test_a_team_within_its_guarantee_is_never_evicted_for_another_and_all_comes_to_rest(seed):
    chance = random.Random(seed)
    world = Watched(*(node(CARD, CARD, name=f"n{at}") for at in range(6)), holds=HoldRules())
    world.seen, running, asks = Counter(), [], {}
    guarantees = [chance.choice([0, 12_000, 24_000, 40_000]) for _ in "ab"] + [24_000, 0]
    world.cycle.set_terms(
        {t: Terms(g, chance.randint(1, 3)) for t, g in zip("abcd", guarantees, strict=True)}
    )

    def submit(name, size, wants, priority, team):
        options = {"priority": priority, "team": team}
        if size == 1:
            world.arrive(name, wants, **options)
        for key in world.gang(f"{name}-", size, wants, **options) if size > 1 else [name]:
            asks[key] = name, (size, wants, priority, team)

    def advance(seconds, end_rate):
        world.now += seconds
        gone = {asks[k][0] for k in running if k in world.evicted or chance.random() < end_rate}
        ended = [key for key in running if asks[key][0] in gone]
        for key in ended:
            running.remove(key)
            world.end(key)
        for name, ask in dict(asks[key] for key in ended if key in world.evicted).items():
            submit(f"{name}+", *ask)  # as its controller would
        running.extend(world.run())
        assert not any(card.oversold for state in world.ledger.states() for card in state.cards)

    for number in range(120):
        team = chance.choice("abcd" if number > 40 else "ad")
        wants = chance.choice([None, 2000, 5000])
        submit(f"p{number}", chance.choice([1, 1, 1, 3]), wants, chance.choice([0, 0, 10]), team)
        advance(chance.choice([0, 5, 30]), 0.02)
    for _ in range(40):
        advance(30, 0)
    evictions = len(world.evicted)
    for _ in range(40):
        advance(30, 0)
    assert len(world.evicted) == evictions
    assert world.seen.total() > 0
