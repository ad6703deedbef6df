"""A valid request is moved, misspelt and nested at random, and is never passed over."""

import copy
import json
import random
from contextlib import suppress

import pytest

from gpuslice.core.model.errors import InputError
from gpuslice.core.placing.policies import BestFit
from gpuslice.core.queueing.rules import Rules
from gpuslice.dialects.switches import Switches
from gpuslice.offline.manifests import read_pods
from gpuslice.offline.plan import plan
from gpuslice.offline.saved.reading import read_cluster
from tests.cluster import dra
from tests.offline.workloads.samples import CLUSTER, KINDS, obj, template
from tests.offline.workloads.test_kinds import SERVICE, runtime, train_job, training_runtime
from tests.offline.workloads.test_workflows import PATCH, call, step, workflow

LIMITS = [
    {"gpuslice.io/memory": "1000Mi"},
    {"gpuslice.io/gpu": 1},
    {"gpuslice.io/memory-percent": 10},
    {"nvidia.com/gpu": 1},
    {"nvidia.com/gpumem": 1000},
    {"nvidia.com/mig-1g.5gb": 1},
    {"aliyun.com/gpu-mem": 1},
    {"tencent.com/vcuda-core": 100},
    {"volcano.sh/vgpu-number": 1},
    {"volcano.sh/vgpu-memory": 1000},
    {"koordinator.sh/gpu": 50},
    {"koordinator.sh/gpu-memory": "1Gi"},
]
ANNOTATIONS = [
    {"gpu-memory": "1000"},
    {"gpu-fraction": "0.1"},
    {"nvidia.com/container.main.gpu-memory.request": "1Gi"},
]
CLAIM = {"resourceClaimTemplateName": "share"}
WRAPPERS = ("spec", "template", "resources", "limits", "metadata", "config", "gpu", "values")


def places(value, path=()):
    """The path of everything in the value."""
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def at(value, path):
    for key in path:
        value = value[key]
    return value


def misspelt(key, rng):
    cut = rng.randrange(len(key))
    head, tail = key[:cut], key[cut:]
    return rng.choice(
        [
            head + tail[1:],
            head + tail[0] + tail,
            head + tail[1:2] + tail[0] + tail[2:],
            head + rng.choice("aeiostx") + tail[1:],
            head + tail.capitalize(),
            key.upper(),
            key + rng.choice(["s", " ", ":", "\u200b"]),
            key.replace("/", rng.choice([".", "-", "_", "\\", "//"])),
            key.replace("-", "_").replace(".", "-"),
        ]
    )


def slip(objects, key, rng):
    """Changes the request, or one of the keys above it."""
    path = next(each for each in places(objects) if each[-1:] == (key,))
    ends = [end for end in range(2, len(path) + 1) if isinstance(path[end - 1], str)]
    path = path[: rng.choice(ends + ends[-3:] * 2)]
    parent, name = at(objects, path[:-1]), path[-1]
    value = parent.pop(name)
    match rng.randrange(7):
        case 0 | 1:
            parent[misspelt(name, rng)] = value
        case 2 | 3:
            maps = [each for p in places(objects) if isinstance(each := at(objects, p), dict)]
            rng.choice(maps)[name] = value
        case 4:
            parent[rng.choice(WRAPPERS)] = {name: value}
        case 5 if isinstance(value, dict):
            parent.update(value)
        case _:
            flat = value.items() if isinstance(value, dict) and key in value else ()
            texts = [f"{k}{rng.choice([':', '=', ': '])}{v}" for k, v in flat]
            pairs = [{"name": k, "value": v} for k, v in flat]
            forms = [[value], {name: value}, *([texts, texts[0], pairs] if flat else [])]
            parent[name] = rng.choice(forms)


def is_passed_over(path):
    """As `plan` itself goes about it, without the cost of a command."""
    try:
        wanted = read_pods(path)
    except InputError:
        return False
    cluster = read_cluster([CLUSTER])
    for setting in wanted.settings:
        cluster.add_setting(setting, in_cluster=False)
    for found in wanted.dra:
        cluster.add_dra(found, in_cluster=False)
    outcomes = plan(cluster, wanted.pods, BestFit(), Switches(), Rules()).outcomes
    is_named = wanted.unread or any("which has no pods now" in note for note in wanted.notes)
    if not outcomes:
        return not wanted.unread
    return not is_named and all(each.status == "placed" and not each.grants for each in outcomes)


def passed_over(file, seed, rounds):
    rng = random.Random(seed)
    for _ in range(rounds):
        for objects_of, _ in KINDS.values():
            request = rng.choice([*LIMITS, *ANNOTATIONS, CLAIM])
            pod = template(request if request in LIMITS else {})
            annotations = request if request in ANNOTATIONS else {}
            pod["metadata"] = {"labels": {}, "annotations": annotations}
            if request is CLAIM:
                pod["spec"]["resourceClaims"] = [{"name": "c", **CLAIM}]
                pod["spec"]["containers"][0]["resources"] = {"claims": [{"name": "c"}]}
            objects = copy.deepcopy(objects_of(pod))
            slip(objects, next(iter(request)), rng)
            if is_passed_over(file([*objects, dra.template("share", dra.request(1000))])):
                yield json.dumps(objects)


def test_no_slip_leaves_a_pod_placed_with_no_card_and_no_word(file):
    assert list(passed_over(file, seed=0, rounds=30)) == []


@pytest.mark.long
def test_nor_do_many_more(file):
    assert list(passed_over(file, seed=1, rounds=600)) == []


def test_a_pod_that_asks_for_nothing_would_be_noticed(file):
    assert is_passed_over(file(KINDS["Deployment"][0](template({}))))


_TASKS = [call("p", withSequence={"count": 2}), call("small", depends="p", withItems=[{"a": 1}])]
_PREDICTOR = {"model": {"runtime": "r"}, "workerSpec": {"containers": [{}]}, "labels": {"a": "b"}}
ELABORATE = [
    [workflow({"dag": {"tasks": _TASKS}}, step("p", podSpecPatch=PATCH), podMetadata={})],
    [obj(SERVICE, {"predictor": _PREDICTOR}), runtime("r", 1000)],
    [
        train_job(runtimePatches=[{"trainingRuntimeSpec": {}}], podSpecOverrides=[{}]),
        training_runtime("launcher", "node", {}, mlPolicy={"mpi": {}}),
    ],
]
ODD = [3, -1, 10**12, 0.5, True, "", "x", "{{a}}", [], [3], [[]], [{}], {}, {"name": []}]


def test_a_field_of_the_wrong_type_is_a_clear_error_at_worst(file):
    rng = random.Random(0)
    for files in [*(objects_of(template()) for objects_of, _ in KINDS.values()), *ELABORATE]:
        for path in list(places(files))[1:]:
            objects = json.loads(json.dumps(files))
            at(objects, path[:-1])[path[-1]] = rng.choice(ODD)
            with suppress(InputError):
                read_pods(file(objects))
