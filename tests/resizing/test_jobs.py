"""`gpuslice resize` on one machine, judged from inside the jobs."""

import json
import os
import signal

import pytest

from gpuslice.core.model.sizes import Size
from gpuslice.local.store.records import CardUse, Job, Process, Resize, Wish
from testbed.host import wait_for
from tests.conftest import assert_one_clear_error
from tests.local.conftest import TENANT, ask, machine, titled  # noqa: F401

# ruff: noqa: F811


def test_a_job_grows_and_its_cut_is_freed_only_once_it_is_below(machine):
    # Its first process holds much, and its second little.
    job = machine.start("--memory 1Gi --name j", "sh", "-c", '"$@"; "$@"', "sh", *TENANT)
    assert not ask(job, 2000)["allowed"]
    done = machine.command("resize", "j", "--memory", "3Gi", "--compute", "40")
    assert (done.returncode, done.stdout[10:]) == (0, " has 3072 MiB and 40% compute.\n")
    seen = ask(job, 2000)
    assert (seen["allowed"], seen["total_mib"]) == (True, 3072)

    cut = json.loads(machine.command("resize", "j", "--reset", "--wait=0", "-o", "json").stdout)
    assert (cut["stage"], cut["booked"]) == ("shrinking", {"memory_mib": 3072})
    assert not ask(job, 2)["allowed"]
    waiter = machine.waiting("--memory 3Gi")
    (card,) = json.loads(machine.command("top", "-o", "json").stdout)["cards"]
    assert [(t["limit_mib"], t["booked_mib"]) for t in card["tenants"]] == [(1024, 3072)]
    print("not a number", file=job.stdin)
    assert waiter.wait() == 0
    assert ask(job)["total_mib"] == 1024
    (listed,) = (each for each in machine.jobs() if each["name"] == "j")
    assert (listed["memory_mib"], listed["peak_mib"], listed["resize"]) == (1024, 2414, None)
    wait_for(lambda: not titled(f"gpuslice resize {listed['id']}"), "the follower to end")


def test_the_keeper_frees_a_cut_whose_follower_was_killed(machine):
    job = machine.start("--memory 3Gi --name j", "sh", "-c", '"$@"; "$@"', "sh", *TENANT)
    assert ask(job, 2000)["allowed"]
    cut = json.loads(machine.command("resize", "j", "--memory=1Gi", "--wait=0", "-ojson").stdout)
    title = f"gpuslice resize {cut['name']}"
    wait_for(lambda: titled(title), "the follower to start")
    os.kill(*titled(title), signal.SIGKILL)
    waiter = machine.waiting("--memory 3Gi")
    print("not a number", file=job.stdin)
    assert waiter.wait() == 0
    assert ask(job)["total_mib"] == 1024
    assert [machine.has_room(size) for size in ("3073Mi", "3072Mi")] == [False, True]


def test_growth_waits_with_a_reason_and_later_jobs_do_not_pass_it(machine):
    job, other = (machine.start(f"--memory 1500Mi --name {name}", *TENANT) for name in "jo")
    ask(job), ask(other)
    assert_one_clear_error(machine.command("resize", "j", "--memory=5Gi"), "can give 4096 MiB")
    done = machine.command("resize", "j", "--memory=4000Mi", "--wait=0")
    assert (done.returncode, "1096 MiB free, and it wants 2500 more" in done.stdout) == (1, True)
    assert not machine.has_room("1000Mi")
    other.stdin.close()
    wait_for(lambda: ask(job)["total_mib"] == 4000, "the growth")
    assert [machine.has_room(size) for size in ("97Mi", "96Mi")] == [False, True]


@pytest.mark.parametrize(
    ("flags", "words"), [("", "a card to itself"), ("--memory 1Gi", "an earlier gpuslice")]
)
def test_a_job_that_could_not_follow_is_refused(machine, flags, words):
    ask(machine.start(f"{flags} --name j", *TENANT))
    for limits in machine.folder.rglob("limits") if flags else ():
        limits.write_text("gpuslice-limits 2\n" + limits.read_text().split("\n", 2)[2])
    assert_one_clear_error(machine.command("resize", "j", "--memory=2Gi"), words)


def test_each_size_counts_for_the_time_that_it_was_booked():
    size = Size(1)
    job = Job(
        program="p",
        wish=Wish(),
        process=Process.own(),
        submitted=0,
        started=100,
        cards=(CardUse(uuid="u", index=0, model="m", part=0.75),),
        resize=Resize(original=size, limit=size, wanted=size, changed=130, earlier=(0.25,)),
    )
    assert job.mean_parts(140)["u"] * 40 == 0.25 * 30 + 0.75 * 10
