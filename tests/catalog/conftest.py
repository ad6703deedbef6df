"""Catalogs in SkyPilot's format with made-up prices, and servers on loopback."""

import csv
import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpuslice.cli.app import main

COLUMNS = {
    "type": "InstanceType",
    "gpu": "AcceleratorName",
    "count": "AcceleratorCount",
    "cpus": "vCPUs",
    "host": "MemoryGiB",
    "info": "GpuInfo",
    "price": "Price",
    "spot": "SpotPrice",
    "region": "Region",
    "zone": "AvailabilityZone",
}


def row(type, gpu="", count="", info="", price=1.5, **others):
    usual = {"cpus": 8.0, "host": 64.0, "region": "north"}
    return usual | {"type": type, "gpu": gpu, "count": count, "info": info, "price": price} | others


def info(size, total=None):
    gpus = [{"Name": "any", "MemoryInfo": {"SizeInMiB": size}}]
    return repr({"Gpus": gpus, "TotalGpuMemoryInMiB": size if total is None else total})


def vms(*rows, order=tuple(COLUMNS)):
    text = io.StringIO()
    lines = [[COLUMNS[key] for key in order], *([r.get(key, "") for key in order] for r in rows)]
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def put(folder, cloud, content):
    path = folder / cloud / "vms.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def fields(entries, *names):
    return [tuple(each[name] for name in names) for each in entries]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Nothing may read the user's own catalogs, or download the real one."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GPUSLICE_CATALOG_URL", "no-mirror-was-given")
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "home"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache/gpuslice/catalog"


@pytest.fixture
def show(monkeypatch, capsys):
    """Runs the command in this process, and without own cards unless a file gives them."""

    def run(*arguments):
        alone = [] if "--cluster" in arguments else ["--no-cards"]
        monkeypatch.setattr(sys, "argv", ["gpuslice", "show-gpus", *alone, *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(arguments, ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def offered(show):
    def run(*arguments):
        done = show(*arguments, "-o", "json")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)["offerings"]

    return run


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.answer(self)

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Set its `answer`, which is given the request. `over` is set when the test ends."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.over = [], threading.Event()
        made.url = f"http://127.0.0.1:{made.server_port}"
        made.handle_error = lambda *_: None  # clients hang up on purpose
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.over.set()
        made.shutdown()
