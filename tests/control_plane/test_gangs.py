"""Gangs and guarantees on a real control plane. The tests end the pods, as kubelet would."""

import random
import signal
import time
from collections import Counter

from benchmarks.support import fleet
from testbed.host import wait_for
from tests.builders import container, manifest
from tests.control_plane.conftest import add_node, at_once, empty, post
from tests.end_to_end.api import PODS

POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
MISSING = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]}


def member(gang, number, size, timeout="60s", cards=1, **spec):
    said = {"gang": gang, "gang-size": str(size), "gang-timeout": timeout}
    annotations = {f"gpuslice.io/{key}": text for key, text in said.items()}
    main = container(gpu=cards) if cards else container()
    return manifest(f"{gang}-{number}", main, annotations=annotations, **spec)


def bound(kube):
    return {name: pod for name, pod in kube.pods().items() if "nodeName" in pod["spec"]}


def evicted(kube):
    return {name for name, pod in bound(kube).items() if "deletionTimestamp" in pod["metadata"]}


def test_twenty_gangs_on_too_few_cards_all_finish_and_none_takes_a_part(kube):
    chance, sizes, cards, pods = random.Random(1), {}, {}, []
    for number in range(20):
        name, size, has_launcher = f"g{number}", chance.randint(2, 7), number % 3 == 0
        sizes[name] = size
        for at in range(size):
            spec = fleet.WITH_VOLUME if number % 5 == 0 and at < 2 else {}
            cards[f"{name}-{at}"] = 0 if has_launcher and not at else 1 + number % 2
            pods.append(member(name, at, size, cards=cards[f"{name}-{at}"], **spec))
    for number in range(3):
        add_node(kube, number, {})
    chance.shuffle(pods)
    at_once(kube.create, pods)
    finished = set()

    def finish_the_whole_ones():
        running = [name for name in bound(kube) if name.split("-")[0] not in finished]
        counts = Counter(name.split("-")[0] for name in running)
        # Bindings follow each other, but each gang that has one has room for all its members.
        assert sum(n for name, n in cards.items() if name.split("-")[0] in counts) <= 24
        whole = {gang for gang, count in counts.items() if count == sizes[gang]}
        ended = {"status": {"phase": "Succeeded"}}
        names = (name for name in running if name.split("-")[0] in whole)
        at_once(lambda n: kube.patch(f"{PODS}/{n}/status", ended).raise_for_status(), names)
        finished.update(whole)
        return len(finished) == 20

    wait_for(finish_the_whole_ones, "every gang to finish", 180)
    assert not evicted(kube)


def test_no_member_is_bound_while_kube_scheduler_refuses_one(kube):
    add_node(kube, 0, {})
    kube.create(member("g", 0, 3), member("g", 1, 3, **fleet.WITH_VOLUME))
    kube.create(member("g", 2, 3, **MISSING), manifest("behind", container(gpu=8)))
    kube.event("g-2", "not found")
    kube.event("g-0", "needs 3 members and has 2")
    assert wait_for(lambda: set(bound(kube)), "the pod behind them") == {"behind"}


def test_the_rest_of_a_gang_is_evicted_once_a_deleted_member_has_been_missed_for_its_time_out(kube):
    add_node(kube, 0, {})
    kube.create(*(member(gang, at, 3, "3s") for gang in ("lost", "whole") for at in range(3)))
    wait_for(lambda: len(bound(kube)) == 6, "both gangs")
    kube.delete("lost-0", force=True)
    began = time.monotonic()
    wait_for(lambda: evicted(kube) == {"lost-1", "lost-2"}, "the evictions")
    print(f"evicted after {time.monotonic() - began:.1f} s")
    assert "needs 3 members, and has run with 2 for 3 s" in kube.event("lost-1", "Its gang")


def refuse_binding(kube, name):
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    spec = {
        "matchConstraints": {"resourceRules": [{**rule, "resources": ["pods/binding"]}]},
        "validations": [{"expression": f"request.name != '{name}'"}],
    }
    post(kube, POLICIES, {"metadata": {"name": name}, "spec": spec})
    spec = {"policyName": name, "validationActions": ["Deny"]}
    post(kube, BINDINGS, {"metadata": {"name": name}, "spec": spec})
    wait_for(lambda: kube.bind(name, "nowhere").status_code == 422, "the policy")


def test_a_new_leader_completes_or_ends_the_gangs_that_the_last_had_bound_in_part(kube):
    """A policy stops the Bindings at the last member, so that the kill comes just there."""
    add_node(kube, 0, {})
    try:
        at_once(lambda name: refuse_binding(kube, name), ["saved-2", "lost-2"])
        kube.create(*(member("saved", at, 3) for at in range(3)))
        kube.create(*(member("lost", at, 3, "8s") for at in range(3)))
        wait_for(lambda: len(bound(kube)) == 4, "two members of each")
        kube.cluster.daemon("gpuslice-scheduler").stop(signal.SIGKILL)
        kube.http.delete(f"{BINDINGS}/saved-2").raise_for_status()
        kube.deployment.start(follows_lease=True)
        wait_for(lambda: "saved-2" in bound(kube) and len(evicted(kube)) == 2, "the new leader")
        assert evicted(kube) == {"lost-0", "lost-1"}
    finally:
        for name in ("saved-2", "lost-2"):
            kube.http.delete(f"{BINDINGS}/{name}")


def test_a_team_gets_its_guarantee_back_from_a_more_important_borrower(kube):
    add_node(kube, 0, {})
    red = "/api/v1/namespaces/red"
    hard = {"guaranteed.gpuslice.io/memory": "50Gi", "gpuslice.io/weight": "2"}
    post(kube, f"{red}/resourcequotas", {"metadata": {"name": "gpus"}, "spec": {"hard": hard}})
    try:
        kube.create(
            *(manifest(f"b{n}", container(gpu=1), priorityClassName="high") for n in range(8))
        )
        wait_for(lambda: len(bound(kube)) == 8, "the borrowers")
        for name in ("owed", "beyond"):
            post(kube, f"{red}/pods", manifest(name, container(gpu=1)))
        (victim,) = wait_for(lambda: evicted(kube), "a victim")
        assert "red/owed (its team's guarantee)" in kube.event(victim, "Preempted")
        kube.delete(victim, force=True)
        kube.create(manifest("again", container(gpu=1), priorityClassName="high"))
        wait_for(lambda: "nodeName" in kube.get(f"{red}/pods/owed")["spec"], "the team's pod")
        assert (len(bound(kube)), evicted(kube)) == (7, set())
    finally:
        empty(kube, f"{red}/resourcequotas")
