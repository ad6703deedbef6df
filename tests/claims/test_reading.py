"""What a pod's claims come to, and what is refused."""

import json
import subprocess
import sys

import msgspec
import pytest

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.dialects.dra.specs import asks_capacity
from gpuslice.dialects.pods import pod_request
from gpuslice.files import stored
from gpuslice.kube.annotations import CLAIMED, Asked, Claimed
from gpuslice.kube.claims import ASKED_CAPACITY
from gpuslice.kube.objects import PodClaim
from tests.builders import container, pod
from tests.claims.builders import (
    bound,
    claim,
    claiming,
    device_class,
    index,
    request,
    spec,
    stamp,
    template,
    using,
    wish,
)

APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
OPAQUE = [{"opaque": {"driver": "gpu.nvidia.com", "parameters": {}}}]
NIC = request("nic", of="nic.example.com")
MIG = "@.type == 'mig'"


def refusal(claims, made=None):
    with pytest.raises(InvalidRequest) as raised:
        pod_request(claims.resolved(made or claiming()))
    return str(raised.value)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (request(), "1 whole card"),
        (request(count=4), "4 whole cards"),
        (request(memory="8Gi", compute="30"), "8192 MiB and 30% compute on one card"),
        (request(memory="1G", count=2), "954 MiB on each of 2 cards"),
        (request(capacity={"requests": {"gpuslice.io/memory": "1Gi"}}), "1024 MiB on one card"),
        (request("gpu", "@.type == 'gpu'"), "1 whole card"),
        (request("gpu", "@.type in ['gpu', 'mig']"), "1 whole card"),
        (request("gpu", "!has(@.profile) && @.brand == 'Tesla'"), "1 whole card"),
        (request("gpu", "@.type != 'mig' && @.brand == 'Tesla'"), "1 whole card"),
        (
            request("gpu", f"({MIG} && @.profile == '7g.40gb') || @.brand == 'Tesla'"),
            "1 whole card",
        ),
        (request("gpu", "has(@.uuid)"), "1 whole card"),
        (request("gpu", MIG, count=2), "2 MIG instances"),
        (request("gpu", "@.type != 'gpu'"), "1 MIG instance"),
        (request("gpu", "has(@.uuid) && " + MIG), "1 MIG instance"),
        (request("gpu", MIG, compute="30"), "1 MIG instance with 30% compute"),
        (request("gpu", MIG, memory="6Gi"), "1 MIG instance with 6144 MiB"),
        (request("gpu", "@.profile == '1g.5gb'"), "1 MIG instance of the profile 1g.5gb"),
        (
            request("gpu", "@.brand == 'Nvidia' && @.profile == '1g.5gb+me'"),
            "1 MIG instance of the profile 1g.5gb+me",
        ),
        (request("gpu", "!(@.profile == '1g.5gb')"), "1 MIG instance"),
        (request("gpu", "@.profile == '1g.5gb' || @.profile == '2g.10gb'"), "1 MIG instance"),
    ],
)
def test_a_request_means_cards_a_share_or_instances(asked, words):
    assert wish(asked).requests[0].describe() == words


@pytest.mark.parametrize(
    ("made", "words"),
    [
        (claim(request(), NIC), "mixes cards with the class nic.example.com"),
        (claim({"name": "gpu", "firstAvailable": [request()["exactly"]]}), "firstAvailable"),
        (claim(request(adminAccess=True)), "adminAccess"),
        (claim(request(allocationMode="All")), "allocationMode All"),
        (claim(config=OPAQUE), "opaque config"),
        (claim(request(of="tuned")), "its class tuned has an opaque config"),
        (claim(request(count=17)), "count is 17; it must be from 1 to 16"),
        (claim(*(request(name, count=11) for name in "abc")), "33 devices"),
        (claim(request(), request()), "two requests have that name"),
        (claim(request(compute="20")), "compute needs memory"),
        (claim(request(memory="0")), "memory is 0"),
        (claim(request(memory="8000")), "write 8000Mi"),
        (claim(request(memory="1Gi", compute="101")), "from 0 to 100"),
        (claim(request(capacity={"requests": {"memroy": "1Gi"}})), "did you mean memory?"),
        (claim(request("gpu", "@.type = 'gpu'")), "cannot be used: 1:"),
        (claim(request("gpu", "size(devices) > 0")), "undeclared reference to 'devices'"),
        (claim(request("gpu", "'" + "a" * 11000 + "' == ''")), "the most is 10240"),
        (claim(request("gpu", "'a'" + ".replace('', 'aaaa')" * 9 + " == ''")), "cost too much"),
        (claim(constraints=[{"matchAttribute": "a.io/numa"}]), "matchAttribute a.io/numa"),
        (claim(constraints=[{"distinctAttribute": "gpuslice.io/brand"}]), "distinctAttribute"),
        (claim(constraints=[{"requests": ["x"], "matchAttribute": "a"}]), "names the request x"),
        (claim(annotations={ASKED_CAPACITY: "true"}), "DRAConsumableCapacity is off"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(made, words):
    tuned = device_class("tuned", 'device.driver == "gpuslice.io"', config=OPAQUE)
    claims = index(made, tuned)
    said = refusal(claims)
    assert said.startswith("ResourceClaim c: ")
    assert words in said
    if not made.metadata.annotations:
        assert said.endswith(claims.flaw_of(made.spec))
        assert claims.flaw_of(made.spec)


@pytest.mark.parametrize(
    ("containers", "words"),
    [
        ([using("x", "c/a"), using("y", "c/b"), container("z", 100)], "limits and with a claim"),
        ([using("x", "c")], "container x uses two requests for cards, c/a and c/b"),
        ([using("x", "c/a")], "no container uses the request b"),
        ([using("x", "c/z")], "has no request z; it has a, b"),
    ],
)
def test_a_pod_that_uses_its_claim_wrongly_is_refused(containers, words):
    assert words in refusal(index(claim(request("a"), request("b"))), claiming("p", *containers))


def test_a_dropped_capacity_never_becomes_a_whole_card():
    share = spec(request(memory="1Gi"))
    sent = {APPLIED: json.dumps({"spec": share})}
    assert "dropped" in refusal(index(claim(annotations=sent)))
    assert stamp(index(claim(request(memory="1Gi"), annotations=sent)), claiming()).requests

    # The claim that is made from a template has none of the template's own annotations.
    made = claiming(claims=(), templates={"c": "t"})
    claims = index(template(annotations={APPLIED: json.dumps({"spec": {"spec": share}})}))
    assert "dropped" in refusal(claims, made)
    claims.see_claim(claim(name="p-c-x"))
    made.status.resource_claim_statuses = [PodClaim("c", "p-c-x")]
    assert "ResourceClaim p-c-x: it asked for a capacity" in refusal(claims, made)

    whole = {APPLIED: json.dumps({"metadata": {"name": "capacity"}, "spec": spec()})}
    assert stamp(index(claim(annotations=whole)), claiming()).requests
    assert not asks_capacity(claim().spec)


def test_containers_of_one_request_share_it_under_the_first_to_start():
    made = claiming("p", using("main"), using("side", "c/gpu"), init=[using("fetch")])
    (asked,) = stamp(index(claim(request(memory="1Gi"))), made).requests
    assert asked == Asked(
        claim="c", request="gpu", containers=("fetch", "main", "side"), memory_mib=1024
    )


def test_pods_that_do_not_ask_by_claim_are_left_alone():
    claims = index(claim(NIC), claim(name="gpu"))
    delivered = claiming("d", container(memory=100, claimed_gpu=1), claims=["gpuslice"])
    not_known_yet = claiming("n", using(memory=100), claims=["later"])
    for each in pod("plain", 100), claiming(), delivered, not_known_yet:
        assert claims.resolved(each) is each
        assert claims.ours(each) == {}
    assert [claims.has_unknown(each) for each in (delivered, not_known_yet)] == [False, True]
    running = bound(claiming("r", using("main", "gpu"), claims=["gpu"]))
    assert claims.resolved(running) is running


def test_a_pending_pods_own_stamp_counts_for_nothing():
    for made, cards in (claiming(), [1]), (pod("p", container()), []):
        forged = Asked(claim="c", request="gpu", containers=("main",), cards=8)
        text = stored.encode(Claimed(uid=made.metadata.uid, requests=(forged,)))
        made.metadata.annotations[CLAIMED] = text
        assert [each.cards for each in pod_request(index(claim()).resolved(made)).requests] == cards
        assert made.metadata.annotations[CLAIMED] == text


def test_another_drivers_claim_may_stand_beside_ours():
    claims = index(ours := claim(), claim(NIC, name="nic"))
    made = claiming("p", using("main", "c", "nic"), claims=["c", "nic"])
    assert [each.claim for each in stamp(claims, made).requests] == ["c"]
    assert claims.ours(made) == {"c": ours}


def test_nvidias_classes_are_ours_only_when_the_operator_says_so():
    objects = claim(request(of="gpu.nvidia.com")), claim(request(of="mig.nvidia.com"), name="m")
    pods = claiming(), claiming("q", using("main", "m"), claims=["m"])
    assert [stamp(index(*objects), each) for each in pods] == [None, None]
    serving = index(*objects, serves_nvidia=True)
    assert [stamp(serving, each).requests[0].mig for each in pods] == [False, True]


def test_a_pod_waits_for_what_is_missing_and_is_read_again_when_it_comes():
    made, other = claiming(claims=(), templates={"c": "t"}), claiming("other")
    claims = index(device_class("gpuslice.io"), made, other)
    assert stamp(claims, other).awaits == "its ResourceClaim c does not exist"
    assert stamp(claims, made).awaits == "its ResourceClaimTemplate t does not exist"

    claims.see_template(small := template(request(of="small")))
    assert claims.take_changed() == [made]
    assert "DeviceClass small" in stamp(claims, made).awaits
    claims.replace_templates([small])
    assert claims.take_changed() == []

    claims.see_class(found := device_class("small", "device.driver == 'gpuslice.io' && " + MIG))
    assert made in claims.take_changed()
    assert stamp(claims, made).requests[0].mig
    assert claims.ours(made) == {"c": None}
    claims.forget_class(found)
    claims.forget_template(small)
    assert "ResourceClaimTemplate t" in stamp(claims, made).awaits

    claims.take_changed()
    claims.replace_claims([claim()])
    assert claims.take_changed() == [other]
    claims.replace_claims([])
    assert (claims.take_changed(), claims.claim("default", "c")) == ([other], None)


def test_a_claim_without_selectors_does_not_load_the_cel_library():
    classes = msgspec.json.encode(device_class("gpuslice.io", 'device.driver == "gpuslice.io"'))
    script = f"""
import sys
from tests.claims.builders import *
claims = index(claim(), msgspec.json.decode({classes!r}, type=DeviceClass))
assert pod_request(claims.resolved(claiming())).requests
assert "cel_expr_python" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("key", "limiter"),
    [("gpuslice.io/isolation", "limiter"), ("nvidia.com/vgpu-mode", "hami-core")],
)
def test_an_isolation_annotation_must_agree_with_the_claim(key, limiter):
    share, instance = (claim(request("gpu", *each, memory="4Gi")) for each in ((), [MIG]))
    for wanted, agrees, differs in ((share, limiter, "mig"), (instance, "mig", limiter)):
        first, joiner = claiming("first"), claiming("joiner")
        first.metadata.annotations[key] = agrees
        first = bound(index(wanted).resolved(first))
        (asked,) = pod_request(first).requests
        assert asked.mig == (wanted is instance)
        joiner.metadata.annotations[key] = first.metadata.annotations[key] = differs
        for claims in (index(wanted), index(wanted, first)):
            said = refusal(claims, joiner)
            assert said.startswith(f"{key} asks for")
            assert "type == 'mig'" in said
        assert pod_request(index(wanted).resolved(first)).requests == (asked,)
