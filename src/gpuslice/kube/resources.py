"""A pod's CPU, host memory and other resources, counted as Kubernetes counts them."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache

from gpuslice.core.ledger.states import Amounts
from gpuslice.core.model.errors import InputError, InvalidRequest
from gpuslice.core.model.requests import CpuWish, Role
from gpuslice.core.model.units import MIB, Quantity, parse_quantity
from gpuslice.kube.objects import Container, ContainerStatus, KubeNode, Pod, Resources

# Amounts are whole billionths, as in Kubernetes. Fractions are too slow for every pod of a cluster.
_ONE = 10**9
_MILLI = 10**6
_ONE_POD: Amounts = (("pods", 1),)


def cpu_milli(pod: Pod) -> int:
    return -(-_requested(pod, "cpu") // _MILLI)


def host_memory_mib(pod: Pod) -> int:
    return -(-_requested(pod, "memory") // (MIB * _ONE))


def exact_host_needs(pod: Pod) -> tuple[int, int]:
    return cpu_milli(pod), host_memory_mib(pod)


def host_needs(pod: Pod) -> tuple[int, int]:
    """Both, for a caller that leaves unusable amounts to kube-scheduler."""
    try:
        return cpu_milli(pod), host_memory_mib(pod)
    except InvalidRequest:
        return 0, 0


def host_offer(node: KubeNode) -> tuple[int | None, int | None]:
    """The same two that a node has for pods, where it says so."""

    def offered(resource: str, unit: int) -> int | None:
        try:
            return _billionths(node.status.allocatable[resource]) // unit
        except (KeyError, InputError):
            return None

    return offered("cpu", _MILLI), offered("memory", MIB * _ONE)


def other_needs(pod: Pod, ignored: tuple[str, ...]) -> Amounts:
    """Its place among the node's pods, and all that it asks for but CPU, memory and `ignored`."""
    asked = [pod.spec.resources, *(container.resources for container, _ in pod.containers())]
    names = {name for each in asked for name in (*each.requests, *each.limits)}
    found = []
    for name in sorted(names.union(pod.spec.overhead) - {"cpu", "memory"}):
        if not name.startswith(ignored):
            with suppress(InvalidRequest):
                found.append((name, -(-_requested(pod, name) // _ONE)))
    return _ONE_POD + tuple(each for each in found if each[1])


def other_offer(node: KubeNode) -> dict[str, int] | None:
    """What a node has of those. None unless it has a pod limit, as any that kubelet reports has."""
    if "pods" not in node.status.allocatable:
        return None
    offered = {}
    for name, quantity in node.status.allocatable.items():
        with suppress(InputError):
            offered[name] = _billionths(quantity) // _ONE
    return offered


def cpu_wishes(pod: Pod, with_cards: Collection[str] = ()) -> tuple[CpuWish, ...]:
    """What the static CPU manager pins: whole numbers of CPUs, in a Guaranteed pod."""
    containers = [container for container, _ in pod.containers()]
    if pod.spec.resources.limits or pod.spec.resources.requests:
        return ()
    try:
        if not all(_is_guaranteed(each, name) for each in containers for name in ("cpu", "memory")):
            return ()
    except InvalidRequest:
        return ()  # no node has that much
    return tuple(
        CpuWish(count // _ONE, role, container.name in with_cards)
        for container, role in pod.containers()
        if (count := _of_container(container, "cpu")) % _ONE == 0
    )


def _is_guaranteed(container: Container, resource: str) -> bool:
    limits = container.resources.limits
    if resource not in limits:
        return False
    return (
        0
        < _amount(limits, resource, f"container {container.name}")
        == _of_container(container, resource)
    )


def _of_container(container: Container, resource: str) -> int:
    return _amount(_asked(container.resources), resource, f"container {container.name}")


def _requested(pod: Pod, resource: str) -> int:
    running = peak = 0
    statuses = pod.status.container_statuses + pod.status.init_container_statuses
    for container, role in pod.containers():
        amount = _of_container(container, resource)
        for status in statuses:
            if status.name == container.name and role is not Role.INIT:
                amount = max(amount, _still_has(status, resource))
        peak = max(peak, running + amount)
        if role is not Role.INIT:
            running += amount
    for_whole_pod = pod.spec.resources.requests if peak else _asked(pod.spec.resources)
    if resource in for_whole_pod:
        peak = _amount(for_whole_pod, resource, "spec.resources")
    return peak + _amount(pod.spec.overhead, resource, "spec.overhead")


def _still_has(status: ContainerStatus, resource: str) -> int:
    had = status.allocated_resources, status.resources.requests if status.resources else None
    return max(_amount(each or {}, resource, f"container {status.name}") for each in had)


def _asked(resources: Resources) -> dict[str, Quantity]:
    """A limit stands in for a missing request."""
    return {**resources.limits, **resources.requests}


def _amount(amounts: Mapping[str, Quantity], resource: str, place: str) -> int:
    try:
        return _billionths(amounts.get(resource, 0))
    except InputError as error:
        raise InvalidRequest(f"{place}: {resource}: {error}") from error


@lru_cache(maxsize=4096, typed=True)
def _billionths(quantity: Quantity) -> int:
    return math.ceil(parse_quantity(quantity) * _ONE)
