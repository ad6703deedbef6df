import gzip
import importlib.util
import json
from pathlib import Path

from gpuslice.catalog.built_in import built_in
from gpuslice.catalog.names import means
from tests.catalog.conftest import fields


def test_the_aws_table_is_ec2s_own_description_of_its_nvidia_machines():
    resources = Path(importlib.util.find_spec("moto").origin).with_name("ec2") / "resources"
    described = json.loads(gzip.decompress((resources / "instance_types.json.gz").read_bytes()))
    cards = {name: e["GpuInfo"]["Gpus"][0] for name, e in described.items() if "GpuInfo" in e}
    ours = built_in("aws")
    assert ours.keys() == {name for name in cards if cards[name]["Manufacturer"] == "NVIDIA"}
    for name, machine in ours.items():
        card = cards[name]
        assert machine.quantity == (card["Count"] or card["GpuPartitionSize"]), name
        assert machine.device_memory_mib == card["MemoryInfo"]["SizeInMiB"], name
        assert machine.vcpus == described[name]["VCpuInfo"]["DefaultVCpus"], name
        assert machine.host_memory_mib == described[name]["MemoryInfo"]["SizeInMiB"], name
        assert means(machine.gpu, card["Name"], machine.device_memory_mib), name


def test_offline_both_sizes_of_a100_are_shown(show, offered):
    lines = [line.split() for line in show("A100:8", "--cloud", "aws").stdout.splitlines()]
    assert [" ".join(line) for line in lines[:3]] == [
        "GPU QTY CLOUD INSTANCE_TYPE DEVICE_MEM vCPUs HOST_MEM HOURLY_PRICE HOURLY_SPOT_PRICE "
        "REGION",
        "A100 8 aws p4d.24xlarge 40 GiB 96 1152 GiB - - -",
        "A100-80GB 8 aws p4de.24xlarge 80 GiB 96 1152 GiB - - -",
    ]
    assert offered("a100:8", "--cloud", "AWS")[0] == {
        "gpu": "A100",
        "quantity": 8,
        "cloud": "aws",
        "instance_type": "p4d.24xlarge",
        "device_memory_mib": 40960,
        "vcpus": 96,
        "host_memory_mib": 1179648,
        "price": None,
        "spot_price": None,
        "region": None,
    }


def test_four_clouds_are_built_in_and_no_price_is(offered):
    clouds = ("aws", "azure", "gcp", "lambda")
    assert set(fields(offered(), "cloud", "price", "spot_price")) == {
        (cloud, None, None) for cloud in clouds
    }
