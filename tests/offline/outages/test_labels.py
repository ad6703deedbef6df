"""Nodes that only a cloud's labels describe, and NVIDIA's MIG strategy `single`."""

import pytest

from tests.dialects.others import nvidia, running, written
from tests.offline.outages.conftest import column, gpu_node, report

GKE, TYPE = "cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"
KARPENTER = "karpenter.k8s.aws/instance-gpu-name"
SINGLE = {"product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "memory": 4864}


@pytest.mark.parametrize(
    ("labels", "model", "total"),
    [
        ({GKE: "nvidia-tesla-t4"}, "NVIDIA T4", 15360),
        ({GKE: "nvidia-tesla-a100"}, "NVIDIA A100 40GB", 40960),
        ({GKE: "nvidia-h100-mega-80gb"}, "NVIDIA H100 MEGA 80GB", 81559),
        ({GKE: "nvidia-rtx-pro-6000"}, "NVIDIA RTX PRO 6000", None),
        ({KARPENTER: "l40s", TYPE: "g6e.xlarge"}, "NVIDIA L40S", 46068),
        ({KARPENTER: "l4", TYPE: "g6f.large"}, "NVIDIA L4 vGPU", None),
        ({KARPENTER: "l4", TYPE: "g9f.new"}, "NVIDIA L4", None),
        ({"eks.amazonaws.com/instance-gpu-name": "a10g"}, "NVIDIA A10G", None),
        ({"karpenter.azure.com/sku-gpu-name": "A100"}, "NVIDIA A100", None),
        ({TYPE: "standard_nc40ads_h100_v5"}, "NVIDIA H100 94GB", 95830),
        ({TYPE: "Standard_NV36ads_A10_v5"}, "NVIDIA A10", None),
        ({"k8s.amazonaws.com/accelerator": "nvidia-tesla-t4"}, "NVIDIA T4", None),
        ({TYPE: "ml.g5.8xlarge"}, "NVIDIA A10G", 23028),
        ({"gpu.nvidia.com/class": "H100_NVLINK_80GB"}, "NVIDIA H100 NVLINK 80GB", None),
        ({"aliyun.accelerator/nvidia_name": "Tesla-T4"}, "NVIDIA T4", None),
        ({"doks.digitalocean.com/gpu-model": "l40s"}, "NVIDIA L40S", None),
        ({"nebius.com/gpu-name": "H200"}, "NVIDIA H200", None),
        ({"skypilot.co/accelerator": "a100-80gb"}, "NVIDIA A100 80GB", None),
        ({"k8s.amazonaws.com/accelerator": "true"}, "unknown", None),
        ({GKE: "nvidia-l4", "product": "NVIDIA-L4", "memory": 24570}, "NVIDIA-L4", 24570),
    ],
)
def test_a_clouds_labels(dump, labels, model, total):
    (card,) = report("audit", dump(gpu_node(1, labels=labels)))["cards"]
    assert (card["model"], card["total_mib"]) == (model, total)


def test_a_share_of_the_nominal_size_is_not_placed(dump, placed):
    path = dump(gpu_node(1, labels={GKE: "nvidia-l4"}))
    shares = (written("p", {"gpuslice.io/memory": f"{size}Mi"}) for size in (22000, 22600, 24576))
    assert [placed(path, each) for each in shares] == [1, 0, 0]


def test_more_devices_than_the_machine_has_cards(dump):
    assert column(dump(gpu_node(7, labels={TYPE: "a2-highgpu-1g"})), "total_mib") == [None]


@pytest.mark.parametrize(
    "labels",
    [
        {KARPENTER: "radeon-pro-v520", "karpenter.k8s.aws/instance-gpu-manufacturer": "amd"},
        {"doks.digitalocean.com/gpu-model": "mi300x", "doks.digitalocean.com/gpu-brand": "amd"},
    ],
)
def test_another_makers_machine_is_not_said_to_have_nvidias_cards(dump, labels):
    found = report("audit", dump(gpu_node({"amd.com/gpu": 1}, labels=labels)))
    assert (found["cards"], [note for note in found["notes"] if "labels say" in note]) == ([], [])


def test_a_gpu_machine_whose_plugin_does_not_run(dump):
    found = report("audit", dump(gpu_node({}, labels={GKE: "nvidia-l4"})))
    assert (found["cards"], "has NVIDIA L4" in found["notes"][0]) == ([], True)


@pytest.mark.parametrize(
    ("offered", "labels", "sizes"),
    [
        (14, SINGLE | {"count": 14}, [[4864] * 7] * 2),
        (
            14,
            SINGLE | {"count": 7, "replicas": 2, "product": SINGLE["product"] + "-SHARED"},
            [[4864] * 7],
        ),
        (4, {"product": "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb", "memory": 40320}, [[40320] * 2] * 2),
        (4, {"product": "NVIDIA-A30-MIG-1g.6gb", "memory": 5952}, [[5952] * 4]),
        (3, {"product": "NVIDIA-B200-MIG-2g.45gb", "memory": 45312}, [[45312] * 3]),
        (8, SINGLE | {TYPE: "p4d.24xlarge"}, [[4864]] * 8),
        (
            2,
            {GKE: "nvidia-a100-80gb", "cloud.google.com/gke-gpu-partition-size": "3g.40gb"},
            [[40192] * 2],
        ),
        (7, {GKE: "nvidia-b200", "cloud.google.com/gke-gpu-partition-size": "1g.23gb"}, []),
        (6, {"product": "NVIDIA-A100-SXM4-40GB-MIG-1c.3g.20gb", "memory": 19968}, []),
        (0, {"product": "NVIDIA-A100-SXM4-40GB-MIG-INVALID", "memory": 0, "count": 0}, []),
    ],
)
def test_the_single_strategy(dump, offered, labels, sizes):
    found = report("audit", dump(gpu_node(offered, labels=labels)))
    assert [[e["memory_mib"] for e in card["instances"]] for card in found["cards"]] == sizes
    assert sizes or "are not known" in found["notes"][0]


def test_under_the_single_strategy_a_pods_gpu_is_an_instance(dump, placed):
    path = dump(gpu_node(7, 6, SINGLE), running(nvidia("one")), running(nvidia("two", 2)))
    found = report("audit", path)
    (card,) = found["cards"]
    assert (found["unknown"], card["status"]) == ([], "ok")
    assert [each["memory_mib"] for each in card["tenants"]] == [4864, 2 * 4864]
    assert placed(path, *(written(f"p{n}", {"nvidia.com/mig-1g.5gb": 1}) for n in range(7))) == 3
