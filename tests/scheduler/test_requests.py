"""The native request, and what the webhook makes of it."""

import jsonpatch
import msgspec
import pytest

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.model.requests import Request
from gpuslice.dialects.pods import pod_request
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.webhook.mutate import Rules, admit
from tests.builders import container, manifest


def admitted(raw):
    admission = admit(msgspec.convert(raw, Pod), raw, Rules("gpuslice"))
    return jsonpatch.apply_patch(raw, admission.patch), admission.warnings


@pytest.mark.parametrize(
    ("limits", "fields"),
    [
        ({"gpu": "2"}, {"cards": 2}),
        ({"memory": "8Gi"}, {"memory_mib": 8192}),
        (
            {"memory": "3G", "gpu": 2, "compute": 30},
            {"memory_mib": 2862, "cards": 2, "compute": 30},
        ),
        ({"memory_percent": "25"}, {"memory_percent": 25}),
        ({"gpu": 0}, None),
    ],
)
def test_limits(limits, fields):
    found = pod_request(msgspec.convert(manifest("p", container(**limits)), Pod)).requests
    assert found == (() if fields is None else (Request(container="main", **fields),))


@pytest.mark.parametrize(
    ("limits", "annotations", "words"),
    [
        ({"memory": "8k"}, {}, "container main: gpuslice.io/memory: .* write 8000Mi"),
        ({"memory": "0"}, {}, "more than 0"),
        ({"memory": "1Gi", "memory_percent": 5}, {}, "not both"),
        ({"memory_percent": 101}, {}, "from 1 to 100"),
        ({"compute": 30}, {}, "needs gpuslice.io/memory"),
        ({"gpu": "500m"}, {}, "not a whole number"),
        ({"gpu": "1k"}, {}, "from 0 to 16"),
        ({"gpu": 0, "memory": "1Gi"}, {}, "remove one"),
        ({"mem": "1Gi"}, {}, "did you mean gpuslice.io/memory"),
        ({"models": 1}, {}, "metadata.annotations"),
        ({}, {"memory": "1Gi"}, "resources.limits"),
        ({"gpu": 1}, {"model": "T4"}, "did you mean gpuslice.io/models"),
        ({"gpu": 1}, {"models": "*"}, "not a name"),
        ({"gpu": 1}, {"numa": "yes"}, "prefer, strict or none"),
        ({"gpu": 1}, {"isolation": "mps"}, "must be limiter or mig"),
        ({"gpu": 1}, {"policy": "nope"}, "choose from best-fit"),
    ],
)
def test_an_invalid_request_names_the_field_and_the_fix(limits, annotations, words):
    annotations = {f"gpuslice.io/{key}": value for key, value in annotations.items()}
    with pytest.raises(InvalidRequest, match=words):
        admitted(manifest("p", container(**limits), annotations=annotations))


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"requests": {"gpuslice.io/memory": "1Gi"}}, "put it under limits"),
        ({"requests": {"gpuslice.io/gpu": 1}, "limits": {"gpuslice.io/gpu": 2}}, "but the limit 2"),
        ({"limits": {"gpuslice.io/gpu": 1, "nvidia.com/gpu": 2}}, "nvidia.com/gpu asks for 2"),
    ],
)
def test_resources_that_disagree_are_refused(resources, words):
    with pytest.raises(InvalidRequest, match=words):
        admitted(manifest("p", container(fields={"resources": resources})))


def test_the_webhook_adds_slots_and_keeps_the_pods_own_limits():
    raw = manifest(
        "p",
        container("plain"),
        container("two", 1000, gpu=2),
        init=[container("first", 2000)],
        annotations={"gpuslice.io/assignment": "forged"},
    )
    after, warnings = admitted(raw)
    assert [each["resources"] for each in after["spec"]["containers"]] == [
        each["resources"] for each in raw["spec"]["containers"]
    ]
    assert after["spec"]["initContainers"][0]["resources"] == {
        "limits": {"gpuslice.io/memory": "2000Mi", "gpuslice.io/gpu": "1"},
        "requests": {"gpuslice.io/gpu": "1"},
    }
    assert after["metadata"]["annotations"] == {}
    assert after["spec"]["schedulerName"] == "gpuslice-direct"
    assert (admitted(after)[0], warnings) == (after, [])


def test_a_pod_that_wants_no_card_is_untouched():
    raw = manifest("p", container(gpu=0), nodeName="n1")
    assert admitted(raw) == (raw, [])


def test_node_name_narrows_every_term_of_the_pods_own_affinity():
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [z]}]} for z in "xy"]
    affinity = {"nodeAffinity": {key: {"nodeSelectorTerms": zones}}, "podAffinity": {key: []}}
    raw = manifest("p", 1000, nodeName="n1", affinity=affinity, tolerations=[{"key": "own"}])
    spec = admitted(raw)[0]["spec"]
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    assert "nodeName" not in spec
    assert spec["affinity"]["nodeAffinity"][key]["nodeSelectorTerms"] == [z | pin for z in zones]
    assert spec["affinity"]["podAffinity"] == {key: []}
    assert spec["tolerations"] == [{"key": "own"}, {"operator": "Exists", "effect": "NoSchedule"}]


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (manifest("p", 300), "CUDA context"),
        (manifest("p", 1000, schedulerName="volcano"), "volcano does not know"),
        (
            manifest("p", container(gpu=1, fields={"env": [{"name": "NVIDIA_VISIBLE_DEVICES"}]})),
            "NVIDIA_VISIBLE_DEVICES is dropped",
        ),
    ],
)
def test_warnings(raw, words):
    (warning,) = admitted(raw)[1]
    assert words in warning


def test_no_container_of_a_gpu_pod_names_its_own_cards():
    every, other = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A", "value": "b"}
    none = {**every, "value": "void"}
    raw = manifest(
        "p",
        container(memory=1000, fields={"env": [every, other]}),
        container("from-a-map", fields={"envFrom": [{"configMapRef": {"name": "c"}}]}),
        container("grabber", fields={"env": [every, other]}),
        initContainers=[container("from-a-cuda-image")],
    )
    once, warnings = admitted(raw)
    containers = once["spec"]["containers"] + once["spec"]["initContainers"]
    assert [each["env"] for each in containers] == [[other], [none], [other, none], [none]]
    assert [each.partition(":")[0] for each in warnings] == ["container main", "container grabber"]
    assert admitted(once) == (once, [])


@pytest.mark.parametrize("env", ["x", [None]])
def test_a_malformed_environment_is_named(env):
    with pytest.raises(InvalidRequest, match="containers are malformed"):
        admitted(manifest("p", container(memory=1000, fields={"env": env})))
