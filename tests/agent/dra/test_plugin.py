"""Registration and what follows it, and the agent's end."""

import asyncio
import json
import math
from contextlib import suppress

import pytest
from msgspec.structs import replace

from gpuslice.agent.dra.nudges import Nudges
from gpuslice.agent.grants.guard import Refusal
from gpuslice.kube.annotations import INVENTORY
from tests.agent.dra.harness import CARDS, delivered, running, until, using
from tests.builders import cards
from tests.views.doctor.hosts import CONFIG


async def test_waiting_pods_are_nudged_after_each_registration_and_never_before(node, monkeypatch):
    monkeypatch.setattr("gpuslice.agent.dra.nudges._MOST_PAUSE_SECONDS", 0)  # so once each time
    ending = running(delivered("ending", 1000))
    ending.metadata.deletion_timestamp = "2026-01-01T00:00:00Z"
    pods = [delivered("waits", 1000), running(delivered("runs", 1000)), ending, using("j", "c")]
    node.server.pods = {each.name: each for each in pods}
    await node.start(register=False)
    await node.register("not yet")
    await node.unprepare("none")
    assert not {"PATCH", "POST"} & {method for method, _ in node.server.calls}
    for times in (1, 2):
        await node.register()
        await until(lambda: len(node.server.nudged) >= 3 * times)  # noqa: B023
        assert sorted(node.server.nudged) == sorted(["ending", "j", "waits"] * times)


async def test_nudges_back_off_and_end_once_the_pod_is_prepared(node):
    await node.start(register=False)
    now = 0
    nudges = Nudges(node.api, node.guard, lambda: now)
    nudges.see_registration(True)
    node.see(delivered("slow", 1000), delivered("quick", 1000), using("nic", "other"))
    with nudges.preparing(("default", "quick")):
        pass
    times = []
    while now < math.inf:
        before, pause = len(node.server.nudged), await nudges.step()
        times += [now] * (len(node.server.nudged) - before)
        now += pause
    assert (times, set(node.server.nudged)) == ([10, 12, 16, 24, 40, 72], {"slow"})

    now, node.server.nudged = 100, []
    with suppress(Refusal), nudges.preparing(("default", "other")):
        raise Refusal
    now += await nudges.step()
    await nudges.step()
    assert (now, node.server.nudged) == (102, ["nic"])


async def test_a_status_that_still_says_running_after_a_reboot_only_delays_the_nudge(node):
    node.server.pods["p"] = made = running(delivered("p", 1000))
    await node.start()
    made.status.conditions[0].status = "False"
    node.see(made)
    await until(lambda: node.server.nudged)


async def test_a_stale_socket_is_removed_and_a_lost_one_made_again(node):
    (node.registry / "gpuslice-000000.sock").touch()
    await node.start()
    (first,) = node.sockets()
    first.unlink()
    await until(node.sockets)
    await node.register()
    await node.stop()
    assert node.sockets() == []


async def test_the_inventory_says_claims_once_kubelet_has_registered_us_and_never_flaps(node):
    await node.start(register=False)
    assert node.publisher.claims == (False, "kubelet has not registered the agent's DRA plugin")
    await node.register()
    node.api.annotate = lambda _, __, annotations: asyncio.sleep(0, written.update(annotations))
    written = {}
    await node.publisher.publish()
    assert json.loads(written[INVENTORY])["claims"] is True
    await node.stop()
    node.host.write(CONFIG, "[broken")
    await node.start(register=False)
    assert node.publisher.claims == (True, "")
    await node.register("unsupported version")
    assert node.publisher.claims == (False, "kubelet refuses the DRA plugin: unsupported version")
    await node.register()
    assert "not known whether the runtime has CDI" in node.publisher.claims[1]


@pytest.mark.parametrize(
    ("runtime", "words"), [({"cdi": False}, "CDI is off"), ({"folder": "/x"}, "reads no CDI specs")]
)
async def test_no_pod_starts_without_its_card_on_a_runtime_that_ignores_us(node, runtime, words):
    node.configure_runtime(**runtime)
    node.published = True, ""
    await node.start()
    assert node.publisher.claims[0] is False
    assert words in node.publisher.claims[1]
    node.see(delivered("p", 1000))
    assert words in (await node.prepare("p")).error
    await node.unprepare("p")
    node.configure_runtime()
    await node.register()
    await until(lambda: node.publisher.claims[0])


@pytest.mark.parametrize("wanted", [True, False])
async def test_the_operators_word_takes_the_place_of_the_runtimes_files(node, wanted):
    node.wanted = wanted
    node.configure_runtime(cdi=not wanted)
    await node.start()
    assert node.publisher.claims[0] is wanted


async def test_an_older_cluster_gets_no_socket_and_no_slices(node):
    node.server.serves_dra, node.published = False, (True, "")
    await node.start(register=False)
    await until(lambda: "does not serve resource.k8s.io/v1" in node.publisher.claims[1])
    assert (node.sockets(), len(node.server.calls)) == ([], 1)


async def test_slices_come_back_when_kubelet_deletes_them_and_follow_the_cards(node):
    node.cards = cards(*[8000] * 65)
    await node.start()
    await until(lambda: len(node.server.devices()) == 65)
    node.server.wipe_slices()
    await until(lambda: len(node.server.devices()) == 65)
    assert [each["spec"]["pool"]["resourceSliceCount"] for each in node.server.slices.values()] == [
        2,
        2,
    ]
    node.guard.cards = (replace(CARDS[0], fault="XID 79"), replace(CARDS[1], cordoned=True))
    node.settle()
    await until(lambda: len(node.server.devices()) == 2)
    (only,) = node.server.slices.values()
    assert (only["spec"]["nodeName"], only["spec"]["pool"]["name"]) == ("a", "a")
    assert only["metadata"]["ownerReferences"][0]["uid"] == "node-uid"
    assert [(e["allowMultipleAllocations"], *e["taints"]) for e in only["spec"]["devices"]] == [
        (True, {"key": f"gpuslice.io/{why}", "effect": "NoSchedule"})
        for why in ("unhealthy", "cordoned")
    ]


async def test_with_the_gates_off_an_unhealthy_card_is_left_out_and_nothing_is_rewritten(node):
    node.server.gates = False
    node.cards = (replace(CARDS[0], fault="XID 79"), CARDS[1])
    await node.start()
    await until(node.server.devices)
    assert list(node.server.devices()) == ["gpu-1"]
    assert "requestPolicy" not in json.dumps(node.server.slices)
    await node.stop()
    await node.start()
    await until(lambda: node.plugin._slices._seen)
    assert not await node.plugin._slices.publish()
    assert [call for call in node.server.calls if call[0] != "GET"] == [("POST", "resourceslices")]


def checkpoint(node, *drivers):
    claims = [{"ClaimName": "p", "DriverState": {each: {"Devices": []}}} for each in drivers]
    data = json.dumps({"ClaimInfoStateList": claims}, separators=(",", ":"))
    (node.kubelet / "dra_manager_state").write_text(json.dumps({"data": data, "checksum": 1}))


DELETING = 200, {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}


@pytest.mark.parametrize("answer", [(404, {}), (401, {}), (403, {}), DELETING])
async def test_after_an_uninstall_the_agent_stays_until_its_pods_have_ended(node, answer):
    await node.start()
    node.see(delivered("p", 1000), delivered("late", 1000))
    prepared = await node.prepare("p")
    checkpoint(node, "gpuslice.io", "nic.example.com")
    node.server.daemon_set = answer
    await node.cancel()
    staying = asyncio.create_task(node.plugin.stay_if_uninstalled("gpuslice", "gpuslice-agent"))
    await until(lambda: ("GET", "daemonsets") in node.server.calls)
    assert "uninstalled" in (await node.prepare("late")).error
    assert node.inside(prepared) == (0, 1000)
    await node.unprepare("p")
    assert not staying.done()
    checkpoint(node, "nic.example.com")
    await staying


async def test_an_agent_stays_on_a_node_that_its_daemon_set_has_left_until_that_is_back(node):
    await node.start()
    checkpoint(node, "gpuslice.io")
    elsewhere = {"template": {"spec": {"nodeSelector": {"pool": "other"}}}}
    node.server.daemon_set = 200, {"metadata": {}, "spec": elsewhere}
    await node.cancel()
    staying = asyncio.create_task(node.plugin.stay_if_uninstalled("gpuslice", "gpuslice-agent"))
    await until(lambda: node.server.calls.count(("GET", "daemonsets")) > 1)
    assert not staying.done()
    node.server.daemon_set = 200, {"metadata": {}}
    await staying


async def test_an_agent_that_stays_gives_way_to_a_new_one(node):
    await node.start()
    checkpoint(node, "gpuslice.io")
    node.server.daemon_set = 404, {}
    await node.cancel()
    old = node.plugin
    staying = asyncio.create_task(old.stay_if_uninstalled("gpuslice", "gpuslice-agent"))
    await node.start()
    await staying
    await old.close()
    await node.unprepare("p")


@pytest.mark.parametrize("answer", [(200, {"metadata": {}}), (500, {})])
async def test_a_rollout_is_not_held_up(node, answer):
    await node.start()
    checkpoint(node, "gpuslice.io")
    node.server.daemon_set = answer
    await node.cancel()
    async with asyncio.timeout(30):
        await node.plugin.stay_if_uninstalled("gpuslice", "gpuslice-agent")
