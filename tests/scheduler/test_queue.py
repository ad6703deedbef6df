"""Both ways to a Binding share one order, and the same preemption."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.cluster.kept_room import note_of
from gpuslice.cluster.ordinary import unusual_field
from gpuslice.kube.annotations import KEPT_ROOM
from gpuslice.kube.objects import Condition, DisruptionBudget, Owner, Taint
from tests.builders import asking, container, kube_node, manifest, node, pod
from tests.dialects.others import admitted
from tests.scheduler.harness import Scheduler, bound, copied
from tests.scheduler.test_watches import MACHINE, running, until

DIRECT = {"schedulerName": "gpuslice-direct"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def direct(name, *containers, **spec):
    return pod(name, *containers, **DIRECT, **spec)


def names(pods):
    return [each.name for each in pods]


def start(scheduler, *pods):
    placed = []
    for each in pods:
        scheduler.see(each)
        placed += scheduler.bind_direct()
    assert names(placed) == names(pods)
    return placed


def with_host(scheduler, machine, taints=(), **offered):
    made = kube_node(machine)
    made.metadata.labels["host"] = machine.name
    made.spec.taints = list(taints)
    made.status.allocatable = {"cpu": "8", "memory": "16Gi", "pods": "110", **offered}
    scheduler.see_node(made)


def turned_down(waiting, message):
    waiting = copied(waiting)
    waiting.status.conditions = [Condition("PodScheduled", "Unschedulable", message)]
    return waiting


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"newInSomeRelease": {}}, "spec.newInSomeRelease"),
        (
            {"volumes": [{"name": "v", "persistentVolumeClaim": {}}]},
            "volumes.persistentVolumeClaim",
        ),
        ({"volumes": [{"name": "v", "iscsi": {}}]}, "spec.volumes.iscsi"),
        ({"resourceClaims": [{"name": "nic"}]}, "spec.resourceClaims"),
        ({"topologySpreadConstraints": [{}]}, "spec.topologySpreadConstraints"),
        ({"affinity": {"podAntiAffinity": {REQUIRED: [{}]}}}, f"podAntiAffinity.{REQUIRED}"),
        ({"tolerations": [{"key": "sla", "operator": "Gt"}]}, "spec.tolerations.operator"),
        ({"init": [container(fields={"ports": [{"hostPort": 80}]})]}, "ports.hostPort"),
        ({"init": [container(fields={"restartPolicyRules": [{}]})]}, "restartPolicyRules"),
    ],
)
def test_a_pod_with_a_field_that_we_do_not_know_goes_through_kube_scheduler(spec, field):
    raw = manifest("p", container("gpu", 1000), **spec, **DIRECT)
    assert unusual_field(raw["spec"]).endswith(field)
    assert admitted(raw)[0]["spec"]["schedulerName"] == "gpuslice"


def test_a_pod_that_got_our_name_and_then_a_volume_is_not_bound():
    scheduler = Scheduler(node(8000))
    scheduler.see(late := direct("late", 1000, volumes=[{"persistentVolumeClaim": {}}]))
    assert scheduler.bind_direct() == []
    assert "spec.volumes.persistentVolumeClaim" in scheduler.queue.pods[late.metadata.uid].flaw


def test_a_late_call_about_a_deleted_pod_keeps_no_room():
    scheduler = Scheduler(node(8000))
    (holder,) = start(scheduler, direct("holder", 8000))
    scheduler.see(deleted := pod("deleted", 8000), direct("next", 8000))
    scheduler.delete(deleted)
    assert scheduler.filter(deleted) == []
    scheduler.finish(holder)
    assert names(scheduler.bind_direct()) == ["next"]


def test_an_ordinary_pod_waits_behind_an_earlier_one_that_kube_scheduler_has_yet_to_bring():
    scheduler = Scheduler(node(8000))
    scheduler.see(first := pod("first", 8000), direct("second", 8000))
    assert scheduler.bind_direct() == []
    scheduler.see(turned_down(first, "persistentvolumeclaim not found"))
    assert names(scheduler.bind_direct()) == ["second"]


def test_a_filter_call_does_not_pass_an_ordinary_pod_that_is_ahead():
    scheduler = Scheduler(node(8000))
    scheduler.see(direct("first", 8000))
    assert scheduler.filter(pod("second", 8000)) == []
    assert scheduler.reason.endswith("It is number 1 of 1 in the queue.")
    assert names(scheduler.bind_direct()) == ["first"]


def test_room_on_one_node_wakes_no_pod_that_is_held_to_another():
    scheduler = Scheduler(node(8000), node(8000, name="b"))
    holders = [scheduler.run(pod("holder", 8000)) for _ in "ab"]
    for number in range(50):
        assert scheduler.filter(pod(f"b{number}", 1000 + number), ["b"]) == []
    scheduler.finish(holders[0])
    assert scheduler.woken() == []


@pytest.mark.parametrize("change", ["cordoned card", "silent agent", "not offered", "cpu taken"])
def test_room_that_was_reserved_ahead_is_checked_again_when_kube_scheduler_comes(change):
    scheduler = Scheduler(machine := node(8000), node(9000, name="b"))
    with_host(scheduler, machine)
    scheduler.see(early := pod("early", asking({"gpuslice.io/memory": "1000Mi", "cpu": "4"})))
    scheduler.decide()
    assert scheduler.booked() == [1000, 0]
    match change:
        case "cordoned card":
            with_host(scheduler, node(8000, cordoned=True))
        case "silent agent":
            scheduler.silent.add("a")
        case "not offered":
            scheduler.names = ["b"]
        case "cpu taken":
            scheduler.see(bound(pod("plain", asking({"cpu": "5"})), "a"))
    assert (scheduler.filter(early), scheduler.booked()) == (["b"], [0, 1000])


def test_nobody_is_evicted_for_a_pod_until_kube_scheduler_has_offered_it_that_node():
    scheduler = Scheduler(node(8000), node(8000, name="b"))
    start(scheduler, direct("lowest", 8000), direct("low", 8000, priority=1))
    scheduler.see(urgent := pod("urgent", 8000, priority=9))
    assert scheduler.evicting() == []
    assert (scheduler.filter(urgent, ["b"]), scheduler.evicting()) == ([], ["low"])
    assert "has room kept on b, card 0, and evicts default/low." in scheduler.reason
    assert (scheduler.filter(urgent), scheduler.evicting()) == ([], ["low"])


def test_room_is_not_kept_for_a_preemptor_that_kube_scheduler_never_brings():
    scheduler = Scheduler(node(8000))
    start(scheduler, direct("low", 5000))
    scheduler.see(pod("stuck", 8000, priority=9), direct("small", 3000))
    assert scheduler.bind_direct() == []
    scheduler.wait(11)
    assert (names(scheduler.bind_direct()), scheduler.evicting()) == (["small"], [])


def test_a_victim_that_is_not_bound_yet_goes_back_in_line_and_is_not_deleted():
    scheduler = Scheduler(node(8000))
    assert scheduler.filter(low := pod("low", 8000)) == ["a"]
    scheduler.see(direct("urgent", 8000, priority=9))
    assert (scheduler.evicting(), names(scheduler.bind_direct())) == ([], ["urgent"])
    assert scheduler.filter(low) == []


def test_a_victim_that_is_deleted_at_once_counts_until_its_agent_could_have_listed_it():
    scheduler = Scheduler(node(8000, 8000))
    _, victim = start(scheduler, direct("spared", 8000, priority=1), direct("victim", 8000))
    scheduler.see(urgent := direct("urgent", 8000, priority=9))
    assert scheduler.evicting() == ["victim"]
    scheduler.queue.pods[urgent.metadata.uid].to_evict.clear()
    scheduler.delete(victim)
    assert (scheduler.bind_direct(), scheduler.evicting()) == ([], [])
    scheduler.wait(4)
    assert names(scheduler.bind_direct()) == ["urgent"]


def test_victims_are_spared_if_the_preemptor_goes_before_they_are_evicted():
    scheduler = Scheduler(node(8000))
    (low,) = start(scheduler, direct("low", 8000))
    scheduler.see(urgent := direct("urgent", 8000, priority=9))
    assert scheduler.evicting() == ["low"]
    scheduler.delete(urgent)
    assert scheduler.reservations.ledger.booking(low.metadata.uid).standing.leaves_at is None


def test_a_budget_is_counted_down_from_one_preemption_to_the_next():
    scheduler = Scheduler(node(8000, 8000, 8000))
    pods = [direct("a1", 8000), direct("a2", 8000), direct("other", 8000, priority=5)]
    for each in pods[:2]:
        each.metadata.labels["app"] = "a"
    start(scheduler, *pods)
    budget = {"spec": {"selector": {"matchLabels": {"app": "a"}}}, "metadata": {"name": "b"}}
    budget["status"] = {"disruptionsAllowed": 1}
    scheduler.reservations.cluster.budgets.see(msgspec.convert(budget, DisruptionBudget))
    scheduler.see(*(direct(f"urgent{n}", 8000, priority=9) for n in range(2)))
    assert scheduler.evicting() in (["a1", "other"], ["a2", "other"])


def test_a_pod_does_not_evict_one_that_its_affinity_rests_on():
    scheduler = Scheduler(node(8000))
    peer = direct("peer", 8000)
    peer.metadata.labels["app"] = "db"
    start(scheduler, peer)
    term = {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "db"}}}
    near = pod("near", 8000, priority=9, affinity={"podAffinity": {REQUIRED: [term]}})
    assert (scheduler.filter(near), scheduler.evicting()) == ([], [])


@pytest.mark.parametrize("evicted", [True, False])
def test_a_new_leader_keeps_the_noted_room_and_evicts_only_on_its_own_word(evicted):
    old = Scheduler(machine := node(8000, 8000))
    lows = start(old, direct("spared", 8000, priority=1), direct("victim", 8000))
    polite = direct("polite", 8000, priority=9, preemptionPolicy="Never")
    old.see(polite, urgent := direct("urgent", 8000, priority=9))
    assert old.evicting() == ["victim"]
    urgent.metadata.annotations[KEPT_ROOM] = note_of(old.queue.cycle.promises[urgent.metadata.uid])
    lows[1].metadata.deletion_timestamp = "1970-01-01T00:00:30Z" if evicted else None

    new = Scheduler(machine)
    new.list_pods([*lows, polite, urgent], new.now)
    new.queue.take_lead()
    assert new.evicting() == ([] if evicted else ["victim"])
    new.finish(lows[1])
    assert names(new.bind_direct()) == ["urgent"]


def test_another_schedulers_nomination_keeps_its_cpu_from_all_but_more_important_pods():
    scheduler = Scheduler(machine := node(8000))
    with_host(scheduler, machine)
    theirs = pod("theirs", asking({"cpu": "6"}), priority=5, schedulerName="default-scheduler")
    theirs.status.nominated_node_name = "a"
    scheduler.reservations.see_elsewhere(theirs)
    wants = asking({"gpuslice.io/memory": "1000Mi", "cpu": "4"})
    scheduler.see(direct("equal", wants, priority=5))
    assert scheduler.bind_direct() == []
    scheduler.see(direct("higher", wants, priority=6))
    assert (names(scheduler.bind_direct()), scheduler.evicting()) == (["higher"], [])
    scheduler.delete(theirs)
    assert names(scheduler.bind_direct()) == ["equal"]


def test_a_pod_that_is_being_made_smaller_counts_at_its_old_size():
    scheduler = Scheduler(machine := node(8000))
    with_host(scheduler, machine)
    shrinking = bound(pod("shrinking", asking({"cpu": "1"})), "a")
    status = {"containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "7"}}]}
    scheduler.see(replace(shrinking, status=msgspec.convert(status, type(shrinking.status))))
    scheduler.see(direct("next", asking({"gpuslice.io/memory": "1000Mi", "cpu": "4"})))
    assert scheduler.bind_direct() == []
    scheduler.see(shrinking)
    assert names(scheduler.bind_direct()) == ["next"]


@pytest.mark.parametrize("obstacle", ["gate", "taint", "anti-affinity", "pod limit"])
def test_a_pod_is_bound_once_what_kept_it_out_has_gone_and_does_not_hold_others_up(obstacle):
    scheduler = Scheduler(machine := node(8000))
    first, second = direct("first", 1000), direct("second", 1000)
    first.metadata.labels["app"] = "x"
    term = {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "x"}}}
    affinity = {"podAntiAffinity": {REQUIRED: [term] * (obstacle == "anti-affinity")}}
    neighbour = bound(pod("neighbour", container(), affinity=affinity), "a")
    taints = [Taint("t", "NoSchedule")] * (obstacle == "taint")
    with_host(scheduler, machine, taints, pods="1" if obstacle == "pod limit" else "9")
    gated = copied(first)
    gated.spec.scheduling_gates = [{"name": "g"}] * (obstacle == "gate")
    scheduler.see(gated, second, neighbour)
    passing = ["second"] * (obstacle in ("gate", "anti-affinity"))
    assert names(scheduler.bind_direct()) == passing
    scheduler.finish(neighbour)
    with_host(scheduler, machine)
    scheduler.see(first)
    assert names(scheduler.bind_direct())[0] == "first"


def test_replicas_of_one_revision_spread_and_a_jobs_pods_pack():
    scheduler = Scheduler(node(8000), node(8000, name="b"))
    for kind, nodes in (("ReplicaSet", {"a", "b"}), ("StatefulSet", {"a", "b"}), ("Job", {"a"})):
        pods = [direct(f"{kind}{n}", 100) for n in range(3)]
        for each in pods:
            each.metadata.owner_references = [Owner(kind, "w", controller=True)]
        assert {each.spec.node_name for each in start(scheduler, *pods)} == nodes


def victim_and_preemptor():
    (low,) = start(Scheduler(MACHINE), direct("low", 80000))
    pods = [low, direct("urgent", 1000, priority=9)]
    for each in pods:
        each.metadata = replace(each.metadata, resource_version="1")
    return pods


def test_a_victim_gets_its_condition_and_is_then_deleted_once_the_room_is_noted():
    low, urgent = pods = victim_and_preemptor()

    async def check():
        async with running(pods) as (server, _):
            await until(lambda: len(server.written("events")) == 2)
            return server.writes

    writes = asyncio.run(check())
    own = [(kind, body) for kind, body in writes if "PodScheduled" not in str(body)]
    assert [kind for kind, _ in own if kind != "events"] == ["urgent", "status", "low"]
    by_kind = dict(own)
    (condition,) = by_kind["status"]["status"]["conditions"]
    assert (condition["type"], condition["reason"]) == ("DisruptionTarget", "PreemptionByScheduler")
    assert by_kind["low"] == {"preconditions": {"uid": low.metadata.uid}}
    assert KEPT_ROOM in by_kind["urgent"]["metadata"]["annotations"]
    (report,) = (body for _, body in writes if "PodScheduled" in str(body))
    assert report["metadata"] == {"resourceVersion": urgent.metadata.resource_version}
    assert report["status"]["nominatedNodeName"] == "a"
    assert report["status"]["conditions"][0]["reason"] == "Unschedulable"


@pytest.mark.parametrize(("refused", "deletes"), [("urgent", 0), ("low", 2)])
def test_nobody_is_evicted_for_a_pod_that_is_gone_and_a_failed_eviction_is_tried_again(
    refused, deletes
):
    pods, status = victim_and_preemptor(), {refused: 404 if refused == "urgent" else 500}

    async def check():
        async with running(pods, status) as (server, scheduler):
            await until(lambda: len(server.written("low")) == 2 or not scheduler.queue.pods)
            return len(server.written("low"))

    assert asyncio.run(check()) == deletes


@pytest.mark.parametrize("status", [403, 500])
def test_a_binding_that_fails_is_sent_again_and_the_pod_is_told(status):
    waiting = direct("p", 1000)
    waiting.metadata = replace(waiting.metadata, resource_version="1")

    async def check():
        async with running([waiting], {"binding": status}) as (server, _):
            await until(lambda: server.written("events"))
            server.status.clear()
            await until(lambda: "Scheduled" in [e["reason"] for e in server.written("events")])
            return server.written("binding"), server.written("events")[0]

    bindings, event = asyncio.run(check())
    assert bindings[0] == bindings[-1]
    assert (event["reason"], str(status) in event["message"]) == ("FailedScheduling", True)
