"""What users have stored must open whole in every later release. Never edit these samples."""

import json

import pytest

from gpuslice.agent.records import Record
from gpuslice.files import stored
from gpuslice.kube.annotations import Assignment, Inventory
from gpuslice.limiter.files import CONTAINER_FOLDER, limits_text
from gpuslice.local.state import RunRecord
from tests.conftest import CHECKOUT

SAMPLES = CHECKOUT / "tests/samples/v1"
SHAPES = {
    "assignment": Assignment,
    "inventory": Inventory,
    "agent-record": Record,
    "run": RunRecord,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_sample_opens_whole_and_a_newer_version_is_refused(name):
    text = (SAMPLES / f"{name}.json").read_text()
    assert json.loads(stored.encode(stored.decode(text, SHAPES[name], name))) == json.loads(text)
    with pytest.raises(stored.NewerFormat, match="version 2"):
        stored.decode('{"version": 2, "other": []}', SHAPES[name], name)


def test_the_limits_file():
    grants = stored.decode((SAMPLES / "run.json").read_text(), RunRecord, "run").grants
    assert limits_text(grants, CONTAINER_FOLDER / "usage") == (SAMPLES / "limits").read_bytes()
