"""What bound pods hold by their ResourceClaims, in whichever order the objects arrive."""

import itertools
import random

import pytest

from gpuslice.cluster.state import ClusterState
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.model.grants import grant_for
from gpuslice.core.model.requests import Request
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, CLAIMED, Asked, Assignment, Claimed
from gpuslice.kube.claims import (
    DELIVERY_LABEL,
    DELIVERY_PREFIX,
    DRIVER,
    HAMI_DRIVER,
    NVIDIA_DRIVER,
    ResourceClaim,
    ResourceSlice,
)
from gpuslice.kube.objects import KubeNode, Pod, PodClaim
from tests.builders import kube_node, mig_node, node
from tests.claims.builders import device_class
from tests.cluster.dra import (
    NIC_DRIVER,
    allocated,
    bare_node,
    claim,
    gpu,
    gpu_slice,
    hami_gpu,
    mig,
    request,
    typed,
    user,
)

OURS = node(16000, 16000)
SHARE = {"memory": "4000Mi", "compute": "0", "gpu.nvidia.com/memory": "0"}


def see(state, found):
    found = typed(found) if isinstance(found, dict) else found
    if isinstance(found, Pod):
        if state.see_pod(found):
            state.book_foreign(found.spec.node_name)
    else:
        ways = {KubeNode: "see_node", ResourceClaim: "see_claim", ResourceSlice: "see_slice"}
        getattr(state, ways[type(found)])(found)


def drop(state, key):
    if on := state.forget_pod(key):
        state.book_foreign(on)


def state_of(*objects):
    state = ClusterState()
    for each in objects:
        see(state, each)
    return state


def in_any_order(*objects):
    first, *rest = (state_of(*order) for order in itertools.permutations(objects))
    for other in rest:
        assert (other.nodes, other.bookings, other.holdings) == (
            first.nodes,
            first.bookings,
            first.holdings,
        )
    return first


def view(state):
    return Ledger(state.nodes.values(), state.bookings).state("a")


def booked(state):
    assert not view(state).unknown_owners
    return [each.booked.memory_mib for each in view(state).cards]


def stamped(name="founder", claim="c"):
    made = typed(user(name, claim, node="a"))
    asked = Asked(claim="own", request="gpu", containers=("main",), memory_mib=4000)
    grant = grant_for(Request(container="main", memory_mib=4000), OURS.cards[1])
    made.metadata.annotations = {
        CLAIMED: stored.encode(Claimed(uid=name, requests=(asked,))),
        ASSIGNMENT: stored.encode(Assignment(uid=name, grants=(grant,))),
    }
    return made


def test_a_shared_claim_of_nvidias_driver_is_booked_once():
    state = in_any_order(
        bare_node(**{"nvidia.com/gpu.count": "2"}),
        gpu_slice(gpu(0), gpu(3)),
        allocated("c", NVIDIA_DRIVER, "gpu-3"),
        user("old", "c", node="a"),
        user("new", "c", node="a"),
    )
    assert [(c.index, c.uuid) for c in state.nodes["a"].cards] == [(0, "GPU-0"), (3, "GPU-3")]
    assert booked(state) == [0, 16000]
    old, new = state.bookings["old"], state.bookings["new"]
    assert (old.grants[0].whole, old.grants[0].container, new.grants) == (True, "main", ())
    assert old.standing.shares == new.standing.shares == ("default/c",)
    assert (state.holdings["old"].system, state.holdings["new"].carried_by) == (
        "dra",
        "default/old",
    )


def test_hamis_shares_add_up_and_admin_access_holds_nothing():
    state = state_of(
        bare_node(),
        gpu_slice(hami_gpu(0)),
        allocated("c", HAMI_DRIVER, "hami-gpu-0", consumed={"memory": "4Gi", "cores": "30"}),
        allocated("d", HAMI_DRIVER, "hami-gpu-0", consumed={"memory": "1Gi", "cores": "60"}),
        allocated("e", HAMI_DRIVER, "hami-gpu-0", adminAccess=True),
        *(user(name, name, node="a") for name in "cde"),
    )
    load = view(state).cards[0].booked
    assert (load.memory_mib, load.compute, load.tenants, load.whole) == (5120, 90, 2, 0)


@pytest.mark.parametrize("finishes", [False, True])
def test_the_next_sharer_carries_a_claim_before_its_founder_lets_go(finishes):
    joiners = [user(name, "c", node="a") for name in ("second", "third")]
    founder, share = stamped(), allocated("c", DRIVER, "gpu-1", consumed=SHARE)
    state = in_any_order(kube_node(OURS), share, founder, *joiners)
    assert booked(state) == [0, 4000]
    assert {each.standing.shares for each in state.bookings.values()} == {("default/c",)}
    seen = []
    state.on_booking = lambda _: seen.append(booked(state)[1])
    for pod, heir in ((founder, "second"), (typed(joiners[0]), "third")):
        pod.status.phase = "Succeeded"
        see(state, pod) if finishes else drop(state, pod.metadata.uid)
        assert booked(state) == [0, 4000]
        assert state.bookings[heir].grants
        assert state.bookings[heir].standing.shares == ("default/c",)
    assert min(seen) == 4000
    drop(state, "third")
    assert booked(state) == [0, 0]


def test_a_terminating_carrier_promises_no_room_while_its_claim_is_shared():
    founder, joiner = stamped(), user("joiner", "c", node="a")
    founder.metadata.deletion_timestamp = "2026-01-01T01:00:00Z"
    state = state_of(kube_node(OURS), founder, joiner)
    assert booked(state) == [0, 4000]  # the stamp is enough, without the claim
    assert state.bookings["founder"].standing.leaves_at is None
    drop(state, "joiner")
    assert state.bookings["founder"].standing.leaves_at is not None


def test_nvidias_driver_beside_our_agent_is_matched_by_uuid_and_never_by_number():
    slices = gpu_slice(gpu(0, OURS.cards[1].uuid), gpu(1, OURS.cards[0].uuid))
    state = in_any_order(
        kube_node(OURS), slices, allocated("c", NVIDIA_DRIVER, "gpu-0"), user("p", "c", node="a")
    )
    assert (booked(state), state.nodes["a"].cards) == ([0, 16000], OURS.cards)
    state.forget_slice(typed(slices))
    assert view(state).unknown_owners == ("default/p",)
    state.replace_slices([typed(slices)])
    assert booked(state) == [0, 16000]
    state.replace_claims([])
    assert view(state).unknown_owners == ("default/p",)


@pytest.mark.parametrize(
    ("found", "doubt"),
    [
        (allocated("other", DRIVER, "gpu-0"), "ResourceClaim c was not found"),
        (claim("c", request()), "has no allocation"),
        (allocated("c", DRIVER, "gpu-7"), "a/gpu-7 is not in its node's"),
        (allocated("c", DRIVER, "gpu-0", node="b"), "b/gpu-0 is not in its node's"),
        (allocated("c", NVIDIA_DRIVER, "gpu-0"), "no ResourceSlice of gpu.nvidia.com"),
        (allocated("c", DRIVER, "gpu-0", consumed={"memory": "lots"}), "unreadable"),
    ],
)
def test_a_claim_that_cannot_be_read_or_matched_closes_the_node(found, doubt):
    state = in_any_order(kube_node(OURS), found, user("p", "c", node="a"))
    assert view(state).unknown_owners == ("default/p",)
    assert doubt in state.holdings["p"].doubt


@pytest.mark.parametrize(
    ("found", "phase", "is_served", "closes"),
    [
        (claim("other", request()), "Pending", True, False),
        (claim("other", request()), "Running", False, False),
        (claim("c", request()), "Pending", True, False),
        (claim("c", request(of=NIC_DRIVER)), "Running", True, False),
        (claim("c", request(of="mig.nvidia.com")), "Running", True, True),
        (claim("c", request(of="big")), "Running", True, True),
    ],
)
def test_only_a_started_pod_that_may_have_a_card_closes_its_node(found, phase, is_served, closes):
    state = state_of(kube_node(OURS))
    state.claims.is_served = is_served
    state.claims.see_class(device_class("big", f"device.driver == '{NVIDIA_DRIVER}'"))
    see(state, found)
    see(state, user("p", "c", node="a") | {"status": {"phase": phase}})
    assert bool(view(state).unknown_owners) == bool(state.holdings) == closes


def test_naming_another_pods_delivery_claim_holds_nothing():
    name = f"{DELIVERY_PREFIX}0123456789abcdef"
    state = state_of(kube_node(OURS), user("p", name, node="a"))
    assert booked(state) == [0, 0]
    delivery = typed(allocated(name, DRIVER, "made-up", node="any"))
    delivery.metadata.labels = {DELIVERY_LABEL: "true"}
    see(state, delivery)
    assert booked(state) == [0, 0]
    see(state, allocated(name, DRIVER, "gpu-0"))  # a user's own may have any name
    assert booked(state) == [16000, 0]


def test_a_nics_claim_holds_no_card_and_protects_no_pod():
    nic = allocated("c", NIC_DRIVER, "eth1")
    state = in_any_order(kube_node(OURS), nic, user("p", "c", node="a"), user("q", "c", node="a"))
    assert (booked(state), state.holdings) == ([0, 0], {})
    assert all(
        each.standing.evictable and not each.standing.shares for each in state.bookings.values()
    )
    state.forget_claim(typed(nic))
    assert len(view(state).unknown_owners) == 2


def test_a_pod_of_ours_closes_its_node_only_for_a_card_from_another_driver():
    pod = stamped()
    pod.spec.resource_claims.append(PodClaim("extra", "d"))
    state = state_of(kube_node(OURS), pod)
    assert booked(state) == [0, 4000]
    see(state, allocated("d", NVIDIA_DRIVER, "gpu-0"))
    assert view(state).unknown_owners == ("default/founder",)
    see(state, allocated("d", NIC_DRIVER, "eth1"))
    assert (booked(state), state.holdings) == ([0, 4000], {})


def test_claims_that_kubernetes_made_from_a_template_or_for_a_limit():
    made = user("p", template="t", node="a")
    made["status"] = {"resourceClaimStatuses": [{"name": "own", "resourceClaimName": "c"}]}
    limited = user("q", "none", node="a")
    limited["spec"] = {
        "nodeName": "a",
        "containers": [{"name": "x", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
    }
    mappings = [{"containerName": "x", "requestName": "gpu"}]
    limited["status"] = {
        "extendedResourceClaimStatus": {"resourceClaimName": "d", "requestMappings": mappings}
    }
    claims = allocated("c", NVIDIA_DRIVER, "gpu-0"), allocated("d", NVIDIA_DRIVER, "gpu-2")
    state = state_of(bare_node(), made, limited, gpu_slice(gpu(0), gpu(1), gpu(2)), *claims)
    assert booked(state) == [16000, 0, 16000]


def test_only_a_pools_newest_generation_counts_and_tainted_devices_are_not_free():
    newest = gpu_slice(gpu(0, taint="NoSchedule"), gpu(1, taint="None"), generation=2, count=2)
    state = in_any_order(bare_node(), gpu_slice(gpu(5), name="old"), newest)
    faults = [card.fault for card in state.nodes["a"].cards]
    assert faults == ["tainted gpu.nvidia.com/xid", None]
    assert "are missing" in state.records["a"].doubt
    see(state, gpu_slice(gpu(2), name="rest", generation=2, count=2))
    assert (len(state.nodes["a"].cards), state.records["a"].doubt) == (3, None)
    state.replace_slices([])
    assert state.nodes["a"].cards == ()


def test_nvidias_mig_devices_fixed_and_made_on_demand():
    fixed = mig(0, 0, uuid="MIG-a", taint="NoExecute"), mig(0, 4, uuid="MIG-b")
    state = state_of(
        bare_node(),
        gpu_slice(*fixed, gpu(1, mib=40960), mig(1, 0), mig(1, 4)),
        allocated("c", NVIDIA_DRIVER, "gpu-0-mig-3g20gb-9-4"),
        allocated("d", NVIDIA_DRIVER, "gpu-1-mig-3g20gb-9-0"),
        *(user(name, name, node="a") for name in "cd"),
    )
    first, second = view(state).cards
    assert booked(state) == [19968, 19968]
    assert (first.card.total_mib, first.held[0].start, first.offered) == (40960, 4, [])
    assert (second.free_mib, second.booked.compute) == (20992, 42)


def test_an_instance_that_another_scheduler_took_from_our_slice():
    found = allocated("c", DRIVER, "gpu-0-mig-3g-20gb-4")
    state = state_of(kube_node(mig_node("dynamic")), found, user("p", "c", node="a"))
    assert [(each.profile, each.start) for each in view(state).cards[0].held] == [("3g.20gb", 4)]


@pytest.mark.parametrize("devices", [[gpu(0, mib="x")], [{"name": "gpu-0"}]])
def test_an_unreadable_slice_gives_no_cards_and_says_why(devices):
    record = state_of(bare_node(), gpu_slice(*devices)).records["a"]
    assert (record.cards, "gpu-0" in record.doubt) == ((), True)


def test_any_history_ends_as_a_fresh_start_would():
    slices = gpu_slice(*(gpu(at, card.uuid) for at, card in enumerate(OURS.cards)))
    claims = [
        allocated("c", DRIVER, "gpu-1", consumed=SHARE),
        allocated("d", NVIDIA_DRIVER, "gpu-0"),
    ]
    pods = [user(f"p{n}", "cd"[n % 2], node="a") for n in range(5)]
    objects = [stamped(), *map(typed, (slices, *claims, *pods))]
    forget = {
        Pod: lambda state, pod: drop(state, pod.metadata.uid),
        ResourceClaim: ClusterState.forget_claim,
        ResourceSlice: ClusterState.forget_slice,
    }
    chance, state, present = random.Random(0), state_of(kube_node(OURS)), set()
    for _ in range(400):
        at = chance.randrange(len(objects))
        (forget[type(objects[at])] if at in present else see)(state, objects[at])
        present ^= {at}
        fresh = state_of(kube_node(OURS), *(objects[n] for n in sorted(present)))
        assert (state.bookings, state.holdings) == (fresh.bookings, fresh.holdings)
