"""KAI Scheduler: a share for one container, written in the pod's annotations."""

import re
from collections.abc import Mapping
from fractions import Fraction

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Request, Role
from gpuslice.dialects import nvidia
from gpuslice.dialects.fields import MOST_MIB, Dialect, Given, number
from gpuslice.kube.objects import Container, Pod

FRACTION = "gpu-fraction"
MEMORY = "gpu-memory"
DEVICES = "gpu-fraction-num-devices"
CONTAINER = "gpu-fraction-container-name"
GROUP_LABEL = "runai-gpu-group"

_RESERVATION_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_DECIMAL = re.compile(r"\+?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][+-]?\d{1,2})?", re.ASCII)


def asks_for_share(pod: Pod) -> bool:
    return FRACTION in pod.metadata.annotations or MEMORY in pod.metadata.annotations


def is_reservation(pod: Pod) -> bool:
    """Whether it is KAI's own pod, which takes a card from NVIDIA's plugin for a group of shares.

    It is known by its namespace, since any tenant can write the label.
    """
    return pod.namespace in _RESERVATION_NAMESPACES and not asks_for_share(pod)


def sharing_container(pod: Pod) -> str:
    first = pod.spec.containers[0].name if pod.spec.containers else ""
    return pod.metadata.annotations.get(CONTAINER) or first


def check(pod: Pod) -> None:
    """Raises InputError for mistakes in KAI's annotations that concern the whole pod."""
    annotations = pod.metadata.annotations
    if not asks_for_share(pod):
        if key := next((key for key in (DEVICES, CONTAINER) if key in annotations), None):
            raise InputError(f"{key} needs {FRACTION} or {MEMORY} beside it")
        return
    if FRACTION in annotations and MEMORY in annotations:
        raise InputError(f"give {FRACTION} or {MEMORY}, not both")
    containers = [container for container, _ in pod.containers()]
    if any(number(each.resources.limits, nvidia.GPU) for each in containers):
        key = FRACTION if FRACTION in annotations else MEMORY
        raise InputError(f"{key} cannot go with a {nvidia.GPU} limit; remove one of them")
    if sharing_container(pod) not in (each.name for each in containers):
        raise InputError(
            f"{CONTAINER} is {sharing_container(pod)!r}; it must be one of the pod's containers: "
            f"{', '.join(each.name for each in containers)}"
        )


def _request(pod: Pod, container: Container, role: Role) -> Request | None:
    if not asks_for_share(pod) or container.name != sharing_container(pod):
        return None
    annotations = pod.metadata.annotations
    return Request(
        container=container.name,
        role=role,
        cards=_count(annotations, DEVICES, MOST_CARDS, "cards, like 2") or 1,
        memory_mib=_count(annotations, MEMORY, MOST_MIB, "MiB with no suffix, like 8192"),
        memory_percent=_fraction(annotations[FRACTION]) * 100 if FRACTION in annotations else None,
        up_to_total=True,
    )


def _count(annotations: Mapping[str, str], key: str, most: int, of_what: str) -> int | None:
    text = annotations.get(key)
    if text is None:
        return None
    if not (re.fullmatch(r"[0-9]{1,9}", text.strip()) and 0 < int(text) <= most):
        raise InputError(f"{key} is {text[:40]!r}; it must be from 1 to {most} {of_what}")
    return int(text)


def _fraction(text: str) -> Fraction:
    if not (_DECIMAL.fullmatch(text.strip()) and 0 < Fraction(text) < 1):
        raise InputError(
            f"{FRACTION} is {text[:40]!r}; it must be above 0 and below 1, like 0.5. For whole "
            f"cards use the limit {nvidia.GPU}"
        )
    return Fraction(text)


def _environment(pod: Pod, _: Container, given: Given) -> dict[str, str]:
    annotations = pod.metadata.annotations
    grant, card = given[0]
    if FRACTION in annotations:
        portion = _fraction(annotations[FRACTION])
    elif card.total_mib and grant.memory_mib:
        portion = Fraction(grant.memory_mib, card.total_mib)
    else:
        return {}
    return {"GPU_PORTION": f"{max(1, portion * 100 // 1) / 100:.2f}"}


DIALECT = Dialect(
    name="kai",
    asking_annotations=(FRACTION, MEMORY, DEVICES, CONTAINER),
    records=re.compile(r"runai/shared-gpu-configmap|run\.ai/reserve_for_gpu_index"),
    scheduler="kai-scheduler",
    request=_request,
    environment=_environment,
)
