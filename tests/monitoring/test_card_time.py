"""The agent's counters of card-time, on a clock of the tests' own."""

import asyncio
import shutil
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuslice.agent.chargeback import accountant
from gpuslice.core.model.cards import Node
from gpuslice.files.stored import NewerFormat
from gpuslice.kube.objects import PodStatus
from tests.agent.test_guard import on_card_0
from tests.builders import asking, cards, container, mig_node, node, pod
from tests.conftest import assert_one_clear_error, in_process
from tests.monitoring.scrapes import MeteredAgent, Scrape, promtool
from tests.monitoring.test_agent_metrics import force_delete, foreign_pod
from tests.scheduler.harness import Scheduler
from tests.scheduler.test_watches import until

BOOKED, USED, UNMEASURED = (f"pod_{e}_card_seconds_total" for e in ("booked", "used", "unmeasured"))


@pytest.fixture
def agent(tmp_path):
    return MeteredAgent(tmp_path, 8000, 8000)


def begin(agent, arriving):
    agent.see(arriving)
    agent.count()
    return arriving


def end(agent, leaving):
    agent.guard.forget_pod(leaving)
    agent.settle()
    agent.count()


def seconds(agent, name=BOOKED):
    return Scrape.of(agent.metrics).by(name, "pod")


def finished(running, at):
    state = {"terminated": {"finishedAt": datetime.fromtimestamp(at, UTC).isoformat()}}
    status = {"phase": "Succeeded", "containerStatuses": [{"name": "main", "state": state}]}
    return replace(running, status=msgspec.convert(status, PodStatus))


@pytest.mark.parametrize(
    ("containers", "init", "expected"),
    [
        ([container(memory=2000)], [], 0.25),
        ([container(memory=2000, compute=60)], [], 0.6),
        ([container(memory=6000, compute=10)], [], 0.75),
        ([container(gpu=2)], [], 2),
        ([container(memory=2000, gpu=2)], [], 0.5),
        ([container(memory=2000)], [container("warm", 4000)], 0.5),
    ],
)
def test_a_pod_books_the_larger_of_its_memory_and_its_compute(agent, containers, init, expected):
    agent.guard.cards = cards(9000, 9000, reserved_mib=600, headroom_mib=400)
    placed = Scheduler(Node("a", agent.guard.cards)).run(pod("p", *containers, init=init))
    begin(agent, placed)
    agent.count(100)
    assert seconds(agent) == {"p": pytest.approx(100 * expected)}


def test_a_mig_instance_and_a_card_of_unknown_size(agent):
    agent.guard.cards = mig_node(["3g.20gb", "3g.20gb"]).cards
    instance = pod("part", asking({"nvidia.com/mig-3g.20gb": 1}))
    end_of = begin(agent, Scheduler(Node("a", agent.guard.cards)).run(instance))
    agent.count(100)
    end(agent, end_of)
    agent.guard.cards = cards(None)
    whole = begin(agent, Scheduler(node(None)).run(pod("whole", container(gpu=1))))
    agent.measure((whole, 0, 1000))
    agent.count(10)
    assert seconds(agent) == {"part": 50, "whole": 10}
    assert seconds(agent, UNMEASURED)["whole"] == 10


def test_use_is_the_larger_of_memory_and_compute_and_unknown_is_not_zero(agent):
    running = begin(agent, on_card_0("p", 4000))
    agent.count(10)  # its image is pulled
    agent.measure((running, 0, 2000), compute=10)
    agent.count(20)
    agent.measure((running, 0, 2000), compute=90)
    agent.count(10)
    assert (seconds(agent, USED), seconds(agent, UNMEASURED)) == ({"p": 5 + 9}, {"p": 0})
    agent.count(150)  # NVML has hung
    assert seconds(agent, USED) == {"p": pytest.approx(14 + 50 * 0.9)}
    assert seconds(agent, UNMEASURED) == {"p": 100 * 0.5}


def test_a_pod_is_measured_often_until_it_uses_its_card_or_is_a_minute_old(agent):
    running = begin(agent, on_card_0("p", 4000))
    agent.count(30)
    agent.measure((running, 0, 2000))
    assert agent.accountant.pod_starts()
    agent.count(3)
    assert not agent.accountant.pod_starts()
    begin(agent, on_card_0("idle", 4000))
    assert agent.accountant.pod_starts()
    agent.count(60)
    assert not agent.accountant.pod_starts()


def test_a_pods_first_use_is_saved_at_once_and_counts_through_a_restart(agent):
    running = begin(agent, on_card_0("p", 4000))
    path = agent.folder / "accounts/open.json"

    async def scenario():
        saving = asyncio.create_task(agent.accountant.keep_saving())
        await asyncio.sleep(0.05)
        before = path.read_bytes()
        agent.measure((running, 0, 2000))
        async with asyncio.timeout(3):  # the next regular save is later
            await until(lambda: path.read_bytes() != before)
        saving.cancel()

    asyncio.run(scenario())
    agent.start([running])
    agent.count(8)
    assert seconds(agent, USED) == {"p": 2}


def test_a_held_pod_costs_nothing_and_a_deleted_one_costs_until_its_processes_end(agent):
    old = begin(agent, on_card_0("old", 8000))
    force_delete(agent, old)
    begin(agent, on_card_0("new", 4000))
    agent.count(10)
    assert seconds(agent) == {"old": 10}
    agent.alive.clear()
    agent.settle()
    agent.count()
    agent.count(10)
    assert seconds(agent) == {"old": 10, "new": 5}


def test_another_systems_pod_is_booked_and_unmeasured(agent):
    foreign_pod(agent, "theirs", 2000)
    agent.count()
    agent.count(8)
    assert [seconds(agent, e)["theirs"] for e in (BOOKED, USED, UNMEASURED)] == [2, 0, 2]


def test_only_the_chosen_labels_are_exported_and_relabelling_moves_no_time(agent):
    running = on_card_0("p", 4000)
    running.metadata.labels = {"team": "x", "a.io/b": "y", "other": "z"}
    begin(agent, running)
    running.metadata.labels = {"team": "someone-else"}
    agent.count(10)
    found = agent.scrape()
    (sample,) = (each for each in found.samples if each.name == f"gpuslice_{BOOKED}")
    assert sample.labels == {
        "node": "a",
        "namespace": "default",
        "pod": "p",
        "model": "NVIDIA L40S",
        "account": f"{running.metadata.uid}-0.000",
        "label_team": "x",
        "label_a_io_b": "y",
    }
    promtool("check", "metrics", stdin=found.text)


@pytest.mark.parametrize(
    ("keys", "words"), [("a.b,a-b", "both be label_a_b"), ("team=x", "not the key of a label")]
)
def test_mistaken_label_keys_are_refused(keys, words):
    assert_one_clear_error(in_process("agent", f"--pod-labels={keys}"), words)


def test_a_pod_that_ended_is_shown_until_it_has_been_scraped_for_a_while(agent):
    short = begin(agent, on_card_0("p", 4000))
    agent.now += 6
    end(agent, short)
    agent.count(86400)  # Prometheus is down
    agent.start([])
    assert seconds(agent) == {"p": 3}
    agent.count(accountant.SHOWN_SECONDS - 1)
    assert seconds(agent) == {"p": 3}
    agent.count(1)
    assert seconds(agent) == {}
    agent.start([])
    assert seconds(agent) == {}


def test_only_the_latest_closed_accounts_are_kept(agent, monkeypatch):
    monkeypatch.setattr(accountant, "MOST_CLOSED", 2)
    for name in "pqrs":
        end(agent, begin(agent, on_card_0(name, 4000)))
    agent.start([])
    assert list(seconds(agent)) == ["r", "s"]


@pytest.mark.parametrize(("outage", "of_deleted"), [(40, 10 + 20), (86400, 10 + 30)])
def test_the_time_without_an_agent_counts_as_far_as_each_pod_lived(agent, outage, of_deleted):
    stays, finishes, _ = (begin(agent, on_card_0(name, 2000)) for name in ("stays", "ends", "goes"))
    agent.count(10)
    agent.now += outage
    agent.start([stays, finished(finishes, at=24)])
    agent.count()
    assert seconds(agent) == {"stays": (10 + outage) / 4, "ends": 25 / 4, "goes": of_deleted / 4}


def test_a_crash_between_the_two_files_counts_a_pod_once(agent):
    running = begin(agent, on_card_0("p", 4000))
    agent.count(10)
    path = agent.folder / "accounts/open.json"
    before = path.read_bytes()
    agent.now += 2
    end(agent, running)
    path.write_bytes(before)
    agent.start([])
    agent.count(100)
    assert seconds(agent) == {"p": 6}


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, lambda path: (path / "open.json").write_text("")]
)
def test_after_its_file_is_lost_a_pod_is_counted_on_in_a_new_series(agent, damage):
    running = begin(agent, on_card_0("p", 4000))
    agent.count(10)
    before = Scrape.of(agent.metrics).by(BOOKED, "account")
    damage(agent.folder / "accounts")
    agent.start([running])
    agent.count()
    agent.count(4)
    assert list((before | Scrape.of(agent.metrics).by(BOOKED, "account")).values()) == [5, 2]


def test_a_newer_file_is_refused_and_left_alone(agent):
    begin(agent, on_card_0("p", 4000))
    path = agent.folder / "accounts/open.json"
    path.write_text('{"version": 2}')
    with pytest.raises(NewerFormat, match=r"open\.json"):
        agent.start([])
    assert path.read_text() == '{"version": 2}'


def test_the_counters_wait_while_the_disk_fails_and_then_catch_up(agent):
    begin(agent, on_card_0("p", 4000))
    agent.count(10)
    folder = agent.folder / "accounts"
    shutil.rmtree(folder)
    folder.touch()
    agent.count(10)
    assert seconds(agent) == {"p": 5}
    folder.unlink()
    agent.count(10)
    assert seconds(agent) == {"p": 15}


STEPS = st.tuples(st.sampled_from(["begin", "end", "save", "count", "crash"]), st.integers(-2, 40))


@settings(max_examples=15)
@given(steps=st.lists(STEPS, min_size=8, max_size=16))
def test_no_counter_ever_falls_or_outruns_the_clock(tmp_path_factory, steps):
    agent, running, seen = MeteredAgent(tmp_path_factory.mktemp("agent"), 8000, 8000), [], {}
    agent.now = latest = 1000
    for step, wait in steps:
        agent.now += wait
        latest = max(latest, agent.now)
        if step == "begin" and len(running) < 4:
            running.append(agent.see(on_card_0("p", 2000)))
        elif step == "end" and running:
            agent.guard.forget_pod(running.pop(0))
            agent.settle()
        elif step == "crash":
            running = running[1:]
            agent.start(running)
        agent.count() if step in ("save", "begin") else agent.accountant.count()
        found = Scrape.of(agent.metrics)
        since = found.by("pod_counted_since_timestamp_seconds", "account")
        for account, value in found.by(BOOKED, "account").items():
            assert seen.get(account, 0) <= value <= (latest - since[account]) / 4
            seen[account] = value
    assert len(seen) == len({account.rpartition("-")[0] for account in seen})
