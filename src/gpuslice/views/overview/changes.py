"""The changes to a pod or its cluster that are worth trying, from the mildest on."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.quotas import enough_for
from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import Charge
from gpuslice.core.model.requests import SMALL_SHARE_MIB, Numa, PodRequest, Request
from gpuslice.core.model.units import counted
from gpuslice.core.placing.one_node import Placement
from gpuslice.dialects import kai, native
from gpuslice.dialects.pods import FOREIGN_PREFIXES
from gpuslice.kube.objects import Affinity, Pod, Toleration
from gpuslice.kube.selectors import CORDON
from gpuslice.offline.claims.wording import request_in_claim
from gpuslice.offline.cluster import Cluster

_MOST_TAINTS = 8
KUBERNETES_TAINTS = "node.kubernetes.io/"


class Trial(Struct, frozen=True):
    pod: Pod  # decides which nodes it may use
    request: PodRequest
    with_silent: bool = False


@dataclass(frozen=True)
class Change:
    """A change to try. Any amount runs from `least` to `most`, which is nearest the pod's own."""

    apply: Callable[[Trial, int], Trial]
    say: Callable[[int, Placement], str]
    least: int = 0
    most: int = 0
    # The request that must be written anew in our names, since its own have other units and rules.
    rewrites: int | None = None
    is_own: bool = True  # it changes the pod, and not one node or a quota


def changes_to(trial: Trial, cluster: Cluster) -> Iterator[Change]:
    sizes = (card.total_mib or 0 for node in cluster.nodes.values() for card in node.cards)
    largest = max(sizes, default=0)
    changes = [
        *(each for at in range(len(trial.request.requests)) for each in _sizes(trial, at, largest)),
        *_host_needs(trial.request),
        *_card_choices(trial.request),
        *_node_choices(trial.pod, cluster),
        *_quota(trial.request, cluster),
    ]
    return (change for change in changes if change.least <= change.most)


def other_isolations(trial: Trial, nodes: Sequence[NodeState]) -> Iterator[Change]:
    """Changes of MIG profile, or between MIG and the limiter: alternatives, the best first."""
    requests = trial.request.requests
    in_claim = request_in_claim(trial.pod, requests[0].container) if requests else None
    if len(requests) == 1 and requests[0].profile is not None:
        free = {e.profile: _gb(e.profile) for n in nodes for s in n.cards for e in s.offered}
        asked = _gb(requests[0].profile)
        for profile in sorted(free, key=lambda name: (free[name] < asked, abs(free[name] - asked))):
            text = f"ask for the MIG profile {profile}"
            if in_claim:
                text = f"select by the MIG profile {profile} alone in {in_claim}"
            yield Change(partial(_with_profile, profile), _saying(text))
    elif requests and not (in_claim or any(e.profile or e.together or e.whole for e in requests)):
        to_mig = not requests[0].mig
        changed = tuple(replace(each, mig=to_mig) for each in requests)
        yield Change(
            lambda trial, _: _pod_asking(trial, requests=changed),
            _saying(f"set {native.ISOLATION} to {'mig' if to_mig else 'limiter'}"),
        )


def _gb(profile: str) -> int:
    """A profile's GB by its name, since the cluster may have no such instance."""
    found = re.search(r"(\d{1,6})gb", profile)
    return int(found[1]) if found else 0


def _with_profile(profile: str, trial: Trial, _: int) -> Trial:
    unselected = replace(trial.request.filter, selectors=())
    return _asking(_pod_asking(trial, filter=unselected), 0, profile=profile)


def _sizes(trial: Trial, at: int, largest_mib: int) -> Iterator[Change]:
    request: Request = trial.request.requests[at]
    whose = f" for {request.container}" if len(trial.request.requests) > 1 else ""
    foreign = _their_fields(trial.pod, request.container)
    memory, compute = native.MEMORY, native.COMPUTE
    if in_claim := request_in_claim(trial.pod, request.container):
        memory, compute, whose = "the capacity memory", "the capacity compute", f" in {in_claim}"

    def resize(
        changed: Callable[[int], dict[str, Any]], text: str, least: int, most: int
    ) -> Change:
        def apply(trial: Trial, value: int) -> Trial:
            return _asking(_in_our_terms(trial, at) if foreign else trial, at, **changed(value))

        return Change(
            apply, lambda n, _: text.format(n) + whose, least, most, at if foreign else None
        )

    if (mib := request.memory_mib) is not None:
        text = f"lower {memory} to {{}}Mi"
        yield resize(lambda n: {"memory_mib": n}, text, SMALL_SHARE_MIB, mib - 1)
    elif (percent := request.memory_percent) is not None:
        text = f"lower {native.PERCENT} to {{}}"
        yield resize(lambda n: {"memory_percent": n}, text, 1, math.ceil(percent) - 1)
    elif request.profile is None:
        text = f"ask for a share, with {memory}: {{}}Mi"
        yield resize(lambda n: {"memory_mib": n}, text, SMALL_SHARE_MIB, largest_mib)
    yield resize(lambda n: {"compute": n}, f"lower {compute} to {{}}", 0, request.compute - 1)
    noun = "MIG instance" if request.mig else "card"
    yield Change(
        lambda trial, value: _asking(trial, at, cards=value),
        lambda value, _: f"ask for {counted(value, noun)}{whose}",
        1,
        request.cards - 1,
    )


def rewritten(trial: Trial, at: int) -> str:
    request = trial.request.requests[at]
    limits = {
        native.GPU: request.cards,
        native.MEMORY: request.memory_mib and f"{request.memory_mib}Mi",
        native.PERCENT: None if request.memory_mib else request.memory_percent,
        native.COMPUTE: request.compute,
    }
    ours = ", ".join(f"{key}: {value}" for key, value in limits.items() if value)
    theirs = " and ".join(_their_fields(trial.pod, request.container))
    whose = f" of {request.container}" if len(trial.request.requests) > 1 else ""
    return f"replace {theirs}{whose} with the limits {{{ours}}}"


def _their_fields(pod: Pod, name: str) -> list[str]:
    """The fields in which the container asks for a card in another system's names."""
    limits = next(each for each, _ in pod.containers() if each.name == name).resources.limits
    fields = [key for key in limits if key.startswith(FOREIGN_PREFIXES)]
    if kai.asks_for_share(pod) and kai.sharing_container(pod) == name:
        fields += kai.DIALECT.asking_in(pod.metadata.annotations)
        if name == pod.spec.containers[0].name:  # then it is the webhook that has named it
            fields = [key for key in fields if key != kai.CONTAINER]
    return fields


def _in_our_terms(trial: Trial, at: int) -> Trial:
    percent = trial.request.requests[at].memory_percent
    whole_percent = None if percent is None else math.ceil(percent)
    plain = dict.fromkeys(("exclusive", "up_to_total", "together"), False)
    return _asking(trial, at, memory_percent=whole_percent, **plain)


def _host_needs(request: PodRequest) -> Iterator[Change]:
    yield Change(
        lambda trial, value: _pod_asking(trial, cpu_milli=value),
        lambda value, _: f"request {value}m of CPU in all",
        1,
        request.cpu_milli - 1,
    )
    yield Change(
        lambda trial, value: _pod_asking(trial, host_memory_mib=value),
        lambda value, _: f"request {value}Mi of host memory in all",
        1,
        request.host_memory_mib - 1,
    )
    if request.cpu_wishes:
        yield Change(
            lambda trial, _: _pod_asking(trial, cpu_wishes=()),
            _saying("give up exclusive CPUs, with a CPU request below its limit"),
        )


def _card_choices(request: PodRequest) -> Iterator[Change]:
    def accepting(text: str, **fields: Any) -> Iterator[Change]:
        def apply(trial: Trial, _: int) -> Trial:
            return _pod_asking(trial, filter=replace(trial.request.filter, **fields))

        if replace(request.filter, **fields) != request.filter:
            yield Change(apply, _saying(text))

    if request.numa is Numa.STRICT:
        yield Change(
            lambda trial, _: _pod_asking(trial, numa=Numa.PREFER),
            _saying(f"set {native.NUMA} to prefer"),
        )
    models = ("models", "exclude_models", "model_parts", "exclude_model_parts")
    yield from accepting("accept any model", **dict.fromkeys(models, ()))
    yield from accepting("remove its list of card UUIDs", uuids=(), exclude_uuids=())
    yield from accepting("loosen the selectors of its claim, to accept any card", selectors=())
    yield from accepting("remove the constraints of its claim", alike=())
    yield from accepting("accept a card that is in use", only_unused=False)


def _node_choices(pod: Pod, cluster: Cluster) -> Iterator[Change]:
    def without(text: str, **fields: Any) -> Change:
        return Change(lambda trial, _: _with_spec(trial, **fields), _saying(text))

    if pod.spec.node_name:
        yield without("remove its nodeName", node_name="")
    if pod.spec.node_selector:
        yield without("remove its nodeSelector", node_selector={})
    if pod.spec.affinity.node_affinity.required:
        yield without("remove its required node affinity", affinity=Affinity())
    keys: dict[str, None] = {}
    for name, node in cluster.kube_nodes.items():
        if cluster.nodes[name].cards:
            taints = [*node.spec.taints, *[CORDON] * node.spec.unschedulable]
            keys |= {each.key: None for each in taints if each.effect != "PreferNoSchedule"}
    for key in list(keys)[:_MOST_TAINTS]:
        yield Change(
            partial(tolerating, key),
            partial(_about_taint, key),
            is_own=not key.startswith(KUBERNETES_TAINTS),
        )
    yield Change(
        lambda trial, _: replace(trial, with_silent=True),
        _saying("get the node's gpuslice agent to answer"),
        is_own=False,
    )


def tolerating(key: str, trial: Trial, _: int) -> Trial:
    tolerations = [*trial.pod.spec.tolerations, Toleration(key=key, operator="Exists")]
    return _with_spec(trial, tolerations=tolerations)


def _about_taint(key: str, _: int, placement: Placement) -> str:
    if key == CORDON.key:
        return f"run `kubectl uncordon {placement.node}`"
    if key.startswith(KUBERNETES_TAINTS):
        return f"mend the node, which is tainted {key}"
    return f"tolerate the taint {key}"


def _quota(request: PodRequest, cluster: Cluster) -> Iterator[Change]:
    def say(_: int, placement: Placement) -> str:
        return raising(request, charge(placement.grants, cluster.nodes[placement.node].cards))

    if request.allowances:
        yield Change(lambda trial, _: _pod_asking(trial, allowances=()), say, is_own=False)


def raising(request: PodRequest, cost: Charge) -> str:
    """The changes to its quotas that would admit `cost`."""
    steps = []
    for each in (each for each in request.allowances if not each.admits(cost)):
        needed, unsized = enough_for(each, cost), each.cannot_measure(cost)
        steps.append(f"remove {each.source}" if unsized else f"raise {each.source} to {needed}")
    return ", and ".join(steps) or "lift its quota"


def _saying(text: str) -> Callable[[int, Placement], str]:
    return lambda *_: text


def _asking(trial: Trial, at: int, **fields: Any) -> Trial:
    requests = list(trial.request.requests)
    requests[at] = replace(requests[at], **fields)
    return _pod_asking(trial, requests=tuple(requests))


def _pod_asking(trial: Trial, **fields: Any) -> Trial:
    return replace(trial, request=replace(trial.request, **fields))


def _with_spec(trial: Trial, **fields: Any) -> Trial:
    return replace(trial, pod=replace(trial.pod, spec=replace(trial.pod.spec, **fields)))
