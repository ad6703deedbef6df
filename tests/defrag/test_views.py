"""What `explain` and `top` say of waiting pods in the middle of a move."""

import json

import pytest

from gpuslice.cluster.defrag.records import NAME
from gpuslice.core.defrag.moves import Aim
from gpuslice.kube.api import NoAnswer
from tests.builders import container
from tests.conftest import in_process
from tests.defrag.clusters import HOSTNAME, one_move_away, replica
from tests.defrag.test_rounds import fail
from tests.defrag.world import World

KEPT = "Room on b is kept for the replacement of default/web-0."


@pytest.fixture
def world(monkeypatch):
    return World(one_move_away(), monkeypatch)


def stop_when(world, is_due):
    world.on_tick = lambda: is_due() and fail(NoAnswer("enough"))()
    with pytest.raises(NoAnswer):
        world.act()


def said(world, folder, *command):
    world.dump.pods, world.dump.now = list(world.pods.values()), world.now()
    record = {"kind": "ConfigMap", "metadata": {"name": NAME}, "data": world.data}
    other = {"kind": "ConfigMap", "metadata": {"name": "other"}, "data": {"progress": 1}}
    (path := folder / "record.json").write_text(json.dumps([record, other]))
    done = in_process(*command, "--cluster", world.dump.save(folder), "--cluster", path)
    assert done.returncode in (0, 1), done.stderr
    return " ".join(done.stdout.split())


@pytest.mark.parametrize("command", [("explain", "rival"), ("top", "-o", "json")])
def test_a_pod_that_waits_for_reserved_room_is_told_so_until_that_ends(world, tmp_path, command):
    world.ask()
    stop_when(world, lambda: True)
    world.add(replica("rival", 10000, nodeSelector={HOSTNAME: "b"}))
    text = said(world, tmp_path, *command)
    assert (KEPT in text, "has room for it" in text) == (True, False)
    world.time += 700
    assert "has room for it" in said(world, tmp_path, *command)


def test_a_replacement_that_is_bound_is_not_counted_twice(world, tmp_path):
    world.ask()
    stop_when(world, lambda: world.scheduler.sent)
    world.add(replica("rival", 8000, nodeSelector={HOSTNAME: "b"}))
    assert "has room for it" in said(world, tmp_path, "explain", "rival")


def test_room_that_is_made_for_a_pod_is_said_to_be_its_own(world, tmp_path):
    for name in ("first", "named"):
        world.add(replica(name, container(gpu=1), kind=None))
    world.ask(Aim.POD, pod="default/named")
    stop_when(world, lambda: True)
    text = said(world, tmp_path, "explain", "named")
    assert ("keeps room for it on a, card 0" in text, "Wait for" in text) == (True, False)
    assert "default/named" in said(world, tmp_path, "explain", "first")
    assert "room already" in said(world, tmp_path, "defrag", "--pod", "named")
