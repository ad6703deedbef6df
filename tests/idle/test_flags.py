"""From the agent's measurements to its reports, the views and the choice of victims."""

import itertools

import pytest
from msgspec.structs import replace

from gpuslice.agent.usage.meter import Usage
from gpuslice.cli.render.top_report import page
from gpuslice.cluster.state import ClusterState
from gpuslice.core.model.idleness import Engines
from gpuslice.core.model.usage import Sample
from gpuslice.kube.annotations import USAGE, usage_text
from gpuslice.kube.objects import ContainerStatus, Lease, Metadata
from tests.agent.dra.harness import founder, using
from tests.agent.test_guard import on_card_0
from tests.builders import container, kube_node, manifest, node, pod
from tests.conftest import in_process
from tests.monitoring.scrapes import RESTING, MeteredAgent
from tests.offline.test_plan_priorities import run
from tests.scheduler.harness import Scheduler
from tests.views.dumps import Dump

WORKING = Engines.WORKING, 1
GANG = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}


@pytest.fixture
def agent(tmp_path):
    return MeteredAgent(tmp_path, 8000, 8000)


def test_a_pod_is_flagged_after_ten_minutes_until_it_works_or_nobody_watches(agent):
    resting = agent.see(on_card_0("p", 3000))
    agent.rest(resting, 590)
    found = agent.scrape()
    assert (found.value("container_idle_seconds"), found.value("pod_idle_seconds")) == (590, None)
    agent.rest(resting, 10)
    assert agent.scrape().by("pod_idle_seconds", "namespace", "pod") == {"default/p": 600}
    assert agent.usage.current().idle_pods == {resting.metadata.uid: 600}
    agent.measure((resting, 0, 1200), signs=WORKING)
    assert (agent.scrape().value("container_idle_seconds"), agent.usage.idle_pods()) == (0, {})

    agent.rest(resting)
    lease = Lease(Metadata(annotations={USAGE: usage_text(agent.usage.current())}))
    agent.now += 16  # NVML has hung
    assert (agent.usage.idle_pods(), agent.scrape().value("container_idle_seconds")) == ({}, None)
    agent.usage.recover(lease)
    agent.rest(resting, 10)
    assert agent.scrape().value("container_idle_seconds") == 10


@pytest.mark.parametrize("statuses", [None, "container_statuses", "init_container_statuses"])
def test_a_pod_that_waits_to_start_or_restart_is_not_idle(agent, statuses):
    waiting = agent.see(on_card_0("p", 3000))
    agent.rest(waiting)
    if statuses:
        setattr(waiting.status, statuses, [ContainerStatus(name="main")])
    else:
        waiting.status.phase = "Pending"
    agent.measure((waiting, 0, 1200), signs=RESTING)
    assert (agent.usage.idle_pods(), agent.scrape().value("container_idle_seconds")) == ({}, None)


@pytest.mark.parametrize("odd", [RESTING, WORKING, None, "unmeasured"])
def test_a_pod_is_idle_only_if_every_container_is_on_every_card(agent, odd):
    wide = pod("p", container("one", 1000, gpu=2), container("two", 1000))
    wide = agent.see(Scheduler(node(8000, 8000)).run(wide))
    wide.status.phase, uid = "Running", wide.metadata.uid
    grants, cards = agent.guard.records[uid].grants, {c.uuid: c for c in agent.guard.cards}
    assert len(grants) == 3

    def usage(grant, signs):
        common = {"container": grant.container, "used_bytes": 0}
        sample = Sample(uid=uid, card=grant.uuid, signs=signs, **common)
        known = {"listed_bytes": 0, "limit_bytes": None, "source": None}
        return Usage(pod=uid, card=cards[grant.uuid], sample=sample, **known, **common)

    for one in grants:
        agent.usage.recover(Lease(Metadata()))
        for _ in range(61):
            agent.now += 10
            signs = [(each, odd if each is one else RESTING) for each in grants]
            agent.usage.see(usage(*each) for each in signs if each[1] != "unmeasured")
        assert agent.usage.idle_pods() == ({uid: 600} if odd is RESTING else {})


def test_all_who_share_a_claim_are_idle_together_once_all_have_started(agent):
    first, joiner = agent.see(founder("p", c=5000)), agent.see(using("joiner", "c"))
    agent.rest(first)
    assert agent.usage.idle_pods() == {}
    joiner.status.phase = "Running"
    agent.rest(first)
    assert agent.scrape().by("pod_idle_seconds", "pod") == {"p": 600, "joiner": 600}


def test_top_shows_for_how_long_and_leaves_out_init_containers(tmp_path):
    dump = Dump(node(8000), node(8000, name="b"))
    dump.run(pod("nb", 2000, init=[container("setup", 500)]), idle_seconds=11000, idle=True)
    dump.run(pod("pausing", 1000), idle_seconds=40)
    dump.run(pod("unknown", 1000), used_mib=5)
    overview = dump.view(tmp_path)
    assert {
        (t.owner, t.container): (t.idle_seconds, t.idle) for t in overview.cards[0].tenants
    } == {
        ("default/nb", "main"): (11000, True),
        ("default/nb", "setup"): (None, False),
        ("default/pausing", "main"): (40, False),
        ("default/unknown", "main"): (None, False),
    }
    text = "\n".join(line.text for line in itertools.chain(*page(overview, 80)))
    assert (text.count("Idle for"), text.count("^ Idle for 3 h.")) == (1, 1)
    assert "1 tenant idle, with 2000 MiB." in text
    dump.ages["a"] = 1000
    assert not any(each.idle for each in dump.view(tmp_path).cards[0].tenants)


def flag(dump, *pods):
    for name, before in dump.nodes.items():
        uids = tuple(each.metadata.uid for each in pods if each.spec.node_name == name)
        before.metadata = kube_node(dump.ledger.node(name), idle=uids).metadata


def victims(command, dump, folder, size=8000):
    _, pods = run(command, dump, folder, manifest("urgent", size, priority=5))
    return sorted(each.removeprefix("default/") for each in pods["urgent"]["victims"])


@pytest.mark.parametrize("command", ["plan", "explain"])
@pytest.mark.parametrize("nodes", [1, 40])
def test_among_equals_the_idle_pod_is_the_victim_though_it_is_the_oldest(tmp_path, command, nodes):
    dump = Dump(*(node(8000, 8000, name=f"n{at}") for at in range(nodes)))
    running = [dump.run(pod(f"p{at}", 8000)) for at in range(2 * nodes)]
    for at, each in enumerate(running):
        each.status.start_time = f"{1980 + at // 2}-0{1 + at % 2}-01T00:00:00Z"
    assert victims(command, dump, tmp_path) == [running[-1].name]
    flag(dump, running[0])
    assert victims(command, dump, tmp_path) == ["p0"]
    running[0].spec.priority = 1
    assert victims(command, dump, tmp_path) == [running[-1].name]


def test_a_gang_counts_as_idle_only_if_all_of_it_is(tmp_path):
    dump = Dump(node(8000, 8000, 8000, 8000))
    elastic = [dump.run(pod(name, 8000, annotations=GANG)) for name in ("g1", "g2", "g3")]
    for each in elastic:
        each.status.start_time = "2020-01-01T00:00:00Z"
    dump.run(pod("young", 8000)).status.start_time = "2021-01-01T00:00:00Z"
    flag(dump, *elastic[:2])
    assert victims("plan", dump, tmp_path) == ["young"]
    flag(dump, *elastic)
    assert victims("plan", dump, tmp_path) in (["g1"], ["g2"], ["g3"])


def test_a_flag_counts_only_from_the_pods_own_node_and_while_that_has_it():
    state, machine, running = ClusterState(), node(8000), on_card_0("p", 3000)
    uid = running.metadata.uid

    def is_idle():
        return state.bookings[uid].standing.idle

    state.see_node(kube_node(machine, idle=(uid, "gone")))
    state.see_pod(running)
    assert is_idle()
    state.see_node(kube_node(machine))
    state.see_node(kube_node(replace(machine, name="b"), idle=(uid,)))
    assert not is_idle()
    state.see_node(kube_node(machine, idle=(uid,)))
    assert is_idle()
    state.forget_node("a")
    assert not is_idle()


def test_top_can_show_the_idle_alone(tmp_path):
    dump = Dump(node(8000))
    dump.run(pod("busy", 1000), idle_seconds=0)
    assert (
        "No tenant is idle." in in_process("top", "--idle", "--cluster", dump.save(tmp_path)).stdout
    )
    dump.run(pod("nb", 1000), idle_seconds=700, idle=True)
    shown = in_process("top", "--idle", "--cluster", dump.save(tmp_path)).stdout
    assert ("default/nb" in shown, "default/busy" in shown) == (True, False)
