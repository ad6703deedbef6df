"""What users have stored must open whole in every later release. Never edit these samples."""

import json

import pytest
from msgspec.structs import replace

from gpuslice.agent.checks.findings import NodeFindings
from gpuslice.agent.records import Record
from gpuslice.core.usage import NodeUsage
from gpuslice.files import stored
from gpuslice.kube.annotations import (
    Assignment,
    Inventory,
    MadeInstances,
    Steer,
    Steered,
    UsageSources,
)
from gpuslice.limiter.files import CONTAINER_FOLDER, limits_text
from gpuslice.local.state import RunRecord
from gpuslice.scheduler.certificates import Pairs
from tests.conftest import CHECKOUT

SAMPLES = CHECKOUT / "tests/samples/v1"
SHAPES = {
    "assignment": Assignment,
    "inventory": Inventory,
    "inventory-with-guests": Inventory,
    "assignment-with-mig": Assignment,
    "inventory-with-topology": Inventory,
    "agent-mig": MadeInstances,
    "steer": Steer,
    "steered": Steered,
    "agent-record": Record,
    "run": RunRecord,
    "usage-source": UsageSources,
    "usage": NodeUsage,
    "certificates": Pairs,
    "findings": NodeFindings,
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_sample_opens_whole_and_a_newer_version_is_refused(name):
    text = (SAMPLES / f"{name}.json").read_text()
    assert json.loads(stored.encode(stored.decode(text, SHAPES[name], name))) == json.loads(text)
    with pytest.raises(stored.NewerFormat, match="version 2"):
        stored.decode('{"version": 2, "other": []}', SHAPES[name], name)


def test_the_limits_file_is_written_in_the_oldest_version_that_can_hold_it():
    """tests/native has the limiter read both."""
    grants = stored.decode((SAMPLES / "run.json").read_text(), RunRecord, "run").grants
    usage, readings = CONTAINER_FOLDER / "usage", CONTAINER_FOLDER / "readings"
    uncapped = tuple(replace(grant, compute=0) for grant in grants)
    assert limits_text(uncapped, usage, burst=True) == (SAMPLES / "limits").read_bytes()
    second = SAMPLES.with_name("v2") / "limits"
    assert limits_text(grants, usage, readings, burst=True) == second.read_bytes()
