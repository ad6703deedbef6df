"""Other systems' groups and the webhook for members, with the chart's own rights and rules."""

from gpuslice.kube.annotations import GANG_BOUND
from gpuslice.kube.pod_groups import CoschedulingGroup, KaiGroup, VolcanoGroup
from testbed.host import wait_for
from tests.cluster.groups import LINKS, VERSIONS, group, member, ours
from tests.control_plane.conftest import at_once, post
from tests.end_to_end.api import PODS

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
CUSTOM = (CoschedulingGroup, VolcanoGroup, KaiGroup)
DEFAULT, DIRECT = "default-scheduler", "gpuslice-direct"


def definition(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": VERSIONS[kind], "served": True, "storage": True, "schema": schema}
    names = {"kind": "PodGroup", "plural": "podgroups"}
    spec = {"group": kind.API_GROUP, "scope": "Namespaced", "names": names, "versions": [version]}
    return {"metadata": {"name": f"podgroups.{kind.API_GROUP}"}, "spec": spec}


def groups_path(kind):
    return f"/apis/{kind.API_GROUP}/{VERSIONS[kind]}/namespaces/default/podgroups"


def tried(kube, pod):
    return kube.http.post(PODS, params={"dryRun": "All"}, json=pod)


def goes_to(kube, **options):
    return tried(kube, member(**options)).raise_for_status().json()["spec"]["schedulerName"]


def test_groups_are_read_from_when_their_kind_is_installed_until_it_is_removed(kube):
    """A member without GPUs is taken only while the scheduler knows its group to be a gang."""

    def all_go_to(scheduler):
        return all(goes_to(kube, **LINKS[kind]) == scheduler for kind in CUSTOM)

    def resize(size, scheduler):
        for kind in CUSTOM:
            kube.patch(f"{groups_path(kind)}/g", {"spec": {"minMember": size}}).raise_for_status()
        wait_for(lambda: all_go_to(scheduler), f"the size {size} to be seen")

    assert all_go_to(DEFAULT)
    try:
        for kind in CUSTOM:
            post(kube, DEFINITIONS, definition(kind))
        for kind in CUSTOM:
            wait_for(lambda kind=kind: kube.http.get(groups_path(kind)).is_success, "the kind")
        at_once(lambda kind: post(kube, groups_path(kind), group(kind, 2)), CUSTOM)
        wait_for(lambda: all_go_to(DIRECT), "the groups to be read")
        resize(1, DEFAULT)
        resize(3, DIRECT)
    finally:
        for kind in CUSTOM:
            kube.http.delete(f"{DEFINITIONS}/podgroups.{kind.API_GROUP}")
    wait_for(lambda: all_go_to(DEFAULT), "the groups to be forgotten")
    assert goes_to(kube, mib=1000, **LINKS[VolcanoGroup]) == DIRECT


def test_our_own_members_are_taken_checked_and_cannot_mark_themselves(kube):
    assert goes_to(kube, annotations=ours(2)) == DIRECT
    assert goes_to(kube, annotations=ours(2), schedulerName="volcano") == "volcano"
    refused = tried(kube, member(annotations=ours(None)))
    assert (refused.status_code, "members.gpuslice.io" in refused.text) == (400, True)
    kube.create(member(annotations=ours(2), schedulerName=DEFAULT))
    again = kube.patch(f"{PODS}/p", {"spec": {"schedulerName": DEFAULT}})
    assert again.json()["spec"]["schedulerName"] == DIRECT
    marked = kube.patch(f"{PODS}/p", {"metadata": {"annotations": {GANG_BOUND: "1"}}})
    assert (marked.status_code, "only gpuslice may" in marked.text) == (403, True)


def test_kais_size_is_read_from_the_job(kube):
    template = {"spec": member(mib=1000, restartPolicy="Never")["spec"]}
    metadata = {"name": "kai", "annotations": {"kai.scheduler/batch-min-member": "3"}}
    jobs = "/apis/batch/v1/namespaces/default/jobs"
    job = post(kube, jobs, {"metadata": metadata, "spec": {"template": template}})
    uid = job["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "kai", "uid": uid, "controller": True}
    pod = {**template, "metadata": {"name": "p", "ownerReferences": [owner]}}
    assert tried(kube, pod).json()["metadata"]["annotations"] == ours(3, "kai")
