"""HAMi: `nvidia.com/gpumem` and its kin, and the annotations that steer them."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Numa, PodRequest, Request, Role
from gpuslice.core.placing.policies import BEST_FIT, SPREAD
from gpuslice.dialects import native
from gpuslice.dialects.fields import Dialect, Given, names, number, plain_size_mib
from gpuslice.dialects.nvidia import GPU
from gpuslice.kube.objects import Container, Pod

MEMORY = "nvidia.com/gpumem"
PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
PRIORITY = "nvidia.com/priority"

_TYPES = "nvidia.com/use-gputype"
_EXCLUDE_TYPES = "nvidia.com/nouse-gputype"
_UUIDS = "nvidia.com/use-gpuuuid"
_EXCLUDE_UUIDS = "nvidia.com/nouse-gpuuuid"
_NUMA_BIND = "nvidia.com/numa-bind"
MODE = "nvidia.com/vgpu-mode"
_NODE_POLICY = "hami.io/node-scheduler-policy"
_CARD_POLICY = "hami.io/gpu-scheduler-policy"

_POLICIES = {"binpack": BEST_FIT, "spread": SPREAD}
_CARD_WISHES = (*_POLICIES, "mutex", "numa", "topology-aware")


def _request(_: Pod, container: Container, role: Role) -> Request | None:
    limits = container.resources.limits
    if number(limits, PRIORITY) is not None:
        raise InputError(
            f"{PRIORITY} is not supported: no workload is paused for another. Remove it, and share "
            f"the card's time with {CORES}"
        )
    if not any(key in limits for key in (MEMORY, PERCENT, CORES)):
        return None
    cards = number(limits, GPU, 0, MOST_CARDS)
    memory = plain_size_mib(limits, MEMORY, 1, "MiB")
    percent = number(limits, PERCENT, 0, 100)
    cores = min(number(limits, CORES) or 0, FULL_COMPUTE)
    if not (cards or memory or percent or cores):
        return None
    if cards == 0:
        asking = MEMORY if memory else PERCENT if percent else CORES
        raise InputError(f"{GPU} is 0, yet {asking} asks for a card; remove one of them")
    return share(
        Request(container=container.name, role=role), cards or 1, memory, percent or 0, cores
    )


def share(request: Request, cards: int, memory: int, percent: int, cores: int) -> Request:
    """Sizes a request as HAMi and its descendants do. 0 is unset."""
    if not (memory or percent) and cores in (0, FULL_COMPUTE):
        return replace(request, cards=cards)
    return replace(
        request,
        cards=cards,
        memory_mib=memory or None,
        memory_percent=None if memory else percent or 100,
        compute=cores,
        exclusive=cores == FULL_COMPUTE,
        up_to_total=True,
    )


def with_options(pod: PodRequest, annotations: Mapping[str, str]) -> PodRequest:
    """Adds HAMi's annotations to `pod`, which has the requests and our own annotations already."""
    wishes = _chosen(annotations, _CARD_POLICY, _CARD_WISHES)
    accepted = replace(
        pod.filter,
        model_parts=names(annotations, _TYPES),
        exclude_model_parts=names(annotations, _EXCLUDE_TYPES),
        uuids=on_both_lists(pod.filter.uuids, annotations, _UUIDS),
        exclude_uuids=pod.filter.exclude_uuids + names(annotations, _EXCLUDE_UUIDS),
        only_unused="mutex" in wishes,
    )
    node_policy = _policy(_chosen(annotations, _NODE_POLICY, tuple(_POLICIES)))
    card_policy = _policy(wishes)
    if pod.policy is not None and {node_policy, card_policy} - {None, pod.policy}:
        key = _NODE_POLICY if node_policy not in (None, pod.policy) else _CARD_POLICY
        raise InputError(f"{key} and {native.POLICY} disagree; remove one of them")
    return replace(
        pod,
        filter=accepted,
        numa=_numa(annotations, pod.numa),
        policy=pod.policy or node_policy,
        card_policy=card_policy,
    )


def _chosen(annotations: Mapping[str, str], key: str, known: tuple[str, ...]) -> list[str]:
    chosen = [name.lower() for name in names(annotations, key)]
    for name in chosen:
        if name not in known:
            raise InputError(f"{key} has {name!r}; choose from {', '.join(known)}")
    return chosen


def _policy(wishes: list[str]) -> str | None:
    return next((_POLICIES[wish] for wish in wishes if wish in _POLICIES), None)


def wants_mig(annotations: Mapping[str, str], key: str = MODE) -> bool | None:
    """Whether HAMi's mode annotation asks for MIG, or None if any mode will do."""
    modes = set(_chosen(annotations, key, ("hami-core", "mig", "mps")))
    if modes == {"mps"}:
        raise InputError(
            f"{key}: mps is not supported; remove it, or write hami-core, to have the "
            "share enforced by the limiter"
        )
    modes.discard("mps")
    return modes == {"mig"} if len(modes) == 1 else None


def on_both_lists(
    ours: tuple[str, ...], annotations: Mapping[str, str], key: str
) -> tuple[str, ...]:
    theirs = names(annotations, key)
    if not (ours and theirs):
        return ours or theirs
    both = tuple(uuid for uuid in ours if uuid.lower() in map(str.lower, theirs))
    if not both:
        raise InputError(f"{key} and {native.CARDS} have no card in common; remove one of them")
    return both


def _numa(annotations: Mapping[str, str], ours: Numa) -> Numa:
    text = annotations.get(_NUMA_BIND, "false")
    if text.strip().lower() in ("false", "f", "0"):
        return ours
    if text.strip().lower() not in ("true", "t", "1"):
        raise InputError(f"{_NUMA_BIND} is {text!r}; it must be true or false")
    if native.NUMA in annotations and ours is not Numa.STRICT:
        raise InputError(f"{_NUMA_BIND} and {native.NUMA} disagree; remove one of them")
    return Numa.STRICT


def _environment(_: Pod, container: Container, given: Given) -> dict[str, str]:
    sizes = {
        f"CUDA_DEVICE_MEMORY_LIMIT_{at}": f"{grant.memory_mib}m"
        for at, (grant, _) in enumerate(given)
        if grant.memory_mib is not None
    }
    return {**sizes, "CUDA_DEVICE_SM_LIMIT": str(given[0][0].compute)}


DIALECT = Dialect(
    name="hami",
    prefixes=(MEMORY, "nvidia.com/gpucore", PRIORITY),
    limits=(MEMORY, PERCENT, CORES, PRIORITY),
    option_annotations=(
        *(_TYPES, _EXCLUDE_TYPES, _UUIDS, _EXCLUDE_UUIDS),
        *(_NUMA_BIND, MODE, _NODE_POLICY, _CARD_POLICY),
    ),
    records=re.compile(
        r"(hami|4pd)\.io/(vgpu-(devices-.+|ids(-new)?|node|time|mig-.+)|bind-(time|phase))"
    ),
    scheduler="hami-scheduler",
    request=_request,
    environment=_environment,
)
