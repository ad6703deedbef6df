"""Pods that go to NVIDIA's runtime for their cards, and ask for none."""

import pytest

from tests.offline.workloads.samples import KINDS, SHARE, obj, plan, shares, template


def visible(value, limits=(), **spec):
    pod = template(limits, **spec)
    pod["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]
    return pod


WAYS = {
    "NVIDIA_VISIBLE_DEVICES in": visible("all"),
    "runtimeClassName nvidia in": template({"nvidia.com/gpu": 0}, runtimeClassName="nvidia"),
}


@pytest.mark.parametrize("words", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_named_in_every_kind(kind, words):
    report = plan(*KINDS[kind][0](WAYS[words]))
    if kind == "DaemonSet":
        assert (report["exit"], words in report["notes"]) == (0, True)
    else:
        assert set(shares(report).values()) == {"invalid"}
        assert words in report["pods"][0]["reason"]


@pytest.mark.parametrize(
    "pod",
    [
        visible("all", SHARE, runtimeClassName="nvidia"),
        visible("void", runtimeClassName="nvidia"),
        visible("0", runtimeClassName="gvisor")
        | {"metadata": {"annotations": {"gpu-memory": "700"}}},
    ],
)
@pytest.mark.parametrize("kind", ["Pod", "ray.io/RayCluster", "argoproj.io/Workflow"])
def test_it_is_no_alarm_beside_a_request_or_with_the_cards_turned_off(kind, pod):
    report = plan(*KINDS[kind][0](pod))
    assert (report["exit"], "nobody books" in report["notes"]) == (0, False)


def test_a_launcher_gets_a_note():
    roles = {"Launcher": {"template": visible("all")}, "Worker": {"template": template()}}
    report = plan(obj("kubeflow.org/PyTorchJob", {"pytorchReplicaSpecs": roles}))
    assert shares(report) == {"w-launcher-0": 0, "w-worker-0": 1000}
    assert "NVIDIA_VISIBLE_DEVICES in spec.pytorchReplicaSpecs.Launcher" in report["notes"]
