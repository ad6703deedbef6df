"""Nominations speed up a long queue, and change nothing about which pods get cards."""

import msgspec
import pytest

from gpuslice.kube.objects import Condition, ResourceQuota, Taint
from gpuslice.scheduler.chooser import Refused
from gpuslice.scheduler.frontends.nominator import (
    LEAD,
    LIFETIME_SECONDS,
    MOST_CLEARINGS,
    SHUN_SECONDS,
    WINDOW,
)
from tests.builders import asking, container, kube_node, node, pod
from tests.scheduler.harness import Scheduler, bound, copied

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def behind_a_queue(scheduler, *pods, **like):
    """Puts the pods just far enough back to be nominated, and has kube-scheduler start."""
    front = [pod(f"front-{n}", 999_000, **like) for n in range(LEAD + 1)]
    for each in (*front, *pods):
        scheduler.extender.see_unbound(each)
    scheduler.nominator.eligibility.is_usual(pods[0])  # so that it is not the first of its kind
    assert scheduler.nominate() == {}
    scheduler.filter(front[0])
    return scheduler.nominate()


def as_nominated(queued, name, unschedulable=False):
    made = copied(queued)
    made.status.nominated_node_name = name
    if unschedulable:
        made.status.conditions = [Condition("PodScheduled", "Unschedulable")]
    return made


def test_nominated_pods_keep_clear_of_each_other_and_are_bound_there():
    scheduler = Scheduler(node(8000), node(9000, name="b"))
    pods = [pod(name, 5000) for name in "pqr"]
    assert behind_a_queue(scheduler, *pods) == {"p": "a", "q": "b"}
    for each, name in zip(pods, "ab", strict=False):
        scheduler.extender.see_unbound(seen := as_nominated(each, name))
        assert scheduler.nominate() == {}
        assert scheduler.filter(seen, [name]) == [name]
        scheduler.bind(seen, name)
    scheduler.wait(LIFETIME_SECONDS + 1)
    assert (scheduler.booked(), scheduler.nominate()) == ([5000, 5000], {})
    assert [each.requests[0].memory_mib for each in scheduler.placer.learned].count(5000) == 3


def test_the_window_moves_with_kube_scheduler():
    scheduler = Scheduler(node(*[80000] * 8))
    pods = [pod(f"p{n}", 100) for n in range(WINDOW)]
    assert list(behind_a_queue(scheduler, *pods)) == [f"p{n}" for n in range(WINDOW - LEAD)]
    scheduler.filter(pods[0])
    assert list(scheduler.nominate()) == [f"p{WINDOW - LEAD}"]


def test_higher_priorities_are_nominated_first():
    scheduler = Scheduler(node(8000))
    pods = pod("low", 5000), pod("high", 5000, priority=5)
    assert behind_a_queue(scheduler, *pods, priority=9) == {"high": "a"}


@pytest.mark.parametrize(
    "made",
    [
        pod("p", 1000, affinity={"nodeAffinity": {PREFERRED: [{}]}}),
        pod("p", 1000, affinity={"podAffinity": {PREFERRED: [{}]}}),
        pod("p", 1000, affinity={"podAntiAffinity": {REQUIRED: [{}]}}),
        pod("p", 1000, topologySpreadConstraints=[{"whenUnsatisfiable": "ScheduleAnyway"}]),
        pod("p", 1000, topologySpreadConstraints=[{"whenUnsatisfiable": "DoNotSchedule"}]),
        pod("p", 1000, schedulingGates=[{"name": "example.com/wait"}]),
        pod("p", 1000, resourceClaims=[{"name": "nic"}]),
        pod("p", container(memory=1000, fields={"ports": [{"hostPort": 80}]})),
        pod("p", asking({"gpuslice.io/memory": "1Gi", "example.com/nic": "1"})),
        pod("p", asking({"gpuslice.io/memory": "1Gi", "ephemeral-storage": "80Gi"})),
        pod("p", 1000, volumes=[{"persistentVolumeClaim": {"claimName": "data"}}]),
        pod("p", container(memory="lots")),
        pod("p", container()),
        as_nominated(pod("p", 1000), "", unschedulable=True),
    ],
)
def test_pods_that_are_left_to_kube_scheduler(made):
    scheduler = Scheduler(node(8000))
    assert (behind_a_queue(scheduler, made), scheduler.booked()) == ({}, [0])


def test_a_gated_pod_joins_the_queue_when_its_gates_go():
    scheduler = Scheduler(node(8000))
    behind_a_queue(scheduler, gated := pod("p", 1000, schedulingGates=[{"name": "wait"}]))
    gated = copied(gated)
    gated.spec.scheduling_gates = []
    scheduler.extender.see_unbound(gated)
    assert scheduler.nominate() == {"p": "a"}


def test_selectors_taints_and_agents_are_followed_as_they_change():
    machines = [node(8000 + at, name=name) for at, name in enumerate("abcde")]
    scheduler = Scheduler(*machines)
    nodes = dict(zip("abcde", map(kube_node, machines), strict=True))
    for name in "bcde":
        nodes[name].metadata.labels = {"pool": "x"}
    nodes["b"].spec.taints = [Taint("busy", "NoSchedule")]
    scheduler.silent.add("c")
    for each in nodes.values():
        scheduler.see_node(copied(each))
    first, second = (pod(name, 1000, nodeSelector={"pool": "x"}) for name in "pq")
    assert behind_a_queue(scheduler, first) == {"p": "d"}
    nodes["d"].spec.unschedulable = True
    scheduler.see_node(nodes["d"])
    scheduler.extender.see_unbound(second)
    assert scheduler.nominate() == {"q": "e"}


def test_a_wrong_nomination_frees_its_room_and_that_node_is_left_alone_for_a_while():
    scheduler = Scheduler(node(8000), node(90000, name="b"))
    assert behind_a_queue(scheduler, wrong := pod("wrong", 5000)) == {"wrong": "a"}
    assert scheduler.filter(as_nominated(wrong, "a"), ["b"]) == ["b"]
    assert scheduler.booked() == [0, 5000]
    scheduler.extender.see_unbound(pod("next", 1000))
    assert scheduler.nominate() == {"next": "b"}
    scheduler.wait(SHUN_SECONDS + 1)
    assert behind_a_queue(scheduler, pod("later", 1000)) == {"later": "a"}


@pytest.mark.parametrize("call", ["filter", "bind"])
def test_no_binding_rests_on_a_nomination(call):
    scheduler = Scheduler(node(8000))
    queued = pod("p", 5000)
    assert behind_a_queue(scheduler, queued) == {"p": "a"}
    scheduler.reservations.see_node(kube_node(node(8000, unmanaged_mib=4000)))
    if call == "filter":
        assert scheduler.filter(as_nominated(queued, "a")) == []
    else:
        with pytest.raises(Refused):
            scheduler.bind(queued, "a")
    assert (scheduler.booked(), scheduler.sent) == ([0], [])


def test_a_nominated_pod_is_placed_only_once_while_its_neighbours_are_bound():
    scheduler = Scheduler(node(8000))
    pods = pod("p", 3000), pod("q", 4000)
    assert behind_a_queue(scheduler, *pods) == {"p": "a", "q": "a"}
    scheduler.placer.asked.clear()
    for each in pods:
        scheduler.run(as_nominated(each, "a"))
    assert (scheduler.placer.asked, scheduler.booked()) == ([], [7000])


@pytest.mark.parametrize(
    "news", ["another pod", "unknown cards", "silent agent", "node gone", "quota", "request"]
)
def test_a_nomination_is_not_kept_after_news_that_bears_on_it(news):
    scheduler = Scheduler(node(8000))
    queued = pod("p", 5000)
    assert behind_a_queue(scheduler, queued) == {"p": "a"}
    queued = as_nominated(queued, "a")
    if news == "another pod":
        scheduler.reservations.see_pod(Scheduler(node(8000)).run(pod("other", 4000)))
    elif news == "unknown cards":
        scheduler.reservations.see_pod(bound(pod("other", 1), "a"))
    elif news == "silent agent":
        scheduler.silent.add("a")
    elif news == "node gone":
        scheduler.reservations.forget_node("a")
        scheduler.see_node(kube_node(node(4000)))
    elif news == "quota":
        quota = {"metadata": {"name": "q"}, "spec": {"hard": {"limits.gpuslice.io/memory": "1Gi"}}}
        scheduler.reservations.cluster.quotas.see(msgspec.convert(quota, ResourceQuota))
    else:
        queued.spec = pod("p", 9000).spec
    assert scheduler.filter(queued) == []
    assert scheduler.reservations.reservation_of(queued.metadata.uid) is None


@pytest.mark.parametrize("soft", [[], [{"whenUnsatisfiable": "ScheduleAnyway"}]])
def test_a_pod_that_comes_first_takes_the_room_of_those_in_its_way(soft):
    scheduler = Scheduler(node(8000), node(5000, name="b"))
    pods = pod("p", 5000), pod("q", 5000)
    assert behind_a_queue(scheduler, *pods) == {"p": "b", "q": "a"}
    for each, name in zip(pods, "ba", strict=True):
        scheduler.extender.see_unbound(as_nominated(each, name))
    assert scheduler.filter(pod("too-large", 9000)) == []
    assert (scheduler.booked(), scheduler.nominate()) == ([5000, 5000], {})
    first = pod("first", 7000, topologySpreadConstraints=soft)
    assert scheduler.filter(first) == ["a"]
    scheduler.bind(first, "a")
    assert (scheduler.booked(), scheduler.nominate()) == ([7000, 5000], {"q": None})


def test_the_same_for_a_quota():
    scheduler = Scheduler(node(5000), node(8000, name="b"))
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"limits.gpuslice.io/memory": "8000Mi"}}}
    scheduler.reservations.cluster.quotas.see(msgspec.convert(quota, ResourceQuota))
    assert behind_a_queue(scheduler, pod("p", 5000)) == {"p": "a"}
    assert scheduler.filter(pod("first", 6000), ["b"]) == ["b"]
    assert scheduler.booked() == [0, 6000]


def test_a_retry_passes_lower_priorities_and_is_woken_if_an_equal_does_not_come():
    scheduler = Scheduler(node(8000))
    behind_a_queue(scheduler, pod("p", 5000))
    urgent = as_nominated(pod("urgent", 5000, priority=1), "", unschedulable=True)
    assert scheduler.filter(urgent) == ["a"]

    scheduler = Scheduler(node(8000))
    behind_a_queue(scheduler, pod("p", 5000))
    equal = as_nominated(pod("equal", 5000), "", unschedulable=True)
    assert scheduler.filter(equal) == []
    scheduler.roomier.clear()
    scheduler.wait(LIFETIME_SECONDS + 1)
    assert scheduler.extender.take_waiters_that_fit(scheduler.roomier) == [equal]


@pytest.mark.parametrize("end", ["unschedulable", "never tried", "deleted", "missing from a list"])
def test_a_nomination_that_comes_to_nothing_leaves_nothing(end):
    scheduler = Scheduler(node(8000))
    behind_a_queue(scheduler, queued := pod("p", 5000))
    scheduler.extender.see_unbound(as_nominated(queued, "a", end == "unschedulable"))
    if end == "never tried":
        scheduler.wait(LIFETIME_SECONDS + 1)
    elif end == "deleted":
        scheduler.reservations.forget_pod(queued)
        scheduler.extender.forget_pod(queued.metadata.uid)
    elif end == "missing from a list":
        scheduler.extender.end_list(set(), scheduler.now)
    cleared = {"p": None} if end in ("unschedulable", "never tried") else {}
    assert (scheduler.booked(), scheduler.nominate()) == ([0], cleared)


def test_one_left_from_before_a_restart_is_cleared():
    scheduler = Scheduler(node(8000))
    scheduler.extender.see_listed_unbound(as_nominated(pod("p", 9000), "a"))
    assert scheduler.nominate() == {"p": None}


def test_clearing_is_not_tried_without_end():
    scheduler = Scheduler(node(8000))
    stale, writes = as_nominated(pod("p", 9000), "a"), 0
    for _ in range(2 * MOST_CLEARINGS):
        scheduler.extender.see_unbound(stale)
        writes += len(scheduler.nominate())
    assert writes == MOST_CLEARINGS


def test_a_pod_with_preferences_is_offered_the_nodes_nominated_for_those_it_passes():
    scheduler = Scheduler(node(8000), node(9000, name="b"))
    assert behind_a_queue(scheduler, pod("later", 5000)) == {"later": "a"}
    soft = pod("soft", 5000, priority=1, affinity={"nodeAffinity": {PREFERRED: [{}]}})
    assert (scheduler.filter(soft), scheduler.booked()) == (["a", "b"], [5000, 0])
    scheduler.bind(soft, "a")
    assert scheduler.booked() == [5000, 0]


def test_a_nomination_that_holds_wakes_nobody():
    scheduler = Scheduler(node(80000))
    behind_a_queue(scheduler, queued := pod("p", 5000))
    scheduler.roomier.clear()
    scheduler.run(as_nominated(queued, "a"))
    assert scheduler.filter(pod("too-large", 90000)) == []
    assert not scheduler.roomier


def test_a_waiter_is_woken_for_room_that_a_lower_priority_was_nominated_for():
    scheduler = Scheduler(node(8000))
    holder, urgent = scheduler.run(pod("holder", 8000)), pod("urgent", 8000, priority=1)
    assert scheduler.filter(pod("equal", 8000)) == scheduler.filter(urgent) == []
    holder.status.phase = "Succeeded"
    scheduler.reservations.see_pod(holder)
    scheduler.wait(2)
    assert behind_a_queue(scheduler, pod("low", 1000)) == {"low": "a"}
    assert scheduler.extender.take_waiters_that_fit(scheduler.roomier) == [urgent]
    assert scheduler.booked() == [1000]


def test_no_nomination_takes_the_cpu_of_a_pod_before_it():
    def with_cpus(name, cpus, **spec):
        return pod(name, asking({"gpuslice.io/memory": "1Gi", "cpu": cpus}), **spec)

    soft = {"affinity": {"nodeAffinity": {PREFERRED: [{}]}}}
    for first, nominated in ((("7", {}), {"later": "a"}), (("8", {}), {}), (("7", soft), {})):
        scheduler = Scheduler(machine := node(80000))
        (offer := kube_node(machine)).status.allocatable = {"cpu": "8"}
        scheduler.see_node(offer)
        scheduler.extender.see_unbound(with_cpus("first", first[0], **first[1]))
        assert behind_a_queue(scheduler, with_cpus("later", "1")) == nominated


def test_room_that_a_list_frees_is_given_out_only_once_the_list_is_whole():
    scheduler = Scheduler(node(8000))
    ended, newcomer = scheduler.run(pod("ended", 8000)), pod("newcomer", 8000)
    ended.status.phase = "Succeeded"
    scheduler.reservations.see_listed([ended])
    assert scheduler.filter(newcomer) == []
    scheduler.reservations.end_list({ended.metadata.uid}, scheduler.now)
    assert scheduler.filter(newcomer) == ["a"]
