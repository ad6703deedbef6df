"""What the policy is told: CPU, host memory, and the mix of requests."""

from collections import Counter

import pytest

from gpuslice.core.model.errors import InvalidRequest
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


def test_cpus_are_ours_to_count_since_kube_scheduler_offers_full_nodes_too():
    scheduler = with_cpus(node(4000), node(8000, name="b"))
    scheduler.see(hog := bound(sized("hog", "7"), "a"))
    assert scheduler.filter(sized("guided", "2", 1000)) == ["b"]
    assert scheduler.filter(sized("soft", "2", 1000, **SPREAD)) == ["b"]
    waiters = [sized("offered", "2", 1000), sized("plain", "2")]
    for each in waiters:
        assert scheduler.filter(each, ["a"]) == []
        assert "It needs 2000m CPU, more than the 900m at most free" in scheduler.reason
    scheduler.finish(hog)
    assert scheduler.woken() == waiters


def test_amounts_that_no_node_has_are_refused_by_name():
    scheduler = with_cpus(node(4000))
    scheduler.reservations.see_pod(bound(sized("pinned", "99E"), "a"))
    with pytest.raises(InvalidRequest, match="container main: cpu"):
        scheduler.filter(sized("huge", "99E", 1000))


def test_a_pod_is_learned_once_however_often_it_is_tried():
    scheduler = Scheduler(node(4000))
    refused = sized("refused", "3", 5000)
    for attempt in range(3):
        refused = copied(refused)
        refused.metadata.annotations["gpuslice.io/retry"] = str(attempt)
        scheduler.see(refused)
        assert scheduler.filter(refused) == []
        scheduler.queue.end_list({refused.metadata.uid}, scheduler.now)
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
