"""Koordinator's records: a pod's allocation, and the Device object that lists a node's cards."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpuslice.core.model.cards import FULL_COMPUTE, Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Request
from gpuslice.core.model.units import Quantity, capacity_mib
from gpuslice.dialects.fields import number
from gpuslice.dialects.opt_in.koordinator import ALLOCATED, CORE, MEMORY, RATIO
from gpuslice.hardware.models import capability_of
from gpuslice.kube.objects import KubeNode, Metadata, Pod

DEVICE_KIND = "scheduling.koordinator.sh/Device"
DEVICES = "/apis/scheduling.koordinator.sh/v1alpha1/devices"
ONLY_TOTALS = (
    "only Koordinator's totals of the healthy cards are known, so the cards are taken to be "
    "alike; to see each, save devices.scheduling.koordinator.sh too, or get the right to list "
    "them"
)

_MODEL = "node.koordinator.sh/gpu-model"
_VENDOR = "node.koordinator.sh/gpu-vendor"
_FAULT = "Koordinator reports it as unhealthy"
_Minor = Annotated[int, Meta(ge=0, lt=1 << 31)]


class _Allocation(Struct):
    minor: _Minor = 0
    resources: dict[str, Quantity] = {}


class _Allocations(Struct):
    gpu: list[_Allocation] | None = None


class _Topology(Struct):
    numa: int = field(default=-1, name="nodeID")


class _Info(Struct):
    type: str = ""
    id: str = ""
    minor: _Minor = 0
    health: bool = False
    resources: dict[str, Quantity] = {}
    topology: _Topology | None = None


class _Spec(Struct):
    devices: list[_Info] | None = None


class Device(Struct):
    """It has its node's name."""

    metadata: Metadata
    spec: _Spec = field(default_factory=_Spec)


def _is_nvidias(metadata: Metadata) -> bool:
    """For a node or a Device. Koordinator uses the same resources for other makers' cards."""
    return metadata.labels.get(_VENDOR, "nvidia") == "nvidia"


def cards_in(device: Device) -> tuple[Card, ...]:
    model = device.metadata.labels.get(_MODEL) or "unknown"
    listed = device.spec.devices or () if _is_nvidias(device.metadata) else ()
    gpus = sorted((each for each in listed if each.type == "gpu"), key=lambda each: each.minor)
    if not len(gpus) == len({e.minor for e in gpus}) == len({e.id for e in gpus if e.id}):
        raise InputError("each of its cards needs an id and a minor of its own")
    return tuple(
        Card(
            index=index,
            uuid=each.id,
            model=model,
            total_mib=number(each.resources, MEMORY, parse=capacity_mib) or None,
            numa=each.topology.numa if each.topology and each.topology.numa >= 0 else None,
            minor=each.minor,
            capability=capability_of(model),
            fault=None if each.health else _FAULT,
        )
        for index, each in enumerate(gpus)
    )


def without_names(listed: tuple[Card, ...], nameless: tuple[Card, ...]) -> tuple[Card, ...]:
    """For a node where NVIDIA's plugin gives out cards too, and does not say which."""
    return tuple(
        replace(
            card, minor=each.minor, total_mib=card.total_mib or each.total_mib, fault=each.fault
        )
        for card, each in zip(nameless, listed, strict=True)
    )


def healthy_count_and_size(node: KubeNode) -> tuple[int, int]:
    """By the node's totals, which leave out unhealthy cards."""
    offered = node.status.allocatable | node.status.capacity
    count = (number(offered, CORE) or 0) // FULL_COMPUTE if _is_nvidias(node.metadata) else 0
    return count, count and (number(offered, MEMORY, parse=capacity_mib) or 0) // count


def with_model(node: KubeNode, cards: tuple[Card, ...]) -> tuple[Card, ...]:
    if not (model := node.metadata.labels.get(_MODEL)):
        return cards
    return tuple(replace(card, model=model, capability=capability_of(model)) for card in cards)


def has_allocation(pod: Pod) -> bool:
    return '"gpu"' in pod.metadata.annotations.get(ALLOCATED, "")


def allocated_cards(pod: Pod, container: str) -> list[tuple[int, Request]]:
    """What the pod has of each /dev/nvidiaN. All its containers share that."""
    try:
        text = pod.metadata.annotations.get(ALLOCATED) or "{}"
        cards = msgspec.json.decode(text, type=_Allocations).gpu or ()
        return [(each.minor, _share(each, container)) for each in cards]
    except (msgspec.MsgspecError, RecursionError, InputError) as error:
        raise InputError(f"{ALLOCATED} is unreadable: {error}") from error


def _share(allocation: _Allocation, container: str) -> Request:
    given = allocation.resources
    # It records a ratio in bytes too. Rounded up, two halves could be more than the card.
    memory, ratio = number(given, MEMORY, parse=capacity_mib), number(given, RATIO) or 0
    if ratio >= 100 or not (memory or ratio):
        return Request(container=container)
    return Request(
        container=container,
        memory_mib=memory or None,
        memory_percent=None if memory else ratio,
        compute=min(number(given, CORE) or 0, FULL_COMPUTE),
        up_to_total=True,
    )
