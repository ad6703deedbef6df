"""`plan`, `explain` and `top` run the scheduler's cycle, with its priorities and victims."""

import json

import yaml

from tests.builders import deployment, manifest, node, pod
from tests.conftest import in_process
from tests.views.dumps import Dump

HIGH = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "high"},
    "value": 1000,
}


def run(command, dump, folder, *documents, flags=()):
    arguments = "--cluster", dump.save(folder), "-o", "json", *flags, "-"
    done = in_process(command, *arguments, stdin=yaml.dump_all(documents))
    return done.returncode, {each["name"]: each for each in json.loads(done.stdout)["pods"]}


def test_a_plan_names_the_fewest_victims_and_the_pods_of_its_own_that_would_go(tmp_path):
    dump = Dump(node(8000, 8000))
    for name, size in (("a", 4000), ("b", 4000), ("c", 5000)):
        dump.run(pod(name, size)).status.start_time = "2020-01-01T00:00:00Z"
    urgent = manifest("urgent", 8000, priorityClassName="high")
    status, pods = run("plan", dump, tmp_path, urgent, HIGH)
    assert (status, pods["urgent"]["victims"]) == (0, ["default/c"])
    status, pods = run(
        "plan", dump, tmp_path, manifest("early", 3000), manifest("p", 1000, priority=5)
    )
    assert (status, pods["early"]["status"]) == (1, "preempted")
    assert pods["p"]["victims"] == ["default/early"]
    status, pods = run("plan", dump, tmp_path, urgent, HIGH, flags=["--no-preemption"])
    assert (status, pods["urgent"]["status"], pods["urgent"]["victims"]) == (1, "waiting", [])


def test_a_budget_in_the_files_turns_a_preemptor_to_other_victims(tmp_path):
    dump = Dump(node(8000, 8000))
    for name, size in (("a", 4000), ("b", 4000)):
        dump.run(pod(name, size))
    dump.run(pod("kept", 5000)).metadata.labels["app"] = "kept"
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "kept"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "kept"}}},
    }
    _, pods = run("plan", dump, tmp_path, manifest("urgent", 8000, priority=5), budget)
    assert sorted(pods["urgent"]["victims"]) == ["default/a", "default/b"]


def test_an_unknown_priority_class_is_named(tmp_path):
    _, pods = run("plan", Dump(node(8000)), tmp_path, manifest("p", 1, priorityClassName="gold"))
    assert pods["p"]["status"] == "invalid"
    assert "gold" in pods["p"]["reason"]


def test_a_plan_spreads_replicas(tmp_path):
    dump = Dump(node(8000), node(8000, name="b"))
    _, pods = run("plan", dump, tmp_path, deployment("web", 4, manifest("", 1000)))
    assert sorted(each["node"] for each in pods.values()) == ["a", "a", "b", "b"]


def test_explain_promises_room_once_and_names_a_scheduler_that_keeps_a_pod_from_us(tmp_path):
    documents = manifest("one", 6000), manifest("two", 6000), manifest("x", 1, schedulerName="own")
    status, pods = run("explain", Dump(node(8000)), tmp_path, *documents)
    assert (status, [each["status"] for each in pods.values()]) == (1, ["placed", *["waiting"] * 2])
    assert "will go to default/one" in pods["two"]["queue_remarks"]
    assert "schedulerName is own" in pods["x"]["summary"]


def test_top_shows_the_order_and_the_room_that_is_kept_which_a_plan_leaves_alone(tmp_path):
    dump = Dump(node(8000))
    victim = dump.terminate(dump.run(pod("victim", 4000)))
    ours = {"schedulerName": "gpuslice-direct"}
    dump.wait(pod("early", 2000, **ours), 60)
    dump.keep(dump.wait(pod("urgent", 8000, priority=9, **ours)), [victim])
    early, urgent = dump.view(tmp_path).waiting
    assert (urgent.owner, urgent.position, early.position) == ("default/urgent", 1, 2)
    assert (urgent.victims, urgent.kept[0].memory_mib) == (["default/victim"], 8000)
    assert "is kept for default/urgent" in early.reason
    assert run("plan", dump, tmp_path, manifest("new", 1000))[1]["new"]["status"] == "waiting"
