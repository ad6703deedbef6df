"""A pod may take cards from NVIDIA's runtime directly, with no request that anyone could book."""

import re
from collections.abc import Iterator
from typing import Any

from gpuslice.core.model.units import is_zero
from gpuslice.dialects.stray import looks_like_request
from gpuslice.kube.objects import Pod
from gpuslice.offline.objects.requests import Found, Path
from gpuslice.offline.workloads.templates import Workload

_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_NO_CARD = ("", "void", "none")
_NVIDIAS_CLASS = re.compile(r"nvidia(-[a-z-]+)?")
_IN_A_POD = ("containers", "initContainers", "sidecars", "container", "script", "env")


def bypass_in(workload: Workload) -> Found | None:
    """The first in a template that has no request, and does not say that it wants no card."""
    signs = list(_signs(workload.body, ()))
    settled = [each.path for each in workload.requests] + [path for path, key in signs if not key]
    parts = {path[:length] for path in settled for length in range(len(path) + 1)}
    return next(
        (Found(key, key, path) for path, key in signs if key and _pod_around(path) not in parts),
        None,
    )


def about_bypass(found: Found) -> str:
    return (
        f"{found.key} in {found.where} may give it cards that nobody books; ask with a limit such "
        f"as nvidia.com/gpu: 1, or set {_VISIBLE} to void if it needs none"
    )


def asks(pod: Pod) -> bool:
    pairs = (pair for each, _ in pod.containers() for pair in each.resources.limits.items())
    limits = (key for key, amount in pairs if not is_zero(amount))
    keys = (*limits, *pod.metadata.annotations)
    return bool(pod.spec.resource_claims) or any(map(looks_like_request, keys))


def _signs(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    """Each with its words, which are empty if it turns the cards off."""
    if isinstance(value, dict):
        if value.get("name") == _VISIBLE:
            is_off = "valueFrom" not in value and value.get("value", "") in _NO_CARD
            yield path, "" if is_off else _VISIBLE
        if isinstance(name := value.get("runtimeClassName"), str) and _NVIDIAS_CLASS.fullmatch(
            name
        ):
            yield path, f"runtimeClassName {name}"
    for step, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list) and (path or step != "status"):
            yield from _signs(item, (*path, step))


def _pod_around(path: Path) -> Path:
    """The template that holds this place, with its annotations."""
    spec = path[: next((at for at, step in enumerate(path) if step in _IN_A_POD), len(path))]
    return spec[:-1] if spec[-1:] == ("spec",) else spec
