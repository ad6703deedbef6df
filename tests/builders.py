"""One-line cards, nodes and pods."""

import itertools
import uuid

import msgspec
from msgspec.structs import replace

from gpuslice.core.model.cards import Card, Node
from gpuslice.files import stored
from gpuslice.kube.annotations import INVENTORY, Inventory
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.offline.cluster_file import nodes_from_document
from testbed.image import IMAGE

_uids = itertools.count(1)


def cards(*sizes, node="a", **fields):
    fields = {"model": "NVIDIA L40S", **fields}
    return tuple(
        Card(
            index=at,
            uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{node}{at}')}",
            total_mib=size,
            **fields,
        )
        for at, size in enumerate(sizes)
    )


def mig_node(*layouts, name="a", model="NVIDIA A100-SXM4-40GB", size=40960, **fields):
    """A card for each layout, which is "dynamic" or a list of profiles."""
    entries = [{"model": model, "memory": f"{size}Mi", "mig": each, **fields} for each in layouts]
    return nodes_from_document({"nodes": [{"name": name, "cards": entries}]}, "test")[0]


def linked_node(rows, numas=(), name="a"):
    bare = cards(*[16000] * len(rows), node=name)
    linked = itertools.zip_longest(bare, rows, numas)
    return Node(name, tuple(replace(card, links=row, numa=numa) for card, row, numa in linked))


def guaranteed(cpus, memory=None, name="main", **options):
    """A container that gets CPUs of its own, if all others of its pod are Guaranteed too."""
    made = container(name, memory, **options)
    made["resources"]["limits"] |= {"cpu": cpus, "memory": "100Mi"}
    return made


def node(*sizes, name="a", **fields):
    return Node(name, cards(*sizes, node=name, **fields))


def kube_node(node, lingering=(), **inventory):
    inventory.setdefault("alignment", node.alignment)
    inventory.setdefault("resizes", True)
    text = stored.encode(Inventory(cards=node.cards, lingering=tuple(lingering), **inventory))
    metadata = {"name": node.name, "annotations": {INVENTORY: text}}
    return msgspec.convert({"metadata": metadata}, KubeNode)


def container(name="main", memory=None, *, sidecar=False, command=None, fields=None, **limits):
    """A number for `memory` is MiB. Other keywords are gpuslice.io limits."""
    if memory is not None:
        limits["memory"] = f"{memory}Mi" if isinstance(memory, int) else memory
    limits = {f"gpuslice.io/{key.replace('_', '-')}": value for key, value in limits.items()}
    return {
        "name": name,
        "image": IMAGE,
        "resources": {"limits": limits},
        **({"restartPolicy": "Always"} if sidecar else {}),
        **({"command": command} if command else {}),
        **(fields or {}),
    }


def asking(limits, name="main", **options):
    """A container with these limits, by their full names."""
    return {**container(name, **options), "resources": {"limits": limits}}


def manifest(name, *containers, init=(), annotations=None, **spec):
    """A number in place of a container is one that asks for so many MiB."""
    containers = [container(memory=each) if isinstance(each, int) else each for each in containers]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"containers": containers, "initContainers": list(init), **spec},
    }


def pod(name, *containers, **options):
    """As the API server stores it after the webhook."""
    made = msgspec.convert(manifest(name, *containers, **options), Pod)
    made.metadata.namespace = "default"
    made.metadata.uid = str(uuid.UUID(int=next(_uids)))
    made.spec.scheduler_name = made.spec.scheduler_name or "gpuslice"
    for each, _ in made.containers():
        if each.resources.limits.keys() - {"cpu", "memory"}:
            each.resources.limits.setdefault("gpuslice.io/gpu", _instances(each) or 1)
    return made


def _instances(made):
    return sum(n for key, n in made.resources.limits.items() if key.startswith("nvidia.com/mig-"))


def deployment(name, replicas, template):
    labels = {"app": name}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
        },
    }
