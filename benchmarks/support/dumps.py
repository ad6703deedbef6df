"""A made-up `kubectl get nodes,pods -A` of any size, with the five systems side by side."""

import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

PODS_PER_NODE = 10
CARDS_PER_NODE = 8
_SYSTEMS = ("hami", "kai", "tencent", "aliyun", "nvidia")
_TIME = "2026-01-01T00:00:00Z"

_Object = dict[str, Any]


def _id(*parts: object) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, str(parts)))


def _node(name: str, system: str) -> _Object:
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    labels |= {"nvidia.com/gpu.count": "8", "nvidia.com/gpu.memory": "15360"}
    annotations = {"node.alpha.kubernetes.io/ttl": "0"}
    offered = {"cpu": "96", "memory": "791009824Ki", "pods": "110"}
    offered |= {
        "tencent": {"tencent.com/vcuda-core": "800", "tencent.com/vcuda-memory": "472"},
        "aliyun": {"aliyun.com/gpu-count": "8", "aliyun.com/gpu-mem": "120"},
    }.get(system, {"nvidia.com/gpu": "8"})
    if system == "hami":
        annotations["hami.io/node-nvidia-register"] = "".join(
            f"GPU-{_id(name, at)},10,15360,100,NVIDIA-Tesla T4,0,true:"
            for at in range(CARDS_PER_NODE)
        )
    images = [{"names": [f"example/image-{n}:{_id(n)}"], "sizeBytes": 10**9} for n in range(6)]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"annotations": annotations, "labels": labels, "name": name, "uid": _id(name)},
        "status": {"allocatable": offered, "capacity": dict(offered), "images": images},
    }


def _pod(node: str, system: str, number: int) -> _Object:
    """On every node, pods 0, 8 and 9 meet on card 0, where three shares are too many."""
    card = number if number < CARDS_PER_NODE else 0
    limits: dict[str, str] = {}
    labels = {"app": f"app-{number}"}
    annotations = {}
    if system == "hami":
        limits = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "6144"}
        annotations["hami.io/vgpu-devices-allocated"] = f"GPU-{_id(node, card)},NVIDIA,6144,0:;"
    elif system == "kai":
        annotations["gpu-memory"] = "6144"
        labels["runai-gpu-group"] = _id(node, card)
    elif system == "tencent":
        limits = {"tencent.com/vcuda-core": "10", "tencent.com/vcuda-memory": "24"}
        annotations["tencent.com/predicate-gpu-idx-0"] = str(card)
    elif system == "aliyun":
        limits = {"aliyun.com/gpu-mem": "6"}
        annotations["ALIYUN_COM_GPU_MEM_IDX"] = str(card)
    elif number < CARDS_PER_NODE:
        limits = {"nvidia.com/gpu": "1"}
    name = f"{node}-pod-{number}"
    limits |= {"cpu": "2", "memory": "8Gi"}
    container = {
        "env": [{"name": f"SETTING_{n}", "value": f"value-{n}"} for n in range(10)],
        "image": "example/trainer:1",
        "name": "main",
        "resources": {"limits": limits, "requests": dict(limits)},
    }
    conditions = [
        {"lastProbeTime": None, "lastTransitionTime": _TIME, "status": "True", "type": kind}
        for kind in ("Initialized", "Ready", "PodScheduled")
    ]
    state = {"containerID": f"containerd://{_id(name, 'c')}", "name": "main", "ready": True}
    metadata = {"annotations": annotations, "labels": labels, "name": name, "uid": _id(name)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {**metadata, "namespace": f"team-{number}"},
        "spec": {"containers": [container], "nodeName": node, "schedulerName": f"{system}-sched"},
        "status": {"conditions": conditions, "containerStatuses": [state], "phase": "Running"},
    }


def _objects(nodes: int) -> Iterator[_Object]:
    systems = {f"node-{n}": _SYSTEMS[n % len(_SYSTEMS)] for n in range(nodes)}
    yield from (_node(name, system) for name, system in systems.items())
    for name, system in systems.items():
        yield from (_pod(name, system, number) for number in range(PODS_PER_NODE))


def oversold_cards(nodes: int) -> int:
    return sum(_SYSTEMS[n % len(_SYSTEMS)] != "nvidia" for n in range(nodes))


def write_json(path: Path, nodes: int) -> None:
    dump = {"apiVersion": "v1", "items": list(_objects(nodes)), "kind": "List"}
    with path.open("w") as file:
        json.dump(dump, file, indent=4)


def write_yaml(path: Path, nodes: int) -> None:
    with path.open("w") as file:
        file.write("apiVersion: v1\nitems:\n")
        for each in _objects(nodes):
            yaml.dump([each], file, getattr(yaml, "CSafeDumper", yaml.SafeDumper))
        file.write("kind: List\n")
