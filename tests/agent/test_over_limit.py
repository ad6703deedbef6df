"""The backstop's decisions on a fake clock, and its reading of what containers control."""

import asyncio
import fcntl
import os
import random
import struct
import subprocess
import sys
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.grants.records import Record
from gpuslice.agent.processes import Membership, membership
from gpuslice.agent.usage.intrusion import intruders
from gpuslice.agent.usage.meter import Measurement, Usage
from gpuslice.agent.usage.over_limit import NO_LIMITER, OVER_LIMIT, Backstop, Eviction
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.grants import Grant
from gpuslice.core.placing.policies import BestFit
from gpuslice.kube.api import ApiError
from gpuslice.kube.events import EVICTED
from gpuslice.limiter import readings
from gpuslice.limiter.usage import Source, Told, read_usage
from tests.builders import cards, pod

(CARD,) = cards(8000)
GRANTS = (Grant(container="main", uuid=CARD.uuid, index=0, memory_mib=1000),)


class Node:
    def __init__(self, evict, by_mark=False):
        self.pod, self.calls, self.refused = pod("p", 1000), [], set()
        self.booked = {self.pod.metadata.uid: 1000}
        self.others = {}  # the MiB that NVML lists
        uid = self.pod.metadata.uid
        guard = Guard("a", Mock(load=lambda: [Record(uid=uid, pod="p", grants=GRANTS)]), BestFit())
        guard.see_pod(self.pod)
        guard.bookings = self._bookings
        self.backstop = Backstop(self, guard, 30, evict, by_mark)

    def _bookings(self):
        return {
            uid: Booking(owner=uid, node="a", grants=(replace(GRANTS[0], memory_mib=mib),))
            for uid, mib in self.booked.items()
        }

    def _note(self, call):
        self.calls.append(call)
        if call in self.refused:
            raise ApiError("no", 429)

    async def create(self, path, event):
        self._note(event["reason"])
        self.message = event["message"]

    async def evict(self, evicted):
        self._note("evict")

    async def annotate(self, path, uid, annotations):
        self._note("annotate")
        changed = self.pod.metadata.annotations | annotations
        self.pod.metadata.annotations = {k: v for k, v in changed.items() if v is not None}

    def at(self, now, mib=None, source=None, managed=0, unlimited=()):
        """What the backstop does then. Without `mib` there is no new measurement."""
        if mib is not None:
            uid = self.pod.metadata.uid
            usage = Usage(
                pod=uid,
                container="main",
                card=CARD,
                used_bytes=(mib + managed) << 20,
                listed_bytes=mib << 20,
                limit_bytes=1000 << 20,
                source=source,
                unlimited=unlimited,
            )
            listed = {key: size << 20 for key, size in {**self.others, uid: mib}.items()}
            self.backstop.see(Measurement([usage], {CARD.uuid: listed}), now)
        self.calls = []
        asyncio.run(self.backstop.act(now))
        return self.calls


def test_only_an_unbroken_excess_counts_and_it_is_told_once_in_a_while():
    node = Node(Eviction.NONE)
    assert [
        node.at(*step) for step in [(0, 1001), (29, 1001), (30, 1000), (31, 1001), (60, 1001)]
    ] == [[]] * 5
    assert node.at(500) == []
    assert [node.at(now, 1001) for now in (501, 502, 1101)] == [[OVER_LIMIT], [], [OVER_LIMIT]]


def test_a_refused_eviction_is_tried_again_until_the_pod_is_going():
    node = Node(Eviction.ALL)
    node.refused = {"evict"}
    assert [node.at(now, 1065) for now in (0, 30, 31)] == [[], [OVER_LIMIT, "evict"], []]
    node.refused = set()
    assert node.at(40, 1065) == ["evict", EVICTED]
    node.pod.metadata.deletion_timestamp = "now"
    assert node.at(50, 1065) == []


def test_a_pod_is_marked_for_the_scheduler_to_evict_until_it_is_within_its_limit():
    node = Node(Eviction.ALL, by_mark=True)
    assert [node.at(now, 2000) for now in (0, 30, 45)] == [[], [OVER_LIMIT, "annotate"], []]
    assert "holds 2000 MiB" in node.pod.metadata.annotations["gpuslice.io/evict"]
    assert (node.at(46, 1064), node.pod.metadata.annotations) == (["annotate"], {})


def test_a_slight_excess_is_told_but_does_not_count_towards_eviction():
    node = Node(Eviction.ALL)
    assert [node.at(now, 1064) for now in (0, 100)] == [[], [OVER_LIMIT]]
    assert [node.at(now, 2000) for now in (101, 130, 131)] == [[], [], ["evict", EVICTED]]


def test_by_default_a_pod_is_evicted_only_while_it_takes_what_a_neighbour_has_booked():
    node = Node(Eviction.INTRUDERS)
    node.booked["neighbour"] = 5000
    assert [node.at(now, 3000) for now in (0, 100)] == [[], [OVER_LIMIT]]
    assert [node.at(*step) for step in [(101, 3001), (130, 3000), (131, 3100), (160, 3100)]] == [
        []
    ] * 4
    assert node.at(161, 3100) == ["evict", EVICTED]
    assert node.message.endswith("for 161 s; it takes 100 MiB that its neighbours have booked")


@pytest.mark.parametrize(
    ("evict", "mib", "managed"),
    [(Eviction.INTRUDERS, 1064, 0), (Eviction.INTRUDERS, 1000, 900), (Eviction.NONE, 5000, 0)],
    ids=["within the margin", "by its own count", "where eviction is off"],
)
def test_a_pod_on_a_full_card_is_spared(evict, mib, managed):
    node = Node(evict)
    node.booked["neighbour"] = 7000
    assert [node.at(now, mib, managed=managed) for now in (0, 100)] == [[], [OVER_LIMIT]]


def test_a_mark_is_taken_back_when_the_neighbour_leaves():
    node = Node(Eviction.INTRUDERS, by_mark=True)
    node.booked["neighbour"] = 7000
    assert [node.at(now, 2000) for now in (0, 30)] == [[], [OVER_LIMIT, "annotate"]]
    del node.booked["neighbour"]
    assert (node.at(31, 2000), node.pod.metadata.annotations) == (["annotate"], {})


@pytest.mark.parametrize(
    ("listed", "leaving", "expected"),
    [
        ({"a": 2000, "b": 1500}, "", {}),
        ({"a": 3000, "b": 1500}, "", {"a": 500}),
        ({"a": 3000, "b": 1500}, "a", {}),
        ({"a": 3000, "b": 1500}, "c", {}),
        ({"a": 2000, "b": 1500, None: 4000}, "", {"a": 1000, "b": 500}),
        ({"a": 1064, "b": 1000, None: 4000}, "", {}),
    ],
)
def test_no_more_pods_go_than_must_and_the_largest_excess_goes_first(listed, leaving, expected):
    def in_bytes(sizes):
        return {key: mib << 20 for key, mib in sizes.items()}

    booked = in_bytes({"a": 1000, "b": 1000, "c": 4000})
    assert intruders(CARD, booked, in_bytes(listed), {"a", "b"}, set(leaving)) == in_bytes(expected)


def test_a_process_without_the_limiter_is_told_of_even_within_its_limit():
    node = Node(Eviction.ALL)
    found = ("'python' (pid 7)",)
    assert [node.at(now, 500, unlimited=found) for now in (0, 30, 31)] == [[], [NO_LIMITER], []]
    assert node.message.endswith("so its limits do not hold for 'python' (pid 7)")


def test_a_container_cannot_make_the_agent_write_at_its_own_pace():
    node = Node(Eviction.NONE)
    calls = [node.at(now / 4, 1, list(Source)[now % 3]) for now in range(80)]
    assert calls.count(["annotate"]) == 2


UID, OTHER, ID = (
    "0b7a3c1e-1111-2222-3333-444455556666",
    "f" * 8 + "-ffff" * 3 + "-" + "f" * 12,
    "a" * 64,
)
SYSTEMD = f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{ID}.scope"


@pytest.mark.parametrize(
    "text",
    [
        f"0::{SYSTEMD}\n",
        f"0::{SYSTEMD}/pod{OTHER}/{'b' * 64}\n",
        f"4:memory:/kubepods/pod{UID}/{ID}\n0::/\n",
        f"4:memory:/kubepods/pod{UID}/{ID}\n0::/k/pod{UID}/crio-{ID}\n",
    ],
)
def test_a_container_is_found_by_its_cgroup_whatever_it_makes_below(text):
    assert membership(text, {UID, OTHER}) == Membership(UID, ID)
    assert membership(text, set()) is None


def holding(path, code):
    script = f"import fcntl, signal, sys; f = open(sys.argv[1], {code}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-c", script, path], **pipes)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize("seed", range(12))
def test_nothing_in_a_usage_file_takes_the_agent_out_of_bounds(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "usage"
    path.write_bytes(struct.pack("Q", 1) + chance.randbytes(chance.choice([400, 300_000])))
    if seed % 3 == 0:
        os.truncate(path, chance.choice([3, 1 << 40]))
    with holding(path, f"'r+'); fcntl.lockf(f, fcntl.LOCK_EX, {chance.choice([0, 1])})"):
        (told,) = read_usage(path, GRANTS).values()
    assert told.managed_bytes == (1000 << 20 if path.stat().st_size > 3 else 0)
    assert told.source is None
    assert told.peak_bytes <= 1000 << 20
    assert (told.refusals or 0) <= 1 << 48
    left = Told(peak_bytes=told.peak_bytes, refusals=told.refusals or 0, work=told.work)
    assert read_usage(path, GRANTS) == {CARD.uuid: left}


def test_a_newer_usage_file_is_not_read_and_that_is_said_once(tmp_path, caplog):
    path, content = tmp_path / "usage", struct.pack("Q", 2) + b"\1" * 300_000
    path.write_bytes(content)
    for _ in range(2):
        assert read_usage(path, GRANTS) == {CARD.uuid: Told(refusals=None)}
    (message,) = caplog.messages
    assert f"{path} has format version 2" in message
    assert path.read_bytes() == content


def test_a_lease_on_its_files_does_not_hold_the_agent_up(tmp_path):
    path = tmp_path / "file"
    readings.ensure_readings(path)
    lease = (
        f"'r'); signal.signal(signal.SIGIO, signal.SIG_IGN); fcntl.fcntl(f, {fcntl.F_SETLEASE}, 1)"
    )
    with holding(path, lease):
        assert read_usage(path, GRANTS) == {CARD.uuid: Told()}
        with pytest.raises(BlockingIOError):
            readings.begin_round(path)
