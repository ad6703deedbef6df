"""A manifest that is applied again must not undo what the webhook did to its pod."""

import jsonpatch
import pytest

from gpuslice.dialects.switches import Switches
from gpuslice.scheduler.webhook.mutate import Rules
from gpuslice.scheduler.webhook.updates import admit_update
from tests.builders import container, manifest
from tests.dialects.others import admitted, typed

RULES = Rules("gpuslice", Switches.from_flags("all", [], "GiB", ["nvidia.com/gpu"]))
VISIBLE = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}


def updated(before, **changes):
    sent = {**before, "spec": {**before["spec"], **changes}}
    patch = admit_update(typed(sent), sent["spec"], before["spec"], RULES).patch
    return jsonpatch.apply_patch(sent, patch)["spec"]


@pytest.mark.parametrize(
    "own", [{"tolerations": [{"key": "own"}]}, {"schedulerName": "gpuslice"}, {"nodeName": "a"}]
)
def test_the_manifests_own_values_change_nothing(own):
    before = admitted(manifest("p", 1000, **own), RULES)[0]
    assert any(before["spec"].get(key) != value for key, value in own.items())
    assert updated(before, **own) == before["spec"]


def test_a_real_change_is_left_for_kubernetes_to_judge():
    before = admitted(manifest("p", container(memory=1000, fields=VISIBLE)), RULES)[0]
    changed = [{**before["spec"]["containers"][0], "image": "new", "env": [{"name": "B"}]}]
    assert updated(before, containers=changed)["containers"] == changed
    assert updated(before, schedulerName="other")["schedulerName"] == "other"
