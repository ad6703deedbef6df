"""Allocate, while kubelet stops answering for longer than the agent would look for its pod."""

import asyncio
import tempfile
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import grpc
import pytest

from gpuslice.agent.device_plugin.allocate import Admission
from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.device_plugin.proto.device_plugin_pb2 import ListResponse
from gpuslice.agent.grants.guard import Refusal
from tests.agent.test_guard import Agent, on_card_0

FREEZE_SECONDS = 3


class StandIn(grpc.GenericRpcHandler):
    """Each word of `script` is for one list. After the last, it lists the pod."""

    def __init__(self, script):
        self.script, self.running = script.split(), asyncio.Event()
        self.running.set()

    def service(self, call):
        listing = call.method.endswith("/List")
        return grpc.unary_unary_rpc_method_handler(self.list if listing else self.other)

    async def other(self, _, context):
        await self.running.wait()
        await context.abort(grpc.StatusCode.UNIMPLEMENTED)

    async def list(self, *_):
        await self.running.wait()
        step = self.script.pop(0) if self.script else "pod"
        if step == "freeze":
            self.running.clear()
            asyncio.get_running_loop().call_later(FREEZE_SECONDS, self.running.set)
        if step in ("freeze", "hang"):
            await asyncio.Event().wait()
        pods = [{"namespace": "default", "name": "p", "containers": [{"name": "main"}]}]
        return ListResponse(pods=pods if step == "pod" else []).SerializeToString()


@pytest.fixture
def api():
    return Mock()


@pytest.fixture
def identify(tmp_path, monkeypatch, api):
    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._ALLOCATE_SECONDS", 1)
    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._AFTER_PAUSE_SECONDS", 1)
    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._MOST_PAUSES", 2)
    monkeypatch.setattr("gpuslice.agent.device_plugin.kubelet._CALL_SECONDS", 0.4)
    agent = Agent(tmp_path / "agent", 8000)
    pod = agent.see(on_card_0("p", 1000))
    api.get_pod, api.list = AsyncMock(return_value=pod), AsyncMock(return_value=([pod], ""))

    async def run(folder, script):
        server = grpc.aio.server(handlers=[StandIn(script)])
        for name in ("device-plugins", "pod-resources"):
            (folder / name).mkdir()
            server.add_insecure_port(f"unix://{folder}/{name}/kubelet.sock")
        await server.start()
        try:
            admission = Admission(
                api, agent.guard, None, Kubelet(folder, folder / "device-plugins"), None
            )
            return (await admission.identify(1)).pod.name
        finally:
            await server.stop(0)

    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket
        yield lambda script: asyncio.run(run(Path(folder), script))


@pytest.mark.parametrize("script", ["freeze", "empty freeze", "freeze empty freeze"])
def test_the_pod_is_found_once_kubelet_runs_again(identify, script):
    assert identify(script) == "p"


def test_a_listed_pod_is_kept_if_the_time_ends_while_the_api_server_is_asked(
    identify, api, monkeypatch
):
    async def never(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr("gpuslice.agent.device_plugin.allocate._CONFIRM_SECONDS", 60)
    api.get_pod = never
    assert identify("pod") == "p"


def test_a_kubelet_that_runs_but_never_lists_is_given_up(identify):
    with pytest.raises(Refusal, match="cannot tell"):
        identify("hang " * 100)
