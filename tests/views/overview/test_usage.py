"""Peaks and counts over time, and the agent's report of them."""

import random
from types import SimpleNamespace

import pytest

from gpuslice.agent.usage.latest import LatestUsage
from gpuslice.agent.usage.meter import Usage
from gpuslice.core.model.grants import Grant, peak, shares
from gpuslice.core.model.requests import Role
from gpuslice.core.model.usage import CardUsage, History, NodeUsage, Sample, TenantUsage
from gpuslice.files import stored
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.kube.annotations import USAGE, may_replace, usage_text
from gpuslice.kube.objects import Lease, Metadata
from tests.builders import cards, mig_node

(CARD,) = cards(8000)


def sample(mib, **fields):
    used = None if mib is None else mib << 20
    return Sample(uid="u", container="c", card=CARD.uuid, used_bytes=used, **fields)


def step(history, now, *samples):
    (found,) = history.see(samples, {"u"}, now)[CARD.uuid]
    return found


def test_the_peak_is_the_most_that_the_host_or_the_limiter_has_seen():
    history = History()
    assert step(history, 0, sample(500)).peak_mib == 500
    assert step(history, 2, sample(300, peak_bytes=400 << 20)).peak_mib == 500
    found = step(history, 4, sample(300, peak_bytes=(900 << 20) + 1))
    assert (found.used_mib, found.peak_mib, found.seconds) == (300, 901, 4)


def test_a_gap_is_unknown_keeps_the_peak_and_is_not_time_measured():
    history = History()
    for now in (-10, -5, 0):
        step(history, now, sample(500, compute=40))
    gap = step(history, 10)
    assert (gap.used_mib, gap.compute, gap.peak_mib, gap.peak_compute) == (None, None, 500, 40)
    assert [step(history, now, sample(1)).seconds for now in (1000, 1003)] == [10, 13]
    assert history.see([], set(), 1005) == {}
    assert step(history, 1006, sample(1)).peak_mib == 1


def test_compute_is_a_mean_over_ten_seconds():
    history = History()
    found = [step(history, 2 * n, sample(1, compute=100 * (n in (0, 5)))) for n in range(11)]
    assert [each.compute for each in found] == [100, 50, 33, 25, 20, 20, 20, 20, 20, 20, 0]
    assert [each.peak_compute for each in found] == [None] * 5 + [20] * 6


def test_refusals_never_go_back():
    history = History()
    counts = [step(history, 0, sample(1, refusals=n)).refused for n in (None, 2, 3, 0, 1)]
    assert counts == [None, 2, 3, 3, 4]


class Agent:
    def __init__(self):
        self.now = 0
        alone = SimpleNamespace(sharers_of=lambda *_: ())
        self.guard = SimpleNamespace(cards=(CARD,), records={"u": None}, tenants=alone)
        self.log = LatestUsage(self.guard, lambda: self.now)

    def measure(self, mib, **fields):
        self.log.see_cards([Reading(CARD, (mib + 100) << 20, {}, busy_percent=7)])
        facts = {"pod": "u", "container": "c", "card": CARD, "limit_bytes": None, "source": None}
        self.log.see(
            [
                Usage(
                    used_bytes=mib << 20,
                    listed_bytes=mib << 20,
                    sample=sample(mib, **fields),
                    **facts,
                )
            ]
        )

    def card(self):
        return self.log.current().cards[0]


def lease_with(text):
    return Lease(Metadata(name="a", annotations={USAGE: text}))


def test_a_restarted_agent_goes_on_from_its_lease():
    before, after = Agent(), Agent()
    before.measure(5000, refusals=2)
    before.now = 9
    before.measure(10, refusals=2)
    after.log.recover(lease_with(usage_text(before.log.current())))
    assert after.card().tenants[0].peak_mib == 5000
    after.measure(20, refusals=2)
    (tenant,) = after.card().tenants
    assert (tenant.used_mib, tenant.peak_mib, tenant.refused, tenant.seconds) == (20, 5000, 2, 9)


@pytest.mark.parametrize(("text", "replaced"), [("{", True), ('{"version": 2}', False)])
def test_only_a_newer_report_is_left_alone(text, replaced):
    agent, lease = Agent(), lease_with(text)
    agent.log.recover(lease)
    assert agent.card().tenants == ()
    assert may_replace(lease.metadata, USAGE, NodeUsage) == replaced


def test_old_figures_turn_unknown_and_a_released_pod_is_gone_at_once():
    agent = Agent()
    agent.measure(500)
    card = agent.card()
    assert (card.used_mib, card.compute, card.tenants[0].used_mib) == (600, 7, 500)
    agent.now = 16
    assert (agent.card().used_mib, agent.card().tenants[0].used_mib) == (None, None)
    agent.guard.records.clear()
    assert agent.card().tenants == ()


def test_the_fullest_node_cannot_make_its_heartbeat_too_large():
    tenants = tuple(TenantUsage(uid="u" * 36, container="c" * 63, used_mib=n) for n in range(256))
    usage = NodeUsage(cards=tuple(CardUsage(uuid=str(n), tenants=tenants) for n in range(16)))
    text = usage_text(usage)
    assert len(text) < 256 << 10 < len(stored.encode(usage))
    assert [len(card.tenants) for card in stored.decode(text, NodeUsage, "").cards] == [64] * 16


@pytest.mark.parametrize("on_mig", [False, True])
def test_the_shares_of_a_pod_add_up_to_its_booking(on_mig):
    chance = random.Random(1)
    instances = mig_node(["3g.20gb", "2g.10gb", "1g.5gb", "1g.5gb"]).cards[0].instances
    for _ in range(500):
        grants, free = [], list(instances)
        for at in range(chance.randint(1, 4)):
            role, mig = chance.choice(list(Role)), None
            memory, compute = chance.randint(1, 9000), chance.randrange(50)
            if on_mig:
                mig = chance.choice(free)
                memory, compute = mig.memory_mib, mig.compute
                free = [each for each in free if each is not mig or role is Role.INIT]
            sizes = {"memory_mib": memory, "compute": compute, "mig": mig}
            grants.append(Grant(container=f"c{at}", role=role, uuid="g", index=0, **sizes))
        found, total = shares(grants), peak(grants)
        assert sum(each.booked_mib for each in found.values()) == total.memory_mib
        assert sum(each.booked_compute for each in found.values()) == total.compute
        for grant in grants:
            share = found[grant.container]
            assert share.limit_mib == grant.memory_mib >= share.booked_mib
            assert share.booked_mib == grant.memory_mib or grant.role is Role.INIT
