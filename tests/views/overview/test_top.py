"""`gpuslice top` on files."""

import json
from datetime import timedelta

import pytest

from gpuslice.cli.render.top_report import page
from gpuslice.kube.annotations import ASSIGNMENT, INVENTORY, USAGE, Lingering, read_assignment
from gpuslice.kube.objects import (
    ContainerState,
    ContainerStatus,
    Lease,
    LeaseSpec,
    Metadata,
    Running,
)
from tests.builders import container, kube_node, mig_node, node, pod
from tests.conftest import CHECKOUT, assert_one_clear_error, in_process
from tests.views.dumps import Dump

HOUR = {"seconds": 3600}


def tenants(overview):
    return [tenant for card in overview.cards for tenant in card.tenants]


def text(overview, width=80):
    head, body = page(overview, width)
    return "\n".join(line.text for line in head + body)


def test_each_card_and_tenant_has_booked_used_and_peak(tmp_path):
    dump = Dump(node(16000, reserved_mib=400))
    figures = {"used_mib": 3000, "peak_mib": 3500, "compute": 12, "peak_compute": 28}
    dump.run(pod("train", container(memory=4000, compute=30)), **figures, **HOUR)
    dump.run(pod("new", 1000))
    path = dump.save(tmp_path)
    rows = [line.split() for line in in_process("top", "--cluster", path).stdout.splitlines()]
    assert ["[0]", "L40S", "15600", "5000", "3000", "30", "-"] in rows
    assert ["default/train", "4000", "3000", "3500", "30", "12", "28"] in rows
    assert ["default/new", "1000", "-", "-", "0", "-", "-"] in rows
    (card,) = json.loads(in_process("top", "--cluster", path, "-o", "json").stdout)["cards"]
    assert [(t["owner"], t["used_mib"]) for t in card["tenants"]] == [
        ("default/new", None),
        ("default/train", 3000),
    ]


@pytest.mark.parametrize(
    ("size", "usage", "suggested"),
    [
        (8192, {"peak_mib": 2000}, 2560),
        (8192, {"peak_mib": 4096}, 5120),
        (8192, {"peak_mib": 4097}, None),
        (8192, {"peak_mib": 0}, 512),
        (1500, {"peak_mib": 400}, None),
        (8192, {"peak_mib": 2000, "seconds": 599}, None),
        (8192, {"peak_mib": 2000, "refused": 1}, None),
        (8192, {"peak_mib": 2000, "used_mib": None}, None),
        (None, {"peak_mib": 2000}, 2560),
    ],
)
def test_a_size_is_suggested_only_for_a_peak_that_stays_far_below(tmp_path, size, usage, suggested):
    dump = Dump(node(16000))
    dump.run(pod("p", container(memory=size, gpu=1)), **{"used_mib": 0, **HOUR, **usage})
    overview = dump.view(tmp_path)
    assert tenants(overview)[0].suggested_mib == suggested
    assert (f"{suggested}Mi would do" in text(overview)) == (suggested is not None)


def test_a_suggestion_holds_on_every_card_of_the_container(tmp_path):
    machine = node(16000, 16000)
    dump = Dump(machine)
    running = dump.run(pod("p", container(memory=12000, gpu=2)), used_mib=9, peak_mib=9, **HOUR)
    dump.report(machine.cards[1].uuid, running, used_mib=9, peak_mib=4000, **HOUR)
    assert [each.suggested_mib for each in tenants(dump.view(tmp_path))] == [5120, 5120]
    dump.report(machine.cards[1].uuid, running, used_mib=9, peak_mib=9000, **HOUR)
    assert [each.suggested_mib for each in tenants(dump.view(tmp_path))] == [None, None]


def test_no_size_is_suggested_if_it_saves_nothing_or_the_container_keeps_restarting(tmp_path):
    dump, usage = Dump(node(80000)), {"used_mib": 9, "peak_mib": 500, **HOUR}
    dump.run(pod("a", 12000, init=[container("warm", 12000)]), **usage)
    for name, minutes in (("b", None), ("c", 9), ("d", 11)):
        since = minutes and Running((dump.now - timedelta(minutes=minutes)).isoformat())
        status = ContainerStatus("id", "main", 3, ContainerState(since))
        dump.run(pod(name, 12000), **usage).status.container_statuses = [status]
    assert [t.owner for t in tenants(dump.view(tmp_path)) if t.suggested_mib] == ["default/d"]


def test_a_card_is_not_called_free_while_a_pod_may_have_it(tmp_path):
    dump = Dump(node(8000), node(8000, name="b"))
    dump.run(pod("p", 5000)).metadata.annotations[ASSIGNMENT] = '{"version": 9}'
    overview = dump.view(tmp_path)
    assert [(c.in_doubt, c.free_mib) for c in overview.cards] == [(True, None), (False, 8000)]
    assert "More may be booked" in text(overview)


def test_one_nodes_fast_clock_does_not_silence_the_others(tmp_path):
    dump = Dump(node(8000))
    lists = dump.lists()
    for name, ahead in (("a", 0), ("b", 0), ("c", 3600)):
        renewed = (dump.now + timedelta(seconds=ahead)).isoformat()
        metadata = Metadata(name=name, namespace="kube-node-lease")
        lists["leases"].append(Lease(metadata, LeaseSpec(name, 40, renewed)))
    dump.lists = lambda: lists
    assert not dump.view(tmp_path).cards[0].agent_silent


def test_a_mig_tenant_is_offered_only_a_smaller_instance_that_exists(tmp_path):
    dump = Dump(mig_node(["3g.20gb", "1g.5gb"]))
    for name, size in (("large", 15000), ("least", 4000)):
        asking = pod(name, size, annotations={"gpuslice.io/isolation": "mig"})
        dump.run(asking, used_mib=500, peak_mib=500, **HOUR)
    large, least = tenants(dump.view(tmp_path))
    assert (large.suggested_mib, least.suggested_mib) == (least.limit_mib, None)


def test_tenants_add_up_to_the_card_whatever_kind_they_are(tmp_path):
    machine = node(16000, 8000)
    dump = Dump(machine)
    init = [container("side", 500, sidecar=True), container("warm", 5000)]
    staged = dump.run(pod("staged", 2000, init=init), used_mib=0)
    gone = dump.run(pod("gone", 1000), used_mib=700)
    dump.run(pod("held", 15000), waiting=True)
    dump.pods.remove(gone)
    left = Lingering(uid=gone.metadata.uid, pod="default/gone", grants=read_assignment(gone).grants)
    dump.nodes["a"].metadata = kube_node(machine, [left]).metadata
    dump.report(machine.cards[1].uuid, staged, used_mib=414)
    overview = dump.view(tmp_path)
    assert [(t.container, t.state, t.limit_mib, t.booked_mib) for t in tenants(overview)] == [
        ("main", "lingering", 1000, 1000),
        ("side", "booked", 500, 500),
        ("warm", "booked", 5000, 3000),
        ("main", "booked", 2000, 2000),
        ("main", "trespassing", 0, 0),
    ]
    assert [card.booked_mib for card in overview.cards] == [6500, 0]
    (held,) = overview.waiting
    assert "holds it" in held.reason
    assert "The most any card has free is 9500 MiB" in held.reason
    for words in ("default/staged:warm", "The pod is gone", "It was not given this card"):
        assert words in text(overview)


def test_usage_is_believed_only_from_an_agent_that_answers(tmp_path):
    dump = Dump(*(node(8000, name=name) for name in "abcd"))
    for name in "abcd":
        dump.run(pod(name, 5000), used_mib=100)
    dump.ages["b"] = 601
    lists = dump.lists()
    lists["leases"][2].metadata.annotations[USAGE] = '{"version": 2}'
    lists["leases"][3].metadata.namespace = "a-tenants"
    dump.lists = lambda: lists
    overview = dump.view(tmp_path)
    assert [each.used_mib for each in tenants(overview)] == [100, None, None, None]
    assert [card.agent_silent for card in overview.cards] == [False, True, False, True]
    assert "node b and 1 more is not answering" in overview.notes[0]
    assert "upgrade gpuslice" in overview.notes[1]


def test_a_dump_without_leases_or_with_an_unreadable_node_still_shows_the_rest(tmp_path):
    dump = Dump(node(8000), node(8000, name="b"))
    dump.run(pod("p", 5000))
    dump.ages = {}
    dump.nodes["b"].metadata.annotations[INVENTORY] = "{"
    overview = dump.view(tmp_path)
    assert [(c.node, c.booked_mib, c.agent_silent) for c in overview.cards] == [("a", 5000, False)]
    assert "kubectl get nodes,pods,leases" in overview.notes[0]
    assert "On node b" in overview.notes[1]


def test_another_systems_oversold_card_is_shown_and_is_a_no():
    done = in_process("top", "--cluster", CHECKOUT / "examples/hami-dump.yaml")
    assert done.returncode == 1
    assert "Oversold by 640 MiB" in done.stdout


@pytest.mark.parametrize("width", [60, 80, 200])
def test_long_and_hostile_names_keep_to_the_width(tmp_path, width):
    machine = node(200000, name="ip-10-20-30-40." * 8, model="\x1b[2JNVIDIA " + "X" * 90)
    dump = Dump(machine)
    for end in ("aaaaa", "bbbbb"):
        dump.run(pod(f"{'long-' * 30}{end}", 100000), used_mib=100001, refused=3)
    dump.pods.append(pod("odd", 1, annotations={"gpuslice.io/numa": "\x1b]0;x\x07"}))
    shown = text(dump.view(tmp_path), width)
    assert max(map(len, shown.split("\n"))) <= width
    assert shown.replace("\n", "").isprintable()
    for words in ("aaaaa ", "bbbbb ", "Over its limit of 100000", "3 allocations refused"):
        assert words in shown


def test_filters_keep_the_cards_own_figures():
    def shown(*flags):
        example = CHECKOUT / "examples/shared-cluster.yaml"
        return json.loads(in_process("top", "--cluster", example, "-o", "json", *flags).stdout)

    whole, small, batch = shown(), shown("--oversized"), shown("-n", "batch", "--node", "gpu-c")
    assert [t["owner"] for card in small["cards"] for t in card["tenants"]] == ["research/notebook"]
    assert small["cards"][0]["booked_mib"] == whole["cards"][0]["booked_mib"]
    assert [t["owner"] for card in batch["cards"] for t in card["tenants"]] == ["batch/thumbnails"]
    assert {each["namespace"] for each in batch["waiting"]} == {"batch"}
    assert shown("--node", "x")["notes"] == ["No node named x has cards."]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--interval", "nan"], "--interval"),
        (["--cluster", "nowhere"], "nowhere"),
        (["--cluster", "x", "--local"], "not both"),
        ([], "kubeconfig"),
    ],
)
def test_unusable_input(flags, words):
    assert_one_clear_error(in_process("top", *flags), words)
