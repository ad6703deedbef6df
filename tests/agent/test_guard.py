"""The agent's decisions, in the orders of events that a real kubelet seldom shows on demand."""

import asyncio
import json
import shutil
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from gpuslice.agent.device_plugin import identity
from gpuslice.agent.device_plugin.allocate import Admission
from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.grants.guard import Guard, Refusal
from gpuslice.agent.grants.records import RecordStore
from gpuslice.agent.processes import CardUser
from gpuslice.agent.publisher import Publisher
from gpuslice.core.placing.policies import BestFit
from gpuslice.files.stored import NewerFormat
from gpuslice.kube.annotations import ASSIGNMENT, INVENTORY
from gpuslice.kube.objects import ContainerStatus
from tests.builders import cards, container, kube_node, node, pod
from tests.scheduler.harness import Scheduler, bound

A, B, NONE = frozenset({"slot-a"}), frozenset({"slot-b"}), frozenset()


class Agent:
    def __init__(self, folder, *sizes):
        self.folder, self.sizes, self.alive = folder, sizes, set()
        self.owners = {}
        self.start([])

    def start(self, pods, lingering=()):
        self.guard = Guard("a", RecordStore(self.folder), BestFit())
        self.guard.list_pods(pods)
        self.guard.recover(lingering)
        self.guard.cards = cards(*self.sizes)
        self.settle()

    def settle(self):
        self.guard.settle(self.guard.departed() - self.alive)

    def see(self, arriving):
        self.guard.see_pod(arriving)
        self.settle()
        return arriving

    def state(self, known):
        record = self.guard.records[known.metadata.uid]
        return [grant.index for grant in record.grants], record.waiting

    def turns(self, listing, slots=1):
        guard = self.guard
        found = identity.turns(listing, self.owners, guard.pods.values(), guard.records, slots)
        return [(turn.pod.name, turn.container) for turn in found]

    def verify(self, listing, slots):
        guard = self.guard
        found = identity.verify(listing, self.owners, guard.pods.values(), guard.records, slots)
        return [record.pod for record in found]

    def admission(self, api, list_pods):
        kubelet = Mock(Kubelet, list_pods=list_pods, slot_owners=lambda: self.owners)
        return Admission(api, self.guard, None, kubelet, None)

    def identify(self, api, list_pods):
        return asyncio.run(self.admission(api, list_pods).identify(1))


@pytest.fixture
def agent(tmp_path):
    return Agent(tmp_path / "agent", 8000, 8000)


def on_card_0(name, *containers, **options):
    """As bound by a scheduler that thinks the node is empty."""
    return Scheduler(node(8000, 8000)).run(pod(name, *containers, **options))


def started(running):
    running.status.start_time = "2026-01-01T00:00:00Z"
    running.status.container_statuses = [ContainerStatus("containerd://1")]
    return running


def test_an_assignment_that_would_oversell_is_moved_or_held(agent):
    pods = [agent.see(on_card_0(name, 5000)) for name in "pqr"]
    assert [agent.state(each) for each in pods] == [([0], False), ([1], False), ([0], True)]
    agent.guard.forget_pod(pods[0])
    agent.settle()
    assert agent.state(pods[2]) == ([0], False)


def test_room_is_kept_while_a_deleted_pods_processes_live(agent):
    old = agent.see(on_card_0("old", 8000))
    agent.alive.add(old.metadata.uid)
    agent.guard.forget_pod(old)
    new = agent.see(on_card_0("new", 1000))
    assert agent.state(new) == ([0], True)

    published = agent.guard.lingering()
    assert [each.pod for each in published] == ["default/old"]
    shutil.rmtree(agent.folder)
    agent.start([new], published)
    assert agent.state(new) == ([0], True)
    agent.alive.clear()
    agent.settle()
    assert (agent.state(new), agent.guard.lingering()) == (([0], False), ())


def test_a_running_pod_with_no_record_and_no_assignment_stops_all_grants(agent):
    agent.start([started(bound(pod("mystery", 1000), "a"))])
    new = agent.see(on_card_0("new", 100))
    assert agent.state(new)[1]
    assert "default/mystery" in agent.guard.why_waiting(agent.guard.records[new.metadata.uid])


@pytest.mark.parametrize("second", [A, A | B])
def test_two_pods_to_which_kubelet_gave_one_slot_both_start(agent, second):
    pods = [on_card_0("p", 1000), on_card_0("q", container(memory=2000, gpu=len(second)))]
    listing = {}
    for each, slots in zip(map(agent.see, pods), (A, second), strict=True):
        sharers = identity.holders_of(listing, slots)
        agent.guard.note_slots(each.metadata.uid, {"main": slots}, sharers)
        listing[each.full_name] = {"main": slots}
    assert agent.verify(listing, A) == agent.verify(listing, second) == list(listing)
    listing["default/p"] = {"main": A | {"slot-c"}}
    with pytest.raises(Refusal, match="default/p was mistaken"):
        agent.verify(listing, second)


def test_a_pod_is_not_failed_because_kubelet_was_paused_while_we_asked_it(agent, monkeypatch):
    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._ALLOCATE_SECONDS", 0.05)
    waiting, delays = agent.see(on_card_0("p", 1000)), [3600, 0]

    class Api:
        async def get_pod(self, *_):
            return waiting

    async def list_pods():
        await asyncio.sleep(delays.pop(0))
        return {"default/p": {"main": frozenset()}}

    assert agent.identify(Api(), list_pods).pod == waiting


def test_a_kubelet_that_is_gone_is_not_waited_for(agent, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._ALLOCATE_SECONDS", 0.05)
    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._AFTER_PAUSE_SECONDS", 0.05)
    admission = Admission(
        None, agent.guard, None, Kubelet(tmp_path, tmp_path / "device-plugins"), None
    )
    with pytest.raises(Refusal, match="cannot tell"):
        asyncio.run(admission.identify(1))


def test_a_corrupt_record_is_rebuilt_and_a_newer_one_is_left_alone(agent):
    running = started(on_card_0("p", 1000))
    agent.start([running])
    (path,) = agent.folder.glob("pods/*/record.json")
    path.write_text("{")
    agent.start([running])
    assert agent.state(running) == ([0], False)
    path.write_text('{"version": 2}')
    with pytest.raises(NewerFormat, match="upgrade gpuslice"):
        agent.start([running])
    assert path.read_text() == '{"version": 2}'


def test_a_newer_assignment_or_inventory_is_refused_and_never_written_over(agent, caplog):
    written = []

    class Api:
        async def annotate(self, path, uid, annotations):
            written.extend(annotations)

        async def patch(self, path, body):
            pass

    known, new = agent.see(on_card_0("known", 1000)), on_card_0("new", 1000)
    machine = kube_node(node(8000))
    for metadata, key in ((known, ASSIGNMENT), (new, ASSIGNMENT), (machine, INVENTORY)):
        metadata.metadata.annotations[key] = '{"version": 2}'
    with pytest.raises(Refusal, match=r"version 2.*upgrade gpuslice"):
        agent.guard.record_for(agent.see(new))
    publisher = Publisher(Api(), agent.guard)
    publisher.see_node(machine)
    asyncio.run(publisher.publish())
    assert (written, caplog.text.count("upgrade gpuslice")) == ([], 2)
    known.metadata.annotations[ASSIGNMENT] = machine.metadata.annotations[INVENTORY] = "{"
    asyncio.run(publisher.publish())
    assert written == [INVENTORY, ASSIGNMENT]


def test_a_held_whole_card_follows_what_is_bookable(agent):
    agent.guard.cards = cards(8000, unmanaged_mib=10)
    first, held = (agent.see(bound(pod(name, container(gpu=1)), "a")) for name in "pq")
    agent.guard.cards = (replace(agent.guard.cards[0], unmanaged_mib=30),)
    agent.guard.forget_pod(first)
    agent.settle()
    record = agent.guard.records[held.metadata.uid]
    assert (record.waiting, record.grants[0].memory_mib) == (False, 7970)


def test_containers_are_identified_in_order_with_init_containers_unlisted(agent):
    init = [container("first", 100), container("side", 100, sidecar=True), container("last", 100)]
    uid = agent.see(on_card_0("p", 100, init=init)).metadata.uid
    agent.see(on_card_0("not-at-kubelet-yet", 100))
    listing = {"default/p": {"side": frozenset(), "main": frozenset()}}
    served = {}
    for name in ("first", "side", "last", "main"):
        assert agent.turns(listing) == [("p", name)]
        assert agent.turns(listing, slots=2) == []
        served[name] = A if name == "side" else B
        agent.guard.note_slots(uid, dict(served))
        listing["default/p"].update({name: served[name]} if name in ("side", "main") else {})
    assert agent.turns(listing) == []
    assert agent.verify(listing, B) == ["default/p"]
    assert agent.turns({"default/p": {"side": frozenset(), "main": frozenset()}}) == [
        ("p", "first")
    ]


def test_a_pod_that_was_mistaken_for_another_does_not_start(agent):
    meant, real = agent.see(on_card_0("meant", 100)), agent.see(on_card_0("real", 200))
    agent.guard.note_slots(meant.metadata.uid, {"main": A})
    listing = {"default/real": {"main": A}}
    with pytest.raises(Refusal, match="default/real was mistaken for default/meant"):
        agent.verify(listing, A)
    agent.guard.forget_pod(meant)
    agent.settle()
    with pytest.raises(Refusal, match="mistaken"):
        agent.verify(listing, A)
    agent.guard.note_slots(real.metadata.uid, {"main": A})
    assert agent.verify(listing, A) == ["default/real"]
    with pytest.raises(Refusal, match="no pod"):
        agent.verify(listing, B)


class HungApi:
    async def get_pod(self, namespace, name):
        await asyncio.Event().wait()


@pytest.mark.parametrize("listed", [A, frozenset()], ids=["app", "init"])
def test_a_deleted_pod_does_not_start_on_the_answer_meant_for_its_namesake(agent, listed):
    init = [] if listed else [container("first", 100)]
    uid = agent.see(on_card_0("p", 100, init=init)).metadata.uid
    agent.guard.note_slots(uid, {"main" if listed else "first": A})
    listing = {"default/p": {"main": listed}}
    for owners in ({}, {"slot-a": {uid}}, {"slot-a": {uid, "a sharer that has ended"}}):
        agent.owners = owners
        assert agent.verify(listing, A) == ["default/p"]
    agent.owners = {"slot-a": {"the deleted pod"}}
    with pytest.raises(Refusal, match="an earlier pod named default/p" if listed else "no pod"):
        agent.verify(listing, A)


@pytest.fixture
def answer(agent):
    """Who gets the next Allocate. The first has gone to a deleted pod with p's name."""
    listing = {}

    async def list_pods():
        return listing

    def answer(owners, **listed):
        agent.owners = owners
        listing.clear()
        listing.update({f"default/{name}": {"main": slots} for name, slots in listed.items()})
        turn = asyncio.run(admission.identify(1))
        return turn.pod.name, turn.container

    admission = agent.admission(Mock(get_pod=AsyncMock(side_effect=TimeoutError)), list_pods)
    new = agent.see(on_card_0("p", 100, init=[container("first", 100)]))
    agent.guard.note_slots(new.metadata.uid, {"first": A})
    agent.see(on_card_0("q", 100))
    return answer


@pytest.mark.parametrize("listed", [A, NONE], ids=["with its slots", "refused, or init only"])
def test_a_deleted_namesake_that_is_still_listed_confuses_no_later_answer(answer, listed):
    assert answer({"slot-a": {"the deleted pod"}}, p=listed, q=NONE) == ("q", "main")
    assert answer({}, p=NONE) == ("p", "first")


def test_a_second_wrong_answer_is_forgotten_though_the_checkpoint_has_lost_it(agent, answer):
    assert answer({"slot-a": {"the deleted pod"}}, p=NONE) == ("p", "first")
    uid = next(uid for uid, known in agent.guard.pods.items() if known.name == "p")
    agent.guard.note_slots(uid, {"first": A})
    assert answer({}, p=NONE) == ("p", "first")
    agent.guard.note_slots(uid, {"first": B})
    assert answer({"slot-b": {uid}}, p=NONE) == ("p", "main")


def test_the_owners_of_slots_come_from_kubelets_checkpoint(tmp_path, caplog):
    def owners(entries):
        text = json.dumps({"Data": {"PodDeviceEntries": entries}, "Checksum": 1})
        (kubelet.plugin_folder / "kubelet_internal_checkpoint").write_text(text)
        return kubelet.slot_owners()

    def entry(uid, ids, resource="gpuslice.io/gpu"):
        return {"PodUID": uid, "ContainerName": "c", "ResourceName": resource, "DeviceIDs": ids}

    kubelet = Kubelet(tmp_path, tmp_path / "device-plugins")
    kubelet.plugin_folder.mkdir()
    ours = [entry("p", {"0": ["a"], "1": ["b"]}), entry("q", {"-1": ["a"]})]
    assert owners([*ours, entry("r", {"-1": ["a"]}, "x.y/nic")]) == {"a": {"p", "q"}, "b": {"p"}}
    assert (owners(None), caplog.text) == ({}, "")
    assert owners([{"UID": "p"}]) == {}
    assert "told apart by name alone" in caplog.text


def test_allocate_does_not_need_the_api_server_and_refuses_when_in_doubt(agent):
    agent.see(on_card_0("p", 100))
    agent.see(on_card_0("q", 100))
    listing = {"default/p": {"main": frozenset()}}

    async def list_pods():
        return listing

    assert agent.identify(HungApi(), list_pods).pod.name == "p"
    listing["default/q"] = {"main": frozenset()}
    with pytest.raises(Refusal, match="could be default/p, default/q"):
        agent.identify(HungApi(), list_pods)


@pytest.mark.parametrize(
    "line",
    [
        "4:memory:/kubepods/besteffort/pod{dashes}/8f1c",
        "0::/../../kubepods-burstable.slice/kubepods-burstable-pod{bars}.slice/cri-containerd-1.scope",
        "0::/kubepods/pod{other}/1/kubepods/pod{dashes}/2",
        "0::/kubepods/pod{dashes}/1/kubepods/pod{other}/2",
        "0::/kubepods/pod{other}/1/kubepods/pod{dashes}/2/kubepods/pod{other}/3",
    ],
)
def test_a_process_is_traced_to_its_pod_whatever_cluster_is_above_or_below(line):
    uid = "28bd99d0-da3c-48f3-b341-9222e47af869"
    text = line.format(dashes=uid, bars=uid.replace("-", "_"), other=uid.replace("2", "0"))
    assert CardUser(text).pod({uid}) == uid
    assert CardUser("0::/system.slice/podman.service").pod({uid}) is None


@pytest.mark.parametrize("for_now", [cards(8000, unmanaged_mib=7000), ()])
def test_a_passing_condition_holds_a_pod_and_does_not_fail_it(agent, for_now):
    agent.guard.cards = for_now
    held = agent.see(on_card_0("p", 5000))
    assert agent.state(held) == ([0], True)
    held.metadata.annotations["gpuslice.io/note"] = "added while it waits"
    agent.guard.cards = cards(8000)
    agent.settle()
    assert agent.state(held) == ([0], False)


def test_allocate_finds_a_pod_that_the_watch_has_not_delivered(agent):
    late = on_card_0("late", 100)

    class Api(HungApi):
        async def list(self, path, shape, selector):
            return [late], "1"

    async def list_pods():
        return {"default/late": {"main": frozenset()}}

    assert agent.identify(Api(), list_pods).pod is late


def test_resizing_is_offered_only_after_the_pods_that_cannot_follow_are_marked(agent):
    written = []

    class Api:
        async def annotate(self, path, uid, annotations):
            written.extend(annotations.values())

    record = agent.guard.records[agent.see(on_card_0("old", 1000)).metadata.uid]
    agent.guard.update(replace(record, limits_inode=None))
    publisher = Publisher(Api(), agent.guard)
    publisher.see_node(kube_node(node(8000), resizes=False))
    for _ in range(2):
        asyncio.run(publisher.publish())
    marks = [word for text in written for word in ("fixed", "resizes") if f'"{word}":true' in text]
    assert marks == ["fixed", "resizes"]
