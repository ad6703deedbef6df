"""Claims of a pod's own: with the scheduler's stamp, shared, or allocated by another scheduler."""

import shutil
from types import SimpleNamespace

import pytest

from gpuslice.agent import processes
from gpuslice.agent.cards import inventory
from gpuslice.agent.container.driver_limits import DriverLimits
from gpuslice.agent.usage import meter
from gpuslice.agent.usage.over_limit import Backstop, Eviction
from gpuslice.hardware.driver import cgroups, nvml_mig
from gpuslice.kube.annotations import ASSIGNMENT
from tests.agent.dra.harness import CARDS, container_id, delivered, founder, running, until, using
from tests.builders import mig_node


async def test_each_claim_of_a_pod_carries_its_own_request(node):
    await node.start()
    node.see(founder("p", ("a", "b", "c"), one=1000, two=2000))
    one, two = await node.prepare("one"), await node.prepare("two")
    assert (node.inside(one, "gpu"), node.inside(two, "gpu")) == ((0, 1000), (0, 2000))
    assert node.booked() == [3000, 0]


async def test_a_pod_waits_for_the_card_that_its_allocation_names(node):
    await node.start()
    other = node.see(delivered("other", 5000), founder("p", c=5000), using("joiner", "c"))
    assert "tied to card 0" in (await node.prepare("c")).error
    assert node.booked() == [5000, 0]
    node.end(other)
    await until(lambda: {"p", "joiner"} <= set(node.server.nudged))
    assert node.inside(await node.prepare("c"), "gpu") == (0, 5000)
    lost = founder("lost", d=1000)
    del lost.metadata.annotations[ASSIGNMENT]
    node.see(lost)
    assert "no usable gpuslice.io/assignment" in (await node.prepare("d")).error


async def test_a_shared_claim_lives_until_its_last_pods_processes_have_ended(node):
    await node.start()
    first = running(node.see(founder("p", ("a", "b"), shared=5000, own=1000)))
    joiner = node.see(running(using("joiner", "shared")))
    prepared = await node.prepare("shared")
    node.alive = {first.metadata.uid, joiner.metadata.uid}
    node.end(first)
    (lingering,) = node.guard.lingering()
    assert ([g.memory_mib for g in lingering.grants], node.booked()) == ([1000], [6000, 0])
    node.alive.remove(first.metadata.uid)
    node.settle()
    assert (node.guard.lingering(), node.booked()) == ((), [5000, 0])

    await node.stop()
    shutil.rmtree(node.cdi)  # a reboot
    await node.start()
    assert await node.prepare("shared") == prepared
    assert (node.inside(prepared, "gpu"), node.booked()) == ((0, 5000), [5000, 0])

    await node.unprepare("shared")
    node.end(joiner)
    assert (len(node.guard.lingering()), node.booked()) == (1, [5000, 0])
    node.alive.clear()
    node.settle()
    assert node.booked() == [0, 0]
    await until(lambda: not list(node.cdi.iterdir()))


async def test_after_a_wipe_a_joiners_card_is_booked_again_before_any_other_pods(node):
    await node.start()
    first = node.see(founder("p", c=5000))
    joiners = [node.see(running(using(name, "c"))) for name in ("j1", "j2")]
    node.server.allocate("c", joiners, "gpu-0", mib=5000)
    node.server.allocate("nic", [node.see(running(using("n", "nic")))], "eth", driver="other.io")
    prepared = await node.prepare("c")
    node.end(first)
    await node.stop()
    node.store.remove_others(())
    shutil.rmtree(node.cdi)
    node.server.pods["new"] = delivered("new", 4000)
    await node.start()
    assert "starts when there is room" in (await node.prepare("new")).error
    assert node.booked() == [5000, 0]
    assert await until(lambda: node.inside(prepared, "gpu")) == (0, 5000)


async def test_a_claim_that_comes_back_gets_its_new_allocation(node):
    await node.start()
    first = node.see(founder("p", c=1000))
    await node.prepare("c")
    node.alive.add(first.metadata.uid)
    second = node.see(using("q", "c"))
    node.end(first)
    await node.unprepare("c")
    node.server.allocate("c", [second], "gpu-1", mib=2000)
    assert node.inside(await node.prepare("c"), "gpu") == (1, 2000)
    node.alive = {second.metadata.uid}
    node.settle()
    assert node.booked() == [0, 2000]


async def test_another_schedulers_allocation_is_checked_and_never_oversells(node, monkeypatch):
    monkeypatch.setattr("gpuslice.agent.dra.nudges._MOST_PAUSE_SECONDS", 0)  # no backoff
    await node.start()
    ours = node.see(delivered("ours", 5000))
    theirs = node.see(using("theirs", "share", "whole", containers=("a", "b")))
    node.server.allocate("share", [theirs], "gpu-0", mib=4000)
    node.server.allocate("whole", [theirs], "gpu-1")
    assert "card 0 is short of memory" in (await node.prepare("share")).error
    assert node.inside(await node.prepare("whole"), "gpu") == (1, 8000)
    node.end(ours)
    await until(lambda: "theirs" in node.server.nudged)
    assert node.inside(await node.prepare("share"), "gpu") == (0, 4000)
    assert (node.booked(), node.guard.lingering()) == ([4000, 8000], ())
    node.end(theirs)
    assert node.booked() == [0, 0]


@pytest.fixture
def made(monkeypatch):
    """The instances that the agent makes."""
    made = []
    monkeypatch.setattr(nvml_mig, "exists", lambda _, instance: instance in made)
    monkeypatch.setattr(
        nvml_mig, "ensure", lambda _, new: made.append(new) or [SimpleNamespace(uuid="MIG-new")]
    )
    monkeypatch.setattr(nvml_mig, "destroy", lambda _, old: made.remove(old))
    return made


def definitions(node, device):
    name = device.partition("=")[2]
    return [path for path in node.cdi.glob("gpuslice-mig-*.json") if name in path.read_text()]


async def test_a_shared_instance_keeps_its_name_when_the_disk_is_wiped(node, made):
    node.cards = mig_node("dynamic").cards
    await node.start()
    first, joiner = (running(using(name, "c")) for name in "pq")
    node.server.allocate("c", [node.see(first), joiner], "gpu-0-mig-2g-10gb-0")
    prepared = await node.prepare("c")
    (kept,) = node.edits(prepared, "gpu")["others"]
    node.see(joiner)
    node.end(first)
    await node.stop()
    node.store.remove_others(())
    shutil.rmtree(node.cdi)
    made.clear()
    await node.start()
    await until(lambda: definitions(node, kept))
    assert await node.prepare("c") == prepared


async def test_an_instance_of_a_claim_that_comes_back_is_defined_once(node, made):
    node.cards = mig_node("dynamic").cards
    await node.start()
    for name, start in (("p", 0), ("q", 2)):
        user = node.see(using(name, "c"))
        node.server.allocate("c", [user], f"gpu-0-mig-2g-10gb-{start}")
        (device,) = node.edits(await node.prepare("c"), "gpu")["others"]
        assert len(definitions(node, device)) == 1
        node.alive.add(user.metadata.uid)
        node.end(user)
    assert len(made) == 2


async def test_an_instance_is_made_for_a_claim_and_its_spec_restored(node, made):
    node.cards = mig_node("dynamic").cards
    await node.start()
    for name, place in (("p", "2g-10gb-0"), ("q", "1g-5gb-1")):
        node.server.allocate(name, [node.see(using(name, name))], f"gpu-0-mig-{place}")
    prepared = await node.prepare("p")
    assert "no such instance free" in (await node.prepare("q")).error
    assert [(each.profile, each.start) for each in made] == [("2g.10gb", 0)]
    edits = node.edits(prepared, "gpu")
    (spec,) = node.cdi.glob("gpuslice-mig-*")
    text = spec.read_text()
    assert (edits["mounts"], edits["others"][0].partition("=")[2] in text) == ([], True)
    assert "MIG-new" in text
    spec.unlink()
    await until(spec.exists)


OPAQUE = {"devices": {"config": [{"opaque": {"driver": "gpuslice.io", "parameters": {}}}]}}


@pytest.mark.parametrize(
    ("devices", "fields", "words"),
    [
        (["gpu-7"], {}, "a has no device a/gpu-7"),
        (["gpu-0"], {"pool": "b"}, "a has no device b/gpu-0"),
        (["gpu-0"], {"adminAccess": True}, "adminAccess"),
        (["gpu-0"], {"spec": OPAQUE}, "opaque config"),
        (["gpu-0", "gpu-0"], {"mib": 1000}, "same device twice"),
        (["gpu-0"], {"consumedCapacity": {"memory": "much"}}, "much"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(node, devices, fields, words):
    await node.start()
    node.server.allocate("c", [node.see(using("p", "c"))], *devices, **fields)
    assert words in (await node.prepare("c")).error
    assert node.booked() == [0, 0]


async def test_a_container_cannot_have_two_requests(node):
    await node.start()
    node.server.allocate("c", [node.see(using("p", "c"))], "gpu-0", "gpu-1")
    node.server.claims["c"]["status"]["allocation"]["devices"]["results"][1]["request"] = "more"
    assert "container main uses two GPU requests" in (await node.prepare("c")).error


async def test_the_processes_of_all_who_share_a_claim_are_one_tenants(node, monkeypatch):
    await node.start()
    first = running(node.see(founder("p", ("a", "b"), c=1000)))
    joiner = node.see(running(using("joiner", "c", containers=("worker",))))
    await node.prepare("c")
    places = {1: (first, "a"), 2: (first, "b"), 3: (joiner, "worker")}
    cgroups = {
        pid: f"0::/kubepods/pod{pod.metadata.uid}/{container_id(pod, name)}\n"
        for pid, (pod, name) in places.items()
    }
    monkeypatch.setattr(processes, "card_user", lambda pid: processes.CardUser(cgroups[pid], pid))
    card = SimpleNamespace(
        bytes=dict.fromkeys(places, 400 << 20),
        busy_nanoseconds=dict.fromkeys(places, 0),
        all_busy_nanoseconds=0,
        refresh=lambda: None,
        **dict.fromkeys(("percent_of", "percent_besides", "rivals_of"), lambda _: 0),
    )
    monkeypatch.setattr(meter.activity, "driver_major", lambda: 580)
    monkeypatch.setattr(meter, "CardActivity", lambda _: card)
    backstop = Backstop(node.api, node.guard, 0, Eviction.NONE)
    found = meter.Meter(node.store).measure(backstop._tenants(), CARDS[:1], node.guard.known())
    uid = first.metadata.uid
    assert [(e.pod, e.container, e.used_bytes >> 20) for e in found.usages] == [(uid, "a", 1200)]
    assert found.listed == {CARDS[0].uuid: {uid: 1200 << 20}}

    node.end(first)
    monkeypatch.setattr(inventory, "with_unmanaged", lambda _, __, owner_of: owner_of(3))
    assert inventory.without_tenants([SimpleNamespace(card=CARDS[0])], node.guard, {}) == [uid]
    assert node.guard.tenants.answering_for(uid) == joiner


@pytest.mark.parametrize(("prepared_again", "booked"), [(False, 0), (True, 5000)])
async def test_an_unprepare_that_comes_before_the_pods_end_counts(node, prepared_again, booked):
    await node.start()
    first = node.see(founder("p", c=5000), using("q", "c"))
    await node.prepare("c")
    await node.unprepare("c")
    await node.stop()
    await node.start()
    assert node.booked() == [5000, 0]
    if prepared_again:
        assert not (await node.prepare("c")).error
    node.end(first)
    assert node.booked() == [booked, 0]


async def test_the_driver_holds_each_pod_to_the_sum_of_its_claims(node, tmp_path, monkeypatch):
    first = founder("p", ("a", "b"), shared=1000, own=2000)
    pods = [first, using("joiner", "shared"), using("stock", "x", "y", containers=("a", "b"))]
    names, limits = {f"pod{each.metadata.uid}": each.name for each in pods}, {}
    for name in names:
        (tmp_path / "cgroup" / name).mkdir(parents=True)
        (tmp_path / "cgroup" / name / "cgroup.events").touch()
    monkeypatch.setattr(cgroups, "root", lambda: tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "enable_controllers", lambda *_: None)
    monkeypatch.setattr(
        cgroups, "set_limit", lambda _, at, size: limits.update({names[at.name]: size >> 20})
    )
    await node.start()
    node.provision.driver_limits = driver = DriverLimits(615)
    driver._changes = SimpleNamespace(register=lambda *_: None)  # a plain file cannot be polled
    node.see(*pods)
    for name, mib in (("x", 500), ("y", 700)):
        node.server.allocate(name, pods[2:], "gpu-0", mib=mib)
    for name in ("shared", "x", "y"):
        assert not (await node.prepare(name)).error
    assert limits == {"p": 3000, "joiner": 1000, "stock": 1200}

    limits.clear()
    node.end(first)
    for allowance in node.provision.granted_allowances():  # as a restarted agent does
        await driver.apply(allowance)
    assert limits == {"joiner": 1000, "stock": 1200}
