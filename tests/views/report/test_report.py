"""`gpuslice report`, on the history in conftest.py."""

import csv
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpuslice.cli.render.card_hours import as_csv
from gpuslice.views.report.build import Report, Row
from gpuslice.views.report.period import period_of
from gpuslice.views.report.prices import Prices
from tests.conftest import assert_one_clear_error, in_process
from tests.views.report.conftest import A100, MIDNIGHT, PODS, T4

PRICES = ("--price=A100=2", "--price=H100=3, t4=0.5")


def between(first, last):
    since, until = (f"2024-03-01T{minute // 60:02}:{minute % 60:02}" for minute in (first, last))
    return f"--since={since}", f"--until={until}"


@pytest.fixture
def report(prometheus):
    def run(*flags):
        done = in_process("report", "--prometheus", prometheus, *flags, "-o", "json")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    return run


def column(found, name):
    return {row["name"]: row[name] for row in found["rows"]}


@pytest.mark.parametrize(
    ("first", "last"),
    [(0, 240), (60, 65), (62, 63), (33, 122), (122, 128), (128, 233), (95, 97), (165, 170)],
)
def test_a_period_has_just_its_part_of_each_pod(report, first, last):
    """Its edges fall between scrapes, within a gap in them, and after a pod whose series stay."""
    booked = {}
    for name, _, mib, _, start, end in (*PODS[A100], *PODS[T4]):
        if (minutes := min(end, last) - max(start, first)) > 0:
            booked[name] = booked.get(name, 0) + mib / 8000 * minutes / 60
    found = report(*between(first, last), "--by=pod")
    assert column(found, "booked_card_hours") == pytest.approx(booked, abs=1e-6)


def test_the_default_period_ends_now_and_says_that_its_start_has_no_data(report, monkeypatch):
    monkeypatch.setattr("time.time", lambda: MIDNIGHT + 241 * 60)
    found = report()
    assert (found["since"], found["until"]) == ("2024-02-23T04:01:00Z", "2024-03-01T04:01:00Z")
    assert found["rows"][0] == {
        "name": "ml",
        "booked_card_hours": 14 * 0.5 + 2 * 0.25,
        "used_card_hours": pytest.approx(4 * 0.25 + 0.125 + 0.25, abs=0.005),
        "unmeasured_card_hours": pytest.approx(10 * 0.5, abs=0.01),
        "cost": None,
    }
    assert ["early pods may be missing" in note for note in found["notes"]] == [True]


def test_an_end_without_data_is_named_unless_a_later_scrape_makes_up_for_it(report):
    (note,) = report(*between(30, 300))["notes"]
    assert "its last part is missing" in note
    assert report(*between(30, 135))["notes"] == []


@pytest.mark.parametrize(
    ("by", "costs"),
    [
        ("namespace", {"ml": 4.5, "web": 0.25 + 1 / 120}),
        ("model", {A100: 4.5, T4: 0.25 + 1 / 120}),
        ("label=team", {"vision": 3.75, "007": 1, None: 1 / 120}),
    ],
)
def test_groups_and_their_costs(report, by, costs):
    found = report(*between(30, 240), f"--by={by}", *PRICES)
    assert column(found, "cost") == pytest.approx(costs, abs=1e-6)
    assert list(column(found, "cost")) == list(costs)
    assert found["total"]["cost"] == pytest.approx(sum(costs.values()))
    assert (found["by"], found["notes"]) == (by, [])


def test_periods_that_follow_each_other_add_up(report):
    parts = [report(*between(*each))["total"] for each in ((30, 123), (123, 240))]
    whole = report(*between(30, 240))["total"]
    for name in ("booked_card_hours", "used_card_hours", "unmeasured_card_hours"):
        assert sum(each[name] for each in parts) == pytest.approx(whole[name], abs=1e-5)


def test_a_model_without_a_price_has_no_cost_and_a_label_that_nobody_has_is_explained(report):
    found = report(*between(30, 240), PRICES[0])
    assert (column(found, "cost"), found["total"]["cost"]) == ({"ml": 4.5, "web": None}, None)
    assert T4 in found["notes"][0]
    assert "metrics.podLabels" in report(*between(30, 240), "--by=label=a.io/b")["notes"][0]


def test_the_table_and_the_csv(prometheus, monkeypatch):
    monkeypatch.setenv("GPUSLICE_PROMETHEUS", f"{prometheus}/")
    flags = ("report", *between(60, 90), "--by", "label=team")
    lines = in_process(*flags, *PRICES).stdout.splitlines()
    assert lines[0] == "Card-hours from 2024-03-01T01:00:00Z to 2024-03-01T01:30:00Z"
    assert [line.split() for line in lines[2:]] == [
        ["TEAM", "BOOKED", "USED", "UNMEASURED", "COST"],
        ["vision", "0.250", "0.125", "0.000", "0.50"],
        ["007", "0.125", "0.062", "0.000", "0.25"],
        ["(none)", "0.017", "0.008", "0.000", "0.01"],
        ["(total)", "0.392", "0.196", "0.000", "0.76"],
    ]
    done = in_process(*flags, PRICES[0], "-o", "csv")
    assert list(csv.reader(done.stdout.splitlines()))[::2] == [
        ["label=team", "booked_card_hours", "used_card_hours", "unmeasured_card_hours", "cost"],
        ["'007", "0.125", "0.0625", "0.0", "0.25"],
    ]
    assert T4 in done.stderr


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((each, f"'{each}") for each in ("=1+1", "+1", "-1", "@a", " =1", "1e5", "2024-03")),
        *((each, f"'{each}") for each in ("TRUE", "march-1", "dec2024", "'a", "\uff1d1")),
        ("\t=1", "'\\t=1"),
        ("a\n=1", "a\\n=1"),
        *((each, each) for each in ("ml/train-0", "marketing-1", 'a",=1', "a;=1", "may")),
    ],
)
def test_a_name_stays_text_in_a_spreadsheet(name, cell):
    row = Row(name, 1.0, 0.5, 0.0, None)
    text = as_csv(Report(since="", until="", by="pod", rows=[row], total=row, notes=[]))
    line = text.splitlines()[1]
    assert line.startswith('"')
    assert list(csv.reader([line])) == [[cell, "1.0", "0.5", "0.0", ""]]


def test_the_closest_price_wins():
    prices = Prices(["A100=1", "a100 80GB=2", "A10=0", "SXM4=3", f"{A100}=4"])
    models = ("NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe", A100, "NVIDIA A10", "NVIDIA A10G")
    assert list(map(prices.of, models)) == [1, 2, 4, 0, None]


@pytest.mark.parametrize(
    ("since", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1.5d", 129600),
        ("2w", 1209600),
        ("2024-03-01T00:00+01:00", 3600),
    ],
)
def test_ways_to_say_since(since, seconds):
    assert period_of(since, None, int(MIDNIGHT)).start == MIDNIGHT - seconds


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--since=7"], "like 90m, 12h or 7d"),
        (["--since=03/04/2024"], "2026-03-01"),
        (["--since=99999w"], "before 1970"),
        (["--since=1d", "--until=2d"], "is not before"),
        (["--by=team"], "label=KEY"),
        (["--by=label=a) or (b"], "not the key of a label"),
        (["--price=2.5"], "A100=2.50"),
        (["--price=A100=2,50"], "A100=2.50"),
        (["--price=A100=2 T4=1"], "A100=2.50,T4=0.35"),
        (["--price=A100=-1"], "A100=2.50"),
        (["--price=A100=1", "--price=a100=2"], "two prices"),
        ([*between(0, 60), "--price=A100=1", "--price=80GB=2"], f"several prices fit {A100}"),
        (["--since=2024-01-01", "--until=2024-01-02"], "no metrics of gpuslice's agents"),
        (["--prometheus="], "GPUSLICE_PROMETHEUS"),
        (["--prometheus=127.0.0.1"], "like http://"),
    ],
)
def test_a_mistake_is_named(prometheus, flags, words):
    assert_one_clear_error(in_process("report", "--prometheus", prometheus, *flags), words)


def test_a_wrong_path_and_a_closed_port_are_named_without_the_password(prometheus):
    done = in_process("report", f"--prometheus={prometheus}/graph")
    assert_one_clear_error(done, "not as Prometheus does")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = in_process("report", f"--prometheus=http://me:secret@{address}")
    assert_one_clear_error(done, f"http://{address} does not answer")
    assert "secret" not in done.stderr


@pytest.mark.parametrize(
    ("user", "token", "sent", "status", "body", "words"),
    [
        ("", "abc\n", "Bearer abc", 401, "", "GPUSLICE_PROMETHEUS_TOKEN"),
        ("a:b@", "", "Basic YTpi", 422, '{"status": "error", "error": "too many"}', "too many"),
    ],
)
def test_credentials_are_sent_and_a_refusal_is_passed_on(
    monkeypatch, user, token, sent, status, body, words
):
    asked = []

    class Gateway(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body.encode())

    monkeypatch.setenv("GPUSLICE_PROMETHEUS_TOKEN", token)
    with HTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        done = in_process("report", f"--prometheus=http://{user}127.0.0.1:{server.server_port}/p")
    assert_one_clear_error(done, words)
    assert asked == [("/p/api/v1/query", sent)]
