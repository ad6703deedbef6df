"""The plan of one machine's queue, on machines that are made up."""

import itertools
import os
import random

import pytest
from msgspec.structs import replace

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.quotas import ONE_CARD
from gpuslice.core.model.sizes import Size
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.local.durations import seconds_of
from gpuslice.local.machine import Machine
from gpuslice.local.queue.caps import Cap, Caps, read_caps
from gpuslice.local.queue.plan import plan
from gpuslice.local.store.records import Job, Process, Resize, Run, RunRecord, Wish
from tests.local.conftest import TENANT, ask

GI = 1024


class Lab:
    """Cards of 16 GiB. A job starts as soon as the plan says so."""

    def __init__(self, cards=2, caps=None):
        self.cards = tuple(
            Card(index=at, uuid=f"GPU-{at}", model="T4", total_mib=16 * GI) for at in range(cards)
        )
        self.busy, self.caps = [0] * cards, caps or Caps()
        self.runs, self.turns, self.now = {}, {}, 1000.0
        self._count = itertools.count(1)

    def queue(self, name, gib=None, user=1, **wish):
        self.now += 0.001
        wish = Wish(memory_mib=gib and gib * GI, **wish)
        job = Job(program=name, wish=wish, process=Process(1, 1, 1), submitted=self.now)
        record = RunRecord(turn=next(self._count), owner=name, job=job)
        self.runs[name] = Run(key=name, uid=user, record=record, since=self.now, pids={1})

    def plan(self):
        readings = [Reading(c, 0, {}, busy_percent=self.busy[c.index]) for c in self.cards]
        machine = Machine(Node("m", self.cards), list(self.runs.values()), readings, set(), {})
        return plan(machine, self.turns, self.caps, self.now)

    def start(self):
        """The cards of each job that starts."""
        started, turns = {}, self.plan()
        for turn in filter(lambda each: each.grants, turns):
            run, self.now = turn.run, self.now + 0.001
            if next(each for each in turns if each.run.uid == run.uid) is turn:
                self.turns[run.uid] = self.now
            record = replace(run.record, grants=turn.grants)
            self.runs[run.key] = replace(run, record=record, since=self.now)
            started[run.key] = [grant.index for grant in turn.grants]
        return started

    def submit(self, name, *size, **options):
        self.queue(name, *size, **options)
        return self.start().get(name)

    def end(self, name):
        del self.runs[name]
        return self.start()


def test_four_jobs_spread_and_small_ones_pass_a_whole_card_waiter_that_still_gets_its_card(machine):
    machine.has(16000, 16000)
    jobs = [machine.start("--memory 2Gi", *TENANT) for _ in range(4)]
    cards = [ask(job)["uuid"] for job in jobs]
    assert sorted(map(cards.count, set(cards))) == [2, 2]
    waiter = machine.waiting("", "printenv", "GPUSLICE_CARDS")
    other = ask(machine.start("--memory 1Gi", *TENANT))["uuid"]
    for job, card in zip(jobs, cards, strict=True):
        if card != other:
            job.terminate()
    assert {waiter.stdout.read().strip(), other} == set(cards)


@pytest.mark.parametrize(("policy", "cards"), [("fastest", [0, 1, 0, 1]), ("best-fit", [0] * 4)])
def test_a_policy_chooses_the_card(policy, cards):
    lab = Lab()
    assert [lab.submit(f"j{at}", 2, policy=policy)[0] for at in range(4)] == cards


def test_idle_notebooks_are_better_neighbours_than_one_busy_job():
    lab = Lab()
    for at in range(3):
        lab.submit(f"notebook{at}", 2, uuids=("GPU-0",))
    lab.submit("trainer", 2)
    lab.now, lab.busy = lab.now + 600, [0, 100]
    assert lab.submit("new", 2) == [0]


def test_speed_keeps_no_waiter_out():
    lab = Lab()
    for name, gib in (("a", 2), ("b", 2), ("whole", None)):
        lab.queue(name, gib)
    started = lab.start()
    assert started["a"] == started["b"] != started["whole"]


def test_a_newcomer_whose_turn_it_is_stays_off_the_card_that_a_waiter_is_nearest_to():
    lab = Lab()
    for name, gib in (("a", 2), ("b", 2), ("c", 2), ("whole", None)):
        lab.submit(name, gib)
    assert lab.submit("newcomer", 1, user=2) == [0]
    assert lab.end("b") == {"whole": [1]}


def test_a_waiter_holds_only_the_cards_and_memory_that_it_needs():
    lab = Lab(4)
    for at, gib in enumerate((12, 10, 14)):
        lab.submit(f"j{at}", gib, uuids=(f"GPU-{at}",))
    assert lab.submit("pair", 8, cards=2) is None
    assert lab.plan()[0].reason().endswith("Room is held for it on cards 1, 3.")
    assert [lab.submit(f"s{at}", 4) for at in range(4)] == [[0], [3], [3], None]


def test_one_users_two_hundred_jobs_do_not_block_the_next_users_first():
    lab = Lab(1)
    for at in range(200):
        lab.queue(f"a{at}")
    order = list(lab.start())
    for name, user in (("b0", 2), ("b1", 2), ("c0", 3)):
        lab.queue(name, user=user)
    for _ in range(7):
        order += lab.end(order[-1])
    assert order == ["a0", "b0", "c0", "a1", "b1", "a2", "a3", "a4"]


@pytest.mark.parametrize(
    ("holder", "seconds", "starts"),
    [(3600, 3000, True), (3600, 4000, False), (3600, None, False), (None, 1, False)],
)
def test_held_room_is_lent_only_to_a_job_that_will_be_gone_in_time(holder, seconds, starts):
    lab = Lab(1)
    lab.submit("holder", 8, seconds=holder)
    lab.submit("whole")
    assert (lab.submit("short", 4, seconds=seconds) is not None) == starts


def test_a_user_at_the_cap_holds_nothing_and_keeps_their_own_order():
    lab = Lab(caps=Caps(Cap(card_parts=ONE_CARD)))
    assert [lab.submit(*job) for job in (("a", 8), ("whole",), ("b", 1))] == [[0], None, None]
    assert "may book 1 card at once" in lab.plan()[1].reason()
    assert lab.submit("others", user=2) == [1]
    assert lab.end("a") == {"whole": [0]}


@pytest.mark.parametrize(("gib", "starts"), [(12, True), (13, False)])
def test_a_cap_counts_growth_by_the_part_of_a_card_that_the_job_will_have(gib, starts):
    lab = Lab(caps=Caps(Cap(card_parts=ONE_CARD * 7 // 8)))
    lab.submit("a", 1, compute=75)
    run, size = lab.runs["a"], Size(GI, 75)
    resize = Resize(original=size, limit=size, wanted=Size(gib * GI, 75), followed=lab.now)
    record = replace(run.record, job=replace(run.record.job, resize=resize))
    lab.runs["a"] = replace(run, record=record)
    assert (lab.submit("later", 2) is not None) == starts


@pytest.mark.parametrize("seed", range(3))
def test_under_a_stream_of_jobs_no_card_is_oversold_and_a_large_waiter_starts(seed):
    lab, chance, waited = Lab(3), random.Random(seed), 0
    for step in range(150):
        if step == 20:
            lab.queue("large", cards=2)
        if sum(not run.record.grants for run in lab.runs.values()) < 12:
            for each in range(2):
                lab.queue(f"j{step}.{each}", chance.choice([2, 4, 7]), user=chance.randint(1, 3))
        running = [run for run in lab.runs.values() if run.record.grants]
        lab.end(min(running, key=lambda run: run.since).key) if step > 5 else lab.start()
        grants = [grant for run in lab.runs.values() for grant in run.record.grants]
        for card in lab.cards:
            assert sum(g.memory_mib for g in grants if g.uuid == card.uuid) <= card.total_mib
        waited += "large" in lab.runs and not lab.runs["large"].record.grants
    assert 0 < waited < 60


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1H 30m", 5400), ("1.5h", 5400), ("01:30:00", 5400), ("2-00:00:01", 172801)],
)
def test_a_time_is_read_as_people_write_it(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize("text", ["", "30", "1:30", "0s", "-5m", "400d", "1e9s"])
def test_a_time_that_is_unclear_or_out_of_range_is_refused(text):
    with pytest.raises(InputError):
        seconds_of(text)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's file is read")
def test_an_empty_file_caps_nobody(tmp_path):
    (tmp_path / "caps.toml").touch(0o644)
    assert read_caps(tmp_path / "caps.toml") == Caps()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's file is read")
@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [
        ("[default]\ncards = 1", 0o664, "is not trusted"),
        ("[default]\ncard = 1", 0o644, "unknown field `card`"),
        ('[users.ann]\nmemory = "8"', 0o644, "write 8Gi"),
        ("[default", 0o644, "caps.toml: "),
    ],
)
def test_caps_that_are_wrong_or_not_only_roots_are_refused(tmp_path, text, mode, words):
    path = tmp_path / "caps.toml"
    path.write_text(text)
    path.chmod(mode)
    with pytest.raises(InputError, match=words):
        read_caps(path)
