import json

import pytest

from tests.conftest import in_process


def gpu_node(capacity, allocatable=None, labels=None, annotations=None, name="a", **status):
    """A bare number is of nvidia.com/gpu, and a label without a slash is feature discovery's."""

    def amounts(given):
        return given if isinstance(given, dict) else {"nvidia.com/gpu": given}

    labels = {k if "/" in k else f"nvidia.com/gpu.{k}": str(v) for k, v in (labels or {}).items()}
    allocatable = capacity if allocatable is None else allocatable
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "status": {"capacity": amounts(capacity), "allocatable": amounts(allocatable), **status},
    }


@pytest.fixture
def dump(file):
    return lambda *items: file({"kind": "List", "items": list(items)}, "dump.json")


def report(command, path, *arguments):
    done = in_process(command, "--cluster", path, *arguments, "-o", "json")
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def column(path, name, command="audit"):
    return [card.get(name) for card in report(command, path)["cards"]]


@pytest.fixture
def placed(file):
    """How many of the pods `plan` places."""

    def count(path, *pods):
        wanted = file({"kind": "List", "items": list(pods)}, "pods.json")
        return sum(pod["status"] == "placed" for pod in report("plan", path, wanted)["pods"])

    return count
