"""Which gang a pod is in."""

import pytest

from gpuslice.cluster.ordinary import unusual_field
from gpuslice.cluster.pod_groups import PodGroups, UnreadableGang
from gpuslice.core.model.gangs import Gang
from gpuslice.dialects.gangs import link_of
from gpuslice.dialects.pods import pod_request
from gpuslice.kube.pod_groups import (
    KINDS,
    CoschedulingGroup,
    KaiGroup,
    KubernetesGroup,
    VolcanoGroup,
)
from tests.cluster.groups import LINKS, member, ours, typed_group, typed_member

LWS = "leaderworkerset.sigs.k8s.io/"
KUEUE = "kueue.x-k8s.io/pod-group-"


def gang_of(pod, *groups):
    known = PodGroups()
    for each in groups:
        known.see(each)
    return known.gang_of(pod)


def test_our_annotations_give_a_gang_and_leave_the_request_valid():
    pod = typed_member(mib=1000, annotations=ours(3, timeout="5m"))
    assert gang_of(pod) == Gang("default/g", 3, 300)
    assert pod_request(pod).requests
    assert gang_of(typed_member(annotations=ours(1))) is None
    assert (link_of(typed_member()), gang_of(typed_member())) == (None, None)


@pytest.mark.parametrize(
    ("annotations", "reason"),
    [
        (ours(None), "has no size; add the annotation gpuslice.io/gang-size"),
        (ours(2, None), "needs gpuslice.io/gang beside it"),
        (ours(2, "g (KAI)"), "must be a name"),
        (ours(2, ""), "must be a name"),
        *((ours(size), "a number of pods") for size in (0, -1, "2.5", "", "٣", 10**6)),
        *((ours(2, timeout=text), "like 90s") for text in (0, "nan", "25h", "soon")),
    ],
)
def test_a_mistake_is_named_and_the_pod_still_has_a_link(annotations, reason):
    pod = typed_member(annotations=annotations)
    assert link_of(pod).name.startswith("default/")
    with pytest.raises(UnreadableGang, match=reason):
        gang_of(pod)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pod_follows_its_group_and_each_change_is_handed_over_once(kind):
    groups, pod = PodGroups(), typed_member(**LINKS[kind])
    name = link_of(pod).name
    for other in set(KINDS) - {kind}:
        groups.see(typed_group(other, 9))
    groups.replace_all(kind, [], "it is forbidden")
    assert name not in groups.take_changed()
    with pytest.raises(UnreadableGang, match="cannot be read: it is forbidden"):
        groups.gang_of(pod)
    groups.replace_all(kind, [])
    assert groups.take_changed() == {name}
    with pytest.raises(UnreadableGang, match="does not exist"):
        groups.gang_of(pod)

    groups.see(typed_group(kind, 3))
    assert (groups.gang_of(pod), groups.size_of(name)) == (Gang(name, 3), 3)
    assert groups.take_changed() == {name}
    groups.replace_all(kind, [typed_group(kind, 3)])
    assert not groups.take_changed()
    groups.forget(typed_group(kind, 3))
    assert (groups.take_changed(), groups.size_of(name)) == ({name}, None)


@pytest.mark.parametrize(
    "group",
    [
        typed_group(KubernetesGroup, None, schedulingPolicy={"basic": {}}),
        typed_group(VolcanoGroup, 1),
        typed_group(CoschedulingGroup, None),
    ],
)
def test_a_group_that_lets_one_pod_run_is_no_gang(group):
    assert gang_of(typed_member(**LINKS[type(group)]), group) is None


@pytest.mark.parametrize(
    "group",
    [
        typed_group(KubernetesGroup, None, schedulingPolicy={"later": {}}),
        typed_group(KaiGroup, None, subGroups=[{"name": "a", "minMember": 2}]),
        *(typed_group(VolcanoGroup, size) for size in (-1, "3", True, [2])),
    ],
)
def test_a_group_with_a_bad_size_keeps_its_pods_waiting(group):
    with pytest.raises(UnreadableGang, match="give it a number of pods"):
        gang_of(typed_member(**LINKS[type(group)]), group)


def test_the_pods_time_out_comes_before_its_groups():
    group, link = typed_group(CoschedulingGroup, 2, scheduleTimeoutSeconds=40), CoschedulingGroup
    assert gang_of(typed_member(**LINKS[link]), group).timeout_seconds == 40
    own = typed_member(**LINKS[link], annotations={"gpuslice.io/gang-timeout": "7"})
    assert gang_of(own, group).timeout_seconds == 7


def test_kueues_groups_are_gangs_unless_they_are_admitted_fast():
    labels, size = {KUEUE + "name": "g"}, {KUEUE + "total-count": "4"}
    gang = Gang("default/g (Kueue)", 4)
    assert gang_of(typed_member(labels=labels, annotations=size)) == gang
    assert gang_of(typed_member(annotations=labels | size)) == gang
    fast = size | {KUEUE + "fast-admission": "true"}
    assert link_of(typed_member(labels=labels, annotations=fast)) is None


def test_two_links_disagree_only_if_both_are_gangs_and_mending_either_is_noticed():
    pod = typed_member(annotations=ours(4) | LINKS[VolcanoGroup]["annotations"])
    groups = PodGroups()
    assert groups.gang_of(pod) == gang_of(pod, typed_group(VolcanoGroup, 1)) == Gang("default/g", 4)
    groups.see(typed_group(VolcanoGroup, 3))
    with pytest.raises(UnreadableGang, match=r"default/g, of 4, .* \(Volcano\), of 3"):
        groups.gang_of(pod)
    groups.see(typed_group(VolcanoGroup, 4))
    assert "default/g" in groups.take_changed()
    assert groups.gang_of(pod).size == 4


def test_each_group_and_revision_of_a_leader_worker_set_is_a_gang_of_its_own():
    def of(index, worker, revision="a"):
        keys = ("name", "group-index", "worker-index", "template-revision-hash")
        labels = dict(zip((LWS + k for k in keys), ("llm", index, worker, revision), strict=True))
        return gang_of(typed_member(labels=labels, annotations=ours(2)))

    assert of("0", "0").name == of("0", "1").name
    assert len({of("0", "1").name, of("1", "1").name, of("0", "1", "b").name}) == 3
    assert (of("0", "0").leader_first, of("0", "1").leader_first) == (True, False)


def test_a_scheduling_group_leaves_a_pod_ordinary():
    assert unusual_field(member(**LINKS[KubernetesGroup])["spec"]) is None
    assert unusual_field({"schedulingGroup": {"later": "g"}}) == "spec.schedulingGroup.later"
