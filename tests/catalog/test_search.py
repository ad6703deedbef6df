import json
import sys

import pytest

from gpuslice.catalog.names import means
from tests.catalog.conftest import fields, info, put, row, vms
from tests.conftest import CHECKOUT, assert_one_clear_error


@pytest.fixture
def stocked(cache):
    a100 = ("A100", 1, info(81920))
    put(
        cache,
        "cudo",
        vms(
            row("big", *a100, 4, spot=3, region="north", zone="a"),
            row("big", *a100, 5, spot=2, region="north", zone="b"),
            row("big", *a100, 3, region="south"),
            row("big", *a100, "", region="east"),
            row("small", "A100", 1, info(40960), 3.5, region="Tarn, FR, EU"),
        ),
    )


@pytest.mark.parametrize(
    ("name", "model", "memory", "same"),
    [
        ("A10", "A100", None, False),
        ("A10", "A10G", None, False),
        ("L4", "NVIDIA L40", None, False),
        ("L40", "L40S", None, False),
        ("H200", "GH200", None, False),
        ("nvidia", "L4", None, False),
        ("Tesla t4", "T4", None, True),
        ("a100", "A100-80GB", None, True),
        ("A100-80GB", "NVIDIA-A100-SXM4-80GB", None, True),
        ("A100-80GB", "A100", 81920, True),
        ("A100-80GB", "A100", 40960, False),
        ("A100-40GB", "A100", None, False),
        ("L4 24GB", "L4", 22888, True),
        ("RTX4090", "NVIDIA GeForce RTX 4090", None, True),
        ("A6000", "RTXA6000", None, True),
        ("RTX6000-Ada", "RTX6000Ada", None, True),
        ("RTX6000", "RTXA6000", None, False),
    ],
)
def test_names_match_on_whole_words(name, model, memory, same):
    assert means(name, model, memory) is same


@pytest.mark.usefixtures("stocked")
def test_cheapest_first_and_the_filters(offered):
    def found(*flags):
        rows = offered("A100", "--cloud", "cudo", *flags)
        return fields(rows, "instance_type", "price", "spot_price", "region")

    small = ("small", 3.5, None, "Tarn, FR, EU")
    south, north = ("big", 3, None, "south"), ("big", 4, 2, "north")
    assert found() == [south, small]
    assert found("--all-regions") == [south, small, north, ("big", None, None, "east")]
    assert found("--region", "NORTH") == [north]
    assert found("--region", "fr") == [small]
    assert found("--min-memory", "40Gi") == [south, small]
    assert found("--min-memory", "40961Mi") == [south]
    assert [each["cloud"] for each in offered("A100")][:3] == ["cudo", "cudo", "gcp"]


@pytest.mark.usefixtures("stocked")
def test_without_a_name_the_table_has_the_cheapest_of_each_gpu(show):
    brief, whole = show("--cloud", "cudo").stdout, show("--cloud", "cudo", "--all").stdout
    assert ("big" in brief, "small" in brief, "--all" in brief) == (True, False, True)
    assert ("big" in whole, "small" in whole, "--all" in whole) == (True, True, False)


@pytest.mark.usefixtures("stocked")
@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("H20", "no such GPU as 'H20'; near matches: H200"),
        ("H200 --cloud lambda", "no such GPU as 'H200' at lambda"),
        ("L4:3", "the quantities are 0.125, 0.25, 0.5, 1, 2, 4, 8"),
        ("A100 --region west", "there are some in Tarn, FR, EU, east, north, south"),
        ("L4 --region north", "has a known region; --refresh"),
        ("L4 --min-memory 30Gi", "the most is 24576 MiB"),
        ("A100:8 --region north", "meets all the filters"),
    ],
)
def test_no_match_says_why(show, arguments, why):
    assert_one_clear_error(show(*arguments.split()), why, status=1)
    assert json.loads(show(*arguments.split(), "-o", "json").stdout)["offerings"] == []


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        *((f"L4:{count}", "above 0") for count in ("", "0", "-1", "x", "nan", "1/0", "1:2")),
        (":8", "no such GPU"),
        ("--cloud asw", "only of aws, azure, gcp, lambda"),
        ("--min-memory 40", "write 40Gi"),
        ("--timeout nan", "--timeout"),
        ("--catalog /no/such/folder", "is not a folder"),
        ("--catalog . --refresh", "give only one"),
        ("--refresh --cloud ../up", "not the name of a cloud"),
        ("--refresh --mirror ftp://127.0.0.1", "not an http"),
    ],
)
def test_bad_input(show, arguments, why):
    assert_one_clear_error(show(*arguments.split()), why)


def test_help_defines_both_memories(show):
    text = " ".join(show("--help").stdout.split())
    assert "DEVICE_MEM The memory of one device, whatever the count" in text
    assert "HOST_MEM The main memory of the whole machine" in text


@pytest.mark.parametrize("with_prices", [False, True])
def test_at_80_columns_no_line_wraps_and_no_value_is_lost(show, cache, monkeypatch, with_prices):
    name, region = "Standard_ND96amsr_A100_v4", "northamerica-northeast2"
    if with_prices:
        put(cache, "azure", vms(row(name, "A100-80GB", 8, "", 123.456, spot=100, region=region)))
    arguments = ("--all", "--cluster", CHECKOUT / "examples/topology.yaml")
    piped = show(*arguments).stdout
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    narrow = show(*arguments).stdout
    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, piped.splitlines()))
    renamed = {"HOURLY_PRICE", "HOURLY_SPOT_PRICE", "0.125", "0.167", "0.25", "0.333", "0.5"}
    unknown = set() if with_prices else {"REGION", "-"}
    assert (
        set(piped.replace(",", "").split()) - set(narrow.replace(",", "").split())
        <= renamed | unknown
    )
    monkeypatch.setenv("COLUMNS", "200")
    assert show(*arguments).stdout == piped


def test_a_catalog_cannot_act_on_the_terminal(show, cache, monkeypatch):
    put(cache, "cudo", vms(row("a\x1b[2J", "L4", 1, region="two\nlines" + "x" * 60)))
    monkeypatch.setenv("COLUMNS", "80")
    for on_terminal in False, True:
        monkeypatch.setattr(sys.stdout, "isatty", lambda answer=on_terminal: answer)
        text = show("--cloud", "cudo").stdout
        assert "a\\x1b[2J" in text
        assert "two\\nlines" in text
