"""The hardware report, on simulated cards whose answers are known."""

import json
import sys

import pytest

from tests.conformance import report
from tests.conformance.rig import Rig
from tests.conftest import CHECKOUT
from tests.native.conftest import output
from tests.native.support.containers import can_make_containers


@pytest.fixture
def rig(tmp_path, request):
    made = Rig(tmp_path, real=False, **getattr(request, "param", {}))
    yield made
    made.close()


@pytest.mark.parametrize(
    ("rig", "keeps"),
    [({"idle_keeps_owner": rule}, rule) for rule in (True, False)],
    indirect=["rig"],
)
def test_it_tells_the_two_rules_for_idle_instants_apart(rig, keeps):
    found = report.answer(report.samples_of_a_card_that_is_mostly_idle, rig, count=12)
    assert found["idle_keeps_owner"] is keeps


def test_it_finds_how_a_busy_card_is_sampled_and_timed(rig):
    found = report.answer(report.samples_of_two_busy_tenants, rig, count=6)
    assert (found["most_pids_in_a_sample"], found["period_ms"]) == (1, 167)
    events = report.answer(report.events_beside_a_busy_neighbour, rig)
    assert events["beside"] == pytest.approx(2 * events["alone"], rel=0.2)


def test_a_question_that_cannot_be_answered_costs_no_other_its_answer(tmp_path):
    questions = [
        report.checkpoints,
        report.machine,
        report.loading_inside_a_launch,
        report.charge_for_exported_memory,
    ]
    report.write(tmp_path / "report.json", questions)
    refused, machine, loading, exported = json.loads(
        (tmp_path / "report.json").read_text()
    ).values()
    assert "the driver has no such calls" in refused["unanswered"]
    assert (machine["simulated"], machine["context_mib"]) == (True, 414)
    assert loading["first"]["growth_mib"] >= 64
    assert loading["second"]["growth_mib"] == 0
    assert exported["ipc"]["imported"] == exported["virtual"]["imported"] == [512, 0]


IN_CGROUP_V2 = """
mount -t tmpfs tmpfs /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup &&
echo misc >$0/list && mount --bind $0/list /sys/fs/cgroup/cgroup.subtree_control && exec "$@"
"""
ASK = """
import json, pathlib, sys
from tests.conformance.report import Rig, answer, cgroup_counter
rig = Rig(pathlib.Path(sys.argv[1]), real=False, driver="615.20.01")
print(json.dumps(answer(cgroup_counter, rig)))
rig.close()
"""


@pytest.mark.skipif(not can_make_containers(), reason="needs root and cgroup v2")
def test_it_finds_what_the_cgroup_counter_leaves_out(tmp_path):
    command = ["unshare", "--mount", "sh", "-c", IN_CGROUP_V2, tmp_path, sys.executable]
    found = json.loads(output(*command, "-c", ASK, tmp_path, cwd=CHECKOUT))
    assert list(found.values())[1:] == [0, 256, 256, 2, 0], found
