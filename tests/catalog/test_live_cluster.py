"""A cluster that does not answer must not hide the offerings. The benchmark times the wait."""

import fcntl
import json
import socket
import subprocess
import sys
import time

import msgspec
import pytest

from tests.builders import kube_node, node
from tests.conftest import GPUSLICE, gpuslice

COMMAND = ("show-gpus", "L40S")
LOOKUP_HANGS = """
import socket, time
from gpuslice.cli.app import main
socket.getaddrinfo = lambda *_, **__: time.sleep(600)
main()
"""


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    def write(url, user=None):
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "users": [{"name": "u", "user": user or {"token": "t"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    return write


def plugin(script):
    version = "client.authentication.k8s.io/v1beta1"
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script]}}


def assert_offerings_alone(done, why):
    assert (done.returncode, done.stdout[:3]) == (0, "GPU"), done.stderr
    assert "g6e.xlarge" in done.stdout
    (note,) = done.stderr.splitlines()
    assert why in note


def test_a_refused_connection(kubeconfig):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        kubeconfig(f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert_offerings_alone(gpuslice(*COMMAND, "--timeout", 60), "no answer from the API server")


def test_a_server_that_never_answers(kubeconfig, server):
    server.answer = lambda _: server.over.wait()
    kubeconfig(server.url)
    assert_offerings_alone(gpuslice(*COMMAND), "did not answer in 2.5 s")


def test_a_name_lookup_that_hangs(kubeconfig, server):
    kubeconfig(f"http://localhost:{server.server_port}")
    command = [sys.executable, "-c", LOOKUP_HANGS, *COMMAND, "--timeout", "1.5"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert_offerings_alone(done, "did not answer")
    assert server.asked == []


@pytest.mark.parametrize("killed", [False, True])
def test_a_credential_plugin_that_hangs_is_ended(kubeconfig, server, tmp_path, killed):
    lock, began = tmp_path / "lock", tmp_path / "began"
    kubeconfig(server.url, plugin(f"flock {lock} sh -c 'touch {began}; sleep 600'"))
    if killed:
        with subprocess.Popen([*GPUSLICE, *COMMAND, "--timeout", "600"]) as command:
            while not began.exists():
                time.sleep(0.01)
            command.kill()
    else:
        assert_offerings_alone(gpuslice(*COMMAND), "did not answer")
    assert began.exists()
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # it waits for as long as the plugin lives


def test_a_credential_plugin_that_fails(kubeconfig, server):
    kubeconfig(server.url, plugin("echo log in first >&2; exit 1"))
    assert_offerings_alone(gpuslice(*COMMAND, "--timeout", 60), "log in first")


def test_a_broken_kubeconfig(kubeconfig, tmp_path):
    (tmp_path / "kubeconfig").write_text("clusters: [")
    assert_offerings_alone(gpuslice(*COMMAND, "--timeout", 60), "no usable kubeconfig")


def test_a_cluster_that_answers_may_take_its_time_to_be_listed(kubeconfig, server):
    def answer(request):
        items = []
        if request.path.startswith("/api/v1/nodes?limit"):
            time.sleep(3.1)
            items = [kube_node(node(16000, name=f"n{n}")) for n in range(500)]
        request.reply(msgspec.json.encode({"metadata": {}, "items": items}))

    server.answer = answer
    kubeconfig(server.url)
    done = gpuslice(*COMMAND)
    assert (done.returncode, done.stderr) == (0, "")
    assert "NVIDIA L40S 500 16000 MiB 8000000 MiB 16000 MiB no" in " ".join(done.stdout.split())
