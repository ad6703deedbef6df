"""What makes kubelet call the agent for a container: a limit, or a claim and another limit."""

import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpuslice.dialects import native
from gpuslice.kube.claims import DELIVERY_PREFIX
from gpuslice.kube.objects import Container, Pod
from gpuslice.scheduler.webhook.patches import Patch, put, remove

_COUNTS = (native.GPU, native.CLAIMED_GPU)
# kubelet expands the variables in a device plugin's answer, and never sees those of a claim.
_EXPANDED = re.compile(
    rb"\$\((CUDA_DEVICE_|GPU_PORTION|ALIYUN_COM_GPU_|VOLCANO_GPU_|NVIDIA_VISIBLE_DEVICES)"
)


def can_have_claim(pod: Pod, spec: dict[str, Any]) -> bool:
    containers = (spec[group][at] for group, at, _ in _places(pod))
    expanded = [each.get(key) for each in containers for key in ("command", "args", "env")]
    return not (has_own_claim_of_our_name(pod) or _EXPANDED.search(msgspec.json.encode(expanded)))


def has_own_claim_of_our_name(pod: Pod) -> bool:
    return any(
        each.name == native.DELIVERY_CLAIM
        and not each.resource_claim_name.startswith(DELIVERY_PREFIX)
        for each in pod.spec.resource_claims
    )


def slots(pod: Pod, spec: dict[str, Any], cards: Mapping[str, int], by_claim: bool) -> Patch:
    """Readies the containers that have `cards` for one way, whichever they were written for.

    A pod may be a copy of another, or come to us twice. So its claim always gets a new name.
    """
    if has_own_claim_of_our_name(pod):
        return _containers(pod, spec, cards, by_claim=False, is_name_ours=False)
    before = spec.get("resourceClaims") or []
    claims = [each for each in before if each.get("name") != native.DELIVERY_CLAIM]
    if by_claim:
        name = DELIVERY_PREFIX + secrets.token_hex(8)
        claims.append({"name": native.DELIVERY_CLAIM, "resourceClaimName": name})
    patch = _containers(pod, spec, cards, by_claim)
    if claims != before:
        place = "spec", "resourceClaims"
        patch.append(put(claims, *place) if claims else remove(*place))
    return patch


def slots_again(pod: Pod, spec: dict[str, Any], before: dict[str, Any]) -> Patch:
    """For an update of a pod that has a delivery claim, which may bring its manifest's own
    `gpuslice.io/gpu` or list of claims back."""
    had, has = before.get("resourceClaims") or [], spec.get("resourceClaims") or []
    ours = [each for each in had if each.get("resourceClaimName", "").startswith(DELIVERY_PREFIX)]
    if not ours:
        return []
    counts = {
        container.name: limits[key]
        for container, _ in pod.containers()
        if (key := native.count_key(limits := container.resources.limits)) in limits
        and str(limits[key]) != "0"
    }
    patch = _containers(pod, spec, counts, by_claim=True)
    if has != had and [each for each in has if each not in ours] + ours == had:
        patch.append(put(had, "spec", "resourceClaims"))
    return patch


def _containers(
    pod: Pod,
    spec: dict[str, Any],
    cards: Mapping[str, object],
    by_claim: bool,
    is_name_ours: bool = True,
) -> Patch:
    patch = []
    for group, at, container in _places(pod):
        before = spec[group][at].get("resources") or {}
        after, name = dict(before), container.name
        claims = before.get("claims") or []
        if is_name_ours:
            claims = [each for each in claims if each.get("name") != native.DELIVERY_CLAIM]
        key = native.CLAIMED_GPU if by_claim else native.GPU
        if name in cards and [k for k in _COUNTS if k in container.resources.limits] != [key]:
            for part in ("limits", "requests"):
                others = {k: v for k, v in (before.get(part) or {}).items() if k not in _COUNTS}
                after[part] = others | {key: str(cards[name])}
        if name in cards and by_claim:
            claims = [*claims, {"name": native.DELIVERY_CLAIM, "request": name}]
        after.pop("claims", None)
        after |= {"claims": claims} if claims else {}
        if after != before:
            patch.append(put(after, "spec", group, str(at), "resources"))
    return patch


def _places(pod: Pod) -> Iterator[tuple[str, int, Container]]:
    groups = {"initContainers": pod.spec.init_containers, "containers": pod.spec.containers}
    for group, containers in groups.items():
        for at, container in enumerate(containers):
            yield group, at, container
