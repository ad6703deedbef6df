"""Pods that ask by claim, and their claims, at the webhook."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace

import msgspec
import pytest

from gpuslice.core.model.errors import InputError
from gpuslice.dialects.switches import Switches
from gpuslice.kube.annotations import EVICT
from gpuslice.kube.api import ApiError
from gpuslice.kube.claims import ASKED_CAPACITY, ResourceClaim
from gpuslice.scheduler.claims.allocator import Allocator
from gpuslice.scheduler.evictions import Evictions
from gpuslice.scheduler.refusals import Refused
from gpuslice.scheduler.webhook.claims import admit_claim
from gpuslice.scheduler.webhook.mutate import Rules
from tests.builders import container, manifest
from tests.claims.builders import bound, claim, claiming, device_class, request, using
from tests.dialects.others import admitted
from tests.scheduler.test_delivery import cluster
from tests.scheduler.test_watches import running

VOLUME = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "v"}}]}


def rules():
    made = Rules("gpuslice")
    made.claims.replace_classes([device_class("nic")])
    made.claims.replace_claims([claim(name="card"), claim(request(of="nic"), name="nic")])
    return made


def claimant(*names, containers=(), **options):
    listed = [{"name": each, "resourceClaimName": each} for each in names]
    return manifest("p", using("main", *names), *containers, resourceClaims=listed, **options)


@pytest.mark.parametrize(
    ("raw", "scheduler"),
    [
        (claimant("card"), "gpuslice-direct"),
        (claimant("card", nodeName="a"), "gpuslice-direct"),
        (claimant("card", **VOLUME), "gpuslice-claims"),
        (claimant("card", "nic"), "gpuslice"),
        (claimant("not-made-yet"), "gpuslice"),
        (claimant("nic"), None),
        (claimant("nic", schedulerName="gpuslice-claims"), "gpuslice"),
        (claimant("card", schedulerName="other"), "other"),
    ],
)
def test_a_pod_comes_to_us_if_a_claim_of_it_is_or_may_be_for_cards(raw, scheduler):
    spec = admitted(raw, rules())[0]["spec"]
    assert spec.get("schedulerName") == scheduler
    assert "nodeName" not in spec
    assert spec["resourceClaims"] == raw["spec"]["resourceClaims"]
    assert spec["containers"][0] == raw["spec"]["containers"][0]


def test_a_container_without_the_claim_sees_no_card_and_a_stamp_of_the_tenants_is_dropped():
    forged = {"gpuslice.io/claimed": '{"version":1,"uid":""}'}
    after = admitted(claimant("card", containers=[container("side")], annotations=forged), rules())
    assert after[0]["metadata"]["annotations"] == {}
    assert after[0]["spec"]["containers"][1]["env"][0]["value"] == "void"
    with pytest.raises(InputError, match="with limits and with a claim"):
        admitted(claimant("card", containers=[container("side", 1000)]), rules())


@pytest.mark.parametrize(
    ("asked", "mark"),
    [
        (request(memory="1Gi"), "true"),
        (request(memory="1Gi", of="made-later"), "unknown-class"),
        (request(memory="1Gi", of="nic"), None),
        (request(), None),
    ],
)
def test_a_capacity_is_marked_unless_it_is_another_drivers(asked, mark):
    patch = admit_claim("ResourceClaim", msgspec.to_builtins(claim(asked)), rules().claims).patch
    assert [each["value"][ASKED_CAPACITY] for each in patch] == [mark] * bool(mark)


def test_an_agent_can_have_a_pod_evicted_that_only_shares_a_claim_for_cards():
    evicted = []

    class Api:
        async def evict(self, pod):
            evicted.append(pod.name)

        async def create(self, *_):
            """The event."""

    evictions = Evictions(Api(), lambda: True, rules().claims)
    for name in ("card", "nic"):
        marked = claiming(name, using("main", name), claims=[name], annotations={EVICT: "over"})
        evictions.see(bound(marked))
    asyncio.run(evictions.act())
    assert evicted == ["card"]


def test_a_pod_that_comes_before_its_claim_is_readied_for_a_gpu_node_all_the_same():
    tolerant = replace(rules(), switches=Switches(tolerated=("nvidia.com/gpu",)))
    early, late = (
        admitted(claimant(name, containers=[container("side")]), tolerant)[0]["spec"]
        for name in ("not-made-yet", "card")
    )
    assert early["tolerations"] == late["tolerations"]
    assert early["containers"][1] == late["containers"][1]


def test_on_a_cluster_without_dra_a_pod_with_claims_is_left_alone():
    async def scenario():
        async with running([]) as (_, scheduler):
            return admitted(claimant("nic"), Rules("gpuslice", ways=scheduler.ways))[0]

    assert asyncio.run(scenario()) == claimant("nic")


class Store:
    """One claim, which takes a write only at its current version. Calls take turns by chance."""

    def __init__(self, stored, seed):
        self.claim, self._chance = msgspec.to_builtins(stored), random.Random(seed)

    async def pause(self):
        for _ in range(self._chance.randrange(6)):
            await asyncio.sleep(0)

    async def read_claim(self, *_):
        await self.pause()
        return msgspec.convert(self.claim, ResourceClaim)

    async def patch_claim(self, _, __, body):
        await self.pause()
        body, metadata = msgspec.to_builtins(body), self.claim["metadata"]
        if body["metadata"]["resourceVersion"] != metadata["resourceVersion"]:
            raise ApiError("conflict", 409)
        metadata |= body["metadata"] | {"resourceVersion": metadata["resourceVersion"] + "+"}
        status = self.claim.get("status", {}) | body.get("status", {})
        self.claim["status"] = {key: value for key, value in status.items() if value is not None}
        written = msgspec.convert(self.claim, ResourceClaim)
        await self.pause()
        return written


def test_a_pod_that_has_lost_its_turn_never_overwrites_the_allocation_of_the_one_that_has_it():
    async def race(seed):
        scheduler, _ = cluster(a={"claims": True}, b={"claims": True})
        shared = claim()
        shared.metadata.resource_version = "1"
        scheduler.reservations.cluster.see_claim(shared)
        store = Store(shared, seed)
        allocator = Allocator(scheduler.queue, store, lambda: True)
        scheduler.binder._allocate = allocator.before_binding

        async def place(name, pool, pauses):
            for _ in range(pauses):
                await store.pause()
            pod = claiming(name, schedulerName="gpuslice-direct", nodeSelector={"pool": pool})
            scheduler.see(pod)
            scheduler.decide()
            uid = pod.metadata.uid
            if reservation := scheduler.reservations.reservation_of(uid):
                with suppress(Refused):
                    await scheduler.binder.bind(scheduler.queue.pods[uid].queued, reservation)

        await asyncio.gather(place("late-name", "a", 0), place("early-name", "b", 3))
        (placed,) = scheduler.sent
        (result,) = store.claim["status"]["allocation"]["devices"]["results"]
        assert result["pool"] == placed.spec.node_name
        return placed.name

    assert {asyncio.run(race(seed)) for seed in range(300)} == {"early-name", "late-name"}
