import gzip
import socket
import subprocess
import threading

import pytest

from gpuslice.catalog import download
from tests.catalog.conftest import info, put, row, vms
from tests.conftest import GPUSLICE


def catalog_at(price):
    return vms(*(row(f"m{n}", "L4", 1, info(24576), price) for n in range(50))).encode()


OLD, NEW = catalog_at(1), catalog_at(2)
AT_A_LINE = NEW.index(b"m20")


@pytest.fixture
def old(cache):
    return put(cache, "cudo", OLD)


@pytest.fixture
def refresh(show, server, monkeypatch):
    monkeypatch.setattr(download, "PAUSES_SECONDS", (0, 0))
    monkeypatch.setenv("GPUSLICE_CATALOG_URL", f"{server.url}/v8")
    return lambda *flags: show("L4", "--refresh", *flags)


def test_it_gets_every_cloud_that_the_server_has(refresh, server, show, cache):
    def answer(request):
        if request.path == "/v8/cudo/vms.csv":
            request.reply("", 302, Location="/moved")
        elif request.path == "/moved":
            request.reply(gzip.compress(NEW), Content_Encoding="gzip")
        else:
            request.reply("", 404)

    server.answer = answer
    done = refresh()
    assert done.returncode == 0
    assert f"download 1 of {len(download.CLOUDS)}: aws/vms.csv" in done.stderr
    assert "no catalog of aws, azure" in done.stderr
    assert (cache / "cudo/vms.csv").read_bytes() == NEW
    server.asked.clear()
    assert "$2.000" in done.stdout
    assert (show("L4").stdout, server.asked) == (done.stdout, [])


@pytest.mark.parametrize(
    ("answer", "why", "tries"),
    [
        (lambda r: r.reply("", 503), "answered 503", 3),
        (lambda r: r.reply("", 403), "answered 403", 1),
        (lambda r: r.reply("", 404), "no such file", 1),
        (lambda r: None, "no answer from 127.0.0.1", 3),
        (lambda r: r.reply(NEW[:AT_A_LINE], Content_Length=len(NEW)), "was cut off", 3),
        (lambda r: r.reply(NEW[:AT_A_LINE], Content_Length=None), "may have been cut off", 1),
        (lambda r: r.reply(NEW[: AT_A_LINE + 6]), "line 22 has 2 fields", 1),
        (lambda r: r.reply(NEW[: AT_A_LINE + 40]), "line 22 is cut off", 1),
        (lambda r: r.reply(NEW, Content_Encoding="gzip"), "garbled", 3),
        (
            lambda r: r.reply(gzip.compress(NEW[:AT_A_LINE])[:-8], Content_Encoding="gzip"),
            "garbled",
            3,
        ),
        (lambda r: r.reply("<html>Sign in</html>"), "no column InstanceType", 1),
        (lambda r: r.reply(""), "garbled", 1),
        (lambda r: r.reply(vms()), "lists no GPU", 1),
        (lambda r: r.reply(NEW.replace(b"m20", b"\xff")), "not UTF-8", 1),
        (lambda r: r.reply(NEW.replace(b"m20", b"\0")), "NUL", 1),
        (lambda r: r.reply(NEW.replace(b",2,", b",#,", 1)), "'#' for Price", 1),
        (lambda r: r.reply(NEW + b"\n" * (1 << 20)), "larger than 1 MiB", 1),
    ],
)
def test_a_bad_download_leaves_the_old_cache(refresh, server, old, monkeypatch, answer, why, tries):
    monkeypatch.setattr(download, "MOST_BYTES", 1 << 20)
    server.answer = answer
    done = refresh("--cloud", "cudo")
    assert why in done.stderr
    assert "The old cache stays in use" in done.stderr
    assert (done.returncode, len(server.asked), old.read_bytes()) == (1, tries, OLD)
    assert "$1.000" in done.stdout


def test_a_second_try_may_succeed(refresh, server, old):
    server.answer = lambda r: r.reply(NEW, 200 if len(server.asked) > 1 else 500)
    assert (refresh("--cloud", "cudo").returncode, old.read_bytes()) == (0, NEW)


def test_one_clouds_failure_does_not_stop_the_next(refresh, server, old):
    server.answer = lambda r: r.reply(NEW if "cudo" in r.path else "junk")
    done = refresh("--cloud", "aws", "--cloud", "cudo")
    assert (done.returncode, old.read_bytes()) == (1, NEW)
    assert "could not refresh aws" in done.stderr
    assert "g6.xlarge" in done.stdout


def test_a_silent_server_is_not_tried_for_every_cloud(refresh, server, old, monkeypatch):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.1)
    server.answer = lambda _: server.over.wait()
    done = refresh()
    assert (done.returncode, set(server.asked)) == (1, {"/v8/aws/vms.csv"})
    assert "The old cache stays in use" in done.stderr


def test_with_no_server_and_no_cache_the_built_in_tables_remain(refresh):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = refresh("--mirror", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
    assert (done.returncode, "g6.xlarge" in done.stdout) == (1, True)
    assert "Nothing was cached" in done.stderr
    assert "secret" not in done.stderr


def test_a_cache_that_cannot_be_written_is_named(refresh, server, tmp_path):
    (tmp_path / "cache").write_text("")
    server.answer = lambda r: r.reply(NEW)
    done = refresh()
    assert (done.returncode, "g6.xlarge" in done.stdout) == (1, True)
    assert f"{tmp_path}/cache/gpuslice/catalog cannot be written" in done.stderr


def test_refreshes_that_overlap_or_are_killed_leave_one_whole_file(server, old, offered):
    versions = {f"/{price}/cudo/vms.csv": catalog_at(price) for price in (2, 3, 4)}
    halfway, go_on = threading.Barrier(4), threading.Event()

    def answer(request):
        body = versions[request.path]
        request.reply(body[:AT_A_LINE], Content_Length=len(body))
        halfway.wait(30)
        go_on.wait(30)
        request.wfile.write(body[AT_A_LINE:])

    server.answer = answer
    command = [*GPUSLICE, "show-gpus", "--no-cards", "--refresh", "--cloud", "cudo", "--mirror"]
    killed, *others = [subprocess.Popen([*command, f"{server.url}/{n}"]) for n in (2, 3, 4)]
    halfway.wait(30)
    killed.kill()
    killed.wait()
    assert old.read_bytes() == OLD
    with old.open("rb") as being_read:
        go_on.set()
        assert [each.wait() for each in others] == [0, 0]
        assert being_read.read() == OLD
    (price,) = {each["price"] for each in offered("--cloud", "cudo")}
    assert price in (3, 4)
    assert old.read_bytes() == catalog_at(int(price))
    assert sorted(path.name for path in old.parent.iterdir()) == ["index.json", "vms.csv"]
