"""Whatever asks for an accelerator is planned or named, and nothing else is."""

import json

import pytest
import yaml

from tests.builders import asking
from tests.conftest import in_process
from tests.offline.workloads.samples import CARD, CLUSTER, SHARE, obj, plan, shares, template

POD = obj("Pod", template(CARD)["spec"])
RELEASE, APPLICATION = "helm.toolkit.fluxcd.io/HelmRelease", "argoproj.io/Application"


def config_map(text):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "w"}, "data": {"a": text}}


def helm(**fields):
    return obj(APPLICATION, {"source": {"helm": fields}})


ASKING = {
    "spec.template.spec.containers[0]": obj("example.com/Trainer", {"template": template()}),
    "did you mean the Deployment": obj("Deploymet", {"template": template()}),
    "the RayCluster of ray.io": obj("RayCluster", {"headGroupSpec": {"template": template()}}),
    "Pod of Kubernetes": obj("core.k8s.io/Pod", template()["spec"]),
    "gpu in spec.executor": obj("example.com/Spark", {"executor": {"gpu": {"quantity": 1}}}),
    "gpus in spec": obj("kubevirt.io/VirtualMachine", {"gpus": [{"deviceName": "a/b"}]}),
    "gpusPerNode in spec": obj("example.com/Run", {"gpusPerNode": 8}),
    "amd.com/gpu": obj("example.com/Run", {"resources": {"amd.com/gpu": 1}}),
    "gpu-fraction": obj("example.com/Run", {"podAnnotations": {"gpu-fraction": "0.5"}}),
    "resourceClaimTemplateName t": obj(
        "example.com/Run", {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": "t"}]}
    ),
    "gpu.nvidia.com": obj("resources.k8s.io/ResourceClaim", {"deviceClassName": "gpu.nvidia.com"}),
    "nvidia.com/gpu in data.a, which is text": config_map(yaml.dump(POD)),
    "nvidia.com/gpu in data.a": config_map(json.dumps(POD)),
    "spec.values.resources.limits": obj(RELEASE, {"values": {"resources": {"limits": CARD}}}),
    "helm template": obj(RELEASE, {"values": {"ollama": {"gpu": {"enabled": True}}}}),
    "requestGPU": obj(RELEASE, {"values": {"models": [{"requestGPU": 1}]}}),
    "helm.values.server": helm(values="server:\n  gpuCount: 2\n"),
    "helm.values.twice": helm(values="a: 1\na: 2\ntwice:\n  gpuCount: 2\n"),
    "example.com/TrainingPolicy is not": obj("example.com/TrainingPolicy", {"pod": template()}),
    "cards by runtimeClassName": obj(RELEASE, {"values": {"runtimeClassName": "nvidia"}}),
    "mpiReplicaSpecs is missing": obj("kubeflow.org/MPIJob", {"template": template()}),
    "predictor is missing": obj("serving.kubeflow.org/InferenceService", {"default": template()}),
    "helm.parameters[0]": helm(parameters=[{"name": r"limits.nvidia\.com/gpu", "value": "1"}]),
    "gpu.count": helm(parameters=[{"name": "gpu.count", "value": "1"}]),
    "item[0].spec": {"kind": "List", "metadata": {"name": "w"}, "item": [POD]},
    "resources.limit, where nothing reads it": obj(
        "Deployment",
        {
            "replicas": 0,
            "template": {"spec": {"containers": [{"name": "c", "resources": {"limit": CARD}}]}},
        },
    ),
}


@pytest.mark.parametrize("words", ASKING)
def test_an_object_that_asks_and_is_not_planned_is_unread(words):
    report = plan(obj("Pod", template()["spec"], "side"), ASKING[words])
    (unread,) = report["unread"]
    assert words in unread.pop("reason")
    assert unread == {"kind": ASKING[words]["kind"], "name": "w"}
    assert (report["exit"], shares(report)) == (1, {"side": 1000})


def test_the_table_names_it_in_plain_text():
    text = json.dumps(obj("example.com/Run", {"gpus": 1}, "a\x1b[2J"))
    done = in_process("plan", "--cluster", CLUSTER, "-", stdin=text)
    assert "Run a\\x1b[2J is not planned: it asks for gpus in spec" in done.stdout
    assert done.stdout.endswith("0 of 0 pods placed. 1 object not planned.\n")


def test_a_pod_that_starts_another_is_planned_and_named():
    script = {"command": ["sh", "-c", f"kubectl apply -f - <<END\n{yaml.dump(POD)}END"]}
    report = plan(obj("Pod", {"containers": [asking({}, fields=script)]}))
    assert (shares(report), len(report["unread"])) == ({"w": 0}, 1)


_MENTIONING = template(
    {"nvidia.com/gpu": 0},
    nodeSelector={"nvidia.com/gpu": "1", "nvidia.com/gpu.count": "8"},
    tolerations=[{"key": "nvidia.com/gpu", "value": "1"}],
)
_MENTIONING["spec"]["containers"][0]["env"] = [{"name": "NUM_GPUS", "value": "2"}]
_APPLIED = {"kubectl.kubernetes.io/last-applied-configuration": json.dumps(POD)}
_SCHEMA = {
    "properties": {"gpus": {"type": "integer", "default": 1}, "nvidia.com/gpu": {"value": 1}}
}
MENTIONS = [
    obj("ResourceQuota", {"hard": {"requests.nvidia.com/gpu": 4}}),
    obj("LimitRange", {"limits": [{"type": "Pod", "max": CARD}]}),
    obj("Node", {}, labels={"gpu": "1"}) | {"status": {"capacity": CARD}},
    obj("Deployment", {"template": _MENTIONING}, labels={"gpu": "1"}, annotations=_APPLIED),
    obj("example.com/Run", {"template": _MENTIONING}) | {"status": {"resources": CARD}},
    obj("example.com/Pool", {"labels": {"nvidia.com/gpu.memory": "40960"}, "quota": CARD}),
    obj("kueue.x-k8s.io/ClusterQueue", {"resources": [{"name": "nvidia.com/gpu", "quantity": 8}]}),
    obj("scheduling.volcano.sh/Queue", {"capability": CARD}),
    obj("karpenter.sh/NodePool", {"limits": CARD}),
    obj("apiextensions.k8s.io/CustomResourceDefinition", {"schema": _SCHEMA}),
    obj("kyverno.io/ClusterPolicy", {"pattern": template({"nvidia.com/gpu": "<=2"})}),
    obj("constraints.gatekeeper.sh/MostCards", {"parameters": {"limits": CARD}}),
    obj(
        RELEASE,
        {"values": {"gpu": {"enabled": False, "number": 1}, "resources": ["nvidia.com/gpu"]}},
    ),
    config_map(
        "sharing:\n  timeSlicing:\n    resources:\n    - name: nvidia.com/gpu\n      replicas: 4"
    ),
    config_map("binpack.resources: nvidia.com/gpu\nbinpack.resources.nvidia.com/gpu: 2"),
    config_map('{"limits": {"gpu": 1}, "expr": "requests{resource=\\"nvidia_com_gpu\\"}"}'),
    config_map("") | {"data": {"NUM_GPUS": "2", "GPU_MEMORY": "0.9", "gpus": "all"}},
    {"kind": "Strange", "metadata": 3},
]


@pytest.mark.parametrize("document", MENTIONS, ids=lambda each: each["kind"])
def test_a_mention_is_no_alarm(document):
    report = plan(document)
    assert report["unread"] == []
    assert "invalid" not in shares(report).values()


def second(**fields):
    """A Deployment whose first container asks as it should."""
    pod = template()
    pod["spec"]["containers"].append({"name": "second", **fields})
    return obj("Deployment", {"replicas": 2, "template": pod})


MISPLACED = {
    "containers[1].resources.limit,": second(resources={"limit": SHARE}),
    "containers[1].resource.limits": second(resource={"limits": SHARE}),
    "containers[1].Resources.limits": second(Resources={"limits": SHARE}),
    "containers[1].resources,": second(resources=SHARE),
    "containers[1].limits": second(limits=SHARE),
    "containers[1].resources.limits[0]": second(resources={"limits": [SHARE]}),
    "containers[1].resources[0].limits": second(resources=[{"limits": SHARE}]),
    "containers[1].resources.limits,": second(resources={"limits": "gpuslice.io/memory:8Gi"}),
    "spec.template.spec.resources.limits": obj(
        "Deployment", {"replicas": 2, "template": template(resources={"limits": SHARE})}
    ),
    "spec.initContainer[0]": obj(
        "Deployment", {"replicas": 2, "template": template(initContainer=[asking(SHARE, "i")])}
    ),
    "in metadata.labels": obj(
        "Deployment", {"replicas": 2, "template": template(CARD)}, labels=SHARE
    ),
}


@pytest.mark.parametrize("where", MISPLACED)
def test_a_misplaced_request_makes_the_pods_invalid_whatever_else_they_ask(where):
    report = plan(MISPLACED[where])
    assert (shares(report), report["unread"]) == ({"w-0": "invalid", "w-1": "invalid"}, [])
    assert "gpuslice.io/memory is in" in report["pods"][0]["reason"]
    assert where in report["pods"][0]["reason"]


def test_an_annotation_on_the_workload_counts_only_if_its_template_has_it_too():
    annotations, pod = {"gpu-memory": "700"}, template({})
    workload = obj("Deployment", {"template": pod}, annotations=annotations)
    assert "move it to the pod's metadata.annotations" in plan(workload)["pods"][0]["reason"]
    pod["metadata"] = {"annotations": annotations}
    assert shares(plan(workload)) == {"w-0": 700}


def test_an_alias_of_a_request_is_followed_by_itself(file):
    text = """{kind: Pod, metadata: {name: w}, spec: {containers: [
      {name: a, resources: {limits: &card {nvidia.com/gpu: 1}}}, {name: b, limits: *card}]}}"""
    assert shares(plan(files=[file(text)])) == {"w": "invalid"}


@pytest.mark.parametrize("kind", ["Pod", "Unknown"])
@pytest.mark.parametrize("limits", ["{nvidia.com/gpu:1}", "{cpu: 1, nvidia.com/gpu=1}"])
def test_a_limit_without_its_colon_and_space_is_named(file, kind, limits):
    text = f"kind: {kind}\nmetadata: {{name: w}}\nspec:\n  containers:\n  - name: a\n"
    report = plan(files=[file(f"{text}    resources:\n      limits: {limits}\n")])
    assert report["exit"] == 1
    assert "nvidia.com/gpu" in [*report["pods"], *report["unread"]][0]["reason"]


def test_a_misspelt_field_is_given_its_spelling():
    reason = plan(MISPLACED["spec.initContainer[0]"])["pods"][0]["reason"]
    assert reason.endswith("did you mean initContainers for initContainer?")


@pytest.mark.parametrize("others", [[], [POD]])
def test_explain_ends_as_plan_does(others):
    text = json.dumps([*others, obj("example.com/Run", {"gpus": 1})])
    done = in_process("explain", "--cluster", CLUSTER, "-", stdin=text)
    assert (done.returncode, "Run w is not planned" in done.stderr) == (1, True)
