"""The planner against brute force, and each goal on a saved cluster."""

import json

import pytest

from benchmarks.support.small_clusters import case, judged
from gpuslice.core.defrag.moves import Aim, Goal
from gpuslice.core.defrag.planner import plan
from tests.builders import container, linked_node, mig_node, node
from tests.conftest import in_process
from tests.defrag.clusters import Scattered, one_move_away, replica

OPT_IN = {"gpuslice.io/movable": "true"}


def single(name, *containers, **annotations):
    return replica(name, *containers, annotations=OPT_IN | annotations)


@pytest.mark.parametrize("cases", [40, pytest.param(1000, marks=pytest.mark.long)])
def test_it_frees_nearly_what_brute_force_does_and_no_move_is_needless(cases):
    found = [judged(case(seed)) for seed in range(cases)]
    freed, best, moves, fewest, needless = map(sum, zip(*found, strict=True))
    assert best > cases / 2
    assert freed >= 0.95 * best
    assert moves <= 1.05 * fewest
    assert needless == 0


@pytest.mark.parametrize("aim", [Aim.CARDS, Aim.NODES, Aim.NODE])
def test_every_goal_makes_allowed_moves_and_leaves_the_ledger_as_it_was(aim):
    made = 0
    for seed in range(40):
        ledger, mobility = (small := case(seed)).as_planned()
        before = ledger.states()
        steps = plan(ledger, mobility, Goal(aim, ("a",)))
        places = small.after([move for step in steps for move in step.moves])
        assert ledger.states() == before
        assert all(
            step.emptied and step.emptied.keys().isdisjoint(map(str, places)) for step in steps
        )
        made += len(steps)
    assert made > 5


def test_the_report_has_the_public_names(tmp_path):
    dump = one_move_away()
    report = dump.report(tmp_path)
    places = [{"node": name, "card": 0, "cards": [0]} for name in "ab"]
    assert report["moves"] == [{"pod": "default/web-0", "from": places[0], "to": places[1]}]
    assert (report["freed_cards"], report["freed_nodes"]) == (1, ["a"])
    assert "1 move would free 1 card and 1 node (a)." in dump.run_defrag(tmp_path).stdout


def test_a_pod_is_moved_aside_if_that_frees_a_card(tmp_path):
    dump = Scattered(node(16000, 16000, 16000))
    dump.put("a0", single("big", 10000))
    dump.put("a1", replica("fixed", 6000, kind=None))
    dump.put("a1", single("small", 4000))
    dump.put("a2", replica("other", 12000, kind=None))
    assert list(dump.moves(tmp_path).items()) == [("small", "a2"), ("big", "a1")]
    assert dump.moves(tmp_path, "--max-moves", "1") == {}


def test_a_pod_that_only_max_moves_keeps_in_place_is_not_said_to_have_no_place(tmp_path):
    dump = Scattered(node(16000, 16000), node(16000, name="b"))
    dump.put("b0", replica("fixed", 1000, kind=None))
    for at in "01":
        dump.put(f"a{at}", single(f"x{at}", 2000))
    dump.wait(replica("pair", container(gpu=2)))
    report = dump.report(tmp_path, "--max-moves", "1")
    assert (len(report["moves"]), [e["pod"] for e in report["staying"]]) == (1, ["default/fixed"])
    for goal in ("--node=a", "--pod=pair"):
        assert "takes 2 moves" in dump.report(tmp_path, goal, "--max-moves", "1")["shortfall"]


def test_a_free_card_is_given_up_only_for_more_cards_and_as_much_memory(tmp_path):
    for free, moves in ((32000, 2), (80000, 0)):
        dump = Scattered(node(16000, 16000, free))
        dump.put("a0", single("x", 10000))
        dump.put("a1", single("y", 10000))
        assert len(dump.moves(tmp_path)) == moves


def test_whole_cards_move_to_free_a_node_but_never_to_an_empty_one(tmp_path):
    dump = Scattered(*(node(16000, 16000, name=name) for name in "abc"))
    dump.put("a0", single("x", container(gpu=1)))
    assert dump.moves(tmp_path, "--nodes") == {}
    assert dump.moves(tmp_path, "--node", "a") == {"x": "b0"}
    dump.put("c0", replica("fixed", 100, kind=None))
    assert dump.moves(tmp_path) == {}
    assert dump.moves(tmp_path, "--nodes") == {"x": "c1"}
    report = dump.report(tmp_path, "--node", "c")
    assert (report["shortfall"], report["moves"]) == ("c cannot be emptied", [])


def test_a_pod_keeps_its_nvlink(tmp_path):
    for link, moves in (("NV12", {"x": "b01"}), ("SYS", {})):
        dump = Scattered(
            linked_node(["X NV12", "NV12 X"]), linked_node([f"X {link}", f"{link} X"], name="b")
        )
        dump.put("a01", single("x", container(gpu=2)))
        assert dump.moves(tmp_path, "--node", "a") == moves


def test_instances_are_packed_on_dynamic_mig_cards_and_fixed_ones_gain_nothing(tmp_path):
    for layout, moves in (("dynamic", 1), (["3g.20gb", "3g.20gb"], 0)):
        dump = Scattered(mig_node(layout, layout))
        for at in "01":
            dump.put(f"a{at}", single(f"x{at}", 15000, **{"gpuslice.io/isolation": "mig"}))
        report = dump.report(tmp_path)
        assert (len(report["moves"]), report["freed_cards"]) == (moves, moves)


def test_room_for_a_pod_takes_the_fewest_moves(tmp_path):
    dump = Scattered(node(16000, 16000), node(16000, 16000, name="b"))
    for where, sizes in {
        "a0": (2000, 2000, 2000),
        "a1": (9000,),
        "b0": (3000,),
        "b1": (3000,),
    }.items():
        for at, size in enumerate(sizes):
            dump.put(where, single(f"{where}{at}", size))
    dump.wait(replica("pair", container(gpu=2)))
    dump.wait(replica("share", 14000))
    dump.wait(replica("fits", 13000))
    dump.wait(replica("never", container(gpu=3)))
    report = dump.report(tmp_path, "--pod", "pair")
    assert {each["pod"] for each in report["moves"]} == {"default/b00", "default/b10"}
    assert report["room"] == [
        {"pod": "default/pair", "at": {"node": "b", "card": 0, "cards": [0, 1]}}
    ]
    assert len(dump.moves(tmp_path, "--pod", "default/share")) == 1
    assert "There is room already" in dump.run_defrag(tmp_path, "--pod", "fits").stdout
    assert "no moves" in dump.report(tmp_path, "--pod", "never")["shortfall"]


def test_room_is_made_for_all_of_a_gang_or_none(tmp_path):
    for size, moves in ((2, 2), (3, 0)):
        dump = Scattered(node(16000, 16000, 16000))
        for at in range(3):
            dump.put(f"a{at}", single(f"x{at}", 2000))
        gang = {"gpuslice.io/gang": "g", "gpuslice.io/gang-size": str(size)}
        for at in range(size):
            dump.wait(replica(f"g-{at}", container(gpu=1), annotations=gang))
        assert len(dump.moves(tmp_path, "--pod", "g-0")) == moves


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--apply"], "takes no --cluster"),
        (["--nodes", "--pod", "x"], "only one of"),
        (["--node", "z"], "has no node z"),
        (["--pod", "z"], "has no pod default/z"),
        (["--pod", "web-0"], "is not waiting"),
    ],
)
def test_mistakes_are_named(tmp_path, flags, words):
    done = one_move_away().run_defrag(tmp_path, *flags)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_a_cluster_with_no_pods_needs_no_moves(tmp_path):
    (path := tmp_path / "c.yaml").write_text("nodes: [{name: a, cards: [{model: T4}]}, {name: b}]")
    for flags in ([], ["--nodes"], ["--node", "b"]):
        done = in_process("defrag", "--cluster", path, "-o", "json", *flags)
        assert json.loads(done.stdout)["moves"] == []
