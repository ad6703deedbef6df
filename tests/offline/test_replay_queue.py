"""`gpuslice replay --mode queue`, on traces whose outcome can be worked out by hand."""

import json

import pytest

from tests.conftest import assert_one_clear_error, in_process

HEADER = "num_gpu,gpu_milli,creation_time,deletion_time,qos\n"


@pytest.fixture
def replay(tmp_path):
    def run(trace, *flags):
        (tmp_path / "nodes.csv").write_text("sn,gpu\na,1\n")
        (tmp_path / "pods.csv").write_text(trace)
        files = tmp_path / "pods.csv", "--cluster", tmp_path / "nodes.csv"
        return in_process("replay", *files, "--mode", "queue", *flags)

    return run


def by_scheduler(done):
    return {each["scheduler"]: each for each in json.loads(done.stdout)["schedulers"]}


def test_an_eviction_costs_the_victims_work_and_the_preemptor_a_grace_period(replay):
    trace = HEADER + "1,1000,0,7200,BE\n1,1000,3570,3630,LS\n"
    found = by_scheduler(replay(trace, "-o", "json"))
    assert list(found) == ["least-waste", "first-come", "stock"]

    def told(name):
        waits = {p: w["mean_seconds"] for p, w in found[name]["waits_by_priority"].items()}
        return waits, found[name]["evictions"], found[name]["lost_card_hours"]

    assert told("least-waste") == told("stock") == ({"1": 30, "0": 60}, 1, 1)
    assert told("first-come") == ({"1": 3630, "0": 0}, 0, 0)


def test_stock_gives_a_share_a_whole_card_and_counts_only_what_it_asked_for(replay):
    trace = HEADER + "1,500,0,1000,BE\n1,500,0,1000,BE\n1,500,1000,1001,BE\n"
    found = by_scheduler(replay(trace, "-o", "json"))
    assert [round(each["allocated_percent"]) for each in found.values()] == [100, 100, 50]
    assert [each["waits"]["longest_seconds"] for each in found.values()] == [0, 0, 1000]


def test_rows_of_one_gang_wait_until_all_of_them_fit(replay):
    rows = "1,500,0,1000,a,\n1,500,10,110,a,g\n1,500,10,110,{},g\n"

    def mean_waits(last_team):
        trace = "num_gpu,gpu_milli,creation_time,deletion_time,team,gang\n" + rows.format(last_team)
        found = by_scheduler(replay(trace, "-o", "json"))
        return [found[name]["waits"]["mean_seconds"] for name in ("least-waste", "first-come")]

    assert mean_waits("a") == [2 * 990 / 3] * 2
    assert mean_waits("b") == [pytest.approx(100 / 3, abs=0.05)] * 2


def test_a_team_gets_its_guarantee_back_after_the_least_runtime_and_a_grace_period(tmp_path):
    (tmp_path / "nodes.yaml").write_text("nodes: [{name: a, cards: [{model: X, memory: 10Gi}]}]")
    (tmp_path / "teams.yaml").write_text(
        "{apiVersion: v1, kind: ResourceQuota, metadata: {name: gpus, namespace: owner},"
        " spec: {hard: {guaranteed.gpuslice.io/memory: 10Gi}}}"
    )
    (tmp_path / "pods.csv").write_text(
        "num_gpu,creation_time,deletion_time,priority,team\n1,0,1000,9,guest\n1,10,20,0,Owner\n"
    )
    cluster = [f"--cluster={tmp_path / name}" for name in ("nodes.yaml", "teams.yaml")]
    done = in_process("replay", tmp_path / "pods.csv", *cluster, "--mode=queue", "-o", "json")
    waits = [each["waits_by_priority"]["0"]["mean_seconds"] for each in by_scheduler(done).values()]
    assert waits == [60 + 30 - 10, 990, 990]


def test_drawn_arrivals_make_the_load_that_is_asked_for(replay):
    done = replay(HEADER + "1,100,0,3600,BE\n", "--load", "40", "--days", "9", "--seeds", "2")
    assert done.stdout.startswith("1 card on 1 node, with pods arriving at 40% load for 9 days")
    allocated = done.stdout.splitlines()[3].split()[1]
    assert 37 < float(allocated.removesuffix("%")) < 43


@pytest.mark.parametrize(
    ("trace", "flags", "words"),
    [
        (HEADER + "1,,0,5,gold\n", (), "qos is 'gold'"),
        ("num_gpu,creation_time,priority\n1,0,high\n", (), "priority is 'high'"),
        ("num_gpu,creation_time,team\n1,0,batch.\n", (), "line 2: team is 'batch.'"),
        ("num_gpu\n1\n", (), "no creation_time"),
        (HEADER + "0,,0,5,BE\n", (), "asks for a GPU"),
        (HEADER + "1,,0,5,BE\n", ("--seeds", "2"), "need --load"),
        (HEADER + "1,,0,5,BE\n", ("--svg", "x.svg"), "not for --mode queue"),
        (HEADER + "1,1,0,1,BE\n", ("--load", "99"), "more than 1000000 pods"),
    ],
)
def test_unusable_input_is_named(replay, trace, flags, words):
    assert_one_clear_error(replay(trace, *flags), words)
