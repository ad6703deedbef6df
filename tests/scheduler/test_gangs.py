"""A gang on its way to the Bindings, and one that has lost a member."""

import asyncio

import msgspec
import pytest

from gpuslice.kube.objects import ContainerStatus, Owner
from gpuslice.kube.pod_groups import CoschedulingGroup
from gpuslice.scheduler.partial_gangs import PartialGangs
from gpuslice.scheduler.refusals import Refused
from tests.builders import container, node, pod
from tests.scheduler.harness import Scheduler, bound
from tests.scheduler.test_queue import direct, names, start, turned_down, with_host


def member(name, size=2, make=direct, gang="g", **options):
    annotations = {"gpuslice.io/gang": gang, "gpuslice.io/gang-size": str(size)}
    return make(name, 8000, annotations=annotations, **options)


def why(scheduler, waiting):
    scheduler.decide()
    return str(scheduler.refusals.of(scheduler.queue.pods[waiting.metadata.uid].queued))


def test_a_gang_says_which_members_or_which_room_it_lacks():
    scheduler = Scheduler(node(8000, 8000))
    scheduler.see(first := member("m0", 3), member("m1", 3))
    assert "gang default/g, which needs 3 members and has 2." in why(scheduler, first)
    scheduler.see(member("m2", 3))
    assert "2 have room, and then pod default/m2 wants 8000 MiB" in why(scheduler, first)
    assert (scheduler.bind_direct(), scheduler.booked()) == ([], [0, 0])


def test_a_pod_waits_for_its_group_to_be_readable():
    scheduler = Scheduler(node(8000, 8000))
    members = [direct(f"m{number}", 8000) for number in range(2)]
    for each in members:
        each.metadata.labels = {"scheduling.x-k8s.io/pod-group": "g"}
    scheduler.see(*members)
    assert "its PodGroup default/g (coscheduling) does not exist" in why(scheduler, members[0])
    group = {"metadata": {"name": "g", "namespace": "default"}, "spec": {"minMember": 2}}
    scheduler.reservations.cluster.groups.see(msgspec.convert(group, CoschedulingGroup))
    assert names(scheduler.bind_direct()) == ["m0", "m1"]


def mixed():
    scheduler = Scheduler(node(8000, 8000), node(8000, 8000, name="b"))
    scheduler.queue.gatherings.wait_seconds = 0
    slow = [member(f"slow{number}", 3, pod) for number in range(2)]
    scheduler.see(member("quick", 3), *slow)
    assert scheduler.filter(slow[0]) == []
    assert scheduler.filter(slow[1])
    return scheduler, slow


def test_nobody_is_bound_until_kube_scheduler_has_brought_every_member():
    scheduler, slow = mixed()
    with pytest.raises(Refused, match="rest of its gang"):
        scheduler.run(slow[1])
    assert (scheduler.bind_direct(), names(scheduler.woken())) == ([], ["slow0"])
    scheduler.run(slow[0])
    assert (names(scheduler.bind_direct()), names(scheduler.woken())) == (["quick"], ["slow1"])
    scheduler.run(slow[1])
    assert sum(scheduler.booked()) == 3 * 8000


def test_members_that_wait_at_their_binding_go_on_together():
    scheduler, slow = mixed()
    scheduler.queue.gatherings.wait_seconds = 60
    calls = [(each.metadata.uid, scheduler.filter(each)[0]) for each in slow]

    async def bind_both():
        await asyncio.gather(*(scheduler.extender.bind(*call) for call in calls))

    asyncio.run(bind_both())
    assert sorted(names(scheduler.sent)) == ["slow0", "slow1"]


@pytest.mark.parametrize("loss", ["refused", "deleted", "never comes"])
def test_a_gang_that_loses_a_member_before_its_bindings_keeps_nothing(loss):
    scheduler, slow = mixed()
    if loss == "refused":
        scheduler.see(turned_down(slow[0], "persistentvolumeclaim is being deleted"))
    elif loss == "deleted":
        scheduler.delete(slow[0])
    else:
        scheduler.wait(61)
    assert (scheduler.bind_direct(), scheduler.sent, sum(scheduler.booked())) == ([], [], 0)


def test_a_member_whose_node_is_not_offered_any_more_moves_and_the_others_stay():
    scheduler, slow = mixed()
    reserved = scheduler.reservations.reservation_of
    before = [reserved(each.metadata.uid).booking for each in slow]
    other = next(name for name in scheduler.names if name != before[0].node)
    assert scheduler.filter(slow[0], [other]) == [other]
    assert reserved(slow[1].metadata.uid).booking is before[1]


def running_gang():
    scheduler = Scheduler(node(8000, 8000))
    scheduler.see(member("m0"), member("m1"))
    watch, members = PartialGangs(scheduler.queue), scheduler.bind_direct()
    for each in members:
        each.metadata.owner_references = [Owner("Job", "job", True, "1")]
        watch.see(each)
    return scheduler, watch, members


def overdue_after(seconds, scheduler, watch):
    assert list(watch.overdue()) == []
    scheduler.wait(seconds)
    return [name for members, _ in watch.overdue() for name in members.values()]


@pytest.mark.parametrize(("seconds", "ended"), [(58, []), (60, ["default/m1"])])
def test_the_rest_of_a_gang_is_ended_once_it_has_run_in_part_for_its_time_out(seconds, ended):
    scheduler, watch, members = running_gang()
    scheduler.delete(members[0])
    watch.forget(members[0].metadata.uid)
    assert overdue_after(seconds, scheduler, watch) == ended


def test_a_replacement_starts_by_itself_and_saves_its_gang():
    scheduler, watch, members = running_gang()
    members[0].status.phase = "Failed"
    scheduler.see(members[0])
    watch.see(members[0])
    assert overdue_after(30, scheduler, watch) == []
    start(scheduler, member("again"))
    assert overdue_after(600, scheduler, watch) == []


def test_a_member_that_has_succeeded_is_not_missed_even_once_it_is_deleted():
    scheduler, watch, members = running_gang()
    scheduler.finish(members[0])
    watch.see(members[0])
    assert overdue_after(600, scheduler, watch) == []
    scheduler.delete(members[0])
    watch.forget(members[0].metadata.uid)
    assert overdue_after(600, scheduler, watch) == []


@pytest.mark.parametrize(("job", "starts"), [("1", True), ("2", False)])
def test_members_that_have_succeeded_count_for_their_own_job_and_not_for_its_next_run(job, starts):
    scheduler, _, members = running_gang()
    ended = {"state": {"terminated": {"finishedAt": "2026-01-01T00:00:00Z"}}}
    for each in members:
        each.status.container_statuses = [msgspec.convert(ended, ContainerStatus)]
        scheduler.finish(each)
    late = member("late")
    late.metadata.creation_timestamp = "2026-01-01T01:00:00Z"
    late.metadata.owner_references = [Owner("Job", "job", True, job)]
    scheduler.see(late)
    assert bool(scheduler.bind_direct()) == starts


def bind_watched(scheduler, watch, *pods):
    scheduler.see(*pods)
    members = scheduler.bind_direct()
    for each in members:
        watch.see(each)
    return members


def lose(scheduler, watch, lost):
    scheduler.delete(lost)
    watch.forget(lost.metadata.uid)


def test_a_rolling_update_to_a_smaller_size_leaves_a_whole_gang():
    scheduler = Scheduler(node(*[8000] * 5))
    watch = PartialGangs(scheduler.queue)
    old = bind_watched(scheduler, watch, *(member(f"old{n}", 3) for n in range(3)))
    assert len(bind_watched(scheduler, watch, member("new0"), member("new1"))) == 2
    for each in old:
        lose(scheduler, watch, each)
    assert overdue_after(600, scheduler, watch) == []


def test_a_gang_that_has_no_room_to_grow_runs_on():
    scheduler, watch, _ = running_gang()
    assert bind_watched(scheduler, watch, member("more", 3)) == []
    assert overdue_after(600, scheduler, watch) == []


def test_a_terminating_member_is_missed_only_once_its_grace_period_is_over():
    scheduler, watch, members = running_gang()
    members[0].metadata.deletion_timestamp = "1970-01-01T00:02:00Z"
    scheduler.see(members[0])
    watch.see(members[0])
    assert overdue_after(121, scheduler, watch) == []
    assert overdue_after(60, scheduler, watch) == ["default/m1"]


def test_a_gang_is_not_ended_between_two_of_its_bindings():
    scheduler, watch, members = running_gang()
    lose(scheduler, watch, members[0])
    assert overdue_after(59, scheduler, watch) == []
    scheduler.see(member("again"))
    scheduler.decide()
    assert overdue_after(2, scheduler, watch) == []


def test_a_member_beyond_the_size_waits_while_the_others_gather():
    scheduler, _ = mixed()
    scheduler.see(member("extra", 3))
    assert (scheduler.bind_direct(), sum(scheduler.booked())) == ([], 4 * 8000)


def test_a_member_that_another_scheduler_binds_completes_the_gang():
    scheduler = Scheduler(node(8000))
    scheduler.see(member("worker"))
    assert scheduler.bind_direct() == []
    driver = pod("driver", container(), annotations=member("").metadata.annotations)
    scheduler.see(bound(driver, "a"))
    assert names(scheduler.bind_direct()) == ["worker"]


@pytest.mark.parametrize("only", "ab")
def test_a_member_that_may_go_anywhere_leaves_another_its_only_node(only):
    scheduler = Scheduler()
    for name in "ab":
        with_host(scheduler, node(8000, name=name))
    scheduler.see(member("anywhere"), member("pinned", nodeSelector={"host": only}))
    assert names(scheduler.bind_direct()) == ["anywhere", "pinned"]


def test_a_sibling_jobs_member_still_counts_once_all_that_ran_beside_it_are_replaced():
    scheduler = Scheduler(node(8000, 8000))

    def of_job(name, job, hour):
        made = member(name)
        made.metadata.owner_references = [Owner("Job", job, True, job)]
        made.metadata.creation_timestamp = f"2026-01-01T0{hour}:00:00Z"
        return made

    scheduler.see(of_job("prepare", "first", 0), of_job("work", "second", 0))
    prepare, work = scheduler.bind_direct()
    ended = {"state": {"terminated": {"finishedAt": "2026-01-01T01:00:00Z"}}}
    prepare.status.container_statuses = [msgspec.convert(ended, ContainerStatus)]
    scheduler.finish(prepare)
    scheduler.delete(work)
    start(scheduler, of_job("again", "second", 2))


def test_taking_a_gangs_room_over_before_its_victims_are_deleted_comes_to_an_end():
    scheduler = Scheduler(node(8000, 8000))
    start(scheduler, direct("low0", 8000), direct("low1", 8000))
    scheduler.see(member("m0", priority=30), member("m1", priority=10))
    assert scheduler.evicting() == ["low0", "low1"]
    scheduler.see(between := direct("between", 8000, priority=20))
    assert not all(scheduler.queue.step() for _ in range(50))
    assert between.metadata.uid in scheduler.queue.cycle.promises
