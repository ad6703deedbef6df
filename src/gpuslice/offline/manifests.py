"""Kubernetes objects in files: streams, Lists, and the pods that workloads would create."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.files.documents import convert, fields_of, parse_documents
from gpuslice.files.reading import read_utf8
from gpuslice.kube.objects import Namespace, Pod, PriorityClass, ResourceQuota
from gpuslice.kube.pod_groups import KINDS, KubernetesGroup, PodGroup
from gpuslice.offline.claims.documents import GROUP, SHAPES, DraObject, dra_object
from gpuslice.offline.objects.expansion import Objects, PodTemplate
from gpuslice.offline.objects.unread import Unread
from gpuslice.offline.settings.budgets import WrittenBudget
from gpuslice.offline.workloads.kinds import WORKLOADS

# The objects that are no pods, and bear on where pods go.
Setting = ResourceQuota | PriorityClass | WrittenBudget | Namespace | PodGroup
SETTINGS: dict[str, type[Setting]] = {
    "ResourceQuota": ResourceQuota,
    "PriorityClass": PriorityClass,
    "PodDisruptionBudget": WrittenBudget,
    "Namespace": Namespace,
    "PodGroup": KubernetesGroup,
    **{f"{kind.API_GROUP}/PodGroup": kind for kind in KINDS if kind is not KubernetesGroup},
}
_READ_KINDS = (*WORKLOADS, *SETTINGS, *SHAPES, "Pod", "Node", "List")
_BY_LETTERS = {kind.lower(): kind for kind in _READ_KINDS}


class _Header(Struct, rename="camel"):
    kind: Any = None
    api_version: Any = None


class Manifest(Struct, frozen=True):
    # A custom resource has its group before its kind: some are called Node or Job too.
    kind: str
    body: dict[str, Any] | Raw
    place: str
    version: str = ""  # given only with a group


@dataclass
class Wanted:
    """What files of manifests would create."""

    pods: list[PodTemplate]
    settings: list[Setting]
    dra: list[DraObject]
    unread: list[Unread]
    notes: list[str]


def manifests(documents: Sequence[Any], source: str) -> Iterator[Manifest]:
    for number, document in enumerate(documents, 1):
        yield from _flatten(document, f"{source}: document {number}", "")


def _flatten(
    document: Any, place: str, implied_kind: str, implied_version: str = ""
) -> Iterator[Manifest]:
    if isinstance(document, Raw) and memoryview(document)[0] != ord("{"):
        document = fields_of(document, place)
    if isinstance(document, list):
        document = {"kind": "List", "items": document}
    header = convert(document, _Header, place) if isinstance(document, dict | Raw) else None
    kind = header and (header.kind or implied_kind)
    if not header or not kind or not isinstance(kind, str):
        cut_off = isinstance(document, dict) and "items" in document
        raise InputError(
            f"{place} is not a Kubernetes object: it has no `kind`"
            + (". kubectl prints that last, so the file may be cut off" if cut_off else "")
        )
    api_version = str(header.api_version or implied_version)
    group, _, version = api_version.rpartition("/")
    prefix = f"{group}/" if "." in group and group != "scheduling.k8s.io" else ""
    meant = _BY_LETTERS.get(prefix + kind.strip(" .").lower(), kind).removeprefix(prefix)
    if not kind.isascii():
        raise InputError(f"{place}: the kind is {kind!r}; write it in ASCII letters")
    if meant != kind:
        raise InputError(f"{place}: the kind is {kind!r}; write {meant}")
    if prefix and prefix + kind.removesuffix("List") not in SHAPES:
        yield Manifest(prefix + kind, document, place)
        return
    if not prefix and f"{GROUP}/{kind}" in SHAPES:
        raise InputError(f"{place}: the apiVersion of a {kind} is {GROUP}/v1")
    if kind == "Status":
        said = fields_of(document, place).get("message", "it gives no reason")
        raise InputError(f"{place} is an error from the API server: {said!s:.200}")
    if not kind.endswith("List"):
        yield Manifest(prefix + kind, document, place, version if prefix else "")
        return
    fields = fields_of(document, place)
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("continue"):
        raise InputError(f"{place} is one page of a longer list; save it whole, with kubectl get")
    if "items" not in fields:  # an empty list, or an object that only has such a name
        yield Manifest(prefix + kind, document, place)
        return
    items = fields["items"]
    if not isinstance(items, list):
        raise InputError(f"{place}: `items` is not a list")
    for at, item in enumerate(items):
        # The API leaves the kind off the items of a PodList.
        yield from _flatten(
            item, f"{place}, items[{at}]", kind.removesuffix("List"), api_version if prefix else ""
        )


def read_pods(*paths: Path) -> Wanted:
    """The files are read together, since an object may own, scale or name one in another."""
    objects, settings, dra = Objects(), list[Setting](), list[DraObject]()
    idle = []
    for path in paths:
        matters = False
        for manifest in manifests(parse_documents(read_utf8(path), str(path)), str(path)):
            kind, place = manifest.kind, manifest.place
            if kind in SETTINGS:
                settings.append(setting_of(manifest))
            elif kind in SHAPES:
                dra.append(dra_of(manifest, is_written=True))
            elif not objects.add(kind, fields_of(manifest.body, place), place):
                continue
            matters = True
        idle += [] if matters else [f"{path}: holds no pods"]
    made = objects.expanded()
    return Wanted(made.pods, [*settings, *made.groups], dra, made.unread, made.notes + idle)


def setting_of(manifest: Manifest) -> Setting:
    return convert(manifest.body, SETTINGS[manifest.kind], manifest.place)


def dra_of(manifest: Manifest, is_written: bool = False) -> DraObject:
    return dra_object(manifest.kind, manifest.version, manifest.body, manifest.place, is_written)


def with_suffix(pod: Pod, suffix: str) -> Pod:
    return replace(pod, metadata=replace(pod.metadata, name=f"{pod.name.rstrip('-')}-{suffix}"))
