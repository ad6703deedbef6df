"""Kubernetes objects in files: streams, Lists, and the pods that workloads would create."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gpuslice.core.errors import InputError
from gpuslice.files.reading import convert, parse_documents, read_text
from gpuslice.kube.objects import Metadata, Pod

_MOST_REPLICAS = 150_000  # Kubernetes' own limit on the pods of a cluster
_WORKLOADS = (
    "Deployment",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
    "DaemonSet",
    "Job",
)
_Replicas = Annotated[int, Meta(ge=0, le=_MOST_REPLICAS)]


class _WorkloadSpec(Struct):
    template: Pod
    replicas: _Replicas = 1
    parallelism: _Replicas = 1
    completions: int | None = None


class _Workload(Struct):
    spec: _WorkloadSpec
    metadata: Metadata = field(default_factory=Metadata)


class _CronJobSpec(Struct, rename="camel"):
    job_template: _Workload


class _CronJob(Struct):
    spec: _CronJobSpec
    metadata: Metadata = field(default_factory=Metadata)


class Manifest(Struct, frozen=True):
    kind: str
    body: dict[str, Any]
    place: str


class PodTemplate(Struct, frozen=True):
    pod: Pod
    on_every_node: bool = False


def manifests(documents: Sequence[Any], source: str) -> Iterator[Manifest]:
    for number, document in enumerate(documents, 1):
        yield from _flatten(document, f"{source}: document {number}", "")


def _flatten(document: Any, place: str, implied_kind: str) -> Iterator[Manifest]:
    if isinstance(document, list):
        document = {"kind": "List", "items": document}
    kind = document.get("kind", implied_kind) if isinstance(document, dict) else None
    if not kind or not isinstance(kind, str):
        raise InputError(f"{place} is not a Kubernetes object: it has no `kind`")
    if not kind.endswith("List"):
        yield Manifest(kind, document, place)
        return
    items = document.get("items", [])
    if not isinstance(items, list):
        raise InputError(f"{place}: `items` is not a list")
    for at, item in enumerate(items):
        # The API leaves the kind off the items of a PodList.
        yield from _flatten(item, f"{place}, items[{at}]", kind.removesuffix("List"))


def read_pods(path: Path) -> tuple[list[PodTemplate], list[str]]:
    """The pods in file order, and notes on workloads that we cannot expand."""
    pods: list[PodTemplate] = []
    notes = []
    for manifest in manifests(parse_documents(read_text(path), str(path)), str(path)):
        expanded = _expand(manifest)
        if expanded is not None:
            pods += expanded
        elif _has_containers(manifest.body):
            notes.append(f"{manifest.place}: pods of the kind {manifest.kind} are not planned")
    return pods, notes


def _expand(manifest: Manifest) -> list[PodTemplate] | None:
    kind, body, place = manifest.kind, manifest.body, manifest.place
    if kind == "Pod":
        return [PodTemplate(_checked(convert(body, Pod, place), place))]
    if kind == "CronJob":
        cron_job = convert(body, _CronJob, place)
        workload = _Workload(cron_job.spec.job_template.spec, cron_job.metadata)
    elif kind in _WORKLOADS and "." not in str(body.get("apiVersion", "")):
        # A dot marks a custom resource, and some of those are called Job too.
        workload = convert(body, _Workload, place)
    else:
        return None

    spec, owner = workload.spec, workload.metadata
    metadata = replace(
        spec.template.metadata, name=owner.name or owner.generate_name, namespace=owner.namespace
    )
    pod = _checked(Pod(metadata, spec.template.spec), place)
    if kind == "DaemonSet":
        return [PodTemplate(pod, on_every_node=True)]
    count = spec.replicas
    if kind in ("Job", "CronJob"):
        count = spec.parallelism
        count = count if spec.completions is None else min(count, spec.completions)
    return [PodTemplate(with_suffix(pod, str(number))) for number in range(count)]


def with_suffix(pod: Pod, suffix: str) -> Pod:
    return replace(pod, metadata=replace(pod.metadata, name=f"{pod.name.rstrip('-')}-{suffix}"))


def _checked(pod: Pod, place: str) -> Pod:
    if not pod.name:
        raise InputError(f"{place}: metadata.name is missing")
    if not pod.spec.containers:
        raise InputError(f"{place}: {pod.name} has no spec.containers")
    return pod


def _has_containers(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("containers"), list) or _has_containers(list(value.values()))
    return isinstance(value, list) and any(map(_has_containers, value))
