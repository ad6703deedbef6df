"""The workloads that are read."""

from collections.abc import Callable
from functools import partial

from gpuslice.offline.workloads import kserve, kuberay
from gpuslice.offline.workloads.argo.workflows import workflow
from gpuslice.offline.workloads.built_in import daemon_set, job, replicated, rollout, scaled_job
from gpuslice.offline.workloads.jobset import job_set
from gpuslice.offline.workloads.knative import knative_service
from gpuslice.offline.workloads.kubeflow import notebook, training_job
from gpuslice.offline.workloads.leader_worker_set import leader_worker_set
from gpuslice.offline.workloads.templates import Made, Workload
from gpuslice.offline.workloads.trainer import train_job
from gpuslice.offline.workloads.volcano import volcano_job

# By kind, which for a custom resource has its API group before it. Paths are dotted.
WORKLOADS: dict[str, Callable[[Workload], Made]] = {
    "Deployment": replicated,
    "ReplicaSet": replicated,
    "ReplicationController": replicated,
    "StatefulSet": replicated,
    "DaemonSet": daemon_set,
    "Job": job,
    "CronJob": partial(job, spec="spec.jobTemplate.spec"),
    "DeploymentConfig": replicated,  # OpenShift's templates still say v1
    "apps.kruise.io/CloneSet": replicated,
    "apps.openshift.io/DeploymentConfig": replicated,
    "argoproj.io/Rollout": rollout,
    "argoproj.io/Workflow": workflow,
    "argoproj.io/CronWorkflow": partial(workflow, spec="spec.workflowSpec"),
    "argoproj.io/WorkflowTemplate": workflow,
    "argoproj.io/ClusterWorkflowTemplate": workflow,
    "batch.volcano.sh/Job": volcano_job,
    "jobset.x-k8s.io/JobSet": job_set,
    "keda.sh/ScaledJob": scaled_job,
    "kubeflow.org/JAXJob": partial(training_job, roles="spec.jaxReplicaSpecs"),
    "kubeflow.org/MPIJob": partial(training_job, roles="spec.mpiReplicaSpecs", workers=0),
    "kubeflow.org/MXJob": partial(training_job, roles="spec.mxReplicaSpecs"),
    "kubeflow.org/Notebook": notebook,
    "kubeflow.org/PaddleJob": partial(training_job, roles="spec.paddleReplicaSpecs"),
    "kubeflow.org/PyTorchJob": partial(training_job, roles="spec.pytorchReplicaSpecs"),
    "kubeflow.org/TFJob": partial(training_job, roles="spec.tfReplicaSpecs"),
    "kubeflow.org/XGBoostJob": partial(training_job, roles="spec.xgbReplicaSpecs"),
    "leaderworkerset.x-k8s.io/LeaderWorkerSet": leader_worker_set,
    "ray.io/RayCluster": kuberay.cluster,
    "ray.io/RayJob": kuberay.job,
    "ray.io/RayService": partial(kuberay.cluster, spec="spec.rayClusterConfig"),
    "serving.knative.dev/Configuration": knative_service,
    "serving.knative.dev/Service": knative_service,
    "serving.kserve.io/InferenceService": kserve.inference_service,
    "serving.kserve.io/LLMInferenceService": kserve.llm_service,
    "serving.kubeflow.org/InferenceService": kserve.inference_service,
    "trainer.kubeflow.org/TrainJob": train_job,
}
# These are planned by themselves only if no other object's pods are made from them.
LIBRARIES = ("argoproj.io/WorkflowTemplate", "argoproj.io/ClusterWorkflowTemplate")
