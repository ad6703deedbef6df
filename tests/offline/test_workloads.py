"""The pods that workloads in files would make, and the gangs that those are in."""

import json

import msgspec
import pytest
import yaml

from gpuslice.cluster.pod_groups import UnreadableGang
from gpuslice.core.model.gangs import Gang
from gpuslice.dialects.pods import pod_request
from gpuslice.kube.pod_groups import KINDS, VolcanoGroup
from gpuslice.offline.manifests import read_pods
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import kube_node, node
from tests.cluster.groups import LINKS, group, member, ours, typed_member
from tests.conftest import CHECKOUT, assert_one_clear_error, in_process

CLUSTER = CHECKOUT / "examples/cluster.yaml"
EXAMPLES = CHECKOUT / "examples/gangs"


def example(name, our_annotations=True):
    text = (EXAMPLES / f"{name}.yaml").read_text()
    text = text if our_annotations else text.replace("gpuslice.io/gang", "example.com/gang")
    return list(yaml.safe_load_all(text))[-1]


def gangs_in(path):
    """By pod."""
    cluster, wanted = read_cluster([CLUSTER]), read_pods(path)
    for setting in wanted.settings:
        cluster.add_setting(setting, in_cluster=False)
    return {each.pod.name: cluster.groups.gang_of(each.pod) for each in wanted.pods}


def plan(path, *flags):
    return in_process("plan", "--cluster", CLUSTER, "-o", "json", *flags, path)


@pytest.mark.parametrize(
    ("name", "gang", "pods", "without_gpus"),
    [
        ("indexed-job", Gang("default/train", 3), "train-0 train-1 train-2", 0),
        (
            "jobset",
            Gang("default/pretrain", 5),
            "pretrain-coordinator-0-0 pretrain-workers-0-0 pretrain-workers-0-1 "
            "pretrain-workers-1-0 pretrain-workers-1-1",
            1,
        ),
        (
            "pytorchjob",
            Gang("default/finetune (Volcano)", 3),
            "finetune-master-0 finetune-worker-0 finetune-worker-1",
            0,
        ),
        (
            "raycluster",
            Gang("default/tune (Ray cluster tune)", 3),
            "tune-head tune-gpu-worker-0 tune-gpu-worker-1 tune-gpu-worker-2",
            1,
        ),
        ("podgroup", Gang("default/solve (Kubernetes)", 2), "solve-0 solve-1", 0),
    ],
)
def test_an_example_is_one_gang(name, gang, pods, without_gpus):
    path = EXAMPLES / f"{name}.yaml"
    assert gangs_in(path) == dict.fromkeys(pods.split(), gang)
    assert sum(not pod_request(each.pod).requests for each in read_pods(path).pods) == without_gpus


def test_each_group_of_a_leader_worker_set_is_a_gang_whose_leader_goes_first():
    assert gangs_in(EXAMPLES / "leaderworkerset.yaml") == {
        "llm-0": Gang("default/llm (group llm-0)", 2, leader_first=True),
        "llm-0-1": Gang("default/llm (group llm-0)", 2),
        "llm-1": Gang("default/llm (group llm-1)", 2, leader_first=True),
        "llm-1-1": Gang("default/llm (group llm-1)", 2),
    }


def test_under_volcano_leader_ready_makes_no_gang(file):
    lws = example("leaderworkerset", our_annotations=False)
    templates = lws["spec"]["leaderWorkerTemplate"]
    del templates["leaderTemplate"]
    templates["workerTemplate"]["spec"]["schedulerName"] = "volcano"
    assert list(gangs_in(file(lws)).values()) == [None] * 4
    del lws["spec"]["startupPolicy"]
    assert gangs_in(file(lws))["llm-1-1"] == Gang("default/llm-1 (Volcano)", 2)


def test_a_pytorchjobs_scheduling_policy_sizes_its_group(file):
    job = example("pytorchjob")
    for role in job["spec"]["pytorchReplicaSpecs"].values():
        del role["template"]["spec"]["schedulerName"]
    assert set(gangs_in(file(job)).values()) == {None}
    job["spec"]["runPolicy"]["schedulingPolicy"] = {"minAvailable": 2, "scheduleTimeoutSeconds": 90}
    assert set(gangs_in(file(job)).values()) == {Gang("default/finetune (coscheduling)", 2, 90)}
    assert "as if its operator is set to make coscheduling's PodGroups" in plan(file(job)).stderr


def test_a_group_that_the_author_names_is_kept(file):
    job = example("pytorchjob")
    for role in job["spec"]["pytorchReplicaSpecs"].values():
        role["template"]["metadata"] = LINKS[VolcanoGroup]
    found = gangs_in(file([job, group(VolcanoGroup, 2)]))
    assert set(found.values()) == {Gang("default/g (Volcano)", 2)}


@pytest.mark.parametrize(
    ("label", "autoscales", "gang"),
    [
        ({"ray.io/gang-scheduling-enabled": "true"}, False, Gang("default/tune (coscheduling)", 7)),
        ({"ray.io/scheduler-name": "volcano"}, False, Gang("default/ray-tune-pg (Volcano)", 7)),
        ({"ray.io/scheduler-name": "volcano"}, True, Gang("default/ray-tune-pg (Volcano)", 5)),
    ],
)
def test_kuberays_groups_count_the_head_and_every_host(file, label, autoscales, gang):
    ray = example("raycluster", our_annotations=False)
    ray["metadata"]["labels"] = label
    ray["spec"]["enableInTreeAutoscaling"] = autoscales
    ray["spec"]["workerGroupSpecs"][0]["numOfHosts"] = 2
    assert list(gangs_in(file(ray)).values()) == [gang] * 7


def test_kais_size_on_a_job_makes_a_gang_of_that_job(file):
    job_set = example("jobset", our_annotations=False)
    size = {"kai.scheduler/batch-min-member": "2"}
    job_set["spec"]["replicatedJobs"][1]["template"]["metadata"] = {"annotations": size}
    first, second = (Gang(f"default/pretrain-workers-{n}", 2) for n in range(2))
    assert list(gangs_in(file(job_set)).values()) == [None, first, first, second, second]


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_may_be_among_the_manifests_or_in_a_dump(file, kind):
    pod, gang = member(**LINKS[kind]), Gang(f"default/g ({kind.SYSTEM})", 2)
    assert gangs_in(file([pod, group(kind, 2)])) == {"p": gang}
    with pytest.raises(UnreadableGang, match="the files do not have it"):
        gangs_in(file(pod))
    saved = {"kind": "Node", **msgspec.to_builtins(kube_node(node(8000)))}
    dump = read_cluster([file({"kind": "List", "items": [saved, group(kind, 2)]})])
    assert dump.groups.gang_of(typed_member(**LINKS[kind])) == gang


def test_plan_takes_another_schedulers_pods_only_when_told():
    path, note = EXAMPLES / "pytorchjob.yaml", "the schedulerName volcano would keep"
    assert note in plan(path).stderr
    taken = plan(path, "--take-from=volcano")
    assert (taken.returncode, note in taken.stderr) == (0, False)
    assert_one_clear_error(plan(path, "--take-from=volcano,kai"), "give one schedulerName")


def test_a_mistaken_gang_is_invalid_as_the_webhook_would_say(file):
    (pod,) = json.loads(plan(file(member(mib=1000, annotations=ours("two")))).stdout)["pods"]
    assert pod["status"] == "invalid"
    assert "gpuslice.io/gang-size is 'two'" in pod["reason"]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("jobset", "replicas: 2", "replicas: 100000", "200001 replicas are more than the limit"),
        ("jobset", "containers:", "container:", "pretrain has no spec.containers"),
        ("pytorchjob", "kind: PyTorchJob", "kind: PytorchJob", "write PyTorchJob"),
        ("raycluster", "replicas: 3", "replicas: -3", "workerGroupSpecs[0].replicas"),
        ("leaderworkerset", "size: 2", "size: 0", "leaderWorkerTemplate.size"),
        ("leaderworkerset", "{name: llm}", "{}", "metadata.name is missing"),
    ],
)
def test_a_broken_workload_is_one_clear_error(file, name, old, new, words):
    text = (EXAMPLES / f"{name}.yaml").read_text().replace(old, new)
    assert_one_clear_error(plan(file(text)), "document 1", words)


def test_an_operators_object_of_another_shape_is_unread(file):
    text = (EXAMPLES / "pytorchjob.yaml").read_text().replace("pytorchReplicaSpecs", "replicaSpecs")
    done = plan(file(text))
    (unread,) = json.loads(done.stdout)["unread"]
    assert (done.returncode, "pytorchReplicaSpecs is missing" in unread["reason"]) == (1, True)
