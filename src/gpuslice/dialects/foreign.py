"""Requests written for other systems. We recognise them so as never to read them as "no GPU"."""

from gpuslice.kube.objects import Pod

_LIMIT_PREFIXES = ("nvidia.com/gpu", "nvidia.com/mig-", "tencent.com/vcuda-", "aliyun.com/gpu-")
_ANNOTATIONS = ("gpu-fraction", "gpu-memory")


def foreign_field(pod: Pod) -> str | None:
    """The first field by which the pod asks another system for a GPU."""
    for container, _ in pod.containers():
        for key, value in {**container.resources.requests, **container.resources.limits}.items():
            if key.startswith(_LIMIT_PREFIXES) and str(value) != "0":
                return key
    return next((key for key in _ANNOTATIONS if key in pod.metadata.annotations), None)
