"""Selectors and constraints in placement, preemption and refusals."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from gpuslice.core.index.card_types import CardTypes
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.model.cards import Node
from gpuslice.core.model.grants import answers
from gpuslice.core.model.requests import CardFilter
from gpuslice.core.placer import Placer
from gpuslice.core.placing.one_node import placements, regrant
from gpuslice.core.placing.policies import POLICIES, BestFit, FirstFit
from gpuslice.core.preemption.search import VictimSearch
from gpuslice.core.preemption.victims import Budgets, Preemptor
from gpuslice.core.refusals.wording import explain
from gpuslice.dialects.dra import cel
from gpuslice.dialects.dra.devices import device_of
from tests.builders import cards, mig_node, node
from tests.claims.builders import NVIDIA, PCIE_ROOT, request, wish
from tests.core.worlds import booking_of, some_node

MIG = "@.type == 'mig'"
NEW = "@.driverVersion.isGreaterThan(semver('550.0.0'))"
SAME_ROOT = [{"matchAttribute": PCIE_ROOT}]


def differing(field, values, name="a"):
    plain = cards(*[16000] * len(values), node=name)
    return Node(name, tuple(replace(c, **{field: v}) for c, v in zip(plain, values, strict=True)))


def placed(ledger, pod, key=None, **fields):
    found = Placer(ledger, BestFit()).place(pod)
    if found and key:
        ledger.book(key, booking_of(pod, found, **fields))
    return found


def indexes(found):
    return [grant.index for grant in found.grants]


def some_claim(chance, nodes):
    named = [card.uuid for each in chance.sample(nodes, 4) for card in each.cards[:1]]
    for_cards = [
        NEW,
        "@.productName.contains('L40S')",
        f"@.uuid in {named}",
        "device.attributes['resource.kubernetes.io'].pcieRoot == 'pci0000:01'",
        "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('20Gi')) > 0",
        "true",
    ]
    for_instances = [
        MIG,
        f"{MIG} && {NEW}",
        "@.profile in ['2g.10gb', '3g.20gb']",
        "@.profile == '1g.5gb'",
        f"@.parentUUID in {named}",
    ]
    requests = []
    for name in chance.choice(["a", "a", "a", "ab"]):
        is_mig, count = chance.random() < 0.3, chance.choice([1, 1, 1, 2])
        memory = chance.choice([None, "3Gi", "7Gi"])
        selector = chance.choice(for_instances if is_mig else for_cards)
        requests.append(request(name, selector, memory=memory, count=count))
    return requests, SAME_ROOT if chance.random() < 0.2 else []


@pytest.mark.parametrize("name", POLICIES)
def test_the_index_finds_what_a_look_at_every_node_does_and_each_card_matches(name):
    chance, nodes = random.Random(name), []
    for at in range(20):
        made, driver = some_node(chance, f"n{at}"), chance.choice(["535.1.2", "570.1.2", ""])
        roots = ["pci0000:00", "pci0000:01"] * 3 + [""]
        known = (replace(c, driver=driver, pcie_root=chance.choice(roots)) for c in made.cards)
        nodes.append(replace(made, cards=tuple(known)))
    by_uuid = {card.uuid: card for each in nodes for card in each.cards}
    ledger, outcomes = Ledger(nodes), Counter()
    placer = Placer(ledger, POLICIES[name])
    for step in range(200):
        requests, constraints = some_claim(chance, nodes)
        pod, states = wish(*requests, constraints=constraints), ledger.states()
        placer.learn(pod)
        possible = [each.node for each in placements(states, pod, FirstFit())]
        found = placer.place(pod)
        assert (placer.fitting(pod), bool(found)) == (possible, bool(possible))
        outcomes[bool(found)] += 1
        if not found:
            assert placer.explain("p", pod) == explain("p", pod, states)
            ledger.release(str(chance.randrange(step + 1)))
            continue
        selectors = {e["name"]: e["exactly"]["selectors"][0]["cel"]["expression"] for e in requests}
        for grant in found.grants:
            device = device_of(by_uuid[grant.uuid], grant.mig)
            assert cel.evaluate(selectors[grant.container], device, "gpuslice.io") is True
        roots = {by_uuid[grant.uuid].pcie_root for grant in found.grants}
        assert not constraints or (len(roots) == 1 and all(roots))
        # The agent checks the grants again, and knows the requests but not the selectors.
        unselective = replace(pod, filter=CardFilter())
        assert answers(found.grants, pod.requests)
        assert regrant(ledger.state(found.node), unselective, found.grants) == found.grants
        ledger.book(str(step), booking_of(pod, found))
    assert min(outcomes.values()) > 30


def test_each_request_gets_a_card_that_its_own_selectors_accept():
    ledger = Ledger([differing("model", ["Tesla T4", "NVIDIA L4", "Tesla T4"])])
    pod = wish(request("x", "@.productName != ''"), request("y", "@.productName.endsWith('L4')"))
    assert indexes(placed(ledger, pod))[1] == 1
    both = wish(*(request(name, "@.productName.endsWith('L4')") for name in "xy"))
    assert placed(ledger, both) is None


def test_the_smallest_instance_that_the_selectors_accept_is_made():
    large = "device.capacity['gpuslice.io'].memory.isGreaterThan(quantity('10Gi'))"
    for selectors, profile in (
        ([MIG], "1g.5gb"),
        ([MIG, large], "3g.20gb"),
        (["@.profile.startsWith('2g')"], "2g.10gb"),
        (["@.profile == '1g.5gb+me'"], "1g.5gb+me"),
    ):
        (grant,) = placed(Ledger([mig_node("dynamic")]), wish(request("x", *selectors))).grants
        assert grant.mig.profile == profile


def test_a_larger_profile_is_not_made_beyond_its_number():
    (card,) = mig_node("dynamic").cards
    none_left = tuple(replace(p, most=0) if p.name == "2g.10gb" else p for p in card.profiles)
    ledger = Ledger([Node("a", (replace(card, profiles=none_left),))])
    assert placed(ledger, wish(request("x", "@.profile.startsWith('2g')"))) is None


def test_instances_with_the_same_parent_come_from_one_card():
    ledger = Ledger([mig_node(["1g.5gb"], ["3g.20gb", "2g.10gb"])])
    two = request("x", MIG), request("y", MIG)
    assert sorted(indexes(placed(ledger, wish(*two)))) == [0, 1]
    alike = wish(*two, constraints=[{"matchAttribute": "gpu.nvidia.com/parentUUID"}])
    assert indexes(placed(ledger, alike)) == [1, 1]


def test_a_constraint_binds_only_the_requests_that_it_names():
    ledger = Ledger([differing("pcie_root", ["pci0000:00", "pci0000:01", "pci0000:01"])])
    three = [request(name) for name in "xyz"]
    pod = wish(*three, constraints=[{"matchAttribute": PCIE_ROOT, "requests": ["x", "z"]}])
    assert indexes(placed(ledger, pod))[1] == 0
    said = Placer(ledger, BestFit()).explain("p", wish(*three, constraints=SAME_ROOT))
    assert f"no node has room for them together, with the same {PCIE_ROOT}." in said


def test_many_cards_that_must_be_alike_are_found_among_many_that_are_not():
    ledger = Ledger([differing("pcie_root", ["pci0000:00", "pci0000:01"] * 8)])
    assert len(placed(ledger, wish(request(count=8), constraints=SAME_ROOT)).grants) == 8
    said = Placer(ledger, BestFit()).explain("p", wish(request(count=9), constraints=SAME_ROOT))
    assert f"Its cards must have the same {PCIE_ROOT}." in said


def test_a_refusal_counts_the_cards_that_selectors_rule_out_and_names_a_failure():
    placer = Placer(Ledger(node(16000, name=name) for name in "abc"), BestFit())
    assert placer.explain("p", wish(request("x", "@.productName == 'H100'"))) == (
        "p wants 1 whole card. The models here are NVIDIA L40S. Of 3 cards: 3 ruled out by its "
        "claim's selectors."
    )
    failing = wish(request("x", "@.model == 'L40S'"))
    assert placer.place(failing) is None
    said = placer.explain("p", failing)
    assert "A selector of its claim fails on card 0 of a: no such key: model." in said


@pytest.mark.parametrize(
    ("asked", "constraints", "victims"),
    [
        (request("x", "@.brand == 'Tesla'"), [], {"2"}),
        (request(count=2), [{"matchAttribute": "gpuslice.io/brand"}], {"0", "3"}),
    ],
)
def test_preemption_evicts_the_cheapest_pods_on_cards_that_will_do(asked, constraints, victims):
    machine = differing("brand", ["Nvidia", "GeForce", "Tesla", "Nvidia"])
    ledger = Ledger([machine])
    for card in machine.cards:
        there = wish(request("x", f"@.uuid == '{card.uuid}'"))
        placed(ledger, there, str(card.index), standing=Standing(priority=card.index))
    pod = Preemptor(request=wish(asked, constraints=constraints), others=(), priority=9, now=0)
    found = VictimSearch(ledger, Budgets()).on_nodes(pod, ["a"])
    assert set(found.victims) == victims


def test_a_selector_is_evaluated_once_for_each_kind_of_card(monkeypatch):
    nodes = [node(16000, 16000, name=f"n{at}", driver="535.1.2") for at in range(200)]
    nodes.append(node(16000, name="new", driver="570.1.2"))
    pod = wish(request("x", f"{NVIDIA}.driverVersion.major() > 569"))
    monkeypatch.setattr(cel, "evaluate", calls := Mock(wraps=cel.evaluate))
    assert placed(Ledger(nodes), pod).node == "new"
    assert calls.call_count == 2
    kinds = CardTypes()
    assert {kinds.number(card) for card in differing("pcie_root", "abc").cards} == {0}
