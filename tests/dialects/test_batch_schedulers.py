"""The pods of KAI 0.18, Volcano and Koordinator, and which of them come to us."""

import json

import msgspec
import pytest

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import Numa
from gpuslice.dialects.pods import is_known, pod_request
from gpuslice.dialects.stray import strays
from gpuslice.dialects.switches import Switches
from gpuslice.kube.pod_groups import VolcanoGroup
from gpuslice.scheduler.webhook.mutate import Rules
from tests.builders import container, manifest
from tests.dialects.others import (
    admitted,
    kai_container,
    koordinator,
    nvidia,
    typed,
    volcano,
    written,
)

OPTED_IN = "all,volcano,koordinator"
PORTION = "kai.scheduler/container.main.gpu-memory.portion.limit"
KOORD = "scheduling.koordinator.sh/"
GANG = "gang.scheduling.koordinator.sh/"


def rules(dialects=OPTED_IN, by_namespace=(), take=(), factor=1):
    return Rules("gpuslice", Switches.from_flags(dialects, by_namespace, "GiB", (), take, factor))


def read(raw, **settings):
    return pod_request(typed(admitted(raw, rules(**settings))[0]))


def with_json(key, value, **limits):
    return koordinator("p", annotations={KOORD + key: json.dumps(value)}, **(limits or {"gpu": 50}))


@pytest.mark.parametrize(
    ("raw", "meaning"),
    [
        (kai_container("p", request="6Gi"), "6144 MiB on one card"),
        (kai_container("p", request="1Gi", limit="4G"), "3815 MiB on one card"),
        (kai_container("p", limit="2Gi", mode="time-slicing"), "2048 MiB on one card"),
        (kai_container("p", request="2Gi", compute=0.255), "2048 MiB and 26% compute on one card"),
        (
            kai_container("p", request="2Gi", annotations={"gpu-memory": "2048"}),
            "2048 MiB on one card",
        ),
        (
            kai_container("p", request="2Gi", annotations={"gpu-fraction-num-devices": "2"}),
            "2048 MiB on each of 2 cards",
        ),
        (
            kai_container("p", annotations={"gpu-fraction": "0.2", PORTION: "0.6"}),
            "60% of the memory on one card",
        ),
        (volcano("p", vgpu_number=2), "2 whole cards"),
        (volcano("p", vgpu_memory="3k"), "3000 MiB on one card"),
        (
            volcano("p", vgpu_number=2, vgpu_memory=900, vgpu_cores=30),
            "900 MiB and 30% compute on each of 2 cards",
        ),
        (volcano("p", vgpu_memory=900, vgpu_memory_percentage=40), "40% of the memory on one card"),
        (
            volcano("p", vgpu_number=1, vgpu_cores=30),
            "100% of the memory and 30% compute on one card",
        ),
        (
            volcano("p", vgpu_memory=900, vgpu_cores=100),
            "900 MiB and 100% compute on one card, with no other tenant",
        ),
        (
            volcano("p", vgpu_memory=900, annotations={"volcano.sh/vgpu-mode": "mig"}),
            "1 MIG instance with 900 MiB",
        ),
        (volcano("p", gpu_memory=1024), "1024 MiB on one card"),
        (volcano("p", gpu_number=3), "3 whole cards"),
        (koordinator("p", gpu=40), "40% of the memory and 40% compute on one card"),
        (koordinator("p", gpu=100), "1 whole card"),
        (koordinator("p", gpu=300), "3 whole cards"),
        (koordinator("p", gpu_memory_ratio=200), "2 whole cards"),
        (koordinator("p", gpu_core=60, gpu_memory="4Gi"), "4096 MiB and 60% compute on one card"),
        (
            koordinator("p", gpu_core=200, gpu_memory="4Gi"),
            "2048 MiB and 100% compute on each of 2 cards",
        ),
        (
            koordinator("p", gpu_core=100, gpu_memory_ratio=200),
            "100% of the memory and 50% compute on each of 2 cards",
        ),
        (
            koordinator("p", gpu_shared=3, gpu_core=30, gpu_memory_ratio=120),
            "40% of the memory and 10% compute on each of 3 cards",
        ),
        (koordinator("p", gpu_shared=2, gpu_memory="3Gi"), "1536 MiB on each of 2 cards"),
    ],
)
def test_what_they_ask_for(raw, meaning):
    after, _ = admitted(raw, rules())
    assert [each.describe() for each in pod_request(typed(after)).requests] == [meaning]
    assert after["spec"]["schedulerName"].startswith("gpuslice")
    assert admitted(after, rules())[0] == after
    assert strays(typed(raw)) == []


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (kai_container("p", request="8192"), "write 8192Mi"),
        (kai_container("p", request="2Gi", limit="1Gi"), "is above"),
        (kai_container("p", "mian", request="2Gi"), "names 'mian'; it must be one of"),
        (kai_container("p", mode="time-slicing"), "needs gpu-fraction or gpu-memory"),
        (kai_container("p", request="2Gi", mode="sm-sharing"), "only time-slicing"),
        (kai_container("p", request="2Gi", annotations={"gpu-memory": "9"}), "disagree"),
        (kai_container("p", limit="2Gi", annotations={"gpu-fraction": "0.5"}), "cannot go with"),
        (kai_container("p", annotations={"gpu-fraction": "0.7", PORTION: "0.6"}), "no larger"),
        (
            written("p", annotations={"nvidia.com/container.main.gpu-memory.requests": "1Gi"}),
            "did you mean nvidia.com/container.main.gpu-memory.request?",
        ),
        (written("p", {"nvidia.com/container.main.gpu-memory.request": "1Gi"}), "is an annotation"),
        (volcano("p", vgpu_memory="4Gi"), "for 4096 MiB write 4096"),
        (volcano("p", vgpu_cores=30), "needs volcano.sh/vgpu-number"),
        (volcano("p", vgpu_number=1, vgpu_cores=101), "from 0 to 100"),
        (volcano("p", vgpu_number=0, vgpu_memory=900), "vgpu-number is 0"),
        (volcano("p", vgpu_number=1, gpu_memory=900), "not both"),
        (volcano("p", vgpu_mem=900), "did you mean volcano.sh/vgpu-memory?"),
        (
            volcano("p", vgpu_number=1, annotations={"volcano.sh/vgpu-podgroup-policy": "spread"}),
            "not supported",
        ),
        (koordinator("p", gpu=150), "multiple of 100"),
        (koordinator("p", gpu_core=50), "needs koordinator.sh/gpu-memory"),
        (koordinator("p", gpu_memory=4096), "write 4096Mi"),
        (koordinator("p", gpu_memory="1Gi", gpu_memory_ratio=5), "not both"),
        (koordinator("p", gpu=50, gpu_core=20), "sets both"),
        (koordinator("p", gpu_shared=2, gpu_memory_ratio=75), "split over 2 cards"),
        (koordinator("p", gpu_core=200, gpu_memory_ratio=50), "split over 1 card"),
        (koordinator("p", gpu=100, rdma=100), "only koord-scheduler"),
        (with_json("device-joint-allocate", {"deviceTypes": ["gpu", "rdma"]}), "not supported"),
        (with_json("device-allocate-hint", {"gpu": {"requiredTopologyScope": "PCIe"}}), "'PCIe'"),
        (with_json("device-allocate-hint", []), "not the JSON"),
        (with_json("gpu-partition-spec", {"ringBusBandwidth": "200Gi"}), "ringBusBandwidth"),
        (koordinator("p", gpu=50, annotations={GANG + "name": "g"}), "min-available"),
    ],
)
def test_what_cannot_be_honoured_is_refused(raw, words):
    with pytest.raises(InputError) as refusal:
        admitted(raw, rules())
    assert words in str(refusal.value)


def test_kais_share_goes_to_the_container_that_is_named():
    key = "nvidia.com/container.{}.gpu-memory.request"
    raw = manifest("p", container(name="proxy"), container(name="app"))
    raw["metadata"]["annotations"] = {key.format("app"): "1Gi"}
    assert [each.container for each in read(raw).requests] == ["app"]
    raw["metadata"]["annotations"][key.format("proxy")] = "1Gi"
    with pytest.raises(InputError, match="only one"):
        read(raw)
    assert is_known(key.format("app"))
    assert not is_known(key.format("app") + "s")


def test_options():
    lists = {
        "volcano.sh/vgpu-use-gpuuuid": "GPU-a, GPU-b",
        "volcano.sh/vgpu-nouse-gpuuuid": "GPU-b",
    }
    raw = volcano("p", vgpu_number=1, annotations=lists | {"nvidia.com/use-gputype": "L4"})
    accepted = read(raw, dialects="volcano").filter
    assert (accepted.uuids, accepted.exclude_uuids) == (("GPU-a", "GPU-b"), ("GPU-b",))
    assert accepted.model_parts == ("L4",)
    for raw in (
        with_json("device-allocate-hint", {"gpu": {"requiredTopologyScope": "NUMANode"}}),
        with_json("numa-topology-spec", {"numaTopologyPolicy": "SingleNUMANode"}),
    ):
        assert read(raw).numa is Numa.STRICT


def test_volcanos_memory_factor_stays_with_the_pod():
    after, _ = admitted(volcano("p", vgpu_memory=300), rules(factor=10))
    assert read(after, factor=1).requests[0].memory_mib == 3000


def test_a_copy_loses_the_record_by_which_koordlet_would_give_it_a_card():
    after, _ = admitted(with_json("device-allocated", {"gpu": [{"minor": 3}]}), rules())
    assert after["metadata"]["annotations"] == {}


@pytest.mark.parametrize("raw", [volcano("p", vgpu_cores=999), koordinator("p", gpu=150)])
@pytest.mark.parametrize(
    "settings", [Rules("gpuslice"), rules("all"), rules("hami,kai", ["default=all"], ["volcano"])]
)
def test_they_are_left_alone_until_the_operator_names_them(raw, settings):
    assert admitted(raw, settings) == (raw, [])


@pytest.mark.parametrize("scheduler", ["volcano", "koord-scheduler"])
@pytest.mark.parametrize("dialects", ["all", OPTED_IN])
def test_naming_their_scheduler_is_not_asking_in_their_dialect(scheduler, dialects):
    hint = {KOORD + "device-joint-allocate": '{"deviceTypes": ["gpu", "rdma"]}'}
    after, warnings = admitted(
        nvidia("p", schedulerName=scheduler, annotations=hint), rules(dialects)
    )
    assert after["spec"]["schedulerName"] == scheduler
    assert after["spec"]["containers"][0]["resources"]["limits"]["gpuslice.io/gpu"] == "1"
    assert "does not know which cards have room" in warnings[0]


@pytest.mark.parametrize(("dialects", "is_taken"), [("all", False), (OPTED_IN, True)])
def test_members_without_gpus_go_where_their_gangs_gpu_pods_go(dialects, is_taken):
    settings = rules(dialects, take=["volcano", "koord-scheduler"])
    spec = {"minMember": 2, "minResources": {"volcano.sh/vgpu-number": "1"}}
    group = {"metadata": {"name": "g", "namespace": "default"}, "spec": spec}
    settings.groups.see(msgspec.convert(group, VolcanoGroup))
    koordinators = {GANG + "name": "g", GANG + "min-available": "2"}
    for raw in (
        written("p", annotations={"scheduling.k8s.io/group-name": "g"}, schedulerName="volcano"),
        written("p", annotations=koordinators, schedulerName="koord-scheduler"),
    ):
        after, _ = admitted(raw, settings)
        assert after["spec"]["schedulerName"].startswith("gpuslice") if is_taken else after == raw


def test_koordinators_gang_becomes_ours():
    gang = {GANG + "name": "g", GANG + "min-available": "3", GANG + "waiting-time": "1m30s"}
    settings = rules()
    after, warnings = admitted(koordinator("p", gpu=50, annotations=gang), settings)
    found = settings.groups.gang_of(typed(after))
    assert (found.name, found.size, found.timeout_seconds) == ("default/g", 3, 90)
    assert "without GPUs stay with koord-scheduler" in warnings[1]
