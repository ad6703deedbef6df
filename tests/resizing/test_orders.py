"""From a wish to the limits file, through the scheduler and the agent."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from gpuslice.agent import processes, resizer
from gpuslice.agent.cards.inventory import without_tenants
from gpuslice.cluster.resizing.rights import NotResizable, can_resize, resizable
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.sizes import Size
from gpuslice.core.model.units import MIB
from gpuslice.core.queueing.holds import HoldRules
from gpuslice.core.queueing.rules import Rules
from gpuslice.dialects.native import RESIZE_COMPUTE, RESIZE_MEMORY
from gpuslice.kube.annotations import KEPT_ROOM, RESIZE
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import ResourceQuota
from tests.agent.dra.harness import founder, running
from tests.builders import asking, container, kube_node, mig_node, node
from tests.conftest import assert_one_clear_error, in_process
from tests.resizing.world import World
from tests.scheduler.harness import Scheduler
from tests.scheduler.test_queue import direct


@pytest.fixture
def make(tmp_path, monkeypatch):
    made = []

    def make_world(machine=None, **options):
        made.append(World(machine or node(8000), tmp_path, monkeypatch, **options))
        return made[-1]

    yield make_world
    for each in made:
        each.close()


@pytest.fixture
def holds(monkeypatch):
    """The MiB that every container's limiter counts."""
    mib = [0]
    monkeypatch.setattr(resizer, "most_held", lambda *_: (mib[0] * MIB, 0))
    return mib


def quota(namespace="default", **hard):
    metadata = {"name": "q", "namespace": namespace}
    return msgspec.convert({"metadata": metadata, "spec": {"hard": hard}}, ResourceQuota)


def resize(world, name, *size):
    world.wish(name, *size)
    world.rest()
    return world.said(name)


def shown(world, folder, *words):
    items = [{"kind": "Node", **msgspec.to_builtins(kube_node(world.node))}]
    items += [{"kind": "Pod", **msgspec.to_builtins(each)} for each in world.pods.values()]
    items = [{**each, "apiVersion": "v1"} for each in items]
    (dump := folder / "dump.json").write_bytes(
        msgspec.json.encode({"kind": "List", "items": items})
    )
    return " ".join(in_process(*words, "--cluster", dump).stdout.split())


def test_growth_is_booked_before_the_container_sees_it(make):
    world = make(node(8000, 8000, max_tenants=1))
    world.start("p", container(memory=2000, gpu=2))
    world.wish("p", 6000, 40)
    world.rest(agent=False)
    assert (world.scheduler.booked(), world.limits("p")) == ([6000] * 2, [(2000,)] * 2)
    world.rest()
    assert (world.scheduler.booked(), world.limits("p")) == ([6000] * 2, [(6000, 40)] * 2)
    assert world.events == [("p", "Resized")]
    assert resize(world, "p") == "has 2000 MiB"
    assert (world.scheduler.booked(), world.limits("p")) == ([2000] * 2, [(2000,)] * 2)


def test_a_cut_holds_at_once_and_is_freed_only_once_it_is_met(make, holds, tmp_path):
    world = make()
    world.start("p", container(memory=6000, compute=60))
    world.create("waiter", 5000)
    holds[0] = 3001
    assert "6000 MiB stay booked" in resize(world, "p", 3000, 20)
    assert (world.limits("p"), world.pods["waiter"].spec.node_name) == ([(3000, 20)], "")
    assert world.scheduler.reservations.ledger.state("a").cards[0].booked.compute == 20
    assert "It is held to 3000 MiB and 20% compute; 6000" in shown(world, tmp_path, "top")
    world.restart_agent()
    world.restart_scheduler()
    world.rest()
    assert world.scheduler.booked() == [6000]
    holds[0] = 3000
    world.rest()
    assert world.pods["waiter"].started


def test_the_drivers_limit_covers_the_limiters_at_every_step(make, holds, monkeypatch):
    world, applied = make(), []
    world.start("p", 2000)

    async def apply(allowance):
        applied.append((allowance.holdings[0][0].memory_mib, *world.limits("p")[0]))

    monkeypatch.setattr(world.provision.driver_limits, "apply", apply)
    resize(world, "p", 6000)
    holds[0] = 5000
    resize(world, "p", 3000)
    assert applied == [(6000, 2000)]
    holds[0] = 0
    world.rest()
    assert applied[1:] == [(3000, 3000)]


def test_a_reading_from_before_a_cut_was_freed_shows_no_stranger(make, monkeypatch):
    world = make()
    world.start("p", 2000)
    resize(world, "p", 6000)
    earlier = dict(world.guard.records)
    resize(world, "p", 1000)
    monkeypatch.setattr(processes.CardUser, "pod", lambda *_: next(iter(earlier)))
    reading = SimpleNamespace(card=world.node.cards[0], used_bytes=0, process_bytes={1: 5000 * MIB})
    assert without_tenants([reading], world.guard, earlier)[0].unmanaged_mib == 0


def test_an_order_waits_while_only_an_init_container_has_started(make, monkeypatch):
    world = make()
    with monkeypatch.context() as patch:
        patch.setattr(world.provision, "put_in_place", lambda _: asyncio.sleep(0))
        world.start("p", 4000)
    assert "once the agent on its node has answered" in resize(world, "p", 1000)
    world.run(world.provision.provide(*world.guard.records.values()))
    world.rest()
    assert world.limits("p") == [(1000,)]


def test_a_card_that_cannot_be_read_frees_nothing(make):
    def fail():
        raise InputError("NVML cannot list the processes")

    world = make(listed=fail)
    world.start("p", 6000)
    assert "stay booked" in resize(world, "p", 1000)


def test_growth_that_is_taken_back_stays_booked_until_the_agent_answers(make):
    world = make()
    world.start("p", 2000)
    for size in (7000, None):
        world.wish("p", size)
        world.rest(agent=False)
    assert world.scheduler.booked() == [7000]
    world.rest()
    assert world.scheduler.booked() == [2000]


def test_growth_waits_its_turn_with_a_reason_and_keeps_it_under_a_new_leader(make, tmp_path):
    world = make()
    world.start("p", container(memory=2000, compute=50))
    world.start("other", 5000)
    why = (
        "waits for 6000 MiB and 10% compute: card 0 of a has 1000 MiB free, and it wants 4000 more."
    )
    assert resize(world, "p", 6000, 10) == f"has 2000 MiB and 10% compute and {why}"
    assert ("p", "ResizeWaiting") in world.events
    assert why in shown(world, tmp_path, "top")
    assert why in shown(world, tmp_path, "explain", "p")
    world.wait(5)
    world.create("later", 4000)
    world.rest()
    world.wait(5)
    world.pods["later"].metadata.creation_timestamp = "1970-01-01T00:16:45Z"
    world.restart_scheduler()
    world.end("other")
    world.rest()
    assert (world.limits("p"), world.pods["later"].started) == ([(6000, 10)], False)


def test_a_more_important_pod_gets_room_before_growth_does(make):
    world = make(rules=Rules(preempts=False))
    world.start("p", 2000)
    world.start("other", 6000)
    resize(world, "p", 6000)
    world.create("urgent", 4000, priority=5)
    world.end("other")
    world.rest()
    assert (world.limits("p"), world.pods["urgent"].started) == ([(2000,)], True)


def test_growth_preempts_and_its_room_is_kept_for_it(make, tmp_path):
    world = make()
    world.start("p", 2000, priority=5)
    world.start("low", 3000)
    world.start("equal", 2000, priority=5)
    assert "evicts default/low" in resize(world, "p", 6000)
    assert (world.evicted, world.limits("p")) == (["low"], [(2000,)])
    (tmp_path / "small.json").write_bytes(
        msgspec.json.encode({"kind": "Pod", **msgspec.to_builtins(direct("small", 1000))})
    )
    assert '"waiting"' in shown(world, tmp_path, "plan", tmp_path / "small.json", "-o", "json")
    world.restart_scheduler()
    world.create("small", 1000)
    world.rest()
    world.end("low")
    world.rest()
    assert (world.evicted, world.limits("p")) == (["low"], [(6000,)])
    assert not world.pods["small"].spec.node_name
    assert KEPT_ROOM not in world.pods["p"].metadata.annotations


def test_nobody_is_evicted_for_growth_that_an_earlier_agent_would_not_carry_out(make):
    world = make()
    world.start("p", 2000, priority=5)
    world.start("low", 5000)
    world.scheduler.see_node(kube_node(world.node, resizes=False))
    assert "is of a release that cannot resize" in resize(world, "p", 6000)
    assert (world.evicted, world.scheduler.booked()) == ([], [7000])
    world.scheduler.see_node(kube_node(world.node))
    world.rest()
    assert world.evicted == ["low"]


def test_growth_that_preempts_is_counted_once_by_a_quota(make):
    world = make(quotas=[quota(**{"limits.gpuslice.io/memory": "6000Mi"})])
    world.start("p", 2000, priority=5)
    world.start("low", 5000, namespace="other")
    resize(world, "p", 6000)
    world.wait(6)
    world.rest()
    assert "evicts other/low" in world.said("p")
    world.end("low")
    world.rest()
    assert world.limits("p") == [(6000,)]


def test_a_quota_that_is_passed_stops_no_growth_in_what_it_does_not_limit(make, holds):
    world = make()
    world.start("p", 6000)
    holds[0] = 6000
    world.scheduler.reservations.cluster.quotas.see(quota(**{"limits.gpuslice.io/memory": "1Gi"}))
    resize(world, "p", 3000, 40)
    assert world.limits("p") == [(3000, 40)]


def test_two_growths_do_not_share_the_last_of_a_quota(make):
    world = make(quotas=[quota(**{"limits.gpuslice.io/memory": "4000Mi"})])
    for name in "pq":
        world.start(name, 1000)
    for name in "pq":
        world.wish(name, 3000)
    world.rest()
    assert sorted(world.limits("p") + world.limits("q")) == [(1000,), (3000,)]


def test_growth_within_a_guarantee_takes_borrowed_room_back(make):
    terms = quota(**{"guaranteed.gpuslice.io/memory": "5000Mi"})
    world = make(quotas=[terms], rules=Rules(least_runtime_seconds=0))
    world.start("p", 2000)
    world.start("borrower", 6000, namespace="other")
    assert "0 MiB free" in resize(world, "p", 5001)
    resize(world, "p", 5000)
    assert world.evicted == ["borrower"]


def test_room_is_held_for_growth_that_is_passed_over_and_never_its_own(make):
    world = make(rules=Rules(holds=HoldRules(after_seconds=10)))
    world.start("p", 3000)
    world.start("x", 2000)
    world.start("y", 2000)
    resize(world, "p", 8000)
    world.wait(60)
    world.start("passing", 500)
    world.wait(60)
    world.rest()
    assert "it has room held on a, card 0, and waits for " in world.said("p")
    assert ("default/x" in world.said("p"), "default/p " in world.said("p")) == (True, False)


@pytest.mark.parametrize(
    ("key", "limit", "most"),
    [("limits.gpuslice.io/memory", "5000Mi", 5000), ("requests.nvidia.com/gpu", "0.5", 4000)],
)
def test_growth_obeys_quotas_to_the_last_mib(make, key, limit, most):
    world = make(quotas=[quota(**{key: limit, "requests.gpuslice.io/gpu": "1"})])
    world.start("p", container(memory=1000, compute=50))
    assert f"{key} in ResourceQuota default/q allows" in resize(world, "p", most + 1)
    assert resize(world, "p", most) == f"has {most} MiB and 50% compute"


def test_the_agents_refusal_leaves_the_booking_right_and_growth_is_tried_again(make):
    world = make()
    world.start("p", 2000)
    world.start("stubborn", 6000)
    world.lingering.add(world.pods["stubborn"].metadata.uid)
    world.end("stubborn")
    assert "its agent has refused, since card 0 is short of memory" in resize(world, "p", 6000)
    assert (world.scheduler.booked(), world.limits("p")) == ([2000], [(2000,)])
    world.lingering.clear()
    world.wait(5)
    world.rest()
    assert (world.scheduler.booked(), world.limits("p")) == ([6000], [(6000,)])


@pytest.mark.parametrize("takes_effect", [False, True])
def test_an_order_with_no_answer_keeps_its_room(make, takes_effect):
    world = make()
    world.start("p", 2000)
    world.wish("p", 6000)
    world.scheduler_hears()
    world.failure = ApiError("no answer"), takes_effect
    world.scheduler_acts()
    assert world.scheduler.booked() == [6000]
    world.failure = None
    world.rest()
    assert (world.scheduler.booked(), world.limits("p")) == ([6000], [(6000,)])


def test_without_the_namespaces_label_a_pod_stays_within_its_limits(make):
    world = make()
    world.scheduler.see_labels({})
    world.start("p", container(memory=4000, compute=30))
    assert resize(world, "p", 1000, 10) == "has 1000 MiB and 10% compute"
    for size in ((4001, 30), (4000, 31)):
        assert "does not have the label gpuslice.io/allow-growth=true" in resize(world, "p", *size)
        assert world.limits("p") == [(1000, 10)]
    assert [can_resize(world.pods["p"], mib, {}) for mib in (4000, 4001)] == [True, False]
    assert resizable(world.pods["p"], {}).ceiling == Size(4000, 30)
    assert resize(world, "p", 4000, 30) == "has 4000 MiB and 30% compute"


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({RESIZE_MEMORY: "5Gi", "kueue.x-k8s.io/workload": "w"}, "Kueue has admitted it"),
        ({RESIZE_COMPUTE: "0"}, "would lift the cap"),
        ({RESIZE_COMPUTE: "101"}, RESIZE_COMPUTE),
        ({RESIZE_MEMORY: "3000"}, "write 3000Mi"),
        ({RESIZE_MEMORY: "-1Gi"}, RESIZE_MEMORY),
    ],
)
def test_a_wish_that_cannot_be_is_refused_by_name_and_changes_nothing(make, annotations, words):
    world = make()
    world.start("p", container(memory=4000, compute=30))
    world.edit("p", annotations)
    world.rest()
    assert words in world.said("p")
    assert (world.limits("p"), world.events) == ([(4000, 30)], [("p", "ResizeRefused")])


@pytest.mark.parametrize("name", ["resize-memroy", "resize-mem", "resize", "Resize_Compute"])
def test_a_misspelt_wish_is_told_once_and_stands_in_nobodys_way(make, name):
    world = make()
    world.start("p", 4000)
    world.edit("p", {"gpuslice.io/movabel": "true"})
    world.rest()
    assert world.events == []
    world.edit("p", {f"gpuslice.io/{name}": "1Gi"})
    world.rest()
    assert (world.limits("p"), world.events) == ([(4000,)], [("p", "ResizeRefused")])
    assert resize(world, "p", 2000) == "has 2000 MiB"
    assert world.events[1:] == [("p", "Resized")]


def test_another_pods_order_gives_nothing(make):
    world = make()
    world.start("p", 1000)
    resize(world, "p", 3000)
    world.start("copy", 1000, annotations={RESIZE: world.pods["p"].metadata.annotations[RESIZE]})
    assert (world.limits("copy"), world.scheduler.booked()) == ([(1000,)], [4000])


def test_another_dialects_share_and_a_percentage_can_be_resized(make):
    world = make()
    world.start("hami", asking({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 2000}))
    world.start("part", container(memory_percent=25))
    assert [resize(world, name, 4000) for name in ("hami", "part")] == ["has 4000 MiB"] * 2


@pytest.mark.parametrize(
    ("machine", "containers", "options", "words"),
    [
        (node(8000), [container(gpu=1)], {}, "a card to itself"),
        (node(8000), [container("x", 900), container("y", 900)], {}, r"cards \(x, y\)"),
        (node(8000), [container()], {"init": [container("i", 900)]}, "only an init container"),
        (node(8000, 9000), [container(gpu=2, memory_percent=50)], {}, "a different size"),
        (mig_node(["1g.5gb"]), [asking({"nvidia.com/mig-1g.5gb": 1})], {}, "a MIG instance"),
    ],
)
def test_what_has_no_one_size_is_refused(machine, containers, options, words):
    scheduler = Scheduler(machine)
    scheduler.see(direct("p", *containers, **options))
    with pytest.raises(NotResizable, match=words):
        resizable(running(*scheduler.bind_direct()), {})


def test_a_pod_that_asks_by_claim_is_refused():
    with pytest.raises(NotResizable, match="by a ResourceClaim"):
        resizable(running(founder("p", claim=1000)), {})


@pytest.mark.parametrize("loss", ["an earlier release's record", "the file", "the disk"])
def test_a_limiter_that_would_not_follow_is_never_resized(make, loss):
    world = make()
    world.start("p", 1000)
    resize(world, "p", 4000)
    (record,) = world.guard.records.values()
    limits = world.store.files(record.uid, "main").limits
    with limits.open():  # as its container has it
        if loss == "the disk":
            world.store.remove(record.uid)
        elif loss == "the file":
            limits.unlink()
        else:
            world.store.save(msgspec.structs.replace(record, limits_inode=None))
        world.restart_agent()
        world.run(world.provision.put_in_place(record))
        assert "its limiter does not follow changes" in resize(world, "p", 2000)
    assert (world.limits("p"), world.scheduler.booked()) == ([(4000,)], [4000])


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["p", "--memory", "6GB"], "--memory"),
        (["p", "--memory", "0"], "more than 0"),
        (["a/p", "-n", "b", "--reset"], "not in the namespace b"),
        (["P!", "--reset"], "not a pod's name"),
        (["p", "-n", "b", "--local"], "for pods"),
    ],
)
def test_the_command_names_a_mistake(words, error):
    assert_one_clear_error(in_process("resize", *words), error)


@pytest.mark.parametrize("more", ["", "burst\n"])
def test_the_file_that_an_earlier_limiter_has_mounted_is_never_written_to(make, more):
    world = make()
    world.start("p", 1000)
    (record,) = world.guard.records.values()
    limits = world.store.files(record.uid, "main").limits
    earlier = "gpuslice-limits 2\n" + limits.read_text().split("\n", 2)[2]
    limits.write_text(earlier := earlier.replace("card ", f"{more}card "))
    world.store.save(msgspec.structs.replace(record, limits_inode=None))
    with limits.open() as mounted:
        world.restart_agent()
        world.run(world.provision.put_in_place(record))
        assert "its limiter does not follow changes" in resize(world, "p", 500)
        assert mounted.read() == earlier
