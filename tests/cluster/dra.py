"""Claims, slices and the pods that use them, as JSON."""

import itertools

import msgspec

from gpuslice.kube.claims import (
    API_VERSION,
    DRIVER,
    HAMI_DRIVER,
    NVIDIA_DRIVER,
    ResourceClaim,
    ResourceSlice,
)
from gpuslice.kube.objects import KubeNode, Pod

NIC_DRIVER = "dra.net"
_SHAPES = {
    "Node": KubeNode,
    "Pod": Pod,
    "ResourceClaim": ResourceClaim,
    "ResourceSlice": ResourceSlice,
}
_seconds = itertools.count()


def typed(document):
    return msgspec.convert(document, _SHAPES[document["kind"]])


def dra(kind, name, spec, **more):
    return {
        "apiVersion": API_VERSION,
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
        **more,
    }


def request(memory=None, of=DRIVER, name="gpu", capacity=None, **exactly):
    """A number for `memory` is MiB."""
    if memory:
        exactly["capacity"] = {"requests": {"memory": f"{memory}Mi", **(capacity or {})}}
    return {"name": name, "exactly": {"deviceClassName": of, **exactly}}


def claim(name, *requests):
    return dra("ResourceClaim", name, {"devices": {"requests": list(requests)}})


def template(name, *requests):
    return dra("ResourceClaimTemplate", name, {"spec": claim(name, *requests)["spec"]})


def allocated(name, driver, device, node="a", consumed=None, **result):
    result |= {"request": "gpu", "driver": driver, "pool": node, "device": device}
    result |= {"consumedCapacity": consumed} if consumed else {}
    asked = request(of=driver)
    if consumed:
        asked["exactly"]["capacity"] = {"requests": consumed}
    return claim(name, asked) | {"status": {"allocation": {"devices": {"results": [result]}}}}


def user(name, claim=None, template=None, node=None, **spec):
    """A pod that uses that claim or template. On a node, it is younger than all before it."""
    source = {"resourceClaimName": claim} if claim else {"resourceClaimTemplateName": template}
    spec["containers"] = [{"name": "main", "resources": {"claims": [{"name": "own"}]}}]
    spec["resourceClaims"] = [{"name": "own", **source}]
    made = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    if node is not None:
        minutes, seconds = divmod(next(_seconds) % 3600, 60)
        made["metadata"] |= {
            "uid": name,
            "creationTimestamp": f"2026-01-01T00:{minutes:02}:{seconds:02}Z",
        }
        spec["nodeName"] = node
    return made


def bare_node(name="a", **labels):
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}


def device(name, mib, model="NVIDIA L40S", taint=None, **strings):
    attributes = {key: {"string": text} for key, text in {**strings, "productName": model}.items()}
    made = {"name": name, "attributes": attributes, "capacity": {"memory": {"value": f"{mib}Mi"}}}
    return made | ({"taints": [{"key": "gpu.nvidia.com/xid", "effect": taint}]} if taint else {})


def gpu(minor, uuid=None, mib=16000, **options):
    return device(f"gpu-{minor}", mib, type="gpu", uuid=uuid or f"GPU-{minor}", **options)


def hami_gpu(minor, mib=16000):
    made = device(f"hami-gpu-{minor}", mib, type="hami-gpu", uuid=f"GPU-{minor}")
    made["capacity"]["cores"] = {"value": "100"}
    return made | {"allowMultipleAllocations": True}


def mig(minor, start, parent=None, **options):
    """A 3g.20gb of an A100. Without a `uuid`, the driver makes it on demand."""
    made = device(
        f"gpu-{minor}-mig-3g20gb-9-{start}",
        19968,
        "NVIDIA A100-SXM4-40GB",
        type="mig",
        profile="3g.20gb",
        parentUUID=parent or f"GPU-{minor}",
        **options,
    )
    if "uuid" in options:
        made["capacity"] |= {f"memorySlice{n}": {"value": "1"} for n in range(start, start + 4)}
    return made


def gpu_slice(*devices, node="a", name=None, generation=1, count=1):
    driver = HAMI_DRIVER if devices[0]["name"].startswith("hami") else NVIDIA_DRIVER
    pool = {"name": node, "generation": generation, "resourceSliceCount": count}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": list(devices)}
    return dra("ResourceSlice", name or f"{node}-{driver}", spec)
