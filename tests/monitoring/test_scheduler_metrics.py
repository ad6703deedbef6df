"""What the scheduler exports, against a local stand-in for the API server."""

import asyncio

import msgspec
import pytest

from gpuslice.core.model.units import MIB
from gpuslice.kube.objects import ResourceQuota
from gpuslice.scheduler.decisions import Verb
from gpuslice.scheduler.refusals import Reason, Refused
from tests.builders import container, guaranteed, kube_node, node, pod
from tests.dialects.others import quota
from tests.monitoring.scrapes import metered_scheduler, promtool
from tests.scheduler.harness import Scheduler
from tests.scheduler.test_numa import aligning
from tests.scheduler.test_watches import placed, until

DURATION = "scheduler_decision_duration_seconds"


def counted(found, name, label):
    return {key: count for key, count in found.by(f"scheduler_{name}", label).items() if count}


def test_nothing_is_claimed_of_the_cluster_before_it_is_read():
    async def scenario():
        async with metered_scheduler() as scheduler:
            scheduler.parts.reservations.see_node(kube_node(node(8000)))
            await scheduler.filter(early := pod("p", 1000))
            await scheduler.bind(early)
            return await scheduler.scrape()

    found = asyncio.run(scenario())
    assert found.value("scheduler_ready") == 0
    gauges = {e for e in found.names() if not e.endswith("_total") and DURATION not in e}
    assert gauges == {"gpuslice_scheduler_ready", "gpuslice_scheduler_leading"}
    assert counted(found, "refusals_total", "reason") == {"not_ready": 2}
    assert set(found.by("scheduler_refusals_total", "reason")) == set(Reason)


def test_calls_are_counted_by_verb_reason_and_outcome():
    async def scenario():
        async with metered_scheduler() as scheduler:
            await scheduler.start()
            for status in (200, 200, 409, 500):
                scheduler.server.status["binding"] = status
                await scheduler.filter(each := pod("p", 1000))
                await scheduler.bind(each)
            await scheduler.bind(pod("never-filtered", 1000))
            await scheduler.filter(pod("soft", 1000), verb="prioritize")
            await scheduler.filter(pod("wrong", container(memory="lots")))
            await scheduler.filter(pod("elsewhere", 90000), ["no-cards"])
            for _ in range(2):
                await scheduler.filter(large := pod("large", 90000))
            await scheduler.filter(large)
            before = await scheduler.scrape()
            scheduler.parts.queue.forget(large.metadata.uid)
            return before, await scheduler.scrape()

    found, after = asyncio.run(scenario())
    calls = found.by(f"{DURATION}_count", "verb")
    assert calls.items() >= {"filter": 9, "prioritize": 1, "bind": 5}.items()
    assert all(found.by(f"{DURATION}_sum", "verb").values())
    refusals = {"no_room": 3, "invalid": 1, "no_node": 1, "outdated": 1}
    assert counted(found, "refusals_total", "reason") == refusals
    binds = {"bound": 2, "rejected": 1, "unknown": 1, "refused": 1}
    assert counted(found, "binds_total", "outcome") == binds
    assert [each.value("scheduler_waiting_pods") for each in (found, after)] == [3, 2]
    promtool("check", "metrics", stdin=found.text)


def test_a_bucket_holds_all_calls_up_to_its_bound():
    async def scenario():
        async with metered_scheduler() as scheduler:
            for seconds in (0.001, 0.002, 60):
                scheduler.decisions.took(Verb.BIND, seconds)
            return await scheduler.scrape()

    found = asyncio.run(scenario())
    buckets = found.by(f"{DURATION}_bucket", "verb", "le")
    bounds = ("0.0005", "0.001", "0.0025", "20.0", "+Inf")
    assert [buckets[f"bind/{bound}"] for bound in bounds] == [0, 1, 2, 2, 3]
    assert found.value(f"{DURATION}_sum") == pytest.approx(60.003)


def reason_for(scheduler, refused):
    with pytest.raises(Refused) as refusal:
        scheduler.bind(refused, scheduler.extender.filter(refused, scheduler.names)[0])
    return refusal.value.reason


def test_a_quota_is_blamed_only_if_the_pod_would_fit_without_it():
    scheduler = Scheduler(node(8000))
    limit = quota({"limits.gpuslice.io/memory": "2000Mi"})
    scheduler.reservations.cluster.quotas.see(msgspec.convert(limit, ResourceQuota))
    assert reason_for(scheduler, pod("p", 3000)) == "quota"
    assert reason_for(scheduler, pod("q", 9000)) == "no_room"


def test_an_agent_is_blamed_when_it_is_silent_or_does_not_steer():
    scheduler = Scheduler(aligning(), patience=0.01)
    scheduler.answer = lambda _: None
    assert reason_for(scheduler, pod("p", guaranteed(1, 1000))) == "not_steered"
    scheduler.silent.add("a")
    assert reason_for(scheduler, pod("q", 1000)) == "agent_silent"


def test_an_agent_is_down_until_its_node_is_removed():
    async def scenario():
        async with metered_scheduler() as scheduler:
            lists = scheduler.server.lists
            lists["nodes"].append(gone := kube_node(node(8000, name="b")))
            gone.status.allocatable = {"gpuslice.io/gpu": "32"}
            lists["nodes"].append(without_cards := kube_node(node(name="c")))
            without_cards.metadata.annotations.clear()
            await scheduler.start()
            before = await scheduler.scrape()
            scheduler.parts.reservations.forget_node("b")
            return before, await scheduler.scrape()

    seen = [each.by("scheduler_agent_up", "node") for each in asyncio.run(scenario())]
    assert seen == [{"a": 1, "b": 0}, {"a": 1}]


@pytest.mark.parametrize("cure", ["a pod ends", "the node is removed"])
def test_oversold_cards_follow_the_ledger(cure):
    first, extra = placed("p", 50000), placed("q", 50000)

    async def scenario():
        async with metered_scheduler([first]) as scheduler:
            await scheduler.start()
            reservations, scrapes = scheduler.parts.reservations, [await scheduler.scrape()]
            scheduler.server.events.put_nowait({"type": "ADDED", "object": extra})
            await until(lambda: reservations.cluster.is_bound(extra.metadata.uid))
            scrapes += [await scheduler.scrape(), await scheduler.scrape()]
            if cure == "a pod ends":
                extra.status.phase = "Succeeded"
                reservations.see_pod(extra)
            else:
                reservations.forget_node("a")
            return [*scrapes, await scheduler.scrape()]

    scrapes = asyncio.run(scenario())
    assert [each.value("scheduler_oversold_cards") for each in scrapes] == [0, 1, 1, 0]
    by_node = [each.by("scheduler_node_oversold_cards", "node") for each in scrapes]
    assert by_node == [{}, {"a": 1}, {"a": 1}, {}]


@pytest.mark.parametrize(
    ("terms", "of_terms"),
    [
        ({}, {}),
        (
            {"guaranteed.gpuslice.io/memory": "20000Mi", "gpuslice.io/weight": "2"},
            {"guaranteed_bytes": 20000 * MIB, "borrowed_bytes": 30000 * MIB, "weight": 2},
        ),
    ],
)
def test_a_team_has_its_figures_with_or_without_terms(terms, of_terms):
    pods = [placed("p", 50000), pod("q", 40000, schedulerName="gpuslice-direct")]

    async def scenario():
        async with metered_scheduler(pods) as scheduler:
            hard = {"limits.gpuslice.io/memory": "70000Mi", **terms}
            scheduler.server.lists["resourcequotas"].append(quota(hard))
            await scheduler.start()
            await until(lambda: any(scheduler.parts.queue.cycle.queue.parked()))
            return await scheduler.scrape()

    found, prefix = asyncio.run(scenario()), "gpuslice_scheduler_team_"
    figures = {e.name.removeprefix(prefix): e.value for e in found.samples if prefix in e.name}
    sizes = {"limit_bytes": 70000 * MIB, "booked_bytes": 50000 * MIB, "waiting_bytes": 40000 * MIB}
    assert figures == {**sizes, "waiting_pods": 1, **of_terms}
    promtool("check", "metrics", stdin=found.text)
