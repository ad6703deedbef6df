"""NVIDIA's device plugin: whole cards, and MIG instances by profile."""

import re

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Request, Role
from gpuslice.dialects.fields import Dialect, Limits, number
from gpuslice.kube.objects import Container, Pod

GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
# The second is what the plugin calls a time-sliced card, if told to rename it.
WHOLE_CARD_LIMITS = (GPU, f"{GPU}.shared")
_PROFILE = re.compile(r"[1-9]g\.[0-9]{1,4}gb([.-][a-z.]{1,12})?")


def profile_in(key: str) -> str | None:
    name = key.removeprefix(MIG_PREFIX)
    return name if name != key and _PROFILE.fullmatch(name) else None


def mig_limits(limits: Limits, most: int = MOST_CARDS) -> dict[str, int]:
    """The number of MIG instances asked for under each name, be it a valid profile or not."""
    counts = ((key, number(limits, key, 0, most)) for key in limits if key.startswith(MIG_PREFIX))
    return {key.removeprefix(MIG_PREFIX): count for key, count in counts if count}


def check_mig_name(key: str) -> None:
    if not profile_in(key):
        raise InputError(
            f"{key} does not name the profile of a GPU instance; write it like {MIG_PREFIX}1g.5gb"
        )


def _request(_: Pod, container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    try:
        cards = number(limits, GPU, 0, MOST_CARDS)
    except InputError as error:
        raise InputError(f"{error}. For part of a card, use gpuslice.io/memory-percent") from error
    instances = mig_limits(limits)
    if not instances:
        return Request(container=container.name, role=role, cards=cards) if cards else None
    keys = [MIG_PREFIX + name for name in instances] + ([GPU] if cards else [])
    if len(keys) > 1:
        raise InputError(
            f"{keys[0]} and {keys[1]} cannot be in one container; give each a container of its own"
        )
    ((profile, count),) = instances.items()
    return Request(container=container.name, role=role, cards=count, mig=True, profile=profile)


DIALECT = Dialect(name="nvidia", prefixes=(GPU, MIG_PREFIX), limits=(GPU,), request=_request)
