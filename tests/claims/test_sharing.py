"""Several pods on one claim."""

import pytest
from msgspec.structs import replace

from gpuslice.cluster.claims import users
from gpuslice.cluster.claims.sharers import company_of
from gpuslice.cluster.queued import QueuedPod, Surroundings
from gpuslice.cluster.state import ClusterState
from gpuslice.cluster.waiting import what_it_lacks
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import BestFit
from gpuslice.kube.pod_groups import VolcanoGroup
from tests.builders import kube_node, node
from tests.claims.builders import bound, claim, claiming, index, stamp, using
from tests.cluster.groups import typed_group

WHEN = "2026-01-01T00:00:{:02}Z".format


def sharer(name, created=0, **options):
    made = claiming(name, **options)
    made.metadata.creation_timestamp = WHEN(created)
    return made


def reserved_for(*pods):
    consumers = [{"resource": "pods", "name": p.name, "uid": p.metadata.uid} for p in pods]
    return claim(status={"allocation": {}, "reservedFor": consumers})


def founders(claims, pods):
    return [each.name for each in pods if stamp(claims, each).requests]


def test_the_founder_is_the_first_that_is_not_gated_by_priority_and_then_by_age():
    pods = [
        sharer("urgent", 9, priority=5),
        sharer("old", 1),
        sharer("new", 2),
        sharer("gated", 0, priority=9, schedulingGates=[{"name": "x"}]),
    ]
    claims = index(claim(), *pods)
    assert "with pod default/urgent, which is placed first" in stamp(claims, pods[1]).awaits
    while pods:
        assert founders(claims, pods) == [pods[0].name]
        claims.take_changed()
        claims.forget_pod(pods.pop(0).metadata.uid)
        assert sorted(each.name for each in claims.take_changed()) == sorted(p.name for p in pods)


def test_the_others_join_the_founder_once_it_is_bound():
    first, second = sharer("a", 1), sharer("b", 2)
    claims = index(claim(), first, second)
    claims.take_changed()
    claims.see_pod(second)
    assert claims.take_changed() == []
    claims.see_pod(bound(claims.resolved(first), "n1"))
    assert claims.take_changed() == [second]
    joined = stamp(claims, second)
    assert (joined.joins, joined.requests, joined.awaits) == ("n1", (), "")


def test_a_joiner_keeps_the_claim_in_place_after_the_founder_has_gone():
    joiner, late = bound(sharer("b"), "n1"), sharer("c")
    assert stamp(index(reserved_for(joiner), joiner, late), late).joins == "n1"
    # Without the reservation it is a pod that was given a node by hand, and has nothing.
    assert stamp(index(claim(), joiner, late), late).requests


def test_an_allocation_for_unbound_pods_is_made_anew_by_the_pod_that_it_was_for():
    pods = sharer("urgent", priority=5), sharer("being-bound")
    assert founders(index(reserved_for(pods[1]), *pods), pods) == ["being-bound"]


@pytest.mark.parametrize("fate", ["leaving", "finished", "gone"])
def test_nobody_joins_or_replaces_a_claim_until_its_last_pod_has_let_go(fate):
    last, waiting = bound(sharer("last")), sharer("waiting")
    claims = index(reserved_for(last), last, waiting)
    if fate == "leaving":
        claims.see_pod(replace(last, metadata=replace(last.metadata, deletion_timestamp=WHEN(1))))
    elif fate == "finished":
        claims.see_pod(replace(last, status=replace(last.status, phase="Succeeded")))
    else:
        claims.keep_only_pods({waiting.metadata.uid})
    assert "is still reserved for" in stamp(claims, waiting).awaits
    claims.forget_pod(last.metadata.uid)
    claims.see_claim(claim())
    assert stamp(claims, waiting).requests


def test_a_claim_that_is_full_or_being_deleted_takes_no_more_pods():
    holders, late = [bound(sharer(f"h{at}")) for at in range(256)], sharer("late")
    assert "has 256 pods" in stamp(index(reserved_for(*holders), *holders), late).awaits
    (going := claim()).metadata.deletion_timestamp = WHEN(1)
    assert "is being deleted" in stamp(index(going), late).awaits


def test_a_joiner_cannot_ask_for_more_cards():
    holder = bound(sharer("a"), "n1")
    greedy = claiming("b", using("x", "c"), using("y", "d"), claims=["c", "d"])
    said = stamp(index(reserved_for(holder), claim(name="d"), holder), greedy).flaw
    assert "ResourceClaim c, which another pod has on n1, so it cannot have the Resource" in said


def test_a_gang_cannot_share_a_claim_but_a_group_of_one_can():
    ours = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": "2"}
    members = [sharer(name, annotations=ours) for name in "ab"]
    assert all("of its gang" in stamp(index(claim(), *members), each).flaw for each in members)

    members = [sharer(name, annotations={"scheduling.k8s.io/group-name": "g"}) for name in "ab"]
    claims = index(claim(), *members)
    cluster = ClusterState(claims=claims)
    Surroundings(cluster, Ledger([]), set)
    cluster.groups.see(typed_group(VolcanoGroup, 1))
    assert founders(claims, members) == ["a"]
    cluster.groups.see(typed_group(VolcanoGroup, 2))
    assert "of its gang" in stamp(claims, members[0]).flaw


def test_in_the_queue_a_follower_waits_with_the_reason_and_then_has_one_node():
    cluster, machines = ClusterState(), [node(16000, name=name) for name in ("n0", "n1", "n2")]
    ledger = Ledger(machines)
    around, placer = Surroundings(cluster, ledger, ledger.names), Placer(ledger, BestFit())
    for each in (kube_node(machine, claims=True) for machine in machines):
        cluster.see_node(each)
        around.eligibility.see_node(each, cluster.kubelets[each.metadata.name])
    first, second = sharer("a", 1), sharer("b", 2)
    claims = index(claim(), first, second)

    def queued(pod):
        return QueuedPod.of(pod.name, claims.resolved(pod), around, 0, None)

    founder, follower = queued(first), queued(second)
    assert len(founder.candidates().names) == 3
    assert follower.scope() is None
    assert what_it_lacks("b", follower, placer).text.startswith("b waits because it shares")
    claims.see_pod(bound(founder.pod, "n1"))
    joiner = queued(second)
    assert len({each.constraints for each in (founder, follower, joiner)}) == 3
    for within in None, {"n0", "n1"}:
        scope = joiner.scope(within)
        found = placer.place(scope.request, scope.among, scope.admits)
        assert (found.node, found.grants) == ("n1", ())


def test_a_reservation_on_any_of_its_claims_makes_a_pod_the_founder_of_all():
    def of_both(name):
        return claiming(name, using("x", "c"), using("y", "d"), claims=("c", "d"))

    pods = late, early, single = (
        of_both("z"),
        of_both("b"),
        claiming("a", using("y", "d"), claims="d"),
    )
    claims = index(claim(), claim(name="d"), *pods)
    assert founders(claims, pods) == ["a"]
    claims.take_changed()
    claims.see_claim(reserved_for(late))
    assert single in claims.take_changed()
    assert founders(claims, pods) == ["z"]
    claims.forget_pod(single.metadata.uid)
    claims.see_claim(claim())
    assert founders(claims, [late, early]) == ["b"]


def test_a_newcomer_costs_one_pass_over_its_claims_pods_and_wakes_none(monkeypatch):
    pods = [sharer(f"p{n}", n) for n in range(50)]
    claims, passes = index(claim(), *pods[:-1]), []
    claims.take_changed()
    monkeypatch.setattr(users, "company_of", lambda *of: passes.append(of) or company_of(*of))
    claims.see_pod(pods[-1])
    assert claims.take_changed() == []
    assert (founders(claims, pods), len(passes)) == (["p0"], 1)
