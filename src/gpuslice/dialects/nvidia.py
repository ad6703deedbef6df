"""NVIDIA's device plugin: whole cards."""

from gpuslice.core.errors import InputError
from gpuslice.core.requests import MOST_CARDS, Request, Role
from gpuslice.dialects.fields import Dialect, number
from gpuslice.kube.objects import Container, Pod

GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
# The second is what the plugin calls a time-sliced card, if told to rename it.
WHOLE_CARD_LIMITS = (GPU, f"{GPU}.shared")


def _request(_: Pod, container: Container, role: Role) -> Request | None:
    try:
        cards = number(container.resources.limits, GPU, 0, MOST_CARDS)
    except InputError as error:
        raise InputError(f"{error}. For part of a card, use gpuslice.io/memory-percent") from error
    return Request(container=container.name, role=role, cards=cards) if cards else None


def refuse_mig(key: str) -> None:
    if key.startswith(MIG_PREFIX):
        raise InputError(
            f"{key}: MIG instances are not supported yet; ask for that much memory with "
            "gpuslice.io/memory"
        )


DIALECT = Dialect(name="nvidia", prefixes=(GPU, MIG_PREFIX), limits=(GPU,), request=_request)
