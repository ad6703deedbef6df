"""Aligning cards with exclusive CPUs: placement, the scheduler's side and the agent's."""

import asyncio
import json

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.agent import kubelet_files
from gpuslice.agent.device_plugin import kubelet_view, numa_hints
from gpuslice.agent.device_plugin.kubelet import Pinned
from gpuslice.agent.device_plugin.server import Device, _as_message
from gpuslice.core.model.cards import Alignment, Node, TopologyPolicy
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import CpuWish, Role, peak_cpus
from gpuslice.files import stored
from gpuslice.kube.annotations import STEER, STEERED, Steer, Steered
from gpuslice.kube.objects import Lease, Metadata, Pod
from gpuslice.kube.resources import cpu_wishes
from gpuslice.scheduler.refusals import Refused
from tests.agent.test_guard import Agent, started
from tests.builders import cards, container, guaranteed, kube_node, manifest, pod
from tests.core.desk import Desk
from tests.offline.test_plan import plan
from tests.scheduler.harness import Scheduler, bound

TWO = tuple(replace(card, numa=card.index, max_tenants=2) for card in cards(8000, 8000))


def aligning(free=(4, 4), policy="single-numa-node", **fields):
    alignment = Alignment(
        policy=TopologyPolicy(policy), cpus={0: 4, 1: 4}, free_cpus=dict(enumerate(free)), **fields
    )
    return Node("a", TWO, alignment=alignment)


@pytest.mark.parametrize(
    ("containers", "spec", "cpus"),
    [
        ([guaranteed(2), guaranteed("1500m", name="b")], {}, 2),
        ([guaranteed(1)], {"init": [guaranteed(3, name="first")]}, 3),
        ([guaranteed(2), container("plain")], {}, 0),
        (
            [
                {
                    **guaranteed(2),
                    "resources": {"limits": {"cpu": 2, "memory": "1Gi"}, "requests": {"cpu": 1}},
                }
            ],
            {},
            0,
        ),
        ([guaranteed(2)], {"resources": {"limits": {"cpu": 2}}}, 0),
        ([guaranteed("100E")], {}, 0),
    ],
)
def test_only_whole_cpus_of_a_guaranteed_pod_are_exclusive(containers, spec, cpus):
    assert peak_cpus(cpu_wishes(msgspec.convert(manifest("p", *containers, **spec), Pod))) == cpus


def test_hami_1286_free_cpus_only_on_numa_node_1_give_a_card_there():
    desk = Desk(aligning(free=(0, 4)))
    assert [desk.add(guaranteed(2, 1000)) for _ in range(3)] == [[1], [1], None]
    assert desk.reason.endswith(
        "No NUMA node has room for that and for its 2 exclusive CPUs. a has the cards, and these "
        "CPUs free: 0 on NUMA node 0, 0 on NUMA node 1."
    )
    assert desk.add(1000) == [0]


@pytest.mark.parametrize(
    ("policy", "numa", "placed"),
    [
        ("single-numa-node", "prefer", [False, False, False, False]),
        ("single-numa-node", "none", [True, True, False, False]),
        ("restricted", "prefer", [False, True, False, True]),
        ("restricted", "none", [True, True, False, True]),
        ("best-effort", "prefer", [True, True, True, True]),
        ("best-effort", "strict", [False, False, False, False]),
    ],
)
def test_when_a_pod_may_have_cards_and_cpus_apart(policy, numa, placed):
    def fits(cpus, count, free, **annotations):
        annotations = {f"gpuslice.io/{key}": text for key, text in annotations.items()}
        return bool(
            Desk(aligning(free, policy)).add(guaranteed(cpus, gpu=count), annotations=annotations)
        )

    assert placed == [
        fits(2, 1, (1, 4), numa=numa, cards=TWO[0].uuid),  # its card's NUMA node is full for now
        fits(2, 2, (4, 4), numa=numa),  # its cards never share one
        fits(4, 2, (3, 3), numa=numa),  # one could hold its CPUs, and none can now
        fits(6, 1, (3, 3), numa=numa),  # none ever could
    ]


@pytest.mark.parametrize(
    ("first", "pod_scope", "free", "fits"),
    [
        (guaranteed(1, name="first"), False, (4, 4), False),
        (guaranteed(1, name="first"), False, (0, 2), True),
        (guaranteed(1, name="first"), True, (4, 4), True),
        (guaranteed("900m", name="first"), False, (4, 4), True),
        (guaranteed(4, 100, name="first"), False, (4, 4), True),
        (guaranteed(3, name="first", sidecar=True), False, (4, 2), True),
        (guaranteed(3, name="first", sidecar=True), False, (2, 4), False),
        (guaranteed(3, name="first", sidecar=True), True, (4, 4), False),
    ],
)
def test_containers_without_cards_take_the_lowest_numa_node_and_an_init_container_binds_the_rest(
    first, pod_scope, free, fits
):
    desk, on_1 = Desk(aligning(free, pod_scope=pod_scope)), {"gpuslice.io/cards": TWO[1].uuid}
    assert bool(desk.add(guaranteed(2, 100), init=[first], annotations=on_1)) == fits
    assert fits or ("900m" in desk.reason) == ("restartPolicy" not in first)


def test_a_node_where_it_is_aligned_comes_before_one_where_it_is_not():
    desk = Desk(aligning((0, 0), "best-effort"), replace(aligning((0, 2), "best-effort"), name="b"))
    assert (desk.add(guaranteed(2, 1000)), desk.last.node) == ([1], "b")


def test_a_pods_cpus_count_once_before_and_after_kubelet_has_given_them():
    def free():
        return scheduler.reservations.ledger.state("a").alignment.free_cpus

    scheduler = Scheduler(aligning())
    placed = scheduler.run(pod("p", guaranteed(3, 1000)))
    assert free() == {0: 1, 1: 4}
    scheduler.reservations.see_node(kube_node(aligning((1, 4), counted=(placed.metadata.uid,))))
    assert free() == {0: 1, 1: 4}


@pytest.mark.parametrize(
    ("asking", "numa", "steers"),
    [
        (container(memory=100), "prefer", []),
        (container(memory=100, gpu=2), "prefer", [(None, 0, False)]),
        (guaranteed(2, 100), "prefer", [(1, 2, True)]),
        (guaranteed(2, 100), "none", [(None, 2, False)]),
    ],
)
def test_the_scheduler_asks_for_steering_only_where_it_matters(asking, numa, steers):
    scheduler = Scheduler(aligning((0, 4)))
    scheduler.run(pod("p", asking, annotations={"gpuslice.io/numa": numa}))
    assert [(each.numa, peak_cpus(each.cpus), each.insist) for each in scheduler.steers] == steers


@pytest.mark.parametrize("trouble", ["silence", "refusal", "deletion"])
def test_a_pod_that_is_not_steered_is_not_bound_and_holds_nothing(trouble):
    def answer(steer):
        if trouble == "deletion":
            scheduler.reservations.forget_pod(waiting)
        refusal = "there is no CPU" if trouble == "refusal" else None
        return trouble != "silence" and Steered(
            ticket=steer.ticket, uid="", numa=0, refusal=refusal
        )

    scheduler, waiting = Scheduler(aligning(), patience=0.05), pod("p", guaranteed(1, 1000))
    scheduler.answer = answer
    words = {"silence": "has not steered", "refusal": "no CPU", "deletion": "lost its place"}
    with pytest.raises(Refused, match=words[trouble]):
        scheduler.bind(waiting, scheduler.filter(waiting)[0])
    assert (scheduler.sent, scheduler.booked()) == ([], [0, 0])


def test_kubevirt_plugin_86_an_unknown_numa_node_is_sent_as_no_topology():
    sent = [_as_message(Device("x", numa)) for numa in (0, 1, None)]
    assert [[node.id for node in each.topology.nodes] for each in sent] == [[0], [1], []]
    assert [each.HasField("topology") for each in sent] == [True, True, False]


class Steerable:
    """The agent's steering, with a kubelet that has CPUs 0-3 and 4-7 and hears it at once."""

    def __init__(self, folder):
        self.guard, self.registry = Agent(folder).guard, None
        self.guard.cards, self.policy = TWO, TopologyPolicy.SINGLE_NUMA_NODE
        self.pinned, self.slots, self.annotations, self.now = {}, {}, {}, 0.0
        self.cpu_state = folder / "cpu_manager_state"
        self.restart()

    def restart(self):
        view = kubelet_view.KubeletView(self, self.guard, self.policy)
        self.steering = numa_hints.Steering(self, "", self.guard, view, self._hear, lambda: None)

    def _hear(self, devices):
        self.slots = {device.id: device.numa for device in devices}

    async def pinned_by_pod(self):
        return self.pinned

    async def allocatable(self):
        return Pinned(frozenset(range(8)), self.slots)

    async def patch(self, _, body):
        self.annotations |= body["metadata"]["annotations"]

    def step(self):
        self.steering.see_lease(Lease(Metadata(annotations=self.annotations)))
        asyncio.run(self.steering.step())
        return list(self.slots.values())

    def ask(self, waiting, numa, cpus=1, insist=True):
        """The answer to it, if there is one."""
        ticket = f"{waiting.name}{numa}{cpus}{insist}"
        wishes = (CpuWish(cpus, Role.APP, True),) if cpus else ()
        steer = Steer(
            ticket=ticket, uid=waiting.metadata.uid, numa=numa, cpus=wishes, insist=insist
        )
        self.annotations[STEER] = stored.encode(steer)
        self.step()
        answer = stored.decode(self.annotations[STEERED], Steered, "")
        return answer if answer.ticket == ticket else None

    def admit(self, arriving, slot, cpus=()):
        slot = list(self.slots)[slot]
        self.pinned[arriving.full_name] = Pinned(frozenset(cpus), {slot: self.slots[slot]})
        self.guard.see_pod(started(bound(arriving, "a")))


@pytest.fixture
def node(tmp_path, monkeypatch):
    made = Steerable(tmp_path)
    monkeypatch.setattr(kubelet_files, "listener_pid", lambda _: 0)
    monkeypatch.setattr(
        kubelet_view.sysfs, "cpus_by_numa", lambda: {0: {0, 1, 2, 3}, 1: {4, 5, 6, 7}}
    )
    monkeypatch.setattr(numa_hints, "time", type("Clock", (), {"monotonic": lambda: made.now}))
    return made


def test_kubelet_is_steered_for_one_pod_at_a_time_and_its_slot_stays_where_it_was_given(node):
    first, second = (pod(name, guaranteed(1, 100)) for name in "pq")
    assert node.step() == [0, 0, 1, 1]
    assert (node.ask(first, 1).numa, node.step()) == (1, [1, 1, 1, 1])
    node.guard.see_pod(bound(first, "a"))
    node.now += 10
    assert node.ask(second, 0) is None
    node.restart()
    assert (node.step(), node.ask(second, 0)) == ([1, 1, 1, 1], None)
    node.admit(first, slot=0, cpus=[4])
    assert (node.ask(second, 0).numa, node.step()) == (0, [1, 0, 0, 0])
    node.now += 6  # the second was never bound
    assert node.step() == [1, 0, 1, 1]
    assert node.guard.alignment.free_cpus == {0: 4, 1: 3}
    assert node.guard.alignment.counted == (first.metadata.uid,)


def test_the_agent_checks_the_cpus_once_more(node):
    waiting = pod("p", guaranteed(2, 100))
    node.pinned["default/other"] = Pinned(frozenset({4, 5, 6}), {})
    assert "no longer has its CPUs" in node.ask(waiting, 1, 2).refusal
    assert node.step() == [0, 0, 1, 1]
    assert node.ask(waiting, None, 5, insist=False).refusal
    assert (node.ask(waiting, 1, 2, insist=False).refusal, node.step()) == (None, [None] * 4)


def test_the_cpus_that_an_init_container_had_stay_taken_until_its_pod_ends(node, monkeypatch):
    other = pod("other", guaranteed(1))
    entries = {other.metadata.uid: {"first": "0-2", "main": "0"}}
    node.cpu_state.write_text(
        json.dumps({"policyName": "static", "defaultCpuSet": "3-7", "entries": entries})
    )
    node.step()
    assert node.guard.alignment.free_cpus == {0: 1, 1: 4}
    node.guard.forget_pod(other)
    node.step()
    assert node.guard.alignment.free_cpus == {0: 4, 1: 4}
    monkeypatch.setattr(kubelet_files, "listener_pid", lambda _: -1)  # a new kubelet keeps them
    node.step()
    assert node.guard.alignment.free_cpus == {0: 1, 1: 4}


@pytest.mark.parametrize(("cpus", "slots"), [(range(6), [None] * 4), ((4, 5), [1, 0, 1, 1])])
def test_a_pod_that_was_admitted_with_no_topology_survives_kubelets_restart(node, cpus, slots):
    node.policy, apart = TopologyPolicy.RESTRICTED, pod("p", guaranteed(len(cpus), 100))
    node.restart()
    node.ask(apart, None, len(cpus), insist=False)
    node.admit(apart, slot=0, cpus=cpus)
    assert node.step() == slots
    free = node.guard.alignment.free_cpus
    node.pinned.clear()  # as just after kubelet's restart
    assert (node.step(), node.guard.alignment.free_cpus) == ([None] * 4, free)
    node.guard.forget_pod(apart)
    assert node.step() == [0, 0, 1, 1]


def test_a_slot_that_a_pod_holds_outlives_its_card(node):
    node.guard.see_pod(holder := bound(pod("p", 100), "a"))
    node.guard.settle()
    node.guard.note_slots(holder.metadata.uid, {"main": frozenset({f"{TWO[1].uuid}::0"})})
    node.guard.cards = TWO[:1]
    assert len(node.step()) == 3


def test_several_slots_without_cpus_are_gathered_on_one_numa_node(node):
    node.ask(pod("p", container(gpu=2)), None, 0, insist=False)
    assert node.step() == [0] * 4


def test_without_a_topology_manager_slots_just_tell_the_truth(node):
    node.policy = TopologyPolicy.NONE
    node.restart()
    assert (node.step(), node.guard.alignment) == ([0, 0, 1, 1], None)


@pytest.mark.parametrize(
    ("policy", "state"), [("single-numa-node", ([0], True)), ("best-effort", ([1], False))]
)
def test_when_kubelet_picks_a_numa_node_whose_cards_are_full(tmp_path, policy, state):
    agent = Agent(tmp_path)
    agent.guard.cards, agent.guard.alignment = TWO, aligning(policy=policy).alignment
    agent.see(bound(pod("full", 8000), "a"))
    plain, stray = (
        agent.see(bound(pod(name, each), "a"))
        for name, each in (("p", 100), ("q", guaranteed(1, 100)))
    )
    for each in (plain, stray):
        agent.guard.keep_near(each, 0)
    assert (agent.state(plain), agent.state(stray)) == (([1], False), state)


@pytest.mark.parametrize(
    ("line", "policy"),
    [
        ("/usr/bin/kubelet -v 2", "none"),
        ("kubelet --config=/etc/main.yaml", "restricted"),
        ("kubelet --config here.yaml", "best-effort"),
        ("kubelet --config /etc/main.yaml --config-dir /etc/more", "single-numa-node"),
        ("kubelet --topology-manager-policy none --config /etc/main.yaml", "none"),
        ("k3s server --kubelet-arg=topology-manager-policy=restricted", "restricted"),
        ("k3s server", "another program"),
        ("kubelet --config /etc/missing.yaml", "No such file"),
        ("kubelet --config /etc/more/notes.txt", "sequence"),
        ("kubelet --topology-manager-policy=novel", "novel"),
    ],
)
def test_kubelets_policy_is_read_as_kubelet_reads_it(tmp_path, line, policy):
    files = {
        "cmdline": line.replace(" ", "\0") + "\0",
        "cwd/here.yaml": '{"topologyManagerPolicy": "best-effort"}',
        "root/etc/main.yaml": "topologyManagerPolicy: restricted",
        "root/etc/more/10.conf": "topologyManagerPolicy: single-numa-node",
        "root/etc/more/20.conf": "topologyManagerScope: pod",
        "root/etc/more/notes.txt": "just words",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    if policy in set(TopologyPolicy):
        found = kubelet_files.topology_settings(tmp_path)
        assert (found.policy, found.pod_scope) == (policy, "more" in line)
    else:
        with pytest.raises(InputError, match=policy):
            kubelet_files.topology_settings(tmp_path)


def test_a_card_with_no_numa_node_goes_with_any_cpus_and_its_node_is_always_steered():
    scheduler = Scheduler(replace(aligning((0, 4)), cards=(TWO[0], replace(TWO[1], numa=None))))
    scheduler.run(pod("p", guaranteed(3, 1000)))
    assert scheduler.booked() == [0, 1000]
    assert scheduler.reservations.ledger.state("a").alignment.free_cpus[1] == 1
    scheduler.run(pod("plain", 100))
    assert [each.numa for each in scheduler.steers] == [None, None]


def test_the_scheduler_asks_a_node_for_one_pod_at_a_time():
    scheduler, order = Scheduler(aligning()), []

    async def bind(name):
        steer = Steer(ticket=name, uid=name, numa=0, cpus=(), insist=False)
        async with scheduler.steerer.steered("a", steer):
            await asyncio.sleep(0)
            order.append([each.uid for each in scheduler.steers])

    async def both():
        await asyncio.gather(bind("p"), bind("q"))

    asyncio.run(both())
    assert order == [["p"], ["p", "q"]]


def test_a_hold_gives_way_to_its_own_pod_and_ends_with_it(node):
    first, second = (pod(name, guaranteed(1, 100)) for name in "pq")
    assert [node.ask(first, numa).numa for numa in (1, 0)] == [1, 0]
    node.guard.see_pod(bound(first, "a"))
    assert node.ask(second, 1) is None
    node.guard.forget_pod(first)
    assert node.ask(second, 1).numa == 1


def test_cards_that_kubelet_has_been_told_of_are_not_changed(tmp_path):
    agent = Agent(tmp_path)
    agent.guard.cards, agent.guard.alignment = TWO, aligning().alignment
    served = agent.see(bound(pod("p", guaranteed(1, 100)), "a"))
    agent.guard.note_slots(served.metadata.uid, {"main": frozenset({"slot"})})
    agent.guard.keep_near(served, 1)
    assert agent.state(served) == ([0], False)


def test_plan_keeps_to_a_dumped_nodes_free_cpus(tmp_path):
    dump = tmp_path / "dump.json"
    dump.write_text(
        json.dumps({"kind": "Node", **msgspec.to_builtins(kube_node(aligning((0, 4))))})
    )
    _, report = plan(*(manifest(name, guaranteed(3, 100)) for name in "pq"), cluster=dump)
    assert [[grant["card"] for grant in each["grants"]] for each in report["pods"]] == [[1], []]
