"""One small object of each kind that `plan` expands, made around a pod template."""

import json

from tests.builders import asking
from tests.conftest import CHECKOUT, in_process

CLUSTER = CHECKOUT / "examples/cluster.yaml"  # two L40S and a T4
CARD = {"nvidia.com/gpu": 1}
SHARE = {"gpuslice.io/memory": "1000Mi"}


def template(limits=SHARE, name="main", **spec):
    return {"spec": {"containers": [asking(dict(limits), name)], **spec}}


def obj(kind, spec, name="w", **metadata):
    group, _, kind = kind.rpartition("/")
    version = f"{group}/v1" if group else "v1"
    metadata = {"name": name, **metadata}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def run(*documents, files=("-",)):
    text = json.dumps({"kind": "List", "items": documents})
    return in_process("plan", "--cluster", CLUSTER, "-o", "json", *files, stdin=text)


def plan(*documents, **options):
    done = run(*documents, **options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"notes": done.stderr, "exit": done.returncode}


def shares(report):
    """The MiB of each pod, or its status if it has no place."""
    return {
        each["name"]: sum(grant["memory_mib"] for grant in each["grants"])
        if each["status"] == "placed"
        else each["status"]
        for each in report["pods"]
    }


def flat(pod):
    """As KServe and Argo write a pod: its spec's fields, beside its annotations and labels."""
    return pod["spec"] | pod.get("metadata", {})


def _replicated(pod):
    return {"replicas": 2, "template": pod}


def _job(pod):
    return {"parallelism": 2, "template": pod}


def _ray(pod):
    workers = [{"groupName": "g", "replicas": 2, "template": pod}]
    return {"headGroupSpec": {"template": template({})}, "workerGroupSpecs": workers}


def _roles(key):
    return lambda pod: {key: {"Worker": _replicated(pod)}}


def _workflow(pod):
    spec = dict(pod["spec"])
    step = {"container": spec.pop("containers")[0], "metadata": pod.get("metadata", {}), **spec}
    return {"entrypoint": "s", "templates": [{"name": "s", **step}]}


def _train_job(pod):
    jobs = [{"name": "node", "template": {"spec": {"template": pod}}}]
    spec = {"mlPolicy": {"numNodes": 2}, "template": {"spec": {"replicatedJobs": jobs}}}
    job = obj("trainer.kubeflow.org/TrainJob", {"runtimeRef": {"name": "w"}})
    return [obj("trainer.kubeflow.org/ClusterTrainingRuntime", spec), job]


def _kind(kind, spec, pods):
    return kind, (lambda pod: [obj(kind, spec(pod))], pods)


_TWO, _WORKERS = "w-0 w-1", "w-worker-0 w-worker-1"
_RAY = "w-g-worker-0 w-g-worker-1"
# By kind: the objects for a template, and the pods that are made from that template.
KINDS = dict(
    [
        *(
            _kind(kind, _replicated, _TWO)
            for kind in (
                *("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"),
                *("apps.kruise.io/CloneSet", "apps.openshift.io/DeploymentConfig"),
                *("argoproj.io/Rollout", "DeploymentConfig"),
            )
        ),
        _kind("DaemonSet", lambda pod: {"template": pod}, "w-a w-b"),
        _kind("Job", _job, _TWO),
        _kind("CronJob", lambda pod: {"jobTemplate": {"spec": _job(pod)}}, _TWO),
        _kind("keda.sh/ScaledJob", lambda pod: {"jobTargetRef": _job(pod)}, _TWO),
        *(
            _kind(f"argoproj.io/{kind}", _workflow, "w-s-0")
            for kind in ("Workflow", "WorkflowTemplate", "ClusterWorkflowTemplate")
        ),
        _kind("argoproj.io/CronWorkflow", lambda pod: {"workflowSpec": _workflow(pod)}, "w-s-0"),
        _kind(
            "batch.volcano.sh/Job",
            lambda pod: {"tasks": [{"name": "worker", **_replicated(pod)}]},
            _WORKERS,
        ),
        _kind(
            "jobset.x-k8s.io/JobSet",
            lambda pod: {"replicatedJobs": [{"name": "j", "template": {"spec": _job(pod)}}]},
            "w-j-0-0 w-j-0-1",
        ),
        *(
            _kind(f"kubeflow.org/{kind}Job", _roles(f"{key}ReplicaSpecs"), _WORKERS)
            for kind, key in [
                *(("JAX", "jax"), ("MPI", "mpi"), ("MX", "mx"), ("Paddle", "paddle")),
                *(("PyTorch", "pytorch"), ("TF", "tf"), ("XGBoost", "xgb")),
            ]
        ),
        _kind("kubeflow.org/Notebook", lambda pod: {"template": pod}, "w-0"),
        _kind(
            "leaderworkerset.x-k8s.io/LeaderWorkerSet",
            lambda pod: {"leaderWorkerTemplate": {"size": 2, "workerTemplate": pod}},
            "w-0 w-0-1",
        ),
        _kind("ray.io/RayCluster", _ray, _RAY),
        _kind("ray.io/RayJob", lambda pod: {"rayClusterSpec": _ray(pod)}, _RAY),
        _kind("ray.io/RayService", lambda pod: {"rayClusterConfig": _ray(pod)}, _RAY),
        _kind("serving.knative.dev/Service", lambda pod: {"template": pod}, "w-0"),
        _kind("serving.knative.dev/Configuration", lambda pod: {"template": pod}, "w-0"),
        *(
            _kind(
                f"serving.{group}/InferenceService",
                lambda pod: {"predictor": {"minReplicas": 2, **flat(pod)}},
                "w-predictor-0 w-predictor-1",
            )
            for group in ("kserve.io", "kubeflow.org")
        ),
        _kind(
            "serving.kserve.io/LLMInferenceService",
            lambda pod: {"replicas": 2, "template": pod["spec"], **pod.get("metadata", {})},
            "w-kserve-0 w-kserve-1",
        ),
        ("trainer.kubeflow.org/TrainJob", (_train_job, "w-node-0-0 w-node-0-1")),
        ("Pod", (lambda pod: [obj("Pod", pod["spec"], **pod.get("metadata", {}))], "w")),
    ]
)
