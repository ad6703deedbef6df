"""Gangs in `top`, `explain` and `plan`."""

import json

import pytest

from gpuslice.core.queueing.gangs import Attempt
from gpuslice.kube.objects import Owner
from tests.builders import deployment, manifest, node, pod
from tests.conftest import in_process
from tests.views.dumps import Dump, written
from tests.views.overview.test_explain import live


def gang(size):
    return {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": str(size)}


def queue_gang(dump, size, mib, count=None, **options):
    for number in range(count or size):
        dump.wait(pod(f"m{number}", mib, annotations=gang(size), **options), seconds=50)


def one_done_and_one_to_replace():
    dump = Dump(node(8000))
    done, again = (pod(name, 8000, annotations=gang(2)) for name in ("done", "again"))
    for each in (done, again):
        each.metadata.owner_references = [Owner("Job", "g", controller=True, uid="job")]
    done.spec.node_name, done.status.phase = "a", "Succeeded"
    dump.pods += [done, again]
    return dump


def planned(dump, folder, path, *flags):
    done = in_process("plan", "--cluster", dump.save(folder), path, "-o", "json", *flags)
    return {each["name"]: each for each in json.loads(done.stdout)["pods"]}


def test_a_member_that_would_fit_alone_gets_remedies_for_the_whole_gang(tmp_path):
    dump = Dump(node(8000, 8000, 8000))
    dump.run(pod("other", 7000))
    queue_gang(dump, 3, 6000)
    (reason,) = {each.reason for each in dump.view(tmp_path).waiting}
    assert reason.startswith("It waits for its gang default/g, which needs 3 members. 2 have room")
    found = live(dump, tmp_path, "m0")
    assert (found.gang, found.fits_when_idle) == ("default/g", True)
    assert found.changes == [
        "For every waiting member, lower gpuslice.io/memory to 4000Mi.",
        "Lower the gang's size to 2, if it can work with so few members.",
        "Wait for default/other to end.",
    ]


def test_a_quota_must_be_raised_for_all_members_and_idle_nodes_must_take_them_all(tmp_path):
    dump = Dump(node(8000, 8000, 8000))
    dump.quota("default", {"limits.gpuslice.io/memory": "7000Mi"})
    queue_gang(dump, 3, 6000)
    raised = "Raise limits.gpuslice.io/memory in ResourceQuota default/q0 to 18000Mi."
    assert raised in live(dump, tmp_path, "m0").changes
    queue_gang(dump := Dump(node(8000, 8000)), 3, 6000)
    done = in_process("explain", "m0", "--cluster", dump.save(tmp_path))
    assert "its gang does not fit even when all nodes are idle" in done.stdout


@pytest.mark.parametrize(
    ("annotations", "words"),
    [(gang(2), "needs 2 members and has 1"), ({"pod-group-name": "g"}, "cannot be read")],
)
def test_a_member_that_lacks_no_room_is_offered_none(annotations, words, tmp_path):
    dump = Dump(node(8000))
    dump.wait(pod("p", 1000, annotations=annotations))
    found = live(dump, tmp_path, "p")
    assert words in found.summary
    assert (found.obstacles, found.changes, found.fits_when_idle) == ([], [], None)


@pytest.mark.parametrize(
    ("cards", "count", "awaited"),
    [(2, 1, "default/x"), (1, 2, "default/x"), (2, 2, "default/x and default/m1")],
    ids=["it lacks a member", "it would lack room", "it would start"],
)
def test_a_gang_ahead_is_in_the_way_only_if_it_would_start(cards, count, awaited, tmp_path):
    dump = Dump(node(8000), *[node(8000, name="b", model="Tesla T4")] * (cards - 1))
    dump.run(pod("x", 8000))
    queue_gang(dump, 2, 8000, count)
    dump.wait(pod("p", 8000, annotations={"gpuslice.io/models": "L40S"}))
    assert live(dump, tmp_path, "p").changes[-1] == f"Wait for {awaited} to end (a)."


def test_a_member_that_has_succeeded_counts(tmp_path):
    (waiting,) = one_done_and_one_to_replace().view(tmp_path).waiting
    assert waiting.reason.startswith("There is room for it and its gang")


def test_a_gang_is_planned_as_one_where_its_first_member_is(tmp_path):
    first, last = (manifest(name, 8000, annotations=gang(2)) for name in ("first", "last"))
    pods = written(tmp_path, [first, manifest("between", 8000), last])
    found = planned(Dump(node(8000, 8000)), tmp_path, pods)
    statuses = [(name, each["status"]) for name, each in found.items()]
    assert statuses == [("first", "placed"), ("between", "waiting"), ("last", "placed")]
    reason = planned(Dump(node(8000)), tmp_path, pods)["first"]["reason"]
    assert reason.startswith("pod default/first waits for its gang default/g, which needs 2")
    assert "1 has room, and then pod default/last wants 8000 MiB" in reason


def test_a_planned_pod_completes_a_gang_that_waits_in_the_cluster(tmp_path):
    dump = Dump(node(8000, 8000))
    for name in "xy":
        dump.run(pod(name, 8000))
    queue_gang(dump, 2, 8000, count=1, priority=5)
    last = manifest("last", 8000, annotations=gang(2), priority=5)
    found = planned(dump, tmp_path, written(tmp_path, last))["last"]
    assert (found["status"], sorted(found["victims"])) == ("placed", ["default/x", "default/y"])


@pytest.mark.parametrize("command", ["plan", "explain"])
def test_a_gang_stays_within_the_domain_given(command, tmp_path):
    dump = Dump(*(node(8000, name=name) for name in "abcd"))
    for name, rack in zip("abcd", "1223", strict=True):
        dump.nodes[name].metadata.labels["rack"] = rack
    pods = written(tmp_path, [manifest(name, 8000, annotations=gang(2)) for name in "pq"])
    flags = ("--cluster", dump.save(tmp_path), "--gang-domain", "rack", "-o", "json")
    found = json.loads(in_process(command, pods, *flags).stdout)["pods"]
    assert {each["node"] for each in found} == {"b", "c"}


def test_a_large_gang_is_not_tried_once_for_each_member(tmp_path, monkeypatch):
    tries, take = [], Attempt.take_free_room
    monkeypatch.setattr(Attempt, "take_free_room", lambda *given: tries.append(take(*given)))
    wanted = deployment("m", 512, manifest("m", 8000))
    wanted["spec"]["template"]["metadata"]["annotations"] = gang(512)
    dump = Dump(*(node(*[8000] * 8, name=f"n{number}") for number in range(63)))
    found = planned(dump, tmp_path, written(tmp_path, wanted))
    assert all("504 have room" in each["reason"] for each in found.values())
    assert len(tries) <= 3
