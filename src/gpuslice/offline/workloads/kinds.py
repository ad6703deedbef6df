"""The workloads that are read."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpuslice.offline.workloads.built_in import (
    CronJob,
    Job,
    Replicated,
    cron_job,
    daemon_set,
    job_pods,
    replicas,
)
from gpuslice.offline.workloads.jobset import JobSet, job_set_pods
from gpuslice.offline.workloads.kubeflow import PyTorchJob, pytorch_job
from gpuslice.offline.workloads.kuberay import RayCluster, ray_cluster
from gpuslice.offline.workloads.leader_worker_set import LeaderWorkerSet, leader_worker_set
from gpuslice.offline.workloads.templates import (
    Made,
    Workload,
)

# By kind, which for a custom resource has its API group before it.
WORKLOADS: dict[str, tuple[type[Workload], Callable[[Any], Made]]] = {
    **{
        kind: (Replicated, partial(replicas, kind))
        for kind in ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")
    },
    "DaemonSet": (Replicated, daemon_set),
    "Job": (Job, job_pods),
    "CronJob": (CronJob, cron_job),
    "jobset.x-k8s.io/JobSet": (JobSet, job_set_pods),
    "kubeflow.org/PyTorchJob": (PyTorchJob, pytorch_job),
    "ray.io/RayCluster": (RayCluster, ray_cluster),
    "leaderworkerset.x-k8s.io/LeaderWorkerSet": (LeaderWorkerSet, leader_worker_set),
}
