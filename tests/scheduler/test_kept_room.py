"""Room that is kept for a pod counts as taken by it, and only while the pod could use it."""

import msgspec
import pytest

from gpuslice.cluster.kept_room import note_of
from gpuslice.core.queueing.promises import SETTLE_SECONDS
from gpuslice.kube.annotations import KEPT_ROOM
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import DisruptionBudget, KubeNode, Taint
from gpuslice.kube.selectors import untolerated
from gpuslice.scheduler.writer import is_gone
from tests.builders import container, kube_node, node, pod
from tests.scheduler.harness import Scheduler, copied
from tests.scheduler.test_queue import REQUIRED, direct, names, start, turned_down, with_host

WEB = {"matchLabels": {"app": "web"}}
AWAY = {
    "affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": "host", "labelSelector": WEB}]}}
}
SKEW = {"topologyKey": "host", "labelSelector": WEB, "whenUnsatisfiable": "DoNotSchedule"}
CLAIM = {"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}


def web(made):
    made.metadata.labels = {"app": "web"}
    return made


def full_node():
    scheduler = Scheduler(machine := node(8000, 8000))
    with_host(scheduler, machine)
    return scheduler, start(scheduler, direct("low0", 8000), direct("low1", 8000))


def on_port(protocol):
    return container("main", 8000, fields={"ports": [{"hostPort": 80, "protocol": protocol}]})


@pytest.mark.parametrize(
    ("first", "second", "victims"),
    [
        ((8000, AWAY), (8000, AWAY), 1),
        ((8000, AWAY), (8000, {}), 1),
        ((8000, {}), (8000, AWAY), 1),
        ((8000, {}), (8000, {"topologySpreadConstraints": [SKEW]}), 1),
        ((on_port("TCP"), {}), (on_port("TCP"), {}), 1),
        ((on_port("TCP"), {}), (on_port("UDP"), {}), 2),
        ((8000, {}), (8000, {}), 2),
    ],
)
def test_nobody_is_evicted_for_a_pod_that_could_not_run_beside_a_preemptor(first, second, victims):
    scheduler, _ = full_node()
    for name, (wants, spec) in {"first": first, "second": second}.items():
        assert scheduler.filter(web(pod(name, wants, priority=10, **spec))) == []
    assert len(scheduler.evicting()) == victims


def test_an_ordinary_pod_keeps_out_of_a_preemptors_anti_affinity_until_that_is_given_up():
    scheduler = Scheduler(machine := node(8000, 4000))
    with_host(scheduler, machine)
    start(scheduler, direct("low", 8000))
    high = pod("high", 8000, priority=10, **AWAY)
    assert scheduler.filter(high) == []
    scheduler.see(web(direct("small", 4000)))
    assert scheduler.bind_direct() == []
    scheduler.delete(high)
    assert names(scheduler.bind_direct()) == ["small"]


def test_a_pod_is_let_in_when_the_node_that_repels_it_leaves_its_zone():
    scheduler = Scheduler(machine := node(8000), other := node(8000, name="b"))
    for each in (machine, other):
        made = kube_node(each)
        made.metadata.labels["host"] = "same"
        scheduler.see_node(made)
    taken = scheduler.run(pod("loner", 8000, **AWAY)).spec.node_name
    scheduler.see(web(direct("late", 8000)))
    assert scheduler.bind_direct() == []
    with_host(scheduler, machine if taken == machine.name else other)
    assert names(scheduler.bind_direct()) == ["late"]


def test_room_outlasts_the_provisioning_of_a_volume_but_not_its_failure():
    scheduler = Scheduler(node(8000))
    slow = pod("slow", 8000, **CLAIM)
    assert scheduler.filter(slow)
    scheduler.see(direct("next", 8000))
    scheduler.wait(600)
    assert scheduler.bind_direct() == []
    scheduler.see(turned_down(slow, "binding volumes: context deadline exceeded"))
    assert names(scheduler.bind_direct()) == ["next"]


def test_a_preemptor_whose_node_is_tainted_goes_elsewhere_before_its_victim_has_ended():
    scheduler = Scheduler(*(machines := [node(8000), node(8000, name="b")]))
    start(scheduler, direct("low0", 8000), direct("low1", 8000))
    scheduler.see(high := direct("high", 8000, priority=10))
    scheduler.decide()
    promises = scheduler.queue.cycle.promises
    first = promises[high.metadata.uid].placement.node
    taint = Taint("repair", "NoSchedule")
    with_host(scheduler, next(each for each in machines if each.name == first), [taint])
    for _ in range(2):
        scheduler.wait(SETTLE_SECONDS)
        scheduler.decide()
    assert promises[high.metadata.uid].placement.node != first


def test_a_pod_that_takes_room_over_evicts_the_victim_that_was_spared_with_it():
    scheduler = Scheduler(node(8000))
    (low,) = start(scheduler, web(direct("low", 8000)))
    budgets = scheduler.reservations.cluster.budgets
    raw = {"metadata": {"name": "b"}, "spec": {"selector": WEB}}
    budgets.see(msgspec.convert({**raw, "status": {"disruptionsAllowed": 1}}, DisruptionBudget))
    scheduler.see(direct("high", 8000, priority=10))
    assert scheduler.evicting() == ["low"]
    scheduler.see(higher := direct("higher", 8000, priority=20))
    assert scheduler.evicting() == ["low"]
    assert scheduler.queue.pods[higher.metadata.uid].to_evict == [low.metadata.uid]
    assert budgets.allowed == {"default/b": 0}


def test_a_new_leader_does_not_keep_the_same_room_for_two_pods():
    scheduler = Scheduler(node(8000))
    (low,) = start(scheduler, direct("low", 8000))
    waiting = [direct("high", 8000, priority=10), direct("higher", 8000, priority=20)]
    low.metadata.deletion_timestamp = "1970-01-01T00:00:30Z"
    scheduler.see(low)
    noted = []
    for each in waiting:
        scheduler.see(each)
        scheduler.decide()
        noted.append(copied(each))
        promise = scheduler.queue.cycle.promises[each.metadata.uid]
        noted[-1].metadata.annotations[KEPT_ROOM] = note_of(promise)
    successor = Scheduler(node(8000))
    successor.see(low, *noted)
    successor.queue.take_lead()
    assert list(successor.queue.cycle.promises) == [waiting[1].metadata.uid]


@pytest.mark.parametrize(
    ("operator", "value", "is_let_in"),
    [("Gt", "900", True), ("Gt", "950", False), ("Lt", "990", True), ("Lt", "high", False)],
)
def test_a_toleration_may_compare_numbers(operator, value, is_let_in):
    taints = [{"key": "sla", "value": "950", "effect": "NoSchedule"}]
    machine = msgspec.convert({"metadata": {}, "spec": {"taints": taints}}, KubeNode)
    made = pod("p", 1000, tolerations=[{"key": "sla", "operator": operator, "value": value}])
    assert (untolerated(made, machine, pinned=False) is None) == is_let_in


def test_a_policys_refusal_does_not_mean_that_the_podis_gone():
    assert not is_gone(ApiError("ValidatingAdmissionPolicy 'keep' denied request", 422))
    assert is_gone(ApiError('Pod "p" is invalid: metadata.uid: field is immutable', 422))
