"""Real `nvidia-smi -q -x` output, which is not part of the repository."""

import json

import pytest

from gpuslice.hardware import models
from gpuslice.offline.saved.reading import read_cluster
from tests.builders import deployment, manifest
from tests.conftest import CHECKOUT, GPUSLICE, assert_one_clear_error, gpuslice

DUMPS = CHECKOUT.parent / "shared/data/nvidia-smi"
pytestmark = pytest.mark.skipif(not DUMPS.is_dir(), reason="the nvidia-smi dumps are absent")

NO_CARDS = "upcloud__GPU-12xCPU-128GB-2xL4"
# Cards, total MiB and bookable MiB.
EXPECTED = {
    "alicloud__ecs.sgn7i-vws-m2.xlarge": (1, 1889, 1825),
    "aws__g4dn.12xlarge": (4, 15360, 14912),
    "aws__g6e.12xlarge": (4, 46068, 45459),
    "aws__g6e.xlarge": (1, 46068, 45459),
    "aws__g6f.large": (1, 3072, 2408),
    "aws__p2.8xlarge": (8, 11441, 11441),
    "aws__p4d.24xlarge": (8, 40960, 40340),
    "gcp__a3-highgpu-8g": (8, 81559, 81080),
    "gcp__a3-ultragpu-8g": (8, 143771, 143157),
    "upcloud__GPU-48xCPU-480GB-2xB200": (2, 183359, 182624),
    "a100-sxm4-v12": (1, 81920, 4 * 19968),
    "a10g": (1, 23028, 22571),
    "gtx-1070-ti": (1, 4096, 4054),
    "gtx-1660-ti": (1, 5912, 5912),
    "quadro-p2000-v12": (1, 5120, 5053),
    "quadro-p400": (1, 1998, 1998),
    "rtx-3060-v12": (1, 12288, 11804),
    "rtx-3080-v12": (1, 10240, 8939),
    "rtx-3080-v13": (1, 10240, 659),
    "rtx-3090-v12": (1, 24576, 24259),
    "rtx-4000-sff-ada-v13": (1, 20475, 16481),
    "tesla-t4": (1, 15360, 13940),
}


def dump(name):
    return next(DUMPS.glob(f"*/{name}.xml"))


def test_every_dump_has_the_right_count_and_sizes():
    paths = [path for path in DUMPS.rglob("*.xml") if path.stem != NO_CARDS]
    done = gpuslice("plan", "-o", "json", *(f"--cluster={path}" for path in paths))
    found = {}
    for card in json.loads(done.stdout)["cards"]:
        found.setdefault(card["node"], []).append((card["total_mib"], card["bookable_mib"]))
    assert found == {name: [tuple(sizes)] * count for name, (count, *sizes) in EXPECTED.items()}


def test_a_file_without_cards_says_why():
    assert_one_clear_error(gpuslice("plan", "--cluster", dump(NO_CARDS)), "No devices were found")


def test_22_of_24_pods_fit_an_l40s():
    pods = json.dumps(deployment("p", 24, manifest("", 2000)))
    done = gpuslice("plan", "--cluster", dump("aws__g6e.xlarge"), "-o", "json", "-", stdin=pods)
    statuses = [pod["status"] for pod in json.loads(done.stdout)["pods"]]
    assert (done.returncode, statuses) == (1, ["placed"] * 22 + ["waiting"] * 2)


@pytest.mark.parametrize("name", ["tesla-t4", "a100-sxm4-v12", "aws__g6e.12xlarge"])
def test_nvml_on_a_simulated_dump_agrees_with_the_dump(name, tmp_path):
    environment = {"KUBECONFIG": "", "HOME": str(tmp_path)}
    done = gpuslice("simulate", dump(name), "--", *GPUSLICE, "plan", "-o", "json", env=environment)
    found = [
        (c["model"], c["total_mib"], c["bookable_mib"]) for c in json.loads(done.stdout)["cards"]
    ]
    cards = read_cluster([dump(name)]).nodes[name].cards
    assert found == [(card.model, card.total_mib, card.bookable_mib) for card in cards]


def test_no_real_card_holds_less_than_a_clouds_label_would_give_it():
    paths = (path for path in DUMPS.glob("sparecores/*.xml") if "<gpu " in path.read_text())
    nodes = read_cluster(paths).nodes.values()
    cards = [card for node in nodes for card in node.cards]
    sized = [(card, size) for card in cards if (size := models.driver_mib(card.model))]
    assert sized
    assert not any(card.fault for card in cards)
    for card, size in sized:
        assert size - models.AMPLE_RESERVE_MIB <= card.usable_mib, card.model
