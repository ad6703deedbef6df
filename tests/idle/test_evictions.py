"""The scheduler's eviction of idle pods, on a fake clock."""

import asyncio

import msgspec
import pytest

from gpuslice.cluster.liveness import Liveness
from gpuslice.core.model.usage import NodeUsage
from gpuslice.kube.annotations import USAGE, usage_text
from gpuslice.kube.api import ApiError
from gpuslice.kube.objects import DisruptionBudget, Lease, LeaseSpec, Metadata
from gpuslice.scheduler.decisions import Decisions
from gpuslice.scheduler.idle_evictions import IdleEvictions
from gpuslice.scheduler.reservations import Reservations
from tests.builders import container, kube_node, node, pod
from tests.claims.test_preempting import sharing
from tests.conftest import in_process
from tests.idle.test_flags import GANG
from tests.scheduler.harness import bound
from tests.views.dumps import Dump

MACHINE = node(80000)


class World:
    """It is the API server too."""

    def __init__(self, limits, reservations=None):
        self.now, self.leads, self.refusals = 0, True, set()
        self.dump, self.pods = Dump(MACHINE), {}
        self.events, self.evicted, self.waiting_gangs = [], [], set()
        self.reservations = reservations or Reservations(lambda: self.now, lambda: self.now)
        self.reservations.see_node(kube_node(MACHINE))
        self.liveness, self.decisions = Liveness(lambda: self.now), Decisions()
        self.evictions = IdleEvictions(
            self,
            self.reservations,
            self.liveness,
            self.waiting_gangs,
            self.decisions,
            lambda: self.leads,
            limits,
        )

    def run(self, name, namespace="default", cards=True, **options):
        made = pod(name, 1000 if cards else container(), **options)
        made.metadata.namespace = namespace
        self.pods[name] = self.dump.run(made) if cards else bound(made, "a")
        self.reservations.see_pod(self.pods[name])

    def report(self, **seconds):
        """The agent reports these idle pods, and the scheduler acts."""
        self.now += 5
        by_uid = {self.pods[name].metadata.uid: each for name, each in seconds.items()}
        self.reservations.see_node(kube_node(MACHINE, idle=tuple(by_uid)))
        metadata = Metadata(name="a", annotations={USAGE: usage_text(NodeUsage(idle_pods=by_uid))})
        lease = Lease(metadata, LeaseSpec("a", 15, str(self.now)))
        self.liveness.see(lease)
        self.evictions.see_lease(lease)
        return self.wait(0)

    def wait(self, seconds):
        """Returns the new events, each as its pod and reason."""
        self.now, before = self.now + seconds, len(self.events)
        asyncio.run(self.evictions.act())
        return sorted(f"{e['involvedObject']['name']} {e['reason']}" for e in self.events[before:])

    async def create(self, _, event):
        if "events" in self.refusals:
            raise ApiError("no events", 500)
        self.events.append(event)

    async def evict(self, victim):
        if "evictions" in self.refusals:
            raise ApiError("a budget refuses", 429)
        assert victim.metadata.uid == self.pods[victim.name].metadata.uid
        self.evicted.append(victim.full_name)


@pytest.fixture
def world():
    made = World({"default": 7200})
    made.run("p")
    return made


def test_a_pod_is_warned_and_then_evicted_and_told_why(world):
    world.run("busy")
    assert world.report(p=6599) == []
    assert world.report(p=6600) == ["p GpuIdle"]
    assert world.report(p=7199) == []
    assert world.report(p=7200) == ["p GpuIdleEvicted"]
    assert world.report(p=7205) == []
    assert (world.evicted, world.decisions.idle_evictions) == (["default/p"], 1)
    assert [each["message"] for each in world.events] == [
        "its cards have been idle for 110 min, and the namespace default allows 2 h; it is "
        "evicted in 10 min unless it uses a card",
        "evicted, because its cards have been idle for 2 h, and the namespace default allows 2 h",
    ]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({}, []), ({"lab": 100}, ["lab/a"]), ({"*": 100, "lab": None}, ["prod/b"])],
)
def test_only_the_namespaces_that_the_operator_names(limits, expected):
    world = World(limits)
    world.run("a", "lab")
    world.run("b", "prod")
    for seconds in (1000, 2000):
        world.report(a=seconds, b=seconds)
    assert world.evicted == expected


@pytest.mark.parametrize("between", [{}, {"p": 6700}])
def test_work_voids_a_warning(world, between):
    world.report(p=7000)
    assert world.report(**between) == ["p GpuIdle"] * len(between)
    assert world.report(p=7250) == ["p GpuIdle"] * (not between)
    assert world.evicted == []


def test_a_pod_that_is_overdue_still_gets_its_notice_and_only_a_posted_one_counts(world):
    world.refusals = {"events"}
    world.report(p=50000)
    world.report(p=60000)
    world.refusals = set()
    assert world.report(p=60005) == []  # a refused event is not sent again at every tick
    world.now += 30
    assert world.report(p=70000) == ["p GpuIdle"]
    assert world.report(p=70599) == []
    assert world.report(p=70600) == ["p GpuIdleEvicted"]


def test_a_dead_agents_report_evicts_nobody(world):
    world.report(p=50000)
    assert [world.wait(seconds) for seconds in (10, 10000, 10000)] == [[]] * 3
    world.refusals = {"evictions"}
    world.report(p=60000)
    world.report(p=70000)
    world.refusals = set()
    world.wait(60)
    assert world.evicted == []


def test_a_refused_eviction_is_tried_again_and_only_by_the_leader(world):
    world.leads = False
    assert world.report(p=8000) == world.report(p=9000) == []
    world.leads, world.refusals = True, {"evictions"}
    assert (world.report(p=10000), world.report(p=11000)) == (["p GpuIdle"], [])
    world.refusals = set()
    assert [world.report(p=11000 + n) for n in range(6)] == [[]] * 5 + [["p GpuIdleEvicted"]]


def test_a_gang_goes_whole_once_all_of_it_is_idle_and_its_budget_lets_all_go():
    def allow(count):
        budget = {"metadata": {"name": "b"}, "spec": {"selector": {}}}
        budget["status"] = {"disruptionsAllowed": count}
        world.reservations.cluster.budgets.see(msgspec.convert(budget, DisruptionBudget))

    world = World({"*": 100})
    for name in ("a", "b", "launcher"):
        world.run(name, cards=name != "launcher", annotations=GANG)
    assert world.report(a=1000) == world.report(a=2000) == world.report(a=3000, b=10) == []
    world.waiting_gangs.add("default/g")
    assert world.report(a=3500, b=500) == []
    world.waiting_gangs.clear()
    assert world.report(a=4000, b=1000) == ["a GpuIdle", "b GpuIdle", "launcher GpuIdle"]
    allow(2)
    assert world.report(a=5000, b=2000) == []
    allow(3)
    for _ in range(6):
        world.report(a=6000, b=3000)
    assert sorted(world.evicted) == ["default/a", "default/b", "default/launcher"]


def test_the_pods_of_a_claim_go_together_or_not_at_all():
    scheduler, pods = sharing(0, 0)
    world = World({"*": 100}, scheduler.reservations)
    world.pods = {each.name: each for each in pods}
    assert world.report(p0=1000) == world.report(p0=2000) == []
    assert world.report(p0=3000, p1=500) == ["p0 GpuIdle", "p1 GpuIdle"]
    assert world.report(p0=4000, p1=1500) == ["p0 GpuIdleEvicted", "p1 GpuIdleEvicted"]


@pytest.mark.parametrize("flags", [["lab"], ["lab=0"], ["lab=2h"], ["=60"], ["a=60", "a=never"]])
def test_a_mistaken_flag_is_refused(flags):
    done = in_process("scheduler", "--tls-secret=s", *(f"--evict-idle={each}" for each in flags))
    assert done.returncode == 2
    assert "--evict-idle" in done.stderr
