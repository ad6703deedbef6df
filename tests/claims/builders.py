"""One-line claims, templates, classes and the pods that use them."""

import msgspec
from msgspec.structs import replace

from gpuslice.cluster.claims.index import Claims
from gpuslice.dialects.pods import pod_request
from gpuslice.kube.annotations import read_claimed
from gpuslice.kube.claims import DeviceClass, ResourceClaim, ResourceClaimTemplate
from tests.builders import container, pod

NVIDIA = "device.attributes['gpu.nvidia.com']"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"


def request(name="gpu", *selectors, of="gpuslice.io", memory=None, compute=None, **fields):
    """In a selector, @ stands for the attributes in NVIDIA's domain."""
    exactly = {"deviceClassName": of, "selectors": _selectors(selectors)}
    sizes = {key: size for key, size in (("memory", memory), ("compute", compute)) if size}
    if sizes:
        exactly["capacity"] = {"requests": sizes}
    return {"name": name, "exactly": exactly | fields}


def spec(*requests, **devices):
    return {"devices": {"requests": list(requests or [request()]), **devices}}


def claim(*requests, name="c", annotations=None, status=None, **devices):
    metadata = {"name": name, "namespace": "default", "annotations": annotations or {}}
    made = {"metadata": metadata | {"uid": name}, "spec": spec(*requests, **devices)}
    return msgspec.convert(made | {"status": status or {}}, ResourceClaim)


def template(*requests, name="t", annotations=None):
    metadata = {"name": name, "annotations": annotations or {}}
    made = {"metadata": metadata, "spec": {"spec": spec(*requests)}}
    return msgspec.convert(made, ResourceClaimTemplate)


def device_class(name, *selectors, **fields):
    made = {"metadata": {"name": name}, "spec": {"selectors": _selectors(selectors), **fields}}
    return msgspec.convert(made, DeviceClass)


def using(name="main", *uses, **options):
    """A container that uses these, each like "c" or "c/gpu"."""
    made = container(name, **options)
    parts = (use.partition("/") for use in uses or ["c"])
    made["resources"]["claims"] = [{"name": own, "request": which} for own, _, which in parts]
    return made


def claiming(name="p", *containers, claims=("c",), templates=None, **options):
    """`templates` is by the pod's own names for them."""
    listed = [{"name": each, "resourceClaimName": each} for each in claims]
    listed += [{"name": k, "resourceClaimTemplateName": v} for k, v in (templates or {}).items()]
    return pod(name, *(containers or [using()]), resourceClaims=listed, **options)


def index(*objects, serves_nvidia=False):
    claims = Claims(serves_nvidia)
    sees = {
        ResourceClaim: claims.see_claim,
        ResourceClaimTemplate: claims.see_template,
        DeviceClass: claims.see_class,
    }
    for each in objects:
        sees.get(type(each), claims.see_pod)(each)
    return claims


def wish(*requests, **devices):
    """The PodRequest of a pod with a container for each request, which has its name."""
    made = claiming("p", *(using(each["name"], f"c/{each['name']}") for each in requests))
    return pod_request(index(claim(*requests, **devices)).resolved(made))


def stamp(claims, made):
    return read_claimed(claims.resolved(made))


def bound(made, node="a"):
    return replace(made, spec=replace(made.spec, node_name=node))


def _selectors(expressions):
    return [{"cel": {"expression": each.replace("@", NVIDIA)}} for each in expressions]
