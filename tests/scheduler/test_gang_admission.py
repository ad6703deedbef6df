"""Which members of gangs the webhook takes, and what it reads for them."""

import asyncio
import base64
import json

import jsonpatch
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from gpuslice.cluster.pod_groups import UnreadableGang
from gpuslice.dialects.switches import Switches
from gpuslice.kube.annotations import GANG_BOUND
from gpuslice.kube.pod_groups import CoschedulingGroup, KaiGroup, KubernetesGroup, VolcanoGroup
from gpuslice.scheduler.frontends.routes import webhook_app
from gpuslice.scheduler.webhook.job_sizes import JobSizes
from gpuslice.scheduler.webhook.mutate import Rules
from gpuslice.scheduler.webhook.updates import admit_update
from tests.cluster.groups import LINKS, member, ours, typed_group
from tests.dialects.others import admitted, typed
from tests.kube.servers import api_at

DEFAULT, DIRECT = "default-scheduler", "gpuslice-direct"
CLAIM = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
KUEUE = {"kueue.x-k8s.io/pod-group-name": "g", "kueue.x-k8s.io/pod-group-total-count": "2"}


def rules(*groups, take=(), dialects="all"):
    made = Rules("gpuslice", Switches.from_flags(dialects, [], "GiB", ["nvidia.com/gpu"], take))
    for each in groups:
        made.groups.see(each)
    return made


def goes_to(known, named=DEFAULT, **options):
    return admitted(member(schedulerName=named, **options), known)[0]["spec"]["schedulerName"]


def test_a_member_without_gpus_changes_only_its_scheduler():
    sent = member(annotations=ours(2))
    routed = {**sent, "spec": {**sent["spec"], "schedulerName": DIRECT}}
    assert admitted(sent, rules()) == (routed, [])
    assert goes_to(rules(), annotations=ours(2), **CLAIM) == "gpuslice"
    assert goes_to(rules(), annotations=ours(2), nodeName="a") == DEFAULT
    assert goes_to(rules()) == DEFAULT


@pytest.mark.parametrize("mib", [None, 1000])
@pytest.mark.parametrize("link", [{"annotations": ours(2)}, LINKS[VolcanoGroup]])
def test_another_schedulers_member_is_taken_only_if_the_operator_opts_in(mib, link):
    group = typed_group(VolcanoGroup, 2)
    assert goes_to(rules(group, take=["other"]), "volcano", mib=mib, **link) == "volcano"
    assert goes_to(rules(group, take=["volcano"]), "volcano", mib=mib, **link) == DIRECT


def test_opting_in_leaves_the_pods_that_have_nothing_to_do_with_gpus():
    link, no_gpus = LINKS[VolcanoGroup], typed_group(VolcanoGroup, 2, minResources={"cpu": "4"})
    assert goes_to(rules(take=["volcano"]), "volcano") == "volcano"
    for group in (no_gpus, typed_group(VolcanoGroup, 1)):
        assert goes_to(rules(group, take=["volcano"]), "volcano", **link) == "volcano"
    # LeaderWorkerSet makes the group after its leader.
    assert goes_to(rules(take=["volcano"]), "volcano", **link) == DIRECT


@pytest.mark.parametrize(
    ("resources", "scheduler"),
    [
        (None, DIRECT),
        ({"cpu": "4", "nvidia.com/gpu": "2"}, DIRECT),
        ({"requests.gpuslice.io/memory": "8Gi"}, DIRECT),
        ({"cpu": "4"}, DEFAULT),
    ],
)
def test_a_groups_resources_say_whether_its_members_are_ours(resources, scheduler):
    group, link = typed_group(CoschedulingGroup, 2, minResources=resources), CoschedulingGroup
    assert goes_to(rules(group), **LINKS[link]) == scheduler
    assert goes_to(rules(group, dialects="none"), **LINKS[link]) == DEFAULT
    assert goes_to(rules(), **LINKS[link]) == DEFAULT


@pytest.mark.parametrize("link", [LINKS[KubernetesGroup], {"annotations": KUEUE}])
def test_groups_that_are_made_for_kube_scheduler_keep_their_members_without_gpus(link):
    group = typed_group(KubernetesGroup, 2)
    assert goes_to(rules(group), **link) == DEFAULT
    assert goes_to(rules(group), "gpuslice", **link) == DIRECT
    assert goes_to(rules(group, take=[DEFAULT]), **link) == DIRECT


def test_a_kai_pod_is_warned_of_the_members_that_stay_with_kai():
    pod = member(mib=1000, schedulerName="kai-scheduler", **LINKS[KaiGroup])
    assert "without GPUs stay with kai-scheduler" in admitted(pod, rules())[1][-1]
    assert "without GPUs" not in str(admitted(pod, rules(take=["kai-scheduler"]))[1])


@pytest.mark.parametrize("mib", [None, 1000])
def test_a_mistake_is_refused_and_our_own_mark_is_removed(mib):
    with pytest.raises(UnreadableGang, match="has no size"):
        admitted(member(mib=mib, annotations=ours(None)))
    copied = admitted(member(mib=mib, annotations=ours(2) | {GANG_BOUND: "1"}))[0]
    assert copied["metadata"]["annotations"] == ours(2)


def test_a_member_can_be_applied_again():
    sent, known = member(annotations=ours(2), schedulerName="volcano"), rules(take=["volcano"])
    before = admitted(sent, known)[0]
    patch = admit_update(typed(sent), sent["spec"], before["spec"], known).patch
    assert jsonpatch.apply_patch(sent, patch) == before != sent


def of_job(name, **spec):
    pod = member(mib=1000, **spec)
    owner = {"kind": "Job", "name": name, "uid": "u1", "controller": True}
    pod["metadata"] |= {"namespace": "default", "ownerReferences": [owner]}
    return pod


def reviewed(jobs, *pods):
    """Each pod's annotations or refusal, and the Jobs that were read. A job may be a status."""
    read = []

    async def get_job(request):
        read.append(request.match_info["name"])
        if isinstance(job := jobs[read[-1]], int):
            return web.Response(status=job)
        return web.json_response({"metadata": job})

    async def review(client, pod):
        reply = await client.post("/mutate", json={"request": {"uid": "r", "object": pod}})
        answer = (await reply.json())["response"]
        if not answer["allowed"]:
            return answer["status"]["message"]
        patch = json.loads(base64.b64decode(answer["patch"]))
        return jsonpatch.apply_patch(pod, patch)["metadata"]["annotations"]

    async def scenario():
        app = web.Application()
        app.router.add_get("/apis/batch/v1/namespaces/default/jobs/{name}", get_job)
        async with TestServer(app) as server, api_at(server.make_url("")) as api:
            webhook = webhook_app(Rules("gpuslice", jobs=JobSizes(api)))
            async with TestClient(TestServer(webhook)) as client:
                return [await review(client, pod) for pod in pods]

    return asyncio.run(scenario()), read


def sized(size, uid="u1"):
    return {"uid": uid, "annotations": {"kai.scheduler/batch-min-member": size}}


def test_kais_size_is_read_once_for_each_job_and_written_on_its_pods():
    jobs = {"gang": sized("3"), "plain": {"uid": "u1"}, "newer": sized("3", "u2"), "gone": 404}
    answers, read = reviewed(jobs, *map(of_job, [*jobs, *jobs]))
    assert (answers, read) == ([ours(3, "gang"), {}, {}, {}] * 2, list(jobs))
    assert reviewed(jobs, of_job("gang", annotations=ours(2))) == ([ours(2)], [])


def test_a_job_that_cannot_be_read_holds_up_only_a_pod_that_is_meant_for_kai():
    pods = of_job("down"), of_job("down", schedulerName="kai-scheduler"), of_job("bad")
    (plain, for_kai, bad), _ = reviewed({"down": 500, "bad": sized("all")}, *pods)
    assert plain == {}
    assert for_kai.endswith("on its Job; try again")
    assert "batch-min-member on the Job bad is 'all'" in bad
