"""What a cloud's node labels tell of the cards, where NVIDIA's feature discovery does not run."""

from collections.abc import Mapping
from functools import cache, lru_cache

from msgspec import Struct

from gpuslice.catalog.built_in import CLOUDS, built_in
from gpuslice.catalog.machines import Machine
from gpuslice.core.model.requests import model_words
from gpuslice.hardware import models

_GKE = "cloud.google.com/gke-accelerator"
_MODEL_LABELS = (
    _GKE,
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
)
_BY_HAND = "k8s.amazonaws.com/accelerator"  # for the cluster autoscaler, with any value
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
    instance_type = next(filter(None, map(labels.get, _TYPE_LABELS)), "")
    if machine := _machines().get(instance_type.lower()):
        return _of_machine(machine)
    if name := labels.get(_GKE):  # GKE slices none of the models whose size we know
        model = _spelled(_GKE_MODELS.get(name, name))
        return CloudCards(model, models.driver_mib(model))
    name = next(filter(None, map(labels.get, _MODEL_LABELS)), None)
    if name is None and models.capability_of(labels.get(_BY_HAND, "")):
        name = labels[_BY_HAND]
    return CloudCards(_spelled(name)) if name else CloudCards()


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
