"""Knative's Service, at the size with which a new revision starts."""

from collections.abc import Mapping

from gpuslice.core.model.errors import InputError
from gpuslice.kube.objects import Pod
from gpuslice.offline.workloads.templates import Fields, Made, Workload, copies, shaped, with_names

_PREFIX = "autoscaling.knative.dev/"
_SIZES = ("min-scale", "minScale", "initial-scale", "initialScale")


def knative_service(service: Workload) -> Made:
    template = service.read("spec.template", Fields)
    spec = service.read("spec.template.spec", Fields, {})
    spec = with_names(spec, "user-container", "spec.template.spec.containers")
    pod = service.template(shaped(template | {"spec": spec}, Pod, "spec.template"), "ReplicaSet")
    return copies(pod, service.name, max(1, least_scale(pod.metadata.annotations)))


def least_scale(annotations: Mapping[str, str]) -> int:
    sizes = [0]
    for key in (_PREFIX + each for each in _SIZES):
        text = annotations.get(key, "0").strip()
        if not (text.isdecimal() and len(text) < 10):
            raise InputError(f"{key} is {text[:40]!r}; it must be a number of pods")
        sizes.append(int(text))
    return max(sizes)
