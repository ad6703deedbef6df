"""`gpuslice explain` on files."""

import asyncio
import json
import random
import re

import msgspec
import pytest
import yaml
from msgspec.structs import replace

from gpuslice.core.placing.policies import BestFit
from gpuslice.dialects.switches import Switches
from gpuslice.kube.objects import Condition, ResourceQuota, Taint
from gpuslice.views.overview.lookup import about_manifest, about_pod
from gpuslice.views.overview.sources import Origin
from tests.builders import asking, container, deployment, manifest, mig_node, node, pod
from tests.conftest import assert_one_clear_error, in_process
from tests.core.worlds import some_node
from tests.views.dumps import Dump


def explained(dump, folder, wanted):
    path = folder / "pod.json"
    path.write_text(json.dumps(wanted))
    origin = Origin(files=[dump.save(folder)])
    (found,), *_ = asyncio.run(about_manifest(origin, path, None, BestFit(), Switches()))
    return found


def live(dump, folder, name):
    origin = Origin(files=[dump.save(folder)])
    return asyncio.run(about_pod(origin, None, name, BestFit(), 600))[0][0]


def test_a_waiting_pod_gets_reasons_the_nearest_miss_and_ways_out(tmp_path):
    dump = Dump(node(16000, 16000), node(24000, name="b"), node(46000, name="c", model="Tesla T4"))
    dump.nodes["b"].spec.taints = [Taint("team", "NoSchedule")]
    for name, size in (("big", 9000), ("small", 1000), ("other", 12000)):
        dump.run(pod(name, size))
    dump.pods.append(pod("late", 10000, annotations={"gpuslice.io/models": "L40S"}))
    done = in_process("explain", "late", "--cluster", dump.save(tmp_path))
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.splitlines() == [
        "Pod default/late waits. It wants 10000 MiB on one card.",
        "",
        "Queue",
        "  Number 1 of 1 in the queue, at priority 0.",
        "",
        "Why",
        "  2 cards short of memory",
        "  1 card of another model",
        "  1 node with the taint team",
        "",
        "Nearest miss",
        "  The most any card has free is 6000 MiB (a, card 0).",
        "",
        "To make it fit, do any one of these",
        "  - Lower gpuslice.io/memory to 6000Mi (a, card 0).",
        "  - Accept any model (c, card 0).",
        "  - Tolerate the taint team (b, card 0).",
        "  - Wait for default/other to end (a).",
    ]


def with_quota(dump, key="limits.gpuslice.io/memory", value="9000Mi"):
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {key: value}}}
    dump.quotas.append(msgspec.convert(quota, ResourceQuota))


def with_hami_quota(dump):
    with_quota(dump, "limits.nvidia.com/gpumem", 9000)


def with_card_quota(dump):
    with_quota(dump, "requests.nvidia.com/gpu", 1)


def with_cpus(dump):
    dump.nodes["a"].status.allocatable |= {"cpu": "4", "memory": "1Gi"}


def cordoned(dump):
    dump.nodes["a"].spec.unschedulable = True


def not_ready(dump):
    dump.nodes["a"].spec.taints = [Taint("node.kubernetes.io/not-ready", "NoExecute")]


def silent(dump):
    dump.ages = {"a": 601, "b": 0}


SHARE = {"gpuslice.io/memory": "2Gi"}
STRICT = {"gpuslice.io/numa": "strict"}


@pytest.mark.parametrize(
    ("prepare", "wanted", "change"),
    [
        (None, manifest("p", container(memory=1000, compute=80)), None),
        (
            None,
            manifest("p", container(memory=9, gpu=2, compute=80)),
            "Lower gpuslice.io/compute to 40",
        ),
        (None, manifest("p", container(memory_percent=60, gpu=2)), "memory-percent to 50 "),
        (None, manifest("p", container(gpu=2)), "Ask for a share, with gpuslice.io/memory: 8000Mi"),
        (None, manifest("p", container(gpu=2)), "Ask for 1 card (a, card 1)"),
        (None, manifest("p", asking({"nvidia.com/gpumem": 20000})), "gpuslice.io/memory: 16000Mi}"),
        (None, manifest("p", 12000, container("b", 12000)), "memory to 8000Mi for b"),
        (None, manifest("p", container(memory=9, gpu=2), annotations=STRICT), "numa to prefer"),
        (None, manifest("p", 9, annotations={"gpuslice.io/cards": "GPU-x"}), "list of card UUIDs"),
        (None, manifest("p", 9, annotations={"gpuslice.io/isolation": "mig"}), "to limiter"),
        (None, manifest("p", 9, nodeSelector={"zone": "x"}), "Remove its nodeSelector"),
        (None, manifest("p", 9, nodeName="b"), "Remove its nodeName"),
        (
            None,
            manifest("p", 20000, nodeSelector={"zone": "x"}),
            "Lower gpuslice.io/memory to 16000Mi, and remove its nodeSelector (a, card 1).",
        ),
        (with_quota, manifest("p", 2000), "in ResourceQuota default/q to 10000Mi"),
        (with_quota, manifest("p", 2000), "Lower gpuslice.io/memory to 1000Mi"),
        (with_hami_quota, manifest("p", 2000), "gpumem in ResourceQuota default/q to 10000 ("),
        (with_card_quota, manifest("p", 7000), "nvidia.com/gpu in ResourceQuota default/q to 2 ("),
        (with_card_quota, manifest("p", 7000), "Lower gpuslice.io/memory to 6400Mi"),
        (with_cpus, manifest("p", asking(SHARE | {"cpu": 8})), "Request 4000m of CPU"),
        (with_cpus, manifest("p", asking(SHARE | {"memory": "2Gi"})), "1024Mi of host memory"),
        (cordoned, manifest("p", 9), "Run `kubectl uncordon a`"),
        (not_ready, manifest("p", 9), "Mend the node"),
        (silent, manifest("p", 9), "agent to answer (a, "),
    ],
)
def test_each_kind_of_obstacle_has_its_change(tmp_path, prepare, wanted, change):
    machine = node(16000, 16000)
    machine = replace(machine, cards=tuple(replace(c, numa=c.index) for c in machine.cards))
    dump = Dump(machine, node(name="b"))
    dump.run(pod("first", container(memory=8000, compute=60)))
    if prepare:
        prepare(dump)
    found = explained(dump, tmp_path, wanted)
    assert found.status == ("waiting" if change else "placed")
    assert [each for each in found.changes if change in each] if change else not found.changes


def test_cordoned_cards_and_mig_have_theirs(tmp_path):
    dump = Dump(node(8000, 16000, cordoned=True), mig_node(["3g.20gb", "1g.5gb"], name="m"))
    assert explained(dump, tmp_path, manifest("p", 9000)).changes == [
        "Set gpuslice.io/isolation to mig (m, card 0).",
        "Run `gpuslice uncordon a 1`.",
    ]
    found = explained(dump, tmp_path, manifest("p", asking({"nvidia.com/mig-2g.10gb": 1})))
    assert found.changes == ["Ask for the MIG profile 3g.20gb (m, card 0)."]


@pytest.mark.parametrize(
    ("limits", "annotations"),
    [
        ({"nvidia.com/gpu": 1}, {}),
        ({"nvidia.com/gpu": 1, "nvidia.com/gpumem": 2000, "nvidia.com/gpucores": 100}, {}),
        ({"nvidia.com/gpumem-percentage": 90}, {}),
        ({"aliyun.com/gpu-mem": 12}, {}),
        ({"tencent.com/vcuda-core": 50, "tencent.com/vcuda-memory": 50}, {}),
        ({}, {"gpu-fraction": "0.755"}),
    ],
)
def test_another_systems_pod_fits_once_it_is_edited_as_advised(tmp_path, limits, annotations):
    dump = Dump(node(16000))
    dump.run(pod("first", container(memory=8100, compute=60)))
    change = explained(
        dump, tmp_path, manifest("p", asking(limits), annotations=annotations)
    ).changes[0]
    theirs, ours = re.fullmatch(
        r"Replace (.*) with the limits (\{.*\}) \(a, card 0\).", change
    ).groups()
    assert set(theirs.split(" and ")) == {*limits, *annotations}
    assert explained(dump, tmp_path, manifest("p", asking(yaml.safe_load(ours)))).status == "placed"


def test_waiting_helps_against_a_cordon_and_not_against_a_small_node(tmp_path):
    dump = Dump(node(16000))
    with_cpus(dump)
    assert not explained(dump, tmp_path, manifest("p", asking(SHARE | {"cpu": 8}))).fits_when_idle
    cordoned(dump)
    not_ready(dump)
    assert explained(dump, tmp_path, manifest("p", 1000)).fits_when_idle


def test_it_says_when_waiting_will_not_help(tmp_path):
    dump = Dump(node(16000))
    dump.run(pod("first", 8000))
    found = [explained(dump, tmp_path, manifest("p", size)) for size in (16000, 16001)]
    assert [each.fits_when_idle for each in found] == [True, False]
    assert [any("Wait" in change for change in each.changes) for each in found] == [True, False]


def test_on_any_cluster_the_size_offered_is_the_largest_and_the_pods_named_are_enough(tmp_path):
    checked = {"size": 0, "wait": 0}
    for seed in range(25):
        chance = random.Random(seed)
        dump = Dump(*(some_node(chance, f"n{at}") for at in range(4)))
        for at in range(30):
            dump.run(pod(f"r{at}", chance.choice([3000, 7000, 11000, 15000])))
        size, cards = chance.choice([12000, 15500, 30000]), chance.choice([1, 1, 2])

        def ask(mib, dump=dump, cards=cards):
            return explained(dump, tmp_path, manifest("p", container(memory=mib, gpu=cards)))

        for change in ask(size).changes:
            if match := re.fullmatch(r"Lower gpuslice.io/memory to (\d+)Mi \(.*", change):
                mib = int(match[1])
                assert [ask(mib).status, ask(mib + 1).status] == ["placed", "waiting"]
                checked["size"] += 1
            elif change.startswith("Wait") and "more" not in change:
                named = re.findall(r"default/(r\d+)", change)
                for name in named:
                    assert ask(size).status == "waiting"
                    dump.pods = [each for each in dump.pods if each.name != name]
                assert ask(size).status == "placed"
                checked["wait"] += 1
    assert min(checked.values()) >= 8


def test_replicas_take_their_places_in_turn_and_alike_ones_share_an_answer(tmp_path):
    wanted = json.dumps(deployment("d", 50, manifest("", 6000)))
    command = ("explain", "-", "-n", "ml", "--cluster", Dump(node(16000)).save(tmp_path))
    done = in_process(*command, stdin=wanted)
    assert done.returncode == 1
    assert "Pod ml/d-0 (and 1 more like it) would fit." in done.stdout
    assert "Pod ml/d-2 (and 47 more like it) would wait." in done.stdout
    pods = json.loads(in_process(*command, "-o", "json", stdin=wanted).stdout)["pods"]
    assert [each["status"] for each in pods] == ["placed"] * 2 + ["waiting"] * 48
    assert pods[-1]["obstacles"] == [{"count": 1, "of": "card", "reason": "short of memory"}]


def test_a_running_pod_shows_what_it_got_and_uses(tmp_path):
    dump = Dump(node(16000))
    dump.run(pod("neighbour", 1000), used_mib=900)
    dump.run(pod("p", 8192), used_mib=1000, peak_mib=2000, seconds=7200)
    done = in_process("explain", "pod/p", "--cluster", dump.save(tmp_path))
    assert done.returncode == 0
    assert ["default/p", "8192", "1000", "2000", "0", "-", "-"] in map(
        str.split, done.stdout.splitlines()
    )
    assert "Peak 25% of its booking in 2 h; 2560Mi would do." in done.stdout
    assert "neighbour" not in done.stdout


def test_pods_that_do_not_wait_for_room_say_what_they_wait_for(tmp_path):
    dump = Dump(node(16000))
    dump.run(pod("holder", 10000))
    dump.run(pod("held", 9000), waiting=True)
    ended = dump.run(pod("ended", 1000), waiting=True)
    ended.status.phase, ended.status.reason, ended.status.message = "Failed", "Evicted", "No disk."
    volume, theirs = pod("volume", 1), pod("theirs", asking({"nvidia.com/gpu": 1}))
    volume.status.conditions = [Condition("PodScheduled", "Unschedulable", "unbound claim")]
    del theirs.spec.containers[0].resources.limits["gpuslice.io/gpu"]
    theirs.spec.scheduler_name = "other"
    dump.pods += [volume, theirs, pod("gated", 1, schedulingGates=[{}]), pod("untried", 1)]
    dump.pods.append(pod("wrong", container(memory="8000")))
    expected = {
        "held": ("waiting", "The most any card has free is 6000 MiB"),
        "ended": ("finished", "Evicted: No disk."),
        "theirs": ("waiting", "waits for other"),
        "gated": ("waiting", "scheduling gates"),
        "wrong": ("invalid", "write 8000Mi"),
    }
    for name, (status, words) in expected.items():
        found = live(dump, tmp_path, name)
        assert (found.status, words in found.summary) == (status, True), found
    dump.pods = [each for each in dump.pods if each.name != "held"]
    assert live(dump, tmp_path, "volume").summary.endswith("When last tried: unbound claim")
    assert "has not tried it yet" in live(dump, tmp_path, "untried").summary
    reasons = {each.owner: each.reason for each in dump.view(tmp_path).waiting}
    assert reasons.keys() == {
        f"default/{n}" for n in ("volume", "theirs", "gated", "untried", "wrong")
    }
    assert "unbound claim" not in reasons["default/untried"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian"], "did you mean default/train"),
        (["ml/train"], "has no pod ml/train"),
        (["ml/train", "-n", "web"], "give only one"),
        (["a/b/c"], "not a pod's name"),
        (["train", "-n", "../x"], "--namespace"),
        (["missing.yaml"], "missing.yaml"),
        (["-"], "holds no pods"),
    ],
)
def test_unusable_input(tmp_path, arguments, words):
    dump = Dump(node(16000))
    dump.run(pod("train", 1000))
    done = in_process(
        "explain", *arguments, "--cluster", dump.save(tmp_path), stdin="kind: Service"
    )
    assert_one_clear_error(done, words)


def test_a_running_pod_that_asks_for_nothing_is_not_in_doubt(tmp_path):
    dump = Dump(node(16000))
    dump.pods.append(pod("plain", container(), nodeName="a"))
    assert "not known" not in live(dump, tmp_path, "plain").summary
