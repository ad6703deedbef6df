"""What the agent exports of its cards and containers."""

import asyncio

import pytest
from msgspec.structs import replace

from gpuslice.agent.metrics import AgentMetrics
from gpuslice.core.model.cards import Node
from gpuslice.core.model.sizes import Size
from gpuslice.kube.annotations import Resized
from gpuslice.offline.cluster import Cluster
from gpuslice.views.overview.cards import card_views
from gpuslice.views.overview.snapshot import Snapshot
from tests.agent.dra.harness import founder, using
from tests.agent.test_guard import on_card_0
from tests.builders import asking, cards, container, kube_node, mig_node, pod
from tests.cluster import dra
from tests.dialects.others import by_hami, hami, typed
from tests.monitoring.scrapes import MeteredAgent, promtool, scrape
from tests.scheduler.harness import Scheduler, bound

BOOKED, LIMIT, USED = (f"container_memory_{each}_bytes" for each in ("booked", "limit", "used"))
CARD_BOOKED = "card_memory_booked_bytes"


@pytest.fixture
def agent(tmp_path):
    return MeteredAgent(tmp_path, 8000, 8000)


def force_delete(agent, victim):
    agent.alive.add(victim.metadata.uid)
    agent.guard.forget_pod(victim)
    agent.settle()


def foreign_pod(agent, name, mib):
    record = f"{agent.guard.cards[1].uuid},NVIDIA,{mib},10:;"
    return agent.see(typed(by_hami(hami(name, mib, cards=1, cores=10), record)))


def test_nothing_is_claimed_before_the_cards_are_read():
    metrics = AgentMetrics()
    found = asyncio.run(scrape(metrics))
    assert (found.names(), found.value("agent_ready")) == ({"gpuslice_agent_ready"}, 0)
    metrics.report_no_driver()
    found = asyncio.run(scrape(metrics))
    assert (found.names(), found.value("agent_ready")) == ({"gpuslice_agent_ready"}, 1)


def test_a_card_and_a_container_in_base_units(agent):
    first, second = agent.guard.cards
    first = replace(first, reserved_mib=500, unmanaged_mib=100, cordoned=True)
    running = agent.see(on_card_0("p", container(memory=3000, compute=30)))
    agent.guard.cards = (first, replace(second, fault="it reported XID 79"))
    agent.measure((running, 0, 1200), peak_mib=2900, compute=25, refusals=3)
    found = agent.scrape()
    card = {"node": "a", "card": "0", "uuid": first.uuid}
    tenant = {**card, "namespace": "default", "pod": "p", "container": "main"}
    assert {e.name: e.value for e in found.samples if e.labels in (card, tenant)} == {
        "gpuslice_card_memory_total_bytes": 8000 << 20,
        "gpuslice_card_memory_bookable_bytes": 7400 << 20,
        "gpuslice_card_memory_booked_bytes": 3000 << 20,
        "gpuslice_card_memory_used_bytes": 1200 << 20,
        "gpuslice_card_memory_unmanaged_bytes": 100 << 20,
        "gpuslice_card_compute_booked_ratio": 0.3,
        "gpuslice_card_compute_used_ratio": 0.4,
        "gpuslice_card_healthy": 1,
        "gpuslice_card_cordoned": 1,
        "gpuslice_card_oversold": 0,
        "gpuslice_container_memory_limit_bytes": 3000 << 20,
        "gpuslice_container_memory_booked_bytes": 3000 << 20,
        "gpuslice_container_memory_used_bytes": 1200 << 20,
        "gpuslice_container_memory_peak_bytes": 2900 << 20,
        "gpuslice_container_compute_limit_ratio": 0.3,
        "gpuslice_container_compute_booked_ratio": 0.3,
        "gpuslice_container_compute_used_ratio": 0.25,
        "gpuslice_container_refused_allocations_total": 3,
    }
    assert found.by("card_healthy", "card") == {"0": 1, "1": 0}
    assert found.by("card_info", "model") == {"NVIDIA L40S": 2}
    promtool("check", "metrics", stdin=found.text)


def test_a_card_that_a_stranger_fills_is_oversold(agent):
    agent.see(on_card_0("p", 6000))
    first, second = agent.guard.cards
    agent.guard.cards = (replace(first, unmanaged_mib=2001), second)
    assert agent.scrape().by("card_oversold", "card") == {"0": 1, "1": 0}


def test_unknown_is_absent(agent):
    running = agent.see(on_card_0("p", 3000))
    found = agent.scrape()
    assert [name for name in found.names() if "used" in name or "peak" in name] == []
    assert found.by("container_compute_limit_ratio") == {}
    assert found.by("container_refused_allocations_total") == {}

    agent.measure((running, 0, 1200))
    assert agent.scrape().value(USED) == 1200
    agent.now += 60  # NVML has hung
    found = agent.scrape()
    assert [name for name in found.names() if "used" in name] == []
    assert found.value("container_memory_peak_bytes") == 1200


def test_a_card_of_unknown_size_has_no_sizes(tmp_path):
    agent = MeteredAgent(tmp_path, None)
    agent.see(Scheduler(Node("a", cards(None))).run(pod("p", container(gpu=1))))
    found = agent.scrape()
    assert found.by("container_compute_booked_ratio", "pod") == {"p": 0}
    assert {e for e in found.names() if "bytes" in e} == {"gpuslice_card_memory_unmanaged_bytes"}


def test_containers_add_up_to_their_card(agent):
    init = [container("side", 500, sidecar=True), container("load", 4000, compute=50)]
    agent.see(on_card_0("staged", container(memory=1000, compute=20), init=init))
    force_delete(agent, agent.see(on_card_0("deleted", 2000)))
    foreign_pod(agent, "guest", 5000)
    force_delete(agent, foreign_pod(agent, "deleted-guest", 1000))
    assert agent.state(agent.see(on_card_0("held", 7000)))[1]
    found = agent.scrape()
    assert found.by(BOOKED, "card", "pod", "container") == {
        "0/staged/side": 500,
        "0/staged/load": 3000,
        "0/staged/main": 1000,
        "0/deleted/main": 2000,
        "1/guest/main": 5000,
        "1/deleted-guest/main": 1000,
    }
    assert found.by(CARD_BOOKED, "card") == {"0": 6500, "1": 6000}
    assert found.by(LIMIT, "container")["load"] == 4000
    for name in ("card_compute_booked_ratio", "container_compute_booked_ratio"):
        assert found.by(name, "card") == pytest.approx({"0": 0.5, "1": 0.2})


@pytest.mark.parametrize("layout", ["dynamic", ["1g.5gb"] * 4])
def test_mig_instances_add_up_and_a_borrowed_one_counts_once(tmp_path, layout):
    agent, machine = MeteredAgent(tmp_path), mig_node(layout)
    agent.guard.cards = machine.cards
    init = [asking({"nvidia.com/mig-1g.5gb": 1}, "load")]
    agent.see(Scheduler(machine).run(pod("p", asking({"nvidia.com/mig-1g.5gb": 2}), init=init)))
    found = agent.scrape()
    assert found.by(LIMIT, "container") == {"load": 4864, "main": 9728}
    assert found.by(BOOKED, "container") == {"load": 0, "main": 9728}
    assert found.value(CARD_BOOKED) == 9728


def test_series_end_with_their_pods_last_process(agent):
    running = agent.see(on_card_0("p", 3000))
    agent.measure((running, 0, 1200), refusals=1)
    force_delete(agent, running)
    assert agent.scrape().by(USED, "pod") == {"p": 1200}
    agent.alive.clear()
    agent.settle()
    found = agent.scrape()
    assert [each for each in found.samples if "pod" in each.labels] == []
    assert found.value(CARD_BOOKED) == 0


def test_a_name_belongs_to_the_pod_that_exists(agent):
    old = [agent.see(on_card_0("p", mib)) for mib in (1000, 2000)]
    new = agent.see(on_card_0("p", 3000))
    for each in old:
        force_delete(agent, each)
    agent.guard.records = dict(reversed(agent.guard.records.items()))  # as after a restart
    agent.measure((old[0], 0, 900), (new, 0, 50))
    first, second = (f"p~{each.metadata.uid}" for each in old)
    found = agent.scrape()
    assert found.by(BOOKED, "pod") == {first: 1000, second: 2000, "p": 3000}
    assert found.by(USED, "pod") == {first: 900, "p": 50}


def test_on_a_card_that_it_was_not_given_a_container_has_limit_0(agent):
    running = agent.see(on_card_0("p", 3000))
    agent.measure((running, 0, 1000), (running, 1, 700))
    found = agent.scrape()
    assert found.by(LIMIT, "card") == found.by(BOOKED, "card") == {"0": 3000, "1": 0}
    assert found.by(USED, "card") == {"0": 1000, "1": 700}
    agent.measure((running, 0, 1000))
    assert agent.scrape().by(LIMIT, "card") == {"0": 3000}


def test_the_figures_are_those_of_top(agent):
    staged = agent.see(on_card_0("staged", 1000, init=[container("load", 4000)]))
    deleted = agent.see(on_card_0("deleted", 2000))
    force_delete(agent, deleted)
    visitor = foreign_pod(agent, "guest", 5000)
    held = agent.see(on_card_0("held", 7000))
    held = bound(held, "a", agent.guard.records[held.metadata.uid].assignment())
    agent.measure((staged, 0, 900), (staged, 1, 300), (deleted, 0, 1500), peak_mib=950)

    cluster = Cluster(for_view=True)
    cluster.add_kube_node(kube_node(Node("a", agent.guard.cards), agent.guard.lingering()), "test")
    for each in (staged, visitor, held):
        cluster.add_running_pod(each, "test")
    cluster.finish()
    views = card_views(Snapshot("test", cluster, None, {"a": agent.usage.current()}), 600)

    found = agent.scrape()
    for figure in ("total", "bookable", "booked", "used", "unmanaged"):
        shown = {str(view.index): getattr(view, f"{figure}_mib") for view in views}
        assert found.by(f"card_memory_{figure}_bytes", "card") == shown
    tenants = {f"{v.index}/{t.owner}/{t.container}": t for v in views for t in v.tenants}
    assert len(tenants) == 5
    for figure in ("limit", "booked", "used", "peak"):
        shown = {key: getattr(tenant, f"{figure}_mib") for key, tenant in tenants.items()}
        exported = found.by(
            f"container_memory_{figure}_bytes", "card", "namespace", "pod", "container"
        )
        assert exported == {key: mib for key, mib in shown.items() if mib is not None}


def test_a_shared_claims_usage_passes_to_a_pod_that_still_runs(agent):
    first, joiner = founder("p", c=5000), using("joiner", "c", containers=("worker",))
    agent.see(first)
    agent.see(joiner)
    agent.measure((first, 0, 1200))
    assert agent.scrape().by(USED, "pod", "container") == {"p/main": 1200}
    agent.guard.forget_pod(first)
    agent.settle()
    found = agent.scrape()
    assert found.by(USED, "pod", "container") == {"joiner/worker": 1200}
    assert "p" not in {each.labels.get("pod") for each in found.samples}

    cluster = Cluster(for_view=True)
    claim = dra.typed(dra.allocated("c", "gpuslice.io", "gpu-0", consumed={"memory": "5000Mi"}))
    cluster.fill([kube_node(Node("a", agent.guard.cards))], [joiner], [claim])
    (tenant,) = card_views(Snapshot("test", cluster, None, {"a": agent.usage.current()}), 600)[
        0
    ].tenants
    assert (tenant.owner, tenant.container, tenant.used_mib) == ("default/joiner", "worker", 1200)


def test_during_a_cut_the_limit_is_the_new_size_and_the_old_one_is_booked(agent):
    cut = agent.see(on_card_0("cut", container(memory=3000, compute=30)))
    agent.see(on_card_0("other", 2000))
    resized = Resized(original=Size(3000, 30), limit=Size(1000, 10))
    agent.guard.update(replace(agent.guard.records[cut.metadata.uid], resized=resized))
    agent.measure((cut, 0, 2500))
    found = agent.scrape()
    assert found.by(LIMIT, "pod") == {"cut": 1000, "other": 2000}
    assert found.by(BOOKED, "pod") == {"cut": 3000, "other": 2000}
    assert found.by("container_compute_limit_ratio", "pod")["cut"] == 0.1
    assert found.value(CARD_BOOKED) == 5000
