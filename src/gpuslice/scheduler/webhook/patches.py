"""The JSON patches that the webhook makes to a pod."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.kube.objects import NodeSelector, Pod, Requirement, SelectorTerm

_VISIBLE = "NVIDIA_VISIBLE_DEVICES"
_NONE_VISIBLE = {"name": _VISIBLE, "value": "void"}

Patch = list[dict[str, Any]]


class _Container(msgspec.Struct):
    name: str
    env: list[dict[str, Any]] | None = None


@dataclass
class Admission:
    patch: Patch = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def without_visible(env: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [each for each in env if each.get("name") != _VISIBLE]


def hide_cards(
    admission: Admission,
    group: str,
    spec: dict[str, Any],
    granted: Set[str],
    fixed: Set[str] = frozenset(),
) -> None:
    """Voids NVIDIA_VISIBLE_DEVICES in containers with no grant, and drops it from the others.

    NVIDIA's runtime gives a container the cards that it names, and CUDA's images set it to `all`.
    `env` outranks the image, `envFrom` and the agent's answer.
    """
    for at, container in enumerate(containers_of(spec, group)):
        name, given = container.name, container.env or []
        own = [each for each in given if each.get("name") == _VISIBLE]
        wanted = [] if name in granted else [_NONE_VISIBLE]
        if own == wanted or name in fixed:
            continue
        admission.patch.append(put(without_visible(given) + wanted, "spec", group, str(at), "env"))
        if own:
            admission.warnings.append(
                f"container {name}: {_VISIBLE} is dropped; it gets only the cards that it asks for"
            )


def containers_of(spec: dict[str, Any], group: str) -> list[_Container]:
    try:
        return msgspec.convert(spec.get(group) or [], list[_Container])
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"its {group} are malformed: {error}") from error


def pinned_affinity(pod: Pod, spec: dict[str, Any]) -> dict[str, Any]:
    this_node = Requirement("metadata.name", "In", [pod.spec.node_name])
    required = pod.spec.affinity.node_affinity.required
    terms = [
        SelectorTerm(term.match_expressions, [*term.match_fields, this_node])
        for term in (required.node_selector_terms if required else [SelectorTerm()])
    ]
    affinity = dict(spec.get("affinity") or {})
    affinity["nodeAffinity"] = {
        **(affinity.get("nodeAffinity") or {}),
        "requiredDuringSchedulingIgnoredDuringExecution": msgspec.to_builtins(NodeSelector(terms)),
    }
    return affinity


def _pointer(keys: tuple[str, ...]) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


def put(value: object, *keys: str) -> dict[str, Any]:
    return {"op": "add", "path": _pointer(keys), "value": value}


def remove(*keys: str) -> dict[str, Any]:
    return {"op": "remove", "path": _pointer(keys)}
