"""The command and its HTTP server, without a browser."""

import asyncio
import json
import os
import shutil
import socket
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from aiohttp.test_utils import TestServer as LoopbackServer

from benchmarks.scheduler_start import StandIn
from testbed.browser import dashboard
from testbed.host import wait_for
from tests.conftest import CHECKOUT, assert_one_clear_error, gpuslice
from tests.views.web.dumps import EXAMPLE, card, node, waiting


def ask(served, path="/view", method="GET", **headers):
    connection = HTTPConnection("127.0.0.1", urlsplit(served.url).port)
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()
    finally:
        connection.close()


def view(served, query=""):
    return json.loads(ask(served, f"/view?{query}")[2])


def found(served, query):
    rows = view(served, query)["nodes"]["rows"]
    return [each["card"]["uuid"].removeprefix("GPU-") for row in rows for each in row["cards"]]


def point_kubeconfig_at(port):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "u", "user": {"token": "none"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    Path(os.environ["KUBECONFIG"]).write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("words", "cards"),
    [
        ("gpu-b", ["b1", "b0"]),
        ("CHAT", ["a1", "a0"]),
        ("speech/", ["a2", "c0"]),
        ("vision a100", ["b1"]),
        ("gpu-c1", ["c1"]),
        ("2g.20gb", ["b1"]),
        ("unhealthy", ["c2"]),
        (".*", []),
    ],
)
def test_a_search_finds_the_cards_that_have_every_word(example, words, cards):
    assert found(example, f"q={quote(words)}") == cards


def test_filters_and_pages_out_of_range(example):
    assert found(example, "show=problems") == ["c2"]
    assert found(example, "show=suggestions") == ["a0"]
    assert len(found(example, "page=99")) == len(found(example, "page=0")) == 8
    assert ask(example, "/view?page=x")[0] == ask(example, "/view?show=x")[0] == 400


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE", "OPTIONS", "HEAD"])
def test_only_get_is_answered(example, method):
    assert ask(example, method=method)[0] == 405


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("[::1]:9000", 200),
        ("127.0.0.1", 200),
        ("site.example", 403),
        ("localhost.site.example:80", 403),
        ("127.0.0.1.site.example", 403),
        ("[", 403),
        ("", 403),
    ],
)
def test_on_loopback_only_loopback_names_are_answered(example, host, status):
    answered, _, body = ask(example, Host=host)
    assert (answered, b"gpu-a" in body) == (status, status == 200)


@pytest.mark.parametrize(
    ("path", "status"),
    [("/", 200), ("/main.js", 200), ("/view", 200), ("/server.py", 404), ("/../server.py", 404)],
)
def test_every_answer_has_the_policy_and_none_allows_another_origin(example, path, status):
    answered, headers, _ = ask(example, path, Origin="http://site.example")
    assert answered == status
    assert headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert not [name for name in headers if name.lower().startswith("access-control")]


def test_beyond_loopback_it_warns_and_answers_to_any_name():
    with dashboard("--cluster", EXAMPLE, address="0.0.0.0:0") as served:
        assert ask(served, Host="gpus.example")[0] == 200
        assert "warning: 0.0.0.0 is not a loopback address" in served.stop()


def test_a_huge_annotation_is_cut_short_in_a_reason(serve):
    huge = waiting("asker", 1000, annotations={"gpuslice.io/numa": "x" * 200_000})
    (row,) = view(serve(node("a", card(0)), huge))["waiting"]["rows"]
    assert len(row["reason"]) < 2000
    assert "it must be prefer, strict or none" in row["reason"]


def test_a_file_name_need_not_be_utf8_and_suggestions_can_be_put_off(tmp_path):
    path = shutil.copy(EXAMPLE, tmp_path / os.fsdecode(b"caf\xe9.yaml"))
    with dashboard("--cluster", path, "--suggest-after", 10**6) as served:
        assert view(served)["source"] == "caf?.yaml"
        assert found(served, "show=suggestions") == []


def test_it_shows_a_run_on_a_simulated_machine():
    machine = ("--simulate", CHECKOUT / "examples/cluster.yaml")
    with dashboard(*machine) as served:
        assert view(served)["totals"]["booked"]["known_mib"] == 0
        script = (
            "import json, time, urllib.request as web\n"
            "direct = web.build_opener(web.ProxyHandler({}))\n"
            f"total = lambda: json.load(direct.open('{served.url}view'))['totals']['booked']\n"
            "while not total()['known_mib']: time.sleep(0.1)\n"
            "print(total()['known_mib'])"
        )
        done = gpuslice(
            "run", *machine, "--memory", "3Gi", "--", sys.executable, "-c", script, timeout=30
        )
    assert done.stdout == "3072\n", done.stderr


def test_a_cluster_that_stops_answering_leaves_its_picture_marked_out_of_date(servers):
    async def story():
        api = StandIn(nodes=2, pods=3)
        async with LoopbackServer(api.app()) as server:
            point_kubeconfig_at(server.port)
            served = await asyncio.to_thread(servers.enter_context, dashboard())
            before = await asyncio.to_thread(view, served)
            api.expire_watches()
        return served, before

    served, before = asyncio.run(story())
    assert (before["staleness"], before["totals"]["cards"]) == (None, 16)
    assert "nothing new" in wait_for(lambda: view(served)["staleness"], "the warning", 20)
    assert view(served)["totals"]["booked"] == before["totals"]["booked"]
    assert before["totals"]["booked"]["known_mib"] > 0


def test_a_busy_port_is_one_clear_error(example):
    address = urlsplit(example.url).netloc
    done = gpuslice("dashboard", "--cluster", EXAMPLE, "--address", address)
    assert_one_clear_error(done, address, "in use", "--address")


def test_an_unreachable_cluster_is_one_clear_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_kubeconfig_at(closed.getsockname()[1])
        assert_one_clear_error(gpuslice("dashboard", "--address", "127.0.0.1:0"), "--cluster FILE")


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (("--address", "8470"), "write it like"),
        (("--address", "127.0.0.1:0", "--cluster", "absent.yaml"), "absent.yaml"),
        (("--cluster", EXAMPLE, "--local"), "not both"),
    ],
)
def test_unusable_input_is_one_clear_error(arguments, word):
    assert_one_clear_error(gpuslice("dashboard", *arguments), word)
