"""The fleet's objects at the size that they have once kubelets and controllers have written."""

import json
import random
from typing import Any

from benchmarks.support import fleet
from benchmarks.support.fleet import Object, made_up_id

_TIME = "2026-01-01T00:00:00Z"
_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount"


def _field_names(value: Any) -> Object:
    if isinstance(value, dict):
        return {f"f:{key}": _field_names(each) for key, each in value.items()}
    if isinstance(value, list):
        named = (
            each for each in value if isinstance(each, dict) and each.keys() & {"name", "type"}
        )
        return {f"k:{each.get('name') or each['type']}": _field_names(each) for each in named}
    return {}


def _stored(made: Object, version: int) -> Object:
    """With a record of who wrote each field, which is a third of a real object."""
    managers = [
        {
            "manager": manager,
            "operation": "Update",
            "apiVersion": "v1",
            "time": _TIME,
            "fieldsType": "FieldsV1",
            "fieldsV1": _field_names({part: made.get(part, {}) for part in parts}),
        }
        for manager, parts in (("controller", ("metadata", "spec")), ("kubelet", ("status",)))
    ]
    made["metadata"] |= {
        "uid": made_up_id(made["metadata"]["name"]),
        "resourceVersion": str(version),
        "creationTimestamp": _TIME,
        "managedFields": managers,
    }
    return made


def _conditions(*kinds: str) -> list[Object]:
    return [
        {"type": kind, "status": "True", "lastProbeTime": None, "lastTransitionTime": _TIME}
        for kind in kinds
    ]


def node(number: int) -> Object:
    made = fleet.node(number)
    made["metadata"]["labels"] |= {f"example.com/label-{n}": f"value-{n}" for n in range(25)}
    made["status"]["conditions"] += _conditions("MemoryPressure", "DiskPressure", "PIDPressure")
    made["status"]["images"] = [
        {"names": [f"example/image-{n}@{made_up_id(n)}", f"example/image-{n}"], "sizeBytes": 10**9}
        for n in range(30)
    ]
    return _stored(made, 1)


def pod(number: int, nodes: int, version: int) -> Object:
    """Pods go round the nodes and then round each node's cards, with up to 10 GiB each."""
    chance = random.Random(number // 20)  # a workload has 20 replicas
    home, app = number % nodes, f"app-{number // 20:05}"
    card = number // nodes % fleet.CARDS_PER_NODE
    mib, compute = 512 * chance.randint(2, 20), chance.choice([0, 10, 25, 50])
    limits = {"gpu": "1", "memory": f"{mib}Mi", "compute": str(compute)}
    limits = {f"gpuslice.io/{key}": value for key, value in limits.items()}
    made = fleet.pod(f"{app}-{number:06}", limits, 250 * chance.randint(1, 32))
    name, container = made["metadata"]["name"], made["spec"]["containers"][0]
    grant = {"container": "main", "uuid": f"GPU-{made_up_id(home, card)}", "index": card}
    grant |= {"memory_mib": mib, "compute": compute}
    assignment = {"version": 1, "uid": made_up_id(name), "grants": [grant]}
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": made_up_id(app)}
    made["metadata"] |= {
        "namespace": f"team-{number // 500:03}",
        "labels": {"app": app, "pod-template-hash": made_up_id(app)[:8], "tier": "serving"},
        "annotations": {
            "gpuslice.io/assignment": json.dumps(assignment),
            "gpuslice.io/usage-source": '{"version":1,"containers":{"main":"driver"}}',
            "example.com/sandbox": made_up_id(name, "sandbox"),
        },
        "ownerReferences": [owner],
    }
    container["resources"]["requests"] |= limits
    container |= {
        "env": [{"name": f"SETTING_{n}", "value": f"value-of-setting-{n}"} for n in range(12)],
        "ports": [{"name": "http", "containerPort": 8000, "protocol": "TCP"}],
        "volumeMounts": [{"name": "token", "readOnly": True, "mountPath": _TOKEN}],
        "readinessProbe": {"httpGet": {"path": "/healthz", "port": 8000}, "periodSeconds": 10},
        "terminationMessagePath": "/dev/termination-log",
        "imagePullPolicy": "IfNotPresent",
    }
    sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]
    made["spec"] |= {
        "nodeName": fleet.node_name(home),
        "schedulerName": "gpuslice",
        "restartPolicy": "Always",
        "serviceAccountName": "default",
        "priority": 0,
        "volumes": [{"name": "token", "projected": {"sources": sources, "defaultMode": 420}}],
        "tolerations": [
            {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"}
            for key in ("not-ready", "unreachable")
        ],
    }
    state = {
        "name": "main",
        "containerID": f"containerd://{made_up_id(name, 'container') * 2}",
        "imageID": f"example/app@{made_up_id(app) * 2}",
        "state": {"running": {"startedAt": _TIME}},
        "resources": container["resources"],
        "volumeMounts": container["volumeMounts"],
        "ready": True,
        "restartCount": 0,
    }
    made["status"] = {
        "phase": "Running",
        "conditions": _conditions(
            "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"
        ),
        "podIP": f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}",
        "startTime": _TIME,
        "containerStatuses": [state],
        "qosClass": "Burstable",
    }
    return _stored(made, version)
