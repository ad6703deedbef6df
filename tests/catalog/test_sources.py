"""Which file is used, how old it is said to be, and its index."""

import json
import os
import time

import pytest

from gpuslice.catalog import cache as cache_module
from tests.catalog.conftest import fields, put, row, vms
from tests.conftest import assert_one_clear_error


def at_price(price):
    return vms(row("m", "L4", 1, price=price))


def aged(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


@pytest.fixture
def price(offered):
    return lambda *flags: offered("--cloud", "cudo", *flags)[0]["price"]


def test_the_newest_file_is_used_and_its_age_is_shown(show, price, home, cache):
    aged(put(home / ".sky/catalogs/v7", "cudo", at_price(7)), 900)
    aged(put(home / ".sky/catalogs/v8", "cudo", at_price(8)), 245)
    assert price() == 8
    assert "10 days ago. --refresh renews them" in show("L4").stdout
    aged(put(cache, "cudo", at_price(9)), 300)
    assert price() == 8
    aged(put(cache, "cudo", at_price(9)), 5.5)
    aged(put(cache, "vast", at_price(1)), 25)
    assert price() == 9
    assert "5 hours ago (cudo); 1 day ago (vast).\n" in show("L4").stdout
    assert {path.name for path in home.rglob("*") if path.is_file()} == {"vms.csv"}


def test_json_dates_each_file(show, cache):
    path = put(cache, "cudo", at_price(1))
    os.utime(path, (86400, 86400))
    assert json.loads(show("-o", "json").stdout)["catalogs"] == [
        {"cloud": "cudo", "path": str(path), "updated": "1970-01-02T00:00:00Z"}
    ]


def test_a_given_folder_stands_in_for_the_cache(price, cache, tmp_path):
    put(tmp_path / "given", "cudo", at_price(2))
    put(cache, "cudo", at_price(1))
    assert [price(), price("--catalog", tmp_path / "given"), price()] == [1, 2, 1]


def test_a_catalogs_machine_replaces_the_built_in_one_and_the_others_stay(offered, cache):
    put(cache, "aws", vms(row("p4d.24xlarge", "A100", 8)))
    assert fields(offered("A100", "--cloud", "aws"), "instance_type", "price") == [
        ("p4d.24xlarge", 1.5),
        ("p4de.24xlarge", None),
    ]


@pytest.mark.parametrize("bad", [b"", b"\xff\xd8\xff", b"<html>", at_price(1).encode() + b'x,"'])
def test_an_unreadable_file_gives_way_unless_the_user_named_it(show, home, cache, bad):
    aged(put(home / ".sky/catalogs/v8", "cudo", at_price(8)), 1)
    path = put(cache, "cudo", bad)
    done = show("--cloud", "cudo")
    assert (done.returncode, "$8.000" in done.stdout, str(path) in done.stderr) == (0, True, True)
    assert_one_clear_error(show("--catalog", cache), str(path))


def test_a_bad_line_is_named_and_costs_only_itself(show, cache):
    put(cache, "cudo", vms(row("a", "L4", 1, price="1,5"), row("b", "L4", 1)) + "c,L4\n")
    for _ in "from the file", "from the index":
        done = show("--cloud", "cudo", "-o", "json")
        assert "line 2 has '1,5' for Price, not a number like 1.5 (and 1 more)" in done.stderr
        found = json.loads(done.stdout)["offerings"]
        assert fields(found, "instance_type", "price") == [("b", 1.5), ("a", None)]


def test_rows_and_files_that_give_nothing_are_not_passed_over_in_silence(show, cache):
    put(cache, "cudo", vms(row("a", "L4", ""), row("b", "L4", 1)))
    put(cache, "vast", vms())
    notes = show("--catalog", cache).stderr
    assert "cudo/vms.csv: 1 row with a GPU and no AcceleratorCount left out" in notes
    assert "vast/vms.csv: lists no GPU" in notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_a_spreadsheet_saves_it(price, cache, encoding):
    text = at_price(2).replace(",", ";").replace("\n", "\r\n") + ";;;\r\n\r\n"
    put(cache, "cudo", text.encode(encoding))
    assert price() == 2


def test_the_index_spares_parsing_until_the_file_or_gpuslice_changes(price, cache, monkeypatch):
    parsed, parse = [], cache_module.read_listing
    monkeypatch.setattr(cache_module, "read_listing", lambda *a: parsed.append(a) or parse(*a))
    path = put(cache, "cudo", at_price(1))
    assert (price(), price(), len(parsed)) == (1, 1, 1)
    before = path.stat()
    time.sleep(0.02)  # a file's times are only as fine as the kernel's tick
    path.write_text(at_price(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (price(), price(), len(parsed)) == (2, 2, 2)
    monkeypatch.setattr(cache_module, "__version__", "999")
    assert (price(), len(parsed)) == (2, 3)


@pytest.mark.parametrize("bad", [b"", b"\xff", b'{"version": 1, "made', b'{"version": 1}'])
def test_a_garbled_index_is_rebuilt(price, cache, bad):
    index = put(cache, "cudo", at_price(1)).with_name("index.json")
    price()
    good = index.read_bytes()
    index.write_bytes(bad)
    assert (price(), index.read_bytes()) == (1, good)


def test_a_newer_index_is_left_alone(price, cache):
    index = put(cache, "cudo", at_price(1)).with_name("index.json")
    index.write_text('{"version": 2}')
    assert (price(), index.read_text()) == (1, '{"version": 2}')


def test_a_cache_that_cannot_be_written_does_no_harm(price, home, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place stops even root")
    put(home / ".sky/catalogs/v8", "cudo", at_price(8))
    assert price() == 8
