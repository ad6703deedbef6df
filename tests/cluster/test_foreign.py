"""Pods that another system placed, as the scheduler and the agent count them."""

import asyncio
import os

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.agent import processes
from gpuslice.agent.cards.inventory import without_tenants
from gpuslice.agent.grants.guard import Refusal
from gpuslice.agent.grants.takeover import Takeover
from gpuslice.agent.publisher import Publisher
from gpuslice.core.model.cards import Node
from gpuslice.core.model.units import MIB
from gpuslice.dialects.labels import node_labels
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.kube.annotations import read_assignment
from gpuslice.kube.objects import KubeNode
from tests.agent.test_guard import Agent, on_card_0
from tests.builders import asking, cards, kube_node, mig_node, node, pod
from tests.dialects.others import (
    aliyun,
    by_aliyun,
    by_hami,
    by_kai,
    by_koordinator,
    by_tencent,
    by_volcano,
    created,
    hami,
    kai,
    kai_container,
    kai_reservation,
    koordinator,
    nvidia,
    running,
    tencent,
    their_node,
    typed,
    volcano,
    written,
)
from tests.scheduler.harness import Scheduler

FIRST, SECOND = (card.uuid for card in cards(8000, 8000))
ON_SECOND_CARD = {
    "hami": [by_hami(hami("old", 5120, cards=1), f"{SECOND},NVIDIA,5120,0:;")],
    "kai": [by_kai(kai("old", memory=5120), "g"), kai_reservation("g", SECOND)],
    "early kai": [by_kai(kai("old", memory=5120), "g"), kai_reservation("g", "1")],
    "tencent": [by_tencent(tencent("old", 10, 20), 1)],
    "aliyun": [by_aliyun(aliyun("old", 5), 1)],
    "kai 0.18": [by_kai(kai_container("old", request="1Gi", limit="5Gi", given=SECOND), "g")],
    "volcano": [by_volcano(volcano("old", vgpu_memory=5120), f"{SECOND},NVIDIA,5120,0:")],
    "early volcano": [by_volcano(volcano("old", gpu_memory=5120), 1)],
    "koordinator": [by_koordinator(koordinator("old", gpu=64), 1, 5120, 64)],
}
ON_UNKNOWN_CARD = [
    running(nvidia("old")),
    running(hami("old", 100)),
    running(nvidia("old"), labels={"runai-gpu-group": "no-reservation-for-all-that"}),
    by_hami(hami("old", 100), "GPU-gone,NVIDIA,100,0:;"),
    by_hami(hami("old", 100), "garbled"),
    by_hami(hami("old", 100, cards=2), f"{SECOND},NVIDIA,100,0:;"),
    by_kai(kai("old", memory=100), "no-reservation"),
    running(kai("old", fraction="half")),
    by_tencent(tencent("old", 10, 1), 7),
    running(kai_container("old", request="1Gi")),
    running(volcano("old", vgpu_number=1)),
    by_volcano(volcano("old", vgpu_number=2, vgpu_memory=9), f"{SECOND},NVIDIA,9,0:"),
    by_volcano(volcano("old", vgpu_memory=9), "garbled"),
    by_volcano(volcano("old", gpu_number=2), 1),
    by_volcano(volcano("old", gpu_memory=9), 7),
    running(koordinator("old", gpu=50)),
    by_koordinator(koordinator("old", gpu=50), -1, 4000, 50),
    by_koordinator(koordinator("old", gpu=50), 7, 4000, 50),
    by_aliyun(aliyun("old", 1), -1),
    running(written("old", {"aliyun.com/gpu-core.percentage": 30})),
]


@pytest.mark.parametrize("system", ON_SECOND_CARD)
@pytest.mark.parametrize("node_first", [True, False])
def test_the_scheduler_books_them_by_their_records(system, node_first):
    machine = node(8000, 8000)
    scheduler = Scheduler(*[machine] * node_first)
    pods = [typed(raw) for raw in ON_SECOND_CARD[system]]
    for each in pods:
        scheduler.reservations.see_pod(each)
    scheduler.reservations.see_node(kube_node(machine))
    scheduler.names = ["a"]
    assert scheduler.booked() == [0, 5120]
    scheduler.run(pod("first", 5000))
    assert scheduler.filter(second := pod("second", 5000)) == []
    pods[0].status.phase = "Succeeded"
    scheduler.reservations.see_pod(pods[0])
    assert scheduler.filter(second) == ["a"]


def test_a_list_finds_them_and_frees_those_that_it_lacks():
    scheduler = Scheduler(node(8000, 8000))
    pods = [typed(raw) for system in ("kai", "aliyun") for raw in ON_SECOND_CARD[system]]
    scheduler.list_pods(pods, 0)
    assert scheduler.booked() == [0, 10240]
    scheduler.list_pods(pods[:2], 0)
    scheduler.wait(10)
    assert scheduler.booked() == [0, 5120]


@pytest.mark.parametrize("raw", ON_UNKNOWN_CARD)
def test_one_on_an_unknown_card_closes_its_node_at_both_guards(raw, tmp_path):
    scheduler = Scheduler(node(8000, 8000))
    scheduler.reservations.see_pod(typed(raw))
    assert scheduler.filter(pod("p", 1)) == []
    assert "default/old on a" in scheduler.reason
    agent = Agent(tmp_path, 8000, 8000)
    agent.see(typed(raw))
    assert agent.state(agent.see(on_card_0("p", 1)))[1] is True


@pytest.mark.parametrize("phase", ["Running", "Succeeded"])
def test_one_that_has_gone_stays_gone_and_a_group_goes_unknown_with_its_reservation(phase):
    scheduler = Scheduler(node(8000, 8000))
    share, reservation, other = map(typed, ON_SECOND_CARD["kai"] + ON_SECOND_CARD["aliyun"])
    scheduler.list_pods([share, reservation, other], 0)
    other.status.phase = reservation.status.phase = phase
    scheduler.reservations.forget_pod(other)
    scheduler.reservations.forget_pod(reservation)
    scheduler.wait(10)
    assert (scheduler.booked(), scheduler.filter(pod("p", 1))) == ([0, 0], [])
    scheduler.reservations.forget_pod(share)
    scheduler.wait(10)
    assert (scheduler.booked(), scheduler.filter(pod("p", 1))) == ([0, 0], ["a"])


def test_all_of_hamis_cores_keep_the_card_and_kais_init_container_its_share():
    early = kai("early", memory=3000, container="first")
    early["spec"]["initContainers"] = [asking({}, "first")]
    alone = by_hami(hami("alone", 100, cores=100), f"{FIRST},NVIDIA,100,100:;")
    scheduler = Scheduler(node(8000, 8000))
    scheduler.list_pods(map(typed, [alone, by_kai(early, "g"), kai_reservation("g", SECOND)]), 0)
    assert (scheduler.booked(), scheduler.filter(pod("p", 5001))) == ([100, 3000], [])


def test_with_one_card_the_card_is_known():
    scheduler = Scheduler(node(8000))
    scheduler.reservations.see_pod(typed(running(hami("old", 5000))))
    assert (scheduler.booked(), scheduler.filter(pod("p", 3000))) == ([5000], ["a"])


def test_tencent_and_aliyun_number_cards_by_their_device_files():
    swapped = tuple(replace(card, minor=1 - card.index) for card in cards(8000, 8000))
    scheduler = Scheduler(Node("a", swapped))
    scheduler.list_pods(map(typed, ON_SECOND_CARD["tencent"] + ON_SECOND_CARD["aliyun"]), 0)
    assert scheduler.booked() == [10240, 0]


def test_annotations_alone_neither_shrink_a_booking_nor_make_one():
    scheduler = Scheduler(node(8000, 8000))
    scheduler.reservations.see_pod(typed(by_hami(hami("edited", 5000), f"{SECOND},NVIDIA,1,0:;")))
    plain = written("plain", schedulerName="default-scheduler")
    scheduler.reservations.see_pod(typed(by_hami(plain, f"{FIRST},NVIDIA,8000,0:;")))
    assert (scheduler.booked(), scheduler.filter(pod("p", 8000))) == ([0, 5000], ["a"])


@pytest.mark.parametrize("system", ON_SECOND_CARD)
def test_the_agent_counts_them_until_their_processes_end(system, tmp_path):
    agent = Agent(tmp_path, 8000, 8000)
    old, *_ = [agent.see(typed(raw)) for raw in ON_SECOND_CARD[system]]
    first, second = (agent.see(on_card_0(name, 5000)) for name in "pq")
    assert (agent.state(first), agent.state(second)[1]) == (([0], False), True)

    agent.guard.forget_pod(first)
    agent.guard.forget_pod(second)
    agent.alive.add(old.metadata.uid)
    agent.guard.forget_pod(old)
    agent.settle()
    assert [each.grants[0].memory_mib for each in agent.guard.lingering()] == [5120]
    agent.alive.clear()
    agent.settle()
    assert agent.guard.lingering() == ()


def test_their_memory_is_not_counted_twice(tmp_path, monkeypatch):
    agent = Agent(tmp_path, 8000)
    old = agent.see(typed(running(nvidia("old"))))
    reading = Reading(cards(8000)[0], 7000 * MIB, {os.getpid(): 7000 * MIB})
    monkeypatch.setattr(processes.CardUser, "pod", lambda *_: old.metadata.uid)
    # As after a survey that did not know the pod yet.
    agent.guard.cards = cards(8000, unmanaged_mib=7000)
    assert without_tenants([reading], agent.guard, {})[0].unmanaged_mib == 0
    agent.guard.list_pods([])
    agent.settle()
    assert without_tenants([reading], agent.guard, {})[0].unmanaged_mib == 7000


def test_kubelet_tells_which_cards_nvidias_plugin_gave(tmp_path):
    agent = Agent(tmp_path, 8000, 8000)
    old = agent.see(typed(running(nvidia("old"))))
    for devices in ({"nvidia.com/gpu": {f"{SECOND}::3"}}, {}):
        agent.guard.foreign_pods.see_devices({"default/old": {"main": devices}})
        inventory = agent.guard.inventory()
        assert inventory.held_resources == tuple(devices)
        scheduler = Scheduler(machine := node(8000, 8000))
        scheduler.reservations.see_pod(old)
        scheduler.reservations.see_node(kube_node(machine, located=inventory.located))
        assert (scheduler.booked(), scheduler.filter(pod("p", 8000))) == ([0, 8000], ["a"])


@pytest.mark.parametrize(
    ("init_cards", "phase", "is_open"),
    [(1, "Pending", True), (2, "Pending", False), (2, "Running", True)],
)
def test_an_init_container_with_cards_of_its_own_counts_while_it_may_run(
    init_cards, phase, is_open
):
    old = typed(running(nvidia("old", init=[asking({"nvidia.com/gpu": init_cards}, "first")])))
    old.status.phase = phase
    scheduler = Scheduler(machine := node(8000, 8000))
    scheduler.reservations.see_node(
        kube_node(machine, located={old.metadata.uid: {"main": (FIRST,)}})
    )
    scheduler.reservations.see_pod(old)
    assert bool(scheduler.filter(pod("p", 8000))) == is_open


def test_a_held_pod_whose_request_became_unreadable_does_not_stop_the_agent(tmp_path):
    agent = Agent(tmp_path, 8000)
    first, held = (agent.see(on_card_0(name, 5000)) for name in "pq")
    held.metadata.annotations["gpu-memory"] = "high"
    agent.guard.forget_pod(first)
    agent.settle()
    with pytest.raises(Refusal, match="gpu-memory"):
        agent.guard.why_waiting(agent.guard.records[held.metadata.uid])


@pytest.mark.parametrize("trace", ["listed", "held"])
def test_a_pod_that_kubelet_would_fail_waits_until_the_old_resource_has_gone(trace):
    scheduler = Scheduler(machine := node(8000))
    stale = kube_node(machine, held_resources=("nvidia.com/gpu",) * (trace == "held"))
    stale.status.allocatable = {"nvidia.com/gpu": "0"} if trace == "listed" else {}
    scheduler.reservations.see_node(stale)
    waiting = created(hami("p", 1000, cards=1))
    assert scheduler.filter(waiting) == []
    assert "1 node whose kubelet still has nvidia.com/gpu" in scheduler.reason
    assert scheduler.filter(created(kai("other", memory=1000))) == ["a"]
    scheduler.reservations.see_node(kube_node(machine))
    assert scheduler.woken() == [waiting]


class Patches(list):
    async def patch(self, path, body):
        self.append(body)


@pytest.mark.parametrize(
    ("capacity", "pods", "devices", "removed"),
    [
        ("0", [], {}, True),
        ("2", [], {}, False),
        ("0", [running(nvidia("old"))], {}, False),
        ("0", [], {"default/old": {"main": {"nvidia.com/gpu": {"x"}}}}, False),
    ],
)
def test_the_agent_removes_a_resource_only_once_kubelet_is_done_with_it(
    tmp_path, capacity, pods, devices, removed
):
    agent, patches = Agent(tmp_path, 8000), Patches()
    agent.guard.list_pods(map(typed, pods))
    raw = their_node(capacity={"nvidia.com/gpu": "0", "example.com/other": "0"})
    raw["status"]["capacity"] = {"nvidia.com/gpu": capacity, "example.com/other": "0"}

    async def list_devices():
        return devices

    seen = msgspec.convert(raw, KubeNode)
    agent.guard.foreign_pods.kube_node = lambda: seen
    asyncio.run(Takeover(patches, agent.guard.foreign_pods, list_devices).look())
    gone = {"nvidia.com/gpu": None}
    assert [each["status"] for each in patches] == [
        {"capacity": gone, "allocatable": gone}
    ] * removed


def test_the_agent_updates_its_own_labels_and_leaves_anyone_elses(tmp_path):
    class Api(Patches):
        async def annotate(self, path, uid, annotations):
            pass

    agent, api = Agent(tmp_path, 8000), Api()
    publisher = Publisher(api, agent.guard)
    publisher.labels = node_labels(cards(4000, 4000, model="Old", capability=(7, 5)))
    seen = their_node(labels={"count": 2, "memory": 4000, "product": "Theirs", "family": "turing"})
    publisher.see_node(msgspec.convert(seen, KubeNode))
    asyncio.run(publisher.publish())
    assert api[0]["metadata"]["labels"] == {
        "nvidia.com/gpu.count": "1",
        "nvidia.com/gpu.memory": "8000",
        "nvidia.com/gpu.family": None,
        "nvidia.com/mig.strategy": "none",
    }


def test_kai_422_a_guests_mig_instances_count_once_kubelet_has_said_which(tmp_path):
    machine = mig_node(["1g.5gb"] * 5, ["1g.5gb"] * 5)
    two = {"nvidia.com/mig-1g.5gb": 2}
    agent, scheduler = Agent(tmp_path), Scheduler(machine)
    agent.guard.cards = machine.cards
    old = agent.see(typed(running(written("old", two))))
    scheduler.reservations.see_pod(old)
    early = pod("early", asking(two))
    assert scheduler.filter(early) == []
    scheduler.delete(early)

    unlocated = agent.see(typed(running(written("brief", two))))
    agent.guard.forget_pod(unlocated)
    assert agent.guard.lingering() == ()

    its = {each.devices[0] for each in machine.cards[1].instances[:2]}
    agent.guard.foreign_pods.see_devices({"default/old": {"main": {"nvidia.com/mig-1g.5gb": its}}})
    scheduler.reservations.see_node(kube_node(machine, located=agent.guard.inventory().located))
    ours = [scheduler.run(pod(name, asking(two))) for name in "pqrs"]
    assert scheduler.filter(pod("late", asking(two))) == []
    given = {g.mig.devices[0] for each in ours for g in read_assignment(each).grants}
    assert (len(given), given & its) == (8, set())


def test_a_guest_on_a_mig_card_whose_instance_is_unknown_closes_the_mig_cards():
    scheduler = Scheduler(machine := mig_node(["3g.20gb"] * 2))
    record = f"{machine.cards[0].uuid}[1-0],NVIDIA,20480,0:;"
    scheduler.reservations.see_pod(typed(by_hami(hami("old", 20000), record)))
    assert scheduler.filter(pod("p", asking({"nvidia.com/mig-3g.20gb": 1}))) == []
    assert "default/old" in scheduler.reason


def test_two_guests_on_compute_instances_of_one_gpu_instance_count_once():
    (card,) = mig_node(["3g.20gb"]).cards
    split = replace(card, instances=(replace(card.instances[0], devices=("MIG-a", "MIG-b")),))
    foreign_pods = [
        typed(running(written(name, {"nvidia.com/mig-1c.3g.20gb": 1}))) for name in "ab"
    ]
    scheduler = Scheduler(machine := Node("a", (split,)))
    located = {each.metadata.uid: {"main": (f"MIG-{each.name}",)} for each in foreign_pods}
    scheduler.reservations.see_node(kube_node(machine, located=located))
    for each in foreign_pods:
        scheduler.reservations.see_pod(each)
    assert (scheduler.booked(), scheduler.reservations.ledger.state("a").cards[0].oversold) == (
        [19968],
        False,
    )
