"""The known errors of SkyPilot's catalog, and its other habits."""

import pytest

from gpuslice.catalog import download
from tests.catalog.conftest import COLUMNS, fields, info, put, row, vms
from tests.conftest import assert_one_clear_error


@pytest.fixture
def priced(tmp_path, offered):
    def run(cloud, *rows, flags=(), **options):
        put(tmp_path / "given", cloud, vms(*rows, **options))
        found = offered("--catalog", tmp_path / "given", "--cloud", cloud, *flags)
        return [each for each in found if each["region"]]

    return run


def memory(found):
    return dict(fields(found, "instance_type", "device_memory_mib"))


def test_vast_gives_the_total_of_all_cards(priced):
    found = priced(
        "vast",
        row("eight", "H200", 8, info(8 * 143771)),
        row("one", "H200", 1, info(143771)),
        row("mended", "H200", 8, info(143771, total=8 * 143771)),
    )
    assert memory(found) == {"eight": 143771, "one": 143771, "mended": 143771}


@pytest.mark.parametrize("cloud", ["runpod", "shadeform"])
def test_gb_in_the_mib_field(priced, cloud):
    assert memory(priced(cloud, row("m", "H100", 4.0, info(94, total=376)))) == {"m": 96256}


def test_mithril_is_downloaded_and_has_only_spot_prices(priced):
    assert "mithril" in download.CLOUDS
    found = priced("mithril", row("m", "H100", 8, info(81920, total=8 * 81920), 4, spot=4))
    assert fields(found, "device_memory_mib", "price", "spot_price") == [(81920, None, 4)]


def test_lambdas_total_is_one_cards_and_is_not_divided(priced):
    assert memory(priced("lambda", row("new", "V100", 8.0, info(16384)))) == {"new": 16384}


def test_azure_gives_no_memory_so_the_machine_or_the_model_must_settle_it(priced):
    gpus = {
        "Standard_NC40ads_H100_v5": ("H100", 1, 96256),
        "Standard_ND96isr_H100_v5": ("H100", 8, 81920),
        "new-t4": ("T4", 4, 16384),
        "new-v100": ("V100-32GB", 2, 32768),
        "new-sixth": ("A10", 0.167, 4096),
        "new-h100": ("H100", 1, None),
        "new-a100": ("A100", 1, None),
    }
    rows = [row(name, gpu, count, gpu) for name, (gpu, count, _) in gpus.items()]
    assert memory(priced("azure", *rows)) == {name: each[2] for name, each in gpus.items()}


@pytest.mark.parametrize("odd", ["tpu-v9", "", "{'Gpus': [{'MemoryInfo': {'SizeInMiB': 16", "{}"])
def test_a_tpu_row_that_does_not_parse_blanks_itself_alone(priced, odd):
    rows = [
        row("", "V100", 1, info(16384)),
        row("", "tpu-v9-8", 1, odd),
        row("", "X", 1, info(999)),
    ]
    found = dict(fields(priced("gcp", *rows), "gpu", "device_memory_mib"))
    assert found == {"V100": 16384, "tpu-v9-8": None, "X": 999}


def test_fractions_of_a_card_have_the_slices_memory(offered, priced):
    wanted = ("instance_type", "quantity", "device_memory_mib")
    assert fields(offered("L4:0.25"), *wanted) == [("g6f.2xlarge", 0.25, 5722)]
    for sixth in "0.167", "0.17", "1/6":
        assert fields(offered(f"A10:{sixth}"), *wanted) == [("Standard_NV6ads_A10_v5", 0.167, 4096)]
    for count in 0, 0.25, 1:
        found = priced("aws", row("g6f.2xlarge", "L4", count, info(5722, total=0)))
        assert fields(found, *wanted) == [("g6f.2xlarge", 0.25, 5722)]


@pytest.mark.parametrize("name", ["H200(", "H200*", "[H200:8"])
def test_a_name_is_never_a_pattern(show, name):
    assert_one_clear_error(show(name), "no such GPU", "near matches: H200")


def test_zero_is_unknown(priced):
    (found,) = priced("nebius", row("m", "H100", 1, info(0), 0, spot="0.00", cpus=0, host="nan"))
    unknown = ("device_memory_mib", "price", "spot_price", "vcpus", "host_memory_mib")
    assert fields([found], *unknown) == [(None,) * 5]


def test_gcp_adds_a_machine_to_its_cards_in_the_same_zone(priced, show, tmp_path):
    cards = {"cpus": "", "host": ""}
    found = priced(
        "gcp",
        row("a2-highgpu-2g", price=1, spot=0.25, zone="a", cpus=24, host=170),
        row("a2-highgpu-2g", price=0.5, zone="without-cards"),
        row("a4-highgpu-8g", price=0, spot=0, zone="a"),
        row("n1-standard-4", price=0.1, zone="a"),
        row("", "A100", 2, info(40960), 6, spot=2, zone="a", **cards),
        row("", "A100", 2, info(40960), 3, zone="without-machines", **cards),
        row("", "B200", 8, "B200", 50, zone="a", **cards),
        row("", "T4", 1, info(16384), 0.5, zone="a", **cards),
    )
    assert fields(found, "instance_type", "price", "spot_price", "vcpus") == [
        (None, 0.5, None, None),
        ("a2-highgpu-2g", 7, 2.25, 24),
        ("a4-highgpu-8g", 50, None, 8),
    ]
    text = show("T4", "--catalog", tmp_path / "given").stdout
    assert "$0.500+" in text
    assert "costs extra" in text


def test_columns_come_in_any_order_and_cpu_machines_are_left_out(priced):
    rows = [row("cpu"), row("cpu0", count=0), row("m", "L4", "8.0", host=7.5)]
    found = priced("other", *rows, order=list(COLUMNS)[-2::-1])
    assert fields(found, "instance_type", "quantity", "host_memory_mib") == [("m", 8, 7680)]
    assert isinstance(found[0]["quantity"], int)
