"""Cards as devices: what is published, what selectors see, and what an allocation says."""

import re
import uuid

import msgspec
import pytest
from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import grant_for, instance_grant
from gpuslice.core.model.mig import Profile
from gpuslice.core.model.requests import Request
from gpuslice.dialects.dra.allocation import allocation_for
from gpuslice.dialects.dra.cel import evaluate
from gpuslice.dialects.dra.devices import device_name, devices_of, grant_of, instances_on
from gpuslice.kube.annotations import Asked
from gpuslice.kube.claims import Allocation
from tests.builders import mig_node
from tests.claims.builders import NVIDIA, PCIE_ROOT, claim

FACTS = {"brand": "Nvidia", "driver": "535.104.05", "cuda": "12.2", "pcie_root": "pci0000:3a"}
CARD = Card(
    index=3,
    uuid="GPU-1",
    model="NVIDIA L4",
    total_mib=24576,
    reserved_mib=576,
    capability=(8, 9),
    **FACTS,
)
MEMORY = "device.capacity['gpuslice.io'].memory"


def test_a_card_has_nvidias_attributes_under_both_domains():
    (device,) = devices_of(CARD)
    expected = {
        "type": {"string": "gpu"},
        "uuid": {"string": "GPU-1"},
        "productName": {"string": "NVIDIA L4"},
        "brand": {"string": "Nvidia"},
        "architecture": {"string": "Ada Lovelace"},
        "cudaComputeCapability": {"version": "8.9.0"},
        "driverVersion": {"version": "535.104.5"},
        "cudaDriverVersion": {"version": "12.2.0"},
    }
    qualified = {f"gpu.nvidia.com/{name}": value for name, value in expected.items()}
    assert msgspec.to_builtins(device) == {
        "name": "gpu-3",
        "attributes": expected | qualified | {PCIE_ROOT: {"string": "pci0000:3a"}},
        "capacity": {
            "compute": {"value": "100"},
            "memory": {"value": "24000Mi"},
            "gpu.nvidia.com/memory": {"value": "24Gi"},
        },
    }


def test_a_share_consumes_no_capacity_but_memory_unless_it_says_so():
    (device,) = devices_of(CARD, shares=True)
    defaults = {
        k: c.request_policy and c.request_policy.default for k, c in device.capacity.items()
    }
    assert device.allow_multiple_allocations
    assert defaults == {"memory": None, "compute": "0", "gpu.nvidia.com/memory": "0"}


def test_what_is_not_known_is_left_out():
    bare = Card(index=0, uuid="GPU-1", model="unknown", total_mib=None, brand="x" * 65, cuda="?")
    (device,) = devices_of(bare, shares=True)
    assert {name.rpartition("/")[2] for name in device.attributes} == {"type", "uuid"}
    assert (list(device.capacity), device.allow_multiple_allocations) == (["compute"], False)


def test_every_instance_and_place_has_a_valid_name_that_leads_back_to_it():
    dynamic, fixed = (replace(c, **FACTS) for c in mig_node("dynamic", ["3g.20gb", "1g.5gb"]).cards)
    twins = [
        Profile(name=name, memory_mib=9, compute=14, size=1, starts=(0,), most=1)
        for name in ("1g.24gb+me", "1g.24gb-me", "1g.24gb+me.all")
    ]
    mixed = replace(dynamic, index=2, instances=fixed.instances[:1])
    cards = dynamic, fixed, mixed, replace(dynamic, index=10, profiles=tuple(twins))
    devices = [device for card in cards for device in devices_of(card, shares=True)]
    request = Request(container="")
    grants = [instance_grant(request, card, each) for card in cards for each in instances_on(card)]
    names = [device.name for device in devices]
    assert "gpu-0-mig-1g-5gb-6" in names
    assert [name for name in names if name.startswith("gpu-2-mig-7g")] == []
    assert len(set(names)) == len(names)
    assert list(map(device_name, grants)) == names
    assert [grant_of(name, cards) for name in names] == grants
    for device in devices:
        assert re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", device.name)
        assert len(device.attributes) + len(device.capacity) <= 32
        assert not device.allow_multiple_allocations
    assert devices_of(fixed)[0].attributes["uuid"] == {"string": fixed.instances[0].devices[0]}
    assert "uuid" not in devices_of(dynamic)[0].attributes


@pytest.mark.parametrize(
    ("consumed", "expected"),
    [
        ({}, (24000, 0, True)),
        ({"memory": "1G", "compute": "30"}, (954, 30, False)),
        ({"memory": "24000Mi"}, (24000, 0, True)),
        ({"compute": "30"}, (24000, 0, True)),
    ],
)
def test_an_allocation_is_booked_as_no_less_than_it_consumes(consumed, expected):
    grant = grant_of("gpu-3", [CARD], consumed)
    assert (grant.memory_mib, grant.compute, grant.whole) == expected
    assert grant_of("gpu-0", [CARD], consumed) is None


def test_an_allocation_names_each_device_and_reads_back_as_the_grants():
    share = Request(container="x", memory_mib=2048, compute=25)
    cards = CARD, replace(CARD, index=4, uuid="GPU-2"), replace(CARD, index=5, uuid="GPU-3")
    requests = share, share, Request(container="y")
    grants = tuple(map(grant_for, requests, cards))
    of_another_claim = grant_for(Request(container="z", memory_mib=1), CARD)
    asked = [
        Asked(claim="c", request="a", containers=("x", "w"), cards=2),
        Asked(claim="c", request="b", containers=("y",)),
    ]
    written = allocation_for(claim(), asked, "n1", (*grants, of_another_claim))
    assert written == allocation_for(claim(), asked, "n1", grants)
    first, second, whole = written["devices"]["results"]
    assert whole == {"request": "b", "driver": "gpuslice.io", "pool": "n1", "device": "gpu-5"}
    assert first["shareID"] == str(uuid.UUID(first["shareID"])) != second["shareID"]
    read = msgspec.convert(written, Allocation)
    (field,) = read.node_selector.node_selector_terms[0].match_fields
    assert (field.key, field.operator, field.values) == ("metadata.name", "In", ["n1"])
    results = zip(read.devices.results, "xxy", strict=True)
    assert tuple(grant_of(r.device, cards, r.consumed_capacity, c) for r, c in results) == grants


@pytest.mark.parametrize(
    "expression",
    [
        "device.driver == 'gpuslice.io' && device.attributes['gpuslice.io'].type == 'gpu'",
        "@.productName.lowerAscii().matches('^.*l4$') && !@.productName.contains('A100')",
        "cel.bind(g, @, g.brand == 'Nvidia' && g.architecture.split(' ')[0] == 'Ada')",
        "device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci0000')",
        "!has(@.profile) && @.?profile.orValue('none') == 'none'",
        "!has(device.attributes['a.io'].x) && size(device.capacity['b.io']) == 0",
        "!('a.io' in device.attributes)",
        "device.capacity['gpu.nvidia.com'].memory == quantity('24576Mi')",
        f"{MEMORY}.compareTo(quantity('24Gi')) < 0 && {MEMORY}.isGreaterThan(quantity('25G'))",
        f"{MEMORY}.add(quantity('576Mi')).sub(1).asInteger() == 25769803775",
        "!quantity('500m').isInteger() && quantity('500m').asApproximateFloat() == 0.5",
        "quantity('-1').sign() == -1 && isQuantity('1e3') && !isQuantity('1GB')",
        "@.driverVersion.isGreaterThan(semver('535.54.3')) && @.driverVersion.patch() == 5",
        "@.cudaComputeCapability == semver('v8.9', true) && @.cudaDriverVersion.major() == 12",
        "semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10'))",
        "semver('1.0.0-rc.1').isLessThan(semver('1.0.0+x')) && !isSemver('8.0')",
    ],
)
def test_selectors_have_kubernetes_environment(expression):
    (device,), expression = devices_of(CARD), expression.replace("@", NVIDIA)
    assert evaluate(expression, device, "gpuslice.io") is True
    assert evaluate(f"!({expression})", device, "gpuslice.io") is False


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("@.model == 'L4'", "no such key: model"),
        ("device.attributes['a.io'].x == 1", "no such key: x"),
        ("@.brand", "it gives a string, not true or false"),
        ("@.driverVersion.isLessThan(semver('550'))", "'550' is not a version"),
        (f"{MEMORY}.isLessThan(semver('1.0.0'))", "a quantity is needed"),
        (f"{MEMORY} == quantity('8GB')", "unknown unit"),
        ("@.brand.matches('(')", "invalid regular expression"),
        ("L.all(a, L.all(b, L.all(c, true)))".replace("L", str([*range(99)])), "budget exceeded"),
    ],
)
def test_a_selector_that_fails_says_why(expression, words):
    assert words in evaluate(expression.replace("@", NVIDIA), devices_of(CARD)[0], "gpuslice.io")
