"""What the policy is told: CPU, host memory, and the mix of requests."""

from collections import Counter

from gpuslice.scheduler.replica.relearning import Sample
from tests.builders import asking, kube_node, node, pod
from tests.dialects.others import by_hami, hami, typed
from tests.scheduler.harness import Scheduler, bound, copied

SPREAD = {"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}


def with_cpus(*nodes):
    scheduler = Scheduler(*nodes)
    for each in map(kube_node, nodes):
        each.status.allocatable = {"cpu": "7900m", "memory": "16Gi"}
        scheduler.see_node(each)
    return scheduler


def sized(name, cpu, mib=None, **spec):
    share = {"gpuslice.io/memory": f"{mib}Mi"} if mib else {}
    return pod(name, asking({"cpu": cpu, "memory": "1Gi", **share}), **spec)


def free(scheduler):
    state = scheduler.reservations.ledger.state("a")
    return state.free_cpu_milli, state.free_host_memory_mib


def test_every_unfinished_pod_and_promise_counts_once():
    scheduler = with_cpus(machine := node(8000))
    assert free(scheduler) == (7900, 16384)
    plain, lost = bound(sized("plain", "500m"), "a"), bound(sized("lost", "100m"), "a")
    foreign = typed(by_hami(hami("guest", 100), f"{machine.cards[0].uuid},NVIDIA,100,0:;"))
    foreign.spec.containers[0].resources.requests["cpu"] = "1"
    for each in (plain, lost, foreign, plain, foreign, sized("unbound", "4")):
        scheduler.reservations.see_pod(each)
    assert free(scheduler) == (6300, 14336)
    ours = sized("ours", "2", 1000)
    scheduler.filter(ours)
    assert free(scheduler) == (4300, 13312)
    scheduler.reservations.see_pod(placed := scheduler.bind(ours, "a"))
    assert free(scheduler) == (4300, 13312)

    plain.status.phase = "Succeeded"
    scheduler.reservations.see_pod(plain)
    assert free(scheduler) == (4800, 14336)
    scheduler.reservations.forget_pod(foreign)
    scheduler.list_pods([placed], scheduler.now)
    scheduler.wait(4)  # the foreign pod's delete was forced
    assert free(scheduler) == (5900, 15360)


def test_our_count_of_cpus_guides_the_choice_and_refuses_nothing():
    scheduler = with_cpus(node(4000), node(8000, name="b"))
    scheduler.reservations.see_pod(bound(sized("hog", "7"), "a"))
    assert scheduler.filter(sized("guided", "2", 1000)) == ["b"]
    assert scheduler.filter(sized("offered", "2", 1000), ["a"]) == ["a"]
    soft = sized("soft", "2", 1000, **SPREAD)
    assert sorted(scheduler.filter(soft)) == ["a", "b"]
    assert scheduler.bind(soft, "a").spec.node_name == "a"
    assert free(scheduler)[0] == -3100
    assert scheduler.filter(sized("large", "2", 5000), ["a"]) == []
    assert "The most any card has free is 2000 MiB" in scheduler.reason
    assert "CPU" not in scheduler.reason


def test_a_waiter_is_woken_whatever_our_count_of_cpus():
    scheduler = with_cpus(node(4000))
    holder = scheduler.run(pod("holder", 4000))
    scheduler.reservations.see_pod(bound(sized("hog", "7"), "a"))
    assert scheduler.filter(waiter := sized("waiter", "2", 1000)) == []
    holder.status.phase = "Succeeded"
    scheduler.reservations.see_pod(holder)
    assert scheduler.extender.take_waiters_that_fit(["a"]) == [waiter]


def test_amounts_that_no_node_has_are_left_to_kube_scheduler():
    scheduler = with_cpus(node(4000))
    scheduler.reservations.see_pod(bound(sized("pinned", "99E"), "a"))
    assert scheduler.filter(sized("huge", "99E", 1000)) == ["a"]


def test_a_pod_is_learned_once_however_often_it_is_tried():
    scheduler = Scheduler(node(4000))
    refused = sized("refused", "3", 5000)
    for attempt in range(3):
        refused = copied(refused)
        refused.metadata.annotations["gpuslice.io/retry"] = str(attempt)
        scheduler.extender.see_unbound(refused)
        assert scheduler.filter(refused) == []
        scheduler.extender.end_list({refused.metadata.uid}, scheduler.now)
    scheduler.run(sized("placed", "1", 1000, **SPREAD))
    scheduler.filter(sized("plain", "1"))
    learned = [(p.requests[0].memory_mib, p.cpu_milli) for p in scheduler.placer.learned]
    assert learned == [(5000, 3000), (1000, 1000)]


def test_the_sample_is_fair_to_the_start_and_the_end_of_a_list():
    placer, sample = Scheduler().placer, Sample(size=300)
    for mib in (1000, 2000, 3000):
        sample.offer([bound(pod("p", mib), "a")] * 1000)
    sample.teach(placer)
    sizes = Counter(each.requests[0].memory_mib for each in placer.learned)
    assert sizes.total() == 300
    assert all(70 < sizes[mib] < 130 for mib in (1000, 2000, 3000))
