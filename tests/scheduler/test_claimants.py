"""Pods that ask by claim, and their claims, at the webhook."""

import asyncio

import msgspec
import pytest

from gpuslice.core.model.errors import InputError
from gpuslice.kube.annotations import EVICT
from gpuslice.kube.claims import ASKED_CAPACITY
from gpuslice.scheduler.evictions import Evictions
from gpuslice.scheduler.webhook.claims import admit_claim
from gpuslice.scheduler.webhook.mutate import Rules
from tests.builders import container, manifest
from tests.claims.builders import bound, claim, claiming, device_class, request, using
from tests.dialects.others import admitted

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
