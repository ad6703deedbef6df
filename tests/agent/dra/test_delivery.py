"""Cards that a pod asks for with limits, and gets by claim."""

import asyncio
import shutil
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest
from msgspec.structs import replace

from gpuslice.agent.container.injection import ByDevices
from gpuslice.agent.device_plugin.allocate import Admission
from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.grants.guard import Refusal
from gpuslice.kube.annotations import ASSIGNMENT
from tests.agent.dra.harness import CARDS, delivered, running, until, using
from tests.builders import asking, container, pod


async def test_each_container_gets_its_own_limit_with_no_call_to_the_api_server(node):
    await node.start()
    init = [container("setup", 3000), container("side", 500, sidecar=True)]
    node.see(delivered("p", container("main", 1000), container("plain"), init=init, card=1))
    prepared = await node.prepare("p")
    assert {each.request_names[0] for each in prepared.devices} == {"setup", "side", "main"}
    limits = [node.inside(prepared, name) for name in ("setup", "side", "main")]
    assert limits == [(1, 3000), (1, 500), (1, 1000)]
    assert not {kind for _, kind in node.server.calls} & {"pods", "resourceclaims"}


async def test_the_spec_has_all_that_the_device_plugin_answers(node):
    node.injection = ByDevices(node.kubelet)
    node.cards = tuple(replace(card, minor=card.index + 4) for card in CARDS)
    await node.start()
    made = node.see(delivered("p", asking({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 1000})))
    edits = node.edits(await node.prepare("p"), "main")
    record = node.guard.records[made.metadata.uid]
    answer = node.provision.containers.describe(record, "main", {}, node.cards)
    assert [each["path"] for each in edits["deviceNodes"]] == answer.devices
    assert "/dev/nvidia4" in answer.devices
    assert {each["containerPath"]: "ro" in each["options"] for each in edits["mounts"]} == {
        each.container_path: each.read_only for each in answer.mounts
    }
    assert all("nosuid" in each["options"] for each in edits["mounts"])
    assert {"NVIDIA_VISIBLE_DEVICES=void", "CUDA_DEVICE_MEMORY_LIMIT_0=1000m"} <= set(edits["env"])


async def test_the_guard_moves_or_holds_a_pod_and_nudges_it_once_there_is_room(node):
    await node.start()
    first = node.see(*(delivered(name, 5000) for name in "pqr"))
    p, q, r = await asyncio.gather(*map(node.prepare, "pqr"))
    assert (node.inside(p), node.inside(q)) == ((0, 5000), (1, 5000))
    assert "starts when there is room" in r.error
    assert not r.devices
    node.alive.add(first.metadata.uid)
    await node.unprepare("p")
    node.end(first)
    assert "starts when there is room" in (await node.prepare("r")).error
    node.alive.clear()
    node.settle()
    await until(lambda: "r" in node.server.nudged)
    assert node.inside(await node.prepare("r")) == (0, 5000)
    await until(lambda: len(list(node.cdi.iterdir())) == 2)
    assert node.inside(p) is None


async def test_nothing_in_the_claim_counts(node):
    await node.start()
    made = node.see(delivered("p", 1000))
    node.server.allocate("p", [made], "gpu-1")  # as when kube-scheduler has replaced ours
    assert (node.inside(await node.prepare("p")), node.booked()) == ((0, 1000), [1000, 0])
    assert "no pod on a" in (await node.prepare("p", namespace="other")).error


async def test_a_pod_that_names_anothers_claim_neither_gets_nor_changes_it(node):
    await node.start()
    owner = running(node.see(delivered("p", 1000)))
    copy = node.see(delivered("copy", 2000, card=1, claim="p"))
    node.server.allocate("p", [owner], "any")
    prepared = await node.prepare("p")
    await node.stop()
    shutil.rmtree(node.cdi)
    await node.start()
    assert await until(lambda: node.inside(prepared)) == (0, 1000)
    node.server.allocate("p", [owner, copy], "any")
    assert "copy and p each have cards" in (await node.prepare("p")).error
    node.server.claims["p"]["metadata"]["uid"] = "newer"
    assert "replaced" in (await node.prepare("p")).error


async def test_a_pod_is_found_though_the_watch_has_not_shown_it(node):
    await node.start()
    node.server.pods["p"] = made = delivered("p", 1000)
    node.server.allocate("p", [made], "any")
    made.spec.node_name = "b"
    assert "no pod on a" in (await node.prepare("p")).error
    made.spec.node_name = "a"
    assert node.inside(await node.prepare("p")) == (0, 1000)


async def test_a_container_restarts_while_the_agent_is_down(node):
    await node.start()
    node.see(delivered("p", 1000))
    prepared = await node.prepare("p")
    await node.stop()
    assert node.inside(prepared) == (0, 1000)


@pytest.mark.parametrize("agent_is_down", [False, True])
@pytest.mark.parametrize("lost", ["spec", "disk", "spec and disk"])
async def test_what_an_answer_names_is_restored_with_no_new_call(node, lost, agent_is_down):
    await node.start()
    made = node.see(delivered("p", 1000, card=1))
    prepared = await node.prepare("p")
    node.see(running(made))
    if agent_is_down:
        await node.stop()
    if "spec" in lost:
        shutil.rmtree(node.cdi)
    if "disk" in lost:
        node.store.remove_others(())
        shutil.rmtree(node.state)
    assert node.inside(prepared) is None
    if agent_is_down:
        await node.start(register=False)
    assert await until(lambda: node.inside(prepared)) == (1, 1000)


async def test_a_cancelled_prepare_is_followed_by_a_nudge_and_can_be_repeated(node, monkeypatch):
    monkeypatch.setattr("gpuslice.agent.dra.nudges._NEW_POD_SECONDS", 3600)
    await node.start()
    made = delivered("p", 1000)
    del made.metadata.annotations[ASSIGNMENT]
    node.see(made)
    node.server.patches.clear()
    call = asyncio.create_task(node.prepare("p"))
    await until(lambda: node.plugin._nudges._under_way)
    call.cancel()
    await until(lambda: not node.plugin._nudges._under_way)
    node.server.patches.set()
    await until(lambda: node.server.nudged == ["p"])
    first, second = await asyncio.gather(node.prepare("p"), node.prepare("p"))
    assert first == second
    assert (node.inside(first)[1], sum(node.booked())) == (1000, 1000)


async def test_a_pod_with_a_claim_is_never_taken_for_the_one_that_kubelet_admits(node):
    await node.start()
    init = [container("setup", 1000)]
    node.server.pods["p"] = running(delivered("p", 1000, init=init))
    await node.stop()
    await node.start()  # its record is rebuilt, so it may have been given any slots
    old_way = node.see(pod("old-way", 1000, nodeName="a"), using("joiner", "p"))
    listing = {f"default/{name}": {"main": frozenset()} for name in node.server.pods}
    kubelet = Mock(Kubelet, list_pods=AsyncMock(return_value=listing), slot_owners=dict)
    admission = Admission(node.api, node.guard, node.provision, kubelet, lambda _: None)
    assert (await admission.identify(1)).pod == old_way
    with pytest.raises(Refusal, match="no pod on this node"):
        await admission.pre_start(frozenset({"slot"}))
    handover = await admission.allocate(frozenset({"slot"}))
    assert all(Path(each.host_path).is_relative_to(node.kubelet) for each in handover.mounts)


@pytest.mark.parametrize("disk_is_wiped", [False, True])
async def test_a_pod_that_names_anothers_claim_does_not_keep_its_card(node, disk_is_wiped):
    await node.start()
    owner = running(node.see(delivered("p", 5000), using("stranger", "p")))
    await node.stop()
    if disk_is_wiped:
        node.store.remove_others(())
    await node.start()
    assert node.booked() == [5000, 0]
    node.end(owner)
    assert (node.booked(), node.guard.records) == ([0, 0], {})
