"""Long queues, for pods that we bind and for pods that go through kube-scheduler."""

import pytest

from benchmarks.support import fleet
from testbed.host import wait_for
from tests.builders import container, manifest
from tests.control_plane.conftest import add_node, at_once
from tests.end_to_end.api import PODS

both_ways = pytest.mark.parametrize("spec", [{}, fleet.WITH_VOLUME], ids=["ordinary", "volume"])


def judged(kube, count):
    """Once each of so many pods is bound or has been turned down, the names of those bound."""

    def look():
        pods = kube.pods()
        has_verdict = all(pod["status"].get("conditions") for pod in pods.values())
        return len(pods) == count and has_verdict and pods

    pods = wait_for(look, "a verdict on every pod")
    return {name for name, pod in pods.items() if "nodeName" in pod["spec"]}


@both_ways
def test_the_high_priority_pod_wins_thirty_races_of_thirty(kube, spec):
    """It may not preempt, so only the order can give it the cards."""
    races = range(30)
    at_once(lambda race: add_node(kube, race, {"race": str(race)}), races)

    def racer(race, name, **more):
        there = {"nodeSelector": {"race": str(race)}}
        return manifest(f"{name}-{race}", container(gpu=8), **there, **spec, **more)

    at_once(kube.create, (racer(race, "holder") for race in races))
    holders = wait_for(lambda: len(found := judged(kube, 30)) == 30 and found, "the holders")
    low = [racer(race, f"low{n}") for race in races for n in range(30 if race < 2 else 3)]
    at_once(kube.create, low)
    at_once(kube.create, (racer(race, "high", priorityClassName="high") for race in races))
    assert judged(kube, 60 + len(low)) == holders

    def end(name):
        """Half of them finish, and half are deleted, which kube-scheduler notices before us."""
        if int(name.rpartition("-")[2]) % 2:
            kube.delete(name, force=True)
        else:
            ended = {"status": {"phase": "Succeeded"}}
            kube.patch(f"{PODS}/{name}/status", ended).raise_for_status()

    at_once(end, holders)
    winners = wait_for(
        lambda: len(found := judged(kube, 45 + len(low)) - holders) >= 30 and found, "the winners"
    )
    assert winners == {f"high-{race}" for race in races}


@both_ways
def test_a_burst_fills_every_card_and_pods_that_cannot_come_keep_no_room(kube, spec):
    room = 8 * 4 + 8 * 8  # for pods of 10000 MiB, on cards of 45459 MiB and of 81153 MiB
    lacking = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "missing"}}]}
    queue = [
        manifest(f"p{n}", 10000, **(lacking if 60 <= n < 64 else spec)) for n in range(room + 8)
    ]
    for number in range(2):
        add_node(kube, number, {})
    at_once(kube.create, queue)
    names = wait_for(lambda: len(found := judged(kube, room + 8)) >= room and found, "full cards")
    bound = [pod for name, pod in kube.pods().items() if name in names]
    assert (len(bound), fleet.oversold(bound, 2)) == (room, [])
    waiting = next(n for n in kube.pods().keys() - names if not 60 <= int(n[1:]) < 64)
    assert "in the queue" in kube.event(waiting, "The most any card has free is 5459 MiB")
