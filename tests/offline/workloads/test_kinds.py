"""The pods that each kind's controller would make."""

import pytest

from gpuslice.core.model.gangs import Gang
from gpuslice.dialects.pods import pod_request
from gpuslice.offline.manifests import read_pods
from gpuslice.offline.workloads.kinds import WORKLOADS
from tests.offline.test_workloads import gangs_in
from tests.offline.workloads.samples import CARD, KINDS, SHARE, obj, plan, shares, template

SERVICE = "serving.kserve.io/InferenceService"


def mib(size):
    return {"limits": {"gpuslice.io/memory": f"{size}Mi"}}


def cards_of(file, *documents):

    wanted = read_pods(file(list(documents)))
    assert not wanted.unread
    return {e.pod.name: sum(r.cards for r in pod_request(e.pod).requests) for e in wanted.pods}


@pytest.mark.parametrize("kind", [*WORKLOADS, "Pod"])
def test_each_kind_gives_its_pods_their_share(kind):
    objects, names = KINDS[kind]
    report = plan(*objects(template()))
    assert (report["exit"], report["unread"]) == (0, [])
    assert {k: v for k, v in shares(report).items() if v} == dict.fromkeys(names.split(), 1000)


def test_a_ray_cluster_needs_neither_a_head_nor_a_groups_name():
    groups = [
        {"replicas": 5, "template": template(CARD)},
        {"replicas": 1, "template": template({})},
    ]
    report = plan(obj("ray.io/RayCluster", {"workerGroupSpecs": groups}))
    assert [each["status"] for each in report["pods"]] == [
        *["placed"] * 3,
        *["waiting"] * 2,
        "placed",
    ]
    assert len(shares(report)) == 6


@pytest.mark.parametrize(("mode", "pods"), [("K8sJobMode", ["w-submitter-0"]), ("HTTPMode", [])])
def test_a_ray_job_on_another_cluster_has_only_its_submitter(mode, pods):
    job = obj("ray.io/RayJob", {"clusterSelector": {"ray.io/cluster": "c"}, "submissionMode": mode})
    assert list(shares(plan(job))) == pods


def test_an_mpi_job_has_no_workers_unless_it_says_so():
    roles = {"Launcher": {"template": template({})}, "Worker": {"template": template()}}
    report = plan(obj("kubeflow.org/MPIJob", {"mpiReplicaSpecs": roles}))
    assert shares(report) == {"w-launcher-0": 0}
    assert "Worker.template.spec.containers[0].resources.limits, which has no" in report["notes"]


@pytest.mark.parametrize(
    ("of_job", "of_task", "size"),
    [({}, {}, 4), ({}, {"minAvailable": 1}, 2), ({"minAvailable": 3}, {}, 3)],
)
def test_a_volcano_job_is_a_gang(file, of_job, of_task, size):
    tasks = [{"replicas": 1, "template": template(CARD)}]
    tasks += [{"name": "t", "replicas": 3, "template": template(CARD), **of_task}]
    job = obj("batch.volcano.sh/Job", {"tasks": tasks, **of_job})
    names = ["w-default0-0", "w-t-0", "w-t-1", "w-t-2"]
    assert gangs_in(file(job)) == dict.fromkeys(names, Gang("default/w (Volcano)", size))
    placed = [each["status"] for each in plan(job)["pods"]].count("placed")
    assert placed == (0 if size == 4 else 3)


@pytest.mark.parametrize(
    ("key", "scale", "pods"),
    [("min-scale", "0", 1), ("minScale", "3", 3), ("initial-scale", "2", 2)],
)
def test_a_knative_service_starts_at_its_least_scale_and_names_its_container(key, scale, pods):
    pod = {"metadata": {"annotations": {f"autoscaling.knative.dev/{key}": scale}}}
    pod["spec"] = {"containers": [{"resources": mib(1000)}]}
    report = plan(obj("serving.knative.dev/Service", {"template": pod}))
    assert [each["grants"][0]["container"] for each in report["pods"]] == ["user-container"] * pods


def test_each_component_of_an_inference_service_has_pods_even_if_it_scales_to_zero():
    spec = {
        "predictor": {"minReplicas": 0, "triton": {"resources": mib(3000)}},
        "transformer": {"minReplicas": 2, "containers": [{"resources": mib(2000)}]},
        "explainer": {"art": {"resources": mib(1000)}},
    }
    assert shares(plan(obj(SERVICE, spec))) == {
        "w-predictor-0": 3000,
        "w-transformer-0": 2000,
        "w-transformer-1": 2000,
        "w-explainer-0": 1000,
    }


def test_an_inference_services_own_annotations_reach_its_pods():
    service = obj(SERVICE, {"predictor": {"sklearn": {}}}, annotations={"gpu-memory": "700"})
    assert shares(plan(service)) == {"w-predictor-0": 700}


def runtime(name, size, kind="ServingRuntime", **supported):
    spec = {"containers": [{"name": "kserve-container", "resources": mib(size)}]}
    spec["supportedModelFormats"] = [{"name": "onnx", **supported}]
    return obj(f"serving.kserve.io/{kind}", spec, name)


@pytest.mark.parametrize(
    ("model", "size", "unused"),
    [
        ({}, 3000, "low shared named"),
        ({"runtime": "named"}, 4000, "low high shared"),
        ({"runtime": "shared", "resources": mib(500)}, 500, "low high named"),
    ],
)
def test_a_model_inherits_from_its_runtime_and_the_other_runtimes_are_named(model, size, unused):
    report = plan(
        obj(SERVICE, {"predictor": {"model": {"modelFormat": {"name": "onnx"}, **model}}}),
        runtime("low", 1000, autoSelect=True, priority=1),
        runtime("high", 3000, autoSelect=True, priority=2),
        runtime("shared", 2000, "ClusterServingRuntime", autoSelect=True, priority=9),
        runtime("named", 4000, priority=9),
    )
    assert shares(report) == {"w-predictor-0": size}
    assert [each["name"] for each in report["unread"]] == unused.split()


def test_a_runtime_that_the_files_lack_is_named():
    report = plan(obj(SERVICE, {"predictor": {"model": {"runtime": "vllm"}}}))
    assert "the runtime vllm is not in the files" in report["notes"]


@pytest.mark.parametrize(
    ("head", "worker", "backend", "cards"),
    [
        (0, 0, "ray", [1] * 6),
        (2, 0, "ray", [2, 1, 1, 1, 1]),
        (0, 4, "ray", [2, 4]),
        (2, 2, "ray", [2, 2, 2]),
        (8, 2, "ray", [6]),
        (0, 0, "mp", [3, 3]),
    ],
)
def test_workers_share_out_the_models_parts(file, head, worker, backend, cards):
    def asking(count):
        return {"resources": {"limits": {"nvidia.com/gpu": count}}} if count else {}

    workers = {"pipelineParallelSize": 2, "tensorParallelSize": 3, "containers": [asking(worker)]}
    spec = {"predictor": {"model": asking(head), "workerSpec": workers}}
    service = obj(SERVICE, spec, annotations={"multinode/executor-backend": backend})
    assert list(cards_of(file, service).values()) == cards


def test_an_llm_service_has_its_configs_workers_and_prefill(file):
    kind, eight = "serving.kserve.io/LLMInferenceService", template({"nvidia.com/gpu": 8})["spec"]
    spec = {"baseRefs": [{"name": "base"}], "parallelism": {"data": 16, "dataLocal": 8}}
    spec["prefill"] = {"scaling": {"minReplicas": 2}, "template": template(CARD)["spec"]}
    config = obj(kind + "Config", {"template": eight, "worker": eight}, "base")
    assert cards_of(file, obj(kind, spec), config) == {
        "w-kserve-mn-0": 8,
        "w-kserve-mn-0-1": 8,
        "w-kserve-prefill-0": 1,
        "w-kserve-prefill-1": 1,
    }


def train_job(**spec):
    trainer = {"numNodes": 3, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 2}}}
    spec |= {"runtimeRef": {"name": "r"}, "trainer": trainer}
    return obj("trainer.kubeflow.org/TrainJob", spec)


def training_runtime(trainer, other, limits, **spec):
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    jobs = [
        {"name": other, "template": {"spec": {"template": template({}, "node")}}},
        {
            "name": trainer,
            "template": {"metadata": step, "spec": {"template": template(limits, "node")}},
        },
    ]
    spec["template"] = {"spec": {"replicatedJobs": jobs}}
    return obj("trainer.kubeflow.org/ClusterTrainingRuntime", spec, "r")


def test_a_train_job_is_planned_with_its_runtime_or_without(file):
    nodes = {f"w-node-0-{n}": 2 for n in range(3)}
    assert cards_of(file, train_job()) == nodes
    assert "the runtime r is not in the files" in plan(train_job())["notes"]
    torch = training_runtime("node", "fetch", CARD, podGroupPolicy={"coscheduling": {}})
    assert cards_of(file, train_job(), torch) == {"w-fetch-0-0": 0} | nodes
    gangs = gangs_in(file([train_job(), torch])).values()
    assert set(gangs) == {Gang("default/w (coscheduling)", 4)}


def test_a_train_jobs_launcher_may_be_one_of_its_nodes(file):
    mpi = training_runtime("launcher", "node", {}, mlPolicy={"mpi": {"runLauncherAsNode": True}})
    assert cards_of(file, train_job(), mpi) == {
        "w-node-0-0": 2,
        "w-node-0-1": 2,
        "w-launcher-0-0": 2,
    }


_SMALL = {"metadata": {"annotations": {"gpuslice.io/models": "T4"}}}
_PATCH = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": _SMALL}}}]}


@pytest.mark.parametrize(
    "change",
    [
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], **_SMALL}]},
        {"runtimePatches": [{"trainingRuntimeSpec": {"template": {"spec": _PATCH}}}]},
    ],
)
def test_a_train_job_changes_its_runtimes_pods(change):
    job = train_job(**change)
    job["spec"]["trainer"]["resourcesPerNode"] = mib(1000)
    assert [each["node"] for each in plan(job)["pods"]] == ["b"] * 3


def test_a_rollout_may_take_a_deployments_template():
    source = obj("Deployment", {"replicas": 0, "template": template(SHARE)}, "d")
    rollout = obj("argoproj.io/Rollout", {"replicas": 2, "workloadRef": {"name": "d"}})
    report = plan(source, rollout)
    assert (shares(report), report["notes"]) == ({"w-0": 1000, "w-1": 1000}, "")


def test_cards_that_only_ray_is_told_of_are_not_booked():
    head = {"rayStartParams": {"num-gpus": "2"}, "template": template({})}
    report = plan(obj("ray.io/RayCluster", {"headGroupSpec": head}))
    assert shares(report) == {"w-head": 0}
    assert "num-gpus in spec.headGroupSpec.rayStartParams is for Ray alone" in report["notes"]


def test_a_notebooks_pod_has_its_annotations_and_a_stopped_one_has_none():
    def notebook(annotations):
        return obj("kubeflow.org/Notebook", {"template": template({})}, annotations=annotations)

    assert shares(plan(notebook({"gpu-memory": "700"}))) == {"w-0": 700}
    report = plan(notebook({"gpu-memory": "700", "kubeflow-resource-stopped": "2026-01-01"}))
    assert (report["pods"], report["exit"]) == ([], 0)
    assert "has no pods now" in report["notes"]


def test_a_scaled_jobs_maximum_bounds_its_minimum():
    spec = {"minReplicaCount": 5, "maxReplicaCount": 2, "jobTargetRef": {"template": template()}}
    assert list(shares(plan(obj("keda.sh/ScaledJob", spec)))) == ["w-0", "w-1"]


@pytest.mark.parametrize(("how", "left"), [("never", 2), ("onsuccess", 1), ("progressively", 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_rollout_may_scale_its_deployment_down(how, left, order):
    reference = {"kind": "Deployment", "name": "old", "scaleDown": how}
    objects = [
        obj("argoproj.io/Rollout", {"workloadRef": reference}),
        obj("Deployment", {"template": template()}, "old"),
    ]
    report = plan(*objects[::order])
    assert (len(report["pods"]), shares(report)["w-0"], report["exit"]) == (left, 1000, 0)
