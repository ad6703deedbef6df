"""--metrics-address on the two real commands, against a local stand-in for the API server."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpuslice.cli.commands import scheduler as scheduler_cli
from gpuslice.core.model.errors import InputError
from tests.conftest import CHECKOUT, GPUSLICE, assert_one_clear_error, gpuslice
from tests.monitoring.scrapes import Scrape, promtool
from tests.scheduler.test_watches import Server


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def point_kubeconfig_at(url, folder, monkeypatch):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "users": [{"name": "u", "user": {"token": "none"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(folder / "kubeconfig"))


def agent_command(folder):
    (folder / "kubelet/device-plugins").mkdir(parents=True)
    return [
        *("simulate", CHECKOUT / "examples/cluster.yaml", "--", *GPUSLICE, "agent"),
        *("--node-name", "a", "--state-dir", folder / "agent"),
        *("--kubelet-dir", folder / "kubelet", "--cdi-dir", folder / "cdi"),
    ]


def scheduler_command(folder):
    key, certificate = folder / "key", folder / "crt"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    return [
        *("scheduler", "--tls-cert", certificate, "--tls-key", key),
        *("--webhook-address", "127.0.0.1:0", "--extender-address", "127.0.0.1:0"),
    ]


@asynccontextmanager
async def serving(command):
    """Gives a function that fetches a path, as its status and text."""
    address = free_address()
    arguments = [*GPUSLICE, *map(str, command), "--metrics-address", address]
    process = await asyncio.create_subprocess_exec(*arguments, start_new_session=True)

    async def fetch(path, method="GET"):
        while True:
            assert process.returncode is None
            with suppress(aiohttp.ClientConnectorError):
                async with aiohttp.request(method, f"http://{address}{path}") as reply:
                    return reply.status, await reply.text()
            await asyncio.sleep(0.05)

    try:
        async with asyncio.timeout(60):
            yield fetch
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


@pytest.mark.parametrize(
    ("name", "command", "metric", "expected"),
    [
        ("agent", agent_command, "card_memory_bookable_bytes", {"a": 2 * 45459}),
        ("scheduler", scheduler_command, "scheduler_agent_up", {"a": 1}),
    ],
)
def test_a_service_answers_from_its_start(
    name, command, metric, expected, tmp_path_factory, monkeypatch
):
    tmp_path = tmp_path_factory.mktemp("s")  # the path of a socket must be short

    async def scenario():
        server, api_is_up = Server([]), asyncio.Event()

        async def answer(request):
            await api_is_up.wait()
            return await server.answer(request)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        async with TestServer(app) as api:
            point_kubeconfig_at(str(api.make_url("")), tmp_path, monkeypatch)
            async with serving(command(tmp_path)) as fetch:
                paths = ("/healthz", "/readyz", "/", "/bind")
                assert [(await fetch(path))[0] for path in paths] == [200, 503, 404, 404]
                assert (await fetch("/metrics", "POST"))[0] == 405
                early = Scrape((await fetch("/metrics"))[1])
                api_is_up.set()
                while (await fetch("/readyz"))[0] != 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                return early, Scrape((await fetch("/metrics"))[1])

    early, late = asyncio.run(scenario())
    assert (early.value(f"{name}_ready"), early.by(metric, "node")) == (0, {})
    assert (late.value(f"{name}_ready"), late.by(metric, "node")) == (1, expected)
    assert "\nprocess_resident_memory_bytes " in late.text
    promtool("check", "metrics", stdin=late.text)


def test_the_agent_offers_nothing_until_the_toolkit_is_ready(tmp_path_factory, monkeypatch, capfd):
    folder = tmp_path_factory.mktemp("w")

    async def scenario():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", Server([]).answer)
        async with TestServer(app) as api:
            point_kubeconfig_at(str(api.make_url("")), folder, monkeypatch)
            flags = ("--host-root", folder, "--wait-for", "/toolkit-ready")
            plugins = folder / "kubelet/device-plugins"
            command = [*agent_command(folder), *flags, "--device-plugin-dir", plugins]
            async with serving(command) as fetch:
                while "has no /toolkit-ready" not in capfd.readouterr().err:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                assert [(await fetch(path))[0] for path in ("/healthz", "/readyz")] == [200, 503]
                assert not (folder / "agent").exists()
                (folder / "toolkit-ready").touch()
                while (await fetch("/readyz"))[0] != 200:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    asyncio.run(scenario())


@pytest.mark.parametrize("command", [agent_command, scheduler_command])
def test_a_busy_port_is_one_clear_error(command, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        point_kubeconfig_at(f"http://127.0.0.1:{port}", tmp_path, monkeypatch)
        done = gpuslice(*command(tmp_path), "--metrics-address", f"127.0.0.1:{port}", timeout=60)
    assert_one_clear_error(done, "--metrics-address", f"port {port}", "already in use")


def test_an_address_needs_a_host():
    with pytest.raises(InputError, match="--metrics-address is '9480'"):
        scheduler_cli.scheduler(CHECKOUT, CHECKOUT, metrics_address="9480")
