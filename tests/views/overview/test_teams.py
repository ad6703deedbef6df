"""Teams in `top`, `explain` and `plan`."""

import json
from datetime import timedelta

import pytest

from gpuslice.cluster.team_terms import GUARANTEE, WEIGHT
from tests.builders import container, manifest, node, pod
from tests.conftest import CHECKOUT, in_process
from tests.views.dumps import Dump, written
from tests.views.overview.test_explain import explained, live

LIMIT = "limits.gpuslice.io/memory"


def of(team, name, *containers, **options):
    made = pod(name, *containers, **options)
    made.metadata.namespace = team
    return made


def lent(age_seconds=3600, **borrower):
    """The only card is guaranteed to a, and b has it."""
    dump = Dump(node(8000))
    dump.quota("a", {GUARANTEE: "8000Mi"})
    running = dump.run(of("b", "borrower", 8000, **borrower))
    running.status.start_time = (dump.now - timedelta(seconds=age_seconds)).isoformat()
    return dump, running


def test_top_shows_each_team_as_it_is_before_the_scheduler_acts(tmp_path):
    dump = Dump(node(8000, 8000))
    dump.quota("a", {GUARANTEE: "24000Mi", WEIGHT: "3"})
    dump.quota("b", {GUARANTEE: "8000Mi", LIMIT: "20000Mi", WEIGHT: "0.5"})
    dump.quota("b", {"requests.gpuslice.io/memory": "15000Mi"})
    dump.quota("b", {LIMIT: "1Mi"}, scopes=["Terminating"])
    dump.run(of("b", "large", 8000))
    dump.run(of("b", "small", 1000))
    dump.terminate(dump.run(of("c", "leaving", 1000)))
    dump.wait(of("a", "whole", container(gpu=1)))
    dump.wait(of("a", "share", 500))
    top = ("top", "--cluster", dump.save(tmp_path))
    text = in_process(*top).stdout
    assert (
        "Teams (MiB)  GUARANTEE  LIMIT  BOOKED  BORROWED  WAITING  PODS  WEIGHT\n"
        "  a              12000      -       0         0     8500     2       3\n"
        "  b               4000  15000    9000      5000        0     0       1\n"
        "\nWaiting, numbered within each team\n"
    ) in text
    assert "so each is scaled down to 50%" in text
    assert "ResourceQuota b/q1: gpuslice.io/weight" in text
    (only,) = json.loads(in_process(*top, "-n", "b", "-o", "json").stdout)["teams"]
    assert (only["namespace"], only["borrowed_mib"]) == ("b", 5000)


def test_without_terms_nobody_borrows_and_without_quotas_there_are_no_teams(tmp_path):
    dump = Dump(node(8000))
    dump.run(of("b", "p", 3000))
    assert "Teams" not in in_process("top", "--cluster", dump.save(tmp_path)).stdout
    dump.quota("a", {LIMIT: "2000Mi"})
    dump.wait(of("a", "over", 2500))
    assert (
        "Teams (MiB)  LIMIT  BOOKED  WAITING  PODS\n"
        "  a           2000       0     2500     1\n"
        "  b              -    3000        0     0\n\nWaiting\n"
    ) in in_process("top", "--cluster", dump.save(tmp_path)).stdout


def test_a_pod_within_its_guarantee_is_told_whom_it_evicts(tmp_path):
    dump, _ = lent(priority=100)
    wanted = manifest("owed", 8000)
    wanted["metadata"]["namespace"] = "a"
    assert explained(dump, tmp_path, wanted).summary == (
        "It would go to a, card 0, and evict b/borrower. It is within its team's guarantee, so it "
        "takes borrowed room back."
    )


def test_explain_tells_the_minimum_runtime_and_plan_skips_it(tmp_path):
    dump, borrower = lent(age_seconds=20)
    wanted = manifest("owed", 8000)
    wanted["metadata"]["namespace"] = "a"
    done = in_process(
        "plan", "--cluster", dump.save(tmp_path), written(tmp_path, wanted), "-o", "json"
    )
    assert json.loads(done.stdout)["pods"][0]["victims"] == ["b/borrower"]

    dump.keep(dump.wait(of("a", "owed", 8000)), [borrower], hold=True)
    dump.wait(of("b", "next", 8000), seconds=100)
    found = live(dump, tmp_path, "owed")
    assert found.queue_remarks.startswith("It has room held on a, card 0, and waits for b/borrower")
    assert found.team_remarks == "A borrower runs for at least 60 s, so it evicts in 40 s."
    assert (found.victims, [each.hold for each in found.kept]) == ([], [True])
    done = in_process("explain", "owed", "--cluster", dump.save(tmp_path), "--min-runtime", "10")
    assert "and evict b/borrower" in done.stdout
    assert "Number 1 of 1 in its team's queue" in done.stdout


@pytest.mark.parametrize(
    ("borrower", "waiter", "guarantee", "words"),
    [
        ({}, {}, "7000Mi", "guaranteed 7000 MiB. It would go beyond that"),
        ({}, {"preemptionPolicy": "Never"}, "8000Mi", "but this pod may not preempt"),
        ({"priority": 2_000_000_000}, {}, "8000Mi", "no borrowers that may be evicted"),
    ],
)
def test_a_pod_is_told_why_it_takes_nothing_back(borrower, waiter, guarantee, words, tmp_path):
    dump, _ = lent(**borrower)
    dump.quotas[0].spec.hard[GUARANTEE] = guarantee
    dump.wait(of("a", "p", 8000, **waiter))
    (waiting,) = dump.view(tmp_path).waiting
    assert words in waiting.reason
    assert waiting.victims == []


@pytest.mark.parametrize(("mib", "is_barred"), [(8000, True), (9000, False)])
def test_a_guarantee_is_blamed_only_if_priority_would_else_make_room(mib, is_barred, tmp_path):
    dump = Dump(node(8000))
    dump.quota("a", {GUARANTEE: "8000Mi"})
    dump.run(of("a", "safe", 8000))
    dump.wait(of("b", "urgent", mib, priority=100))
    barred = "By priority it would evict a/safe, but the guarantee of a keeps it from that."
    assert live(dump, tmp_path, "urgent").team_remarks == (barred if is_barred else None)


def test_a_team_that_borrows_more_is_not_taken_to_be_ahead(tmp_path):
    dump = Dump(node(8000))
    dump.quota("a", {WEIGHT: "1"})
    dump.run(of("b", "running", 8000))
    dump.wait(of("b", "older", 8000), seconds=100)
    dump.wait(of("a", "p", 8000))
    assert live(dump, tmp_path, "p").changes == ["Wait for b/running to end (a)."]
    assert live(dump, tmp_path, "older").changes == ["Wait for b/running and a/p to end (a)."]


def test_a_planned_pod_reclaims_once_a_later_one_has_made_a_borrower(tmp_path):
    dump = Dump(node(8000, 2000))
    dump.quota("a", {GUARANTEE: "7000Mi"})
    dump.quota("b", {GUARANTEE: "3000Mi"})
    dump.run(of("b", "old", 3000))
    pods = [manifest("owed", 7000), manifest("more", 2000)]
    for each, team in zip(pods, "ab", strict=True):
        each["metadata"]["namespace"] = team
    done = in_process(
        "plan", "--cluster", dump.save(tmp_path), written(tmp_path, pods), "-o", "json"
    )
    assert json.loads(done.stdout)["pods"][0]["victims"] == ["b/old"]


def test_a_plan_names_the_guarantee_and_not_a_priority():
    examples = CHECKOUT / "examples"
    done = in_process("plan", "--cluster", examples / "cluster.yaml", examples / "teams.yaml")
    assert done.stdout.count("since batch borrows and research takes its guarantee back.") == 2
    assert "priority" not in done.stdout
