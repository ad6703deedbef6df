"""The scheduler against a model that shares none of its arithmetic.

The model is the API server's truth: a dict of pods, and sums over their annotations. The scheduler
hears of it through a queue of events that come late, twice or never, and it may restart.
"""

import asyncio
import json
from collections import Counter, deque
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gpuslice.kube.api import ApiError
from gpuslice.scheduler.refusals import Refused
from tests.builders import container, node, pod
from tests.scheduler.harness import Scheduler, copied

TENANTS = 4
NODES = [node(1000, 700, max_tenants=TENANTS), node(900, name="b", max_tenants=TENANTS)]
SIZES = {card.uuid: card.total_mib for each in NODES for card in each.cards}
HOMES = {card.uuid: each.name for each in NODES for card in each.cards}

shares = st.fixed_dictionaries(
    {
        "memory": st.sampled_from([50, 100, 200, 350, 500]),
        "compute": st.sampled_from([0, 0, 40, 70]),
    },
    optional={"gpu": st.sampled_from([1, 2])},
)
limits = st.one_of(shares, shares, shares, st.just({"gpu": 1}))
OUTCOMES = st.sampled_from(["done", "done", "answer lost", "request lost"])
DIRECT = "gpuslice-direct"
choices = st.integers(0, 100)


def true_load(pods):
    """(uuid, what) -> amount, by playing each pod's life through."""
    total = Counter()
    for each in pods:
        if not each.spec.node_name or each.status.phase == "Succeeded":
            continue
        grants = json.loads(each.metadata.annotations["gpuslice.io/assignment"])["grants"]
        now, most = Counter(), Counter()
        for spec in [*each.spec.init_containers, *each.spec.containers]:
            asked, own = spec.resources.limits, Counter()
            uuids = {grant["uuid"] for grant in grants if grant["container"] == spec.name}
            assert len(uuids) == asked["gpuslice.io/gpu"]
            for uuid in uuids:
                assert HOMES[uuid] == each.spec.node_name
                own[uuid, "memory"] = int(asked.get("gpuslice.io/memory", f"{SIZES[uuid]}Mi")[:-2])
                own[uuid, "compute"] = asked.get("gpuslice.io/compute", 0)
                own[uuid, "tenants"] = 1
            most |= now + own
            if spec in each.spec.containers or spec.restart_policy:
                now += own
        total += most
    return total


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pods = {}
        self.events = deque()
        self.chosen = {}
        self.scheduler = Scheduler(*NODES)

    def write(self, changed, deleted=False):
        self.pods[changed.metadata.uid] = changed
        if deleted:
            del self.pods[changed.metadata.uid]
        self.events.append((deleted, copied(changed)))

    def pick(self, number, among):
        among = list(among)
        return among[number % len(among)]

    def unbound(self):
        waiting = (each for each in self.pods.values() if not each.spec.node_name)
        return [each for each in waiting if each.spec.scheduler_name != DIRECT]

    def placed(self):
        return [each for each in self.pods.values() if each.spec.node_name]

    def ledger_load(self):
        load = Counter()
        for state in self.scheduler.reservations.ledger.states():
            for card in state.cards:
                load[card.card.uuid, "memory"] = card.booked.memory_mib
                load[card.card.uuid, "compute"] = card.booked.compute
                load[card.card.uuid, "tenants"] = card.booked.tenants
        return load

    @rule(
        apps=st.lists(limits, min_size=1, max_size=2),
        inits=st.lists(st.tuples(limits, st.booleans()), max_size=2),
        bind_at_once=st.booleans(),
    )
    def arrive(self, apps, inits, bind_at_once):
        new = pod(
            "p",
            *(container(f"a{n}", **each) for n, each in enumerate(apps)),
            init=[container(f"i{n}", sidecar=side, **each) for n, (each, side) in enumerate(inits)],
        )
        self.write(new)
        self.filter(new)
        if bind_at_once and new.metadata.uid in self.chosen:
            self.bind(new.metadata.uid, "done")

    @rule(queue=st.lists(limits, min_size=2, max_size=4), priority=st.integers(0, 2))
    def arrive_to_be_bound_directly(self, queue, priority):
        for each in queue:
            self.write(pod("q", container(**each), priority=priority, schedulerName=DIRECT))

    @rule(outcome=OUTCOMES)
    def run_the_cycle(self, outcome):
        scheduler = self.scheduler
        scheduler.decide()
        for uid in iter(scheduler.queue.work.bind.take, None):
            if reservation := scheduler.reservations.reservation_of(uid):
                binding = scheduler.binder.bind(scheduler.queue.pods[uid].queued, reservation)
                self.send(uid, outcome, lambda binding=binding: asyncio.run(binding))
        for unbound in scheduler.queue.pods.values():
            while unbound.to_evict:
                if victim := self.pods.get(unbound.to_evict.pop()):
                    assert victim.priority < unbound.pod.priority
                    victim.metadata.deletion_timestamp = "1970-01-01T00:00:30Z"
                    self.write(victim)

    @precondition(unbound)
    @rule(number=choices)
    def retry(self, number):
        self.filter(self.pick(number, self.unbound()))

    def filter(self, waiting):
        self.chosen.pop(waiting.metadata.uid, None)
        if found := self.scheduler.filter(copied(waiting)):
            self.chosen[waiting.metadata.uid] = (waiting, found[0])

    @precondition(lambda self: self.chosen)
    @rule(number=choices, outcome=OUTCOMES)
    def bind_later(self, number, outcome):
        self.bind(self.pick(number, self.chosen), outcome)

    def bind(self, uid, outcome):
        waiting, name = self.chosen.pop(uid)
        self.send(uid, outcome, lambda: self.scheduler.bind(waiting, name))

    def send(self, uid, outcome, bind):
        scheduler = self.scheduler
        scheduler.sent.clear()
        scheduler.failure = None if outcome == "done" else ApiError("timed out")
        if uid not in self.pods:
            scheduler.failure = ApiError("not found", 404)
        is_bound = uid in self.pods and self.pods[uid].spec.node_name
        if is_bound:
            scheduler.failure = ApiError("already bound", 409)
        with suppress(ApiError, Refused):
            bind()
        if scheduler.sent and uid in self.pods and outcome != "request lost" and not is_bound:
            self.write(scheduler.sent[0])

    @precondition(placed)
    @rule(number=choices)
    def finish(self, number):
        done = self.pick(number, self.placed())
        done.status.phase = "Succeeded"
        self.write(done)

    @precondition(lambda self: self.pods)
    @rule(number=choices)
    def delete(self, number):
        self.write(self.pick(number, self.pods.values()), deleted=True)

    @precondition(lambda self: self.events)
    @rule(times=st.sampled_from([0, 1, 1, 2]), count=st.integers(1, 4))
    def deliver(self, times, count):
        for _ in range(min(count, len(self.events))):
            deleted, changed = self.events.popleft()
            for _ in range(times):
                (self.scheduler.delete if deleted else self.scheduler.see)(changed)

    @rule(seconds=st.sampled_from([1, 40]))
    def time_passes(self, seconds):
        """An unsure Binding is resolved within its 90 s, since a broken watch means a new list."""
        self.scheduler.wait(seconds)
        if seconds > 1:
            self.relist()

    @rule()
    def relist(self):
        self.events.clear()
        self.scheduler.now += 0.001
        self.scheduler.list_pods(map(copied, self.pods.values()), self.scheduler.now)

    @rule()
    def restart(self):
        self.scheduler = Scheduler(*NODES)
        self.relist()
        assert +self.ledger_load() == true_load(self.pods.values())

    @rule(mib=st.sampled_from([50, 350, 700]))
    def come_to_rest(self, mib):
        """With nothing queued the ledger is exact, and a pod that fits is not refused."""
        for waiting in [each for each in self.pods.values() if not each.spec.node_name]:
            self.write(waiting, deleted=True)
        self.relist()
        self.scheduler.wait(100)
        assert not self.scheduler.queue.cycle.promises
        load = true_load(self.pods.values())
        assert +self.ledger_load() == load
        fits = any(
            load[uuid, "memory"] + mib <= size and load[uuid, "tenants"] < TENANTS
            for uuid, size in SIZES.items()
        )
        probe = pod("probe", mib)
        assert bool(self.scheduler.filter(probe)) == fits
        self.scheduler.delete(probe)

    @invariant()
    def no_card_is_oversold_and_the_ledger_misses_nothing(self):
        load, ledger = true_load(self.pods.values()), self.ledger_load()
        for (uuid, what), amount in load.items():
            assert amount <= {"memory": SIZES[uuid], "compute": 100, "tenants": TENANTS}[what]
            assert amount <= ledger[uuid, what]


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=150, stateful_step_count=50)
