"""Pods and nodes as the other systems write them, and as they leave them once placed."""

import itertools
import json
import uuid

import jsonpatch
import msgspec

from gpuslice.kube.objects import Pod
from gpuslice.scheduler.webhook.mutate import Rules, admit
from tests.builders import asking, manifest

_uids = itertools.count(1 << 64)


def written(name, limits=None, annotations=None, **spec):
    return manifest(name, asking(limits or {}), annotations=annotations, **spec)


def hami(name, memory=None, *, cards=None, percent=None, cores=None, **options):
    given = {"gpu": cards, "gpumem": memory, "gpumem-percentage": percent, "gpucores": cores}
    limits = {f"nvidia.com/{key}": value for key, value in given.items() if value is not None}
    return written(name, limits, **options)


def kai(name, **annotations):
    keys = {"fraction": "gpu-fraction", "memory": "gpu-memory", "cards": "gpu-fraction-num-devices"}
    keys["container"] = "gpu-fraction-container-name"
    annotations = {keys[key]: str(value) for key, value in annotations.items()}
    return written(name, annotations=annotations, schedulerName="kai-scheduler")


def tencent(name, core, blocks=None, **options):
    limits = {"tencent.com/vcuda-core": core, "tencent.com/vcuda-memory": blocks}
    return written(name, {k: v for k, v in limits.items() if v is not None}, **options)


def aliyun(name, size, **options):
    return written(name, {"aliyun.com/gpu-mem": size}, **options)


def kai_container(name, container="main", **given):
    keys = {"request": "gpu-memory.request", "limit": "gpu-memory.limit", "given": "gpus.devices"}
    keys |= {"compute": "gpu-compute.request", "mode": "gpu-compute.mode"}
    annotations = given.pop("annotations", {}) | {
        f"nvidia.com/container.{container}.{keys[key]}": str(value) for key, value in given.items()
    }
    return written(name, annotations=annotations, schedulerName="kai-scheduler")


def _prefixed(name, prefix, scheduler, given):
    options = {key: given.pop(key) for key in ("annotations", "nodeSelector") if key in given}
    limits = {prefix + key.replace("_", "-"): value for key, value in given.items()}
    limits = {key.replace("-shared", ".shared"): value for key, value in limits.items()}
    return written(name, limits, schedulerName=scheduler, **options)


def volcano(name, **given):
    return _prefixed(name, "volcano.sh/", "volcano", given)


def koordinator(name, **given):
    return _prefixed(name, "koordinator.sh/", "koord-scheduler", given)


def nvidia(name, cards=1, **options):
    return written(name, {"nvidia.com/gpu": cards}, **options)


def typed(raw):
    return msgspec.convert(raw, Pod)


def admitted(raw, rules=None):
    """The manifest after the webhook, and its warnings."""
    admission = admit(typed(raw), raw, rules or Rules("gpuslice"))
    return jsonpatch.apply_patch(raw, admission.patch), admission.warnings


def created(raw, namespace="default"):
    """As the scheduler is shown it."""
    pod = typed(admitted(raw)[0])
    pod.metadata.uid, pod.metadata.namespace = str(uuid.UUID(int=next(_uids))), namespace
    return pod


def running(raw, node="a", annotations=None, labels=None, namespace="default"):
    metadata = {
        **raw["metadata"],
        "uid": str(uuid.UUID(int=next(_uids))),
        "namespace": namespace,
        "annotations": {**raw["metadata"]["annotations"], **(annotations or {})},
        "labels": labels or {},
    }
    spec = {**raw["spec"], "nodeName": node}
    return {**raw, "metadata": metadata, "spec": spec, "status": {"phase": "Running"}}


def by_hami(raw, record, **options):
    return running(raw, annotations={"hami.io/vgpu-devices-allocated": record}, **options)


def by_kai(raw, *groups, **options):
    labels = {f"runai-gpu-group/{group}": group for group in groups}
    return running(raw, labels=labels if groups[1:] else {"runai-gpu-group": groups[0]}, **options)


def kai_reservation(group, card):
    return running(
        nvidia(f"gpu-reservation-{group}"),
        annotations={"run.ai/reserve_for_gpu_index": card},
        labels={"runai-gpu-group": group},
        namespace="kai-resource-reservation",
    )


def by_tencent(raw, cards, **options):
    return running(raw, annotations={"tencent.com/predicate-gpu-idx-0": str(cards)}, **options)


def by_aliyun(raw, card, **options):
    return running(raw, annotations={"ALIYUN_COM_GPU_MEM_IDX": str(card)}, **options)


def by_volcano(raw, record, **options):
    key = "volcano.sh/gpu-index" if isinstance(record, int) else "volcano.sh/vgpu-ids-new"
    return running(raw, annotations={key: str(record)}, **options)


def by_koordinator(raw, minor, mib, ratio, **options):
    given = {"koordinator.sh/gpu-memory": f"{mib}Mi", "koordinator.sh/gpu-memory-ratio": str(ratio)}
    record = json.dumps({"gpu": [{"minor": minor, "resources": given}]})
    annotations = {"scheduling.koordinator.sh/device-allocated": record}
    annotations["scheduling.koordinator.sh/gpu-minors"] = str(minor)
    return running(raw, annotations=annotations, **options)


def their_node(name="a", capacity=None, labels=None, annotations=None):
    labels = {f"nvidia.com/gpu.{key}": str(value) for key, value in (labels or {}).items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "status": {"capacity": capacity or {}, "allocatable": capacity or {}},
    }


def quota(hard, name="gpus", namespace="default", **spec):
    return {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"hard": hard, **spec},
    }
