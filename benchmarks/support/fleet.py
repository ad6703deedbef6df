"""Made-up nodes, Leases and pods of a large GPU cluster, as the API server would hold them."""

import json
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

Object = dict[str, Any]

CARDS_PER_NODE = 8
WITH_VOLUME = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
_CARD_KINDS = (
    ("NVIDIA L40S", 46068, 609),
    ("NVIDIA A100-SXM4-80GB", 81920, 767),
    ("NVIDIA A10", 23028, 514),
)


def made_up_id(*parts: object) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, str(parts)))


def node_name(number: int) -> str:
    return f"gpu-node-{number:05}"


def cards(number: int) -> list[Object]:
    model, total, reserved = _CARD_KINDS[number % len(_CARD_KINDS)]
    half = CARDS_PER_NODE // 2
    return [
        {
            "index": at,
            "uuid": f"GPU-{made_up_id(number, at)}",
            "model": model,
            "total_mib": total,
            "reserved_mib": reserved,
            "numa": at // half,
            "minor": at,
            "capability": [8, 0],
            "links": " ".join(
                "X" if to == at else "NODE" if to // half == at // half else "SYS"
                for to in range(CARDS_PER_NODE)
            ),
        }
        for at in range(CARDS_PER_NODE)
    ]


def node(number: int, claims: bool = False) -> Object:
    name, ways = node_name(number), {"claims": True} if claims else {}
    inventory = json.dumps({"version": 1, "cards": cards(number), **ways}, separators=(",", ":"))
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    offered = {"cpu": "96", "memory": "768Gi", "pods": "110", "gpuslice.io/gpu": "256"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {"gpuslice.io/inventory": inventory},
        },
        "status": {
            "allocatable": offered,
            "capacity": offered,
            "conditions": [{"type": "Ready", "status": "True"}],
            "nodeInfo": {"kubeletVersion": "v1.34.3"},
        },
    }


def lease(number: int) -> Object:
    """No agent renews it, so it lasts an hour."""
    name, now = node_name(number), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "namespace": "gpuslice", "labels": {"gpuslice.io/agent": ""}},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 3600, "renewTime": now},
    }


def pod(name: str, limits: dict[str, str], cpu_milli: int = 2000) -> Object:
    requests = {"cpu": f"{cpu_milli}m", "memory": f"{cpu_milli * 4}Mi"}
    resources = {"requests": requests, "limits": limits}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"containers": [{"name": "main", "image": "example/app", "resources": resources}]},
    }


def volume(*, bound: bool = True) -> dict[str, Object]:
    """By the path to post each to: a volume that every node reaches, and the claim that has it.

    Where Kubernetes' controllers run, it is for them to mark the claim as `bound`.
    """
    marks = {"pv.kubernetes.io/bind-completed": "yes"} if bound else {}
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    size, claim = {"storage": "1Gi"}, {"namespace": "default", "name": "data"}
    return {
        "/api/v1/persistentvolumes": {
            "metadata": {"name": "data"},
            "spec": {**shared, "capacity": size, "claimRef": claim, "hostPath": {"path": "/tmp"}},
        },
        "/api/v1/namespaces/default/persistentvolumeclaims": {
            "metadata": {**claim, "annotations": marks},
            "spec": {**shared, "resources": {"requests": size}, "volumeName": "data"},
        },
    }


def claim_for(asking: Object, device_class: str, is_sized: bool) -> Object:
    """Moves a pod's limits into a claim of its name, or else asks for just one device there."""
    name, resources = asking["metadata"]["name"], asking["spec"]["containers"][0]["resources"]
    limits = {key.partition("/")[2]: each for key, each in resources.pop("limits").items()}
    count = int(limits.pop("gpu", 1)) if is_sized else 1
    request = {"deviceClassName": device_class, "count": count}
    if is_sized and limits:
        request["capacity"] = {"requests": {k: v for k, v in limits.items() if v != "0"}}
    resources["claims"] = [{"name": "gpu"}]
    asking["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
    spec = {"devices": {"requests": [{"name": "gpu", "exactly": request}]}}
    return {"metadata": {"name": name}, "spec": spec}


def slice_of(number: int, driver: str, devices: int = CARDS_PER_NODE) -> Object:
    """As another driver would publish a node's devices."""
    name = node_name(number)
    spec = {
        "driver": driver,
        "nodeName": name,
        "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": f"device-{at}"} for at in range(devices)],
    }
    return {"metadata": {"name": f"{name}-{driver}"}, "spec": spec}


def class_of(driver: str) -> Object:
    selector = {"cel": {"expression": f'device.driver == "{driver}"'}}
    return {"metadata": {"name": driver}, "spec": {"selectors": [selector]}}


def oversold(pods: Iterable[Object], nodes: int, asked: Mapping[str, Object] = {}) -> list[str]:
    """The cards that bound pods overfill, by sums that share no code with gpuslice.

    `asked` has limits, by pod, in the place of those that a pod has moved into a claim.
    """
    homes = {c["uuid"]: (node_name(n), c) for n in range(nodes) for c in cards(n)}
    memory, compute, tenants = Counter[str](), Counter[str](), Counter[str]()
    for each in pods:
        resources = each["spec"]["containers"][0]["resources"]
        limits = asked.get(each["metadata"]["name"]) or resources["limits"]
        grants = json.loads(each["metadata"]["annotations"]["gpuslice.io/assignment"])["grants"]
        given = {grant["uuid"] for grant in grants}
        if len(given) != int(
            limits.get("gpuslice.io/gpu") or limits.get("gpuslice.io/claimed-gpu", 1)
        ):
            raise ValueError(f"{each['metadata']['name']} has the wrong number of cards")
        for card_id in given:
            home, card = homes[card_id]
            if home != each["spec"]["nodeName"]:
                raise ValueError(f"{each['metadata']['name']} has a card of another node")
            whole = f"{card['total_mib'] - card['reserved_mib']}Mi"
            size = limits.get("gpuslice.io/memory", whole)
            memory[card_id] += int(size[:-2]) * {"Mi": 1, "Gi": 1024}[size[-2:]]
            compute[card_id] += int(limits.get("gpuslice.io/compute", 0))
            tenants[card_id] += 1
    return [
        card_id
        for card_id, (_, card) in homes.items()
        if memory[card_id] > card["total_mib"] - card["reserved_mib"]
        or compute[card_id] > 100
        or tenants[card_id] > 32
    ]
