"""What a cloud's node labels tell of the cards, where NVIDIA's feature discovery does not run."""

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache

from msgspec import Struct

from gpuslice.catalog.built_in import CLOUDS, built_in
from gpuslice.catalog.machines import Machine
from gpuslice.core.model.requests import model_words
from gpuslice.hardware import models

_GKE = "cloud.google.com/gke-accelerator"
_MODEL_LABELS = (
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
    "aliyun.accelerator/nvidia_name",
    "doks.digitalocean.com/gpu-model",
    "gpu.nvidia.com/class",
    "nebius.com/gpu-name",
)
# For the cluster autoscaler and for SkyPilot. They may have any value.
_BY_HAND = ("k8s.amazonaws.com/accelerator", "skypilot.co/accelerator")
_MAKER_LABELS = (
    "eks.amazonaws.com/instance-gpu-manufacturer",
    "karpenter.k8s.aws/instance-gpu-manufacturer",
    "karpenter.azure.com/sku-gpu-manufacturer",
    "doks.digitalocean.com/gpu-brand",
)
_TYPE_LABELS = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
# Azure's vGPU and confidential machines, on which the driver keeps gigabytes for itself.
_LARGE_RESERVE = ("Standard_NV", "Standard_NCC")
_GKE_MODELS = {"nvidia-tesla-a100": "a100-40gb", "nvidia-tesla-v100": "v100-16gb"}


class CloudCards(Struct, frozen=True):
    model: str = "unknown"
    # As the driver shows it, and never the nominal size. None unless the card is surely whole.
    total_mib: int | None = None
    count: int | None = None


def cloud_cards(labels: Mapping[str, str]) -> CloudCards:
    if _first(labels, _MAKER_LABELS).lower() not in ("", "nvidia"):
        return CloudCards()
    # SageMaker's machines are EC2's, under a prefix.
    if machine := _machines().get(_first(labels, _TYPE_LABELS).lower().removeprefix("ml.")):
        return _of_machine(machine)
    if name := labels.get(_GKE):  # GKE slices none of the models whose size we know
        model = _spelled(_GKE_MODELS.get(name, name))
        return CloudCards(model, models.driver_mib(model))
    by_hand = (labels[key] for key in _BY_HAND if models.capability_of(labels.get(key, "")))
    name = _first(labels, _MODEL_LABELS) or next(by_hand, "")
    return CloudCards(_spelled(name)) if name else CloudCards()


def _first(labels: Mapping[str, str], keys: Iterable[str]) -> str:
    return next(filter(None, map(labels.get, keys)), "")


@cache
def _machines() -> dict[str, Machine]:
    return {name.lower(): each for cloud in CLOUDS for name, each in built_in(cloud).items()}


@lru_cache(maxsize=256)
def _of_machine(machine: Machine) -> CloudCards:
    model = _spelled(machine.gpu)
    if machine.quantity < 1:
        return CloudCards(f"{model} vGPU", count=1)
    sold = models.nominal_mib(model, machine.device_memory_mib)
    if sold and len(models.nominal_sizes(model)) > 1:
        model += f" {sold // 1024}GB"
    is_plain = not (machine.instance_type or "").startswith(_LARGE_RESERVE)
    return CloudCards(model, models.driver_mib(model) if is_plain else None, int(machine.quantity))


def _spelled(name: str) -> str:
    words = [word.upper() for word in model_words(name) if word not in ("nvidia", "tesla")]
    return " ".join(["NVIDIA", *words])
