"""The scheduler with a claim whose pods come, go and are preempted."""

import asyncio

import msgspec
import pytest

from gpuslice.kube.objects import DisruptionBudget
from tests.builders import container, kube_node, node, pod
from tests.claims.builders import claim, claiming, using
from tests.scheduler.harness import Scheduler

DIRECT = {"schedulerName": "gpuslice-direct"}
GANG = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}


def allocate(scheduler, *pods, on="a"):
    result = {"request": "gpu", "driver": "gpuslice.io", "pool": on, "device": "gpu-0"}
    status = {
        "allocation": {"devices": {"results": [result]}},
        "reservedFor": [{"resource": "pods", "name": p.name, "uid": p.metadata.uid} for p in pods],
    }
    scheduler.reservations.cluster.see_claim(claim(status=status if pods else None))


def send_binding(scheduler, made):
    """The bound pod, which the watch has yet to show."""
    scheduler.see(made)
    scheduler.decide()
    uid = scheduler.queue.work.bind.take()
    reservation = scheduler.reservations.reservation_of(uid)
    asyncio.run(scheduler.binder.bind(scheduler.queue.pods[uid].queued, reservation))
    return scheduler.sent[-1]


def sharing(*priorities, nodes="a"):
    """A scheduler with a card on each node, and the pods p0, p1... of one claim on the first."""
    scheduler, pods = Scheduler(), []
    allocate(scheduler)
    scheduler.see_node(kube_node(node(16000), claims=True))
    for at, priority in enumerate(priorities):
        pods.append(send_binding(scheduler, claiming(f"p{at}", priority=priority, **DIRECT)))
        allocate(scheduler, *pods)
        scheduler.see(pods[-1])
    for name in nodes[1:]:
        scheduler.see_node(kube_node(node(16000, name=name), claims=True))
    return scheduler, pods


def whole(name, priority=0):
    return pod(name, container(gpu=1), priority=priority, **DIRECT)


def started(scheduler):
    return [each.name for each in scheduler.bind_direct()]


def terminate(scheduler, *pods):
    for each in pods:
        each.metadata.deletion_timestamp = "1970-01-01T00:10:00Z"
        scheduler.see(each)


@pytest.mark.parametrize("nodes", ["a", "abcdef"])
@pytest.mark.parametrize(("last", "victims"), [(8, ["p0", "p1", "p2"]), (9, [])])
def test_a_claims_pods_go_together_or_not_at_all(last, victims, nodes):
    scheduler, _ = sharing(0, 0, last, nodes=nodes)
    scheduler.see(*(whole(f"safe-{name}", 9) for name in nodes[1:]))
    scheduler.bind_direct()
    scheduler.see(whole("urgent", 9))
    assert scheduler.evicting() == victims


@pytest.mark.parametrize(("guarded", "victims"), [(False, ["p0", "p1"]), (True, ["other"])])
def test_a_joiners_disruption_budget_counts(guarded, victims):
    scheduler, (_, joiner) = sharing(0, 0, nodes="ab")
    joiner.metadata.labels = {"guarded": str(guarded)}
    spec = {"selector": {"matchLabels": {"guarded": "True"}}}
    budget = msgspec.convert({"metadata": {"name": "b"}, "spec": spec}, DisruptionBudget)
    scheduler.reservations.cluster.budgets.see(budget)
    scheduler.see(joiner, whole("other", 1))
    scheduler.bind_direct()
    scheduler.see(whole("urgent", 9))
    assert scheduler.evicting() == victims


@pytest.mark.parametrize(("priority", "victims"), [(0, ["member", "p0", "p1"]), (9, [])])
def test_a_joiner_takes_its_gang_with_it(priority, victims):
    scheduler, (_, joiner) = sharing(0, 0)
    scheduler.see_node(kube_node(node(name="b")))
    joiner.metadata.annotations |= GANG
    scheduler.see(
        joiner, pod("member", container(), annotations=GANG, priority=priority, nodeName="b")
    )
    scheduler.see(whole("urgent", 9))
    assert scheduler.evicting() == victims


def test_nobody_joins_the_victims_and_the_room_is_kept_until_the_last_has_ended():
    scheduler, (founder, joiner) = sharing(0, 0)
    scheduler.see(urgent := whole("urgent", 9))
    assert scheduler.evicting() == ["p0", "p1"]
    terminate(scheduler, founder)
    scheduler.see(claiming("replacement", **DIRECT), whole("other"))
    assert started(scheduler) == []
    terminate(scheduler, joiner)
    scheduler.finish(founder)
    promise = scheduler.queue.cycle.promises[urgent.metadata.uid]
    for _ in range(5):
        scheduler.wait(10)
        assert started(scheduler) == []
    assert scheduler.queue.cycle.promises[urgent.metadata.uid] is promise
    scheduler.finish(joiner)
    allocate(scheduler)
    assert started(scheduler) == ["urgent"]


def test_pods_that_are_spared_after_all_can_be_joined_again():
    scheduler, _ = sharing(0, 0)
    scheduler.see(urgent := whole("urgent", 9), claiming("late", **DIRECT))
    assert (scheduler.evicting(), started(scheduler)) == (["p0", "p1"], [])
    scheduler.delete(urgent)
    assert started(scheduler) == ["late"]


def test_a_preemptor_awaits_all_of_a_claims_terminating_pods():
    scheduler, pods = sharing(0, 0)
    terminate(scheduler, *pods)
    scheduler.see(urgent := whole("urgent", 9))
    assert scheduler.evicting() == []
    awaited = scheduler.queue.cycle.promises[urgent.metadata.uid].awaited
    assert set(awaited) == {each.metadata.uid for each in pods}


def test_a_joiner_does_not_evict_its_own_claim_for_cpu():
    scheduler = Scheduler()
    allocate(scheduler)
    small = kube_node(node(16000), claims=True)
    small.status.allocatable = {"cpu": "1", "memory": "1Gi", "pods": "10"}
    scheduler.see_node(small)
    main = using()
    main["resources"]["requests"] = {"cpu": "1"}
    scheduler.see(founder := send_binding(scheduler, claiming("p0", main, **DIRECT)))
    allocate(scheduler, founder)
    scheduler.see(claiming("urgent", main, priority=9, **DIRECT))
    assert (scheduler.evicting(), started(scheduler)) == ([], [])


@pytest.mark.parametrize("end", [Scheduler.finish, Scheduler.delete])
@pytest.mark.parametrize("arrives", [True, False])
def test_the_card_stays_booked_while_a_joiners_binding_is_in_flight(end, arrives):
    scheduler, (founder,) = sharing(0)
    joiner = send_binding(scheduler, claiming("joiner", **DIRECT))
    allocate(scheduler, founder, joiner)
    scheduler.see(whole("other"))
    end(scheduler, founder)
    scheduler.wait(10)
    assert (started(scheduler), scheduler.booked()) == ([], [16000])
    if arrives:
        scheduler.see(joiner)
        assert (started(scheduler), scheduler.booked()) == ([], [16000])
        scheduler.finish(joiner)
    else:
        scheduler.reservations.withdraw(joiner.metadata.uid)
        scheduler.queue.forget(joiner.metadata.uid)
    assert (started(scheduler), scheduler.booked()) == (["other"], [16000])


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_joiner_whose_binding_is_in_flight_is_a_victim_too(has_ended):
    scheduler, (founder,) = sharing(0)
    send_binding(scheduler, claiming("joiner", **DIRECT))
    if has_ended:
        scheduler.finish(founder)
    scheduler.see(whole("urgent", 9))
    assert scheduler.evicting() == (["joiner"] if has_ended else ["joiner", "p0"])
