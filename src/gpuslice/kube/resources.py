"""A pod's CPU and host memory, counted as kube-scheduler counts them."""

import math
from collections.abc import Mapping
from fractions import Fraction

from gpuslice.core.errors import InputError, InvalidRequest
from gpuslice.core.requests import Role
from gpuslice.core.units import MIB, Quantity, parse_quantity
from gpuslice.kube.objects import Pod, Resources


def cpu_milli(pod: Pod) -> int:
    return math.ceil(_requested(pod, "cpu") * 1000)


def host_memory_mib(pod: Pod) -> int:
    return math.ceil(_requested(pod, "memory") / MIB)


def _requested(pod: Pod, resource: str) -> Fraction:
    running = peak = Fraction(0)
    for container, role in pod.containers():
        amount = _amount(_asked(container.resources), resource, f"container {container.name}")
        peak = max(peak, running + amount)
        if role is not Role.INIT:
            running += amount
    for_whole_pod = pod.spec.resources.requests if peak else _asked(pod.spec.resources)
    if resource in for_whole_pod:
        peak = _amount(for_whole_pod, resource, "spec.resources")
    return peak + _amount(pod.spec.overhead, resource, "spec.overhead")


def _asked(resources: Resources) -> dict[str, Quantity]:
    """A limit stands in for a missing request."""
    return {**resources.limits, **resources.requests}


def _amount(amounts: Mapping[str, Quantity], resource: str, place: str) -> Fraction:
    try:
        return parse_quantity(amounts.get(resource, 0))
    except InputError as error:
        raise InvalidRequest(f"{place}: {resource}: {error}") from error
