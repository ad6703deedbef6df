"""Our calls to kubelet."""

import asyncio
from pathlib import Path

import grpc

from gpuslice.agent.guests import Devices
from gpuslice.agent.identity import Listing
from gpuslice.agent.proto.device_plugin_pb2 import Empty, Options, Registration
from gpuslice.agent.proto.pod_resources_pb2 import Container, ListRequest, ListResponse
from gpuslice.dialects import native

SOCKET_NAME = "gpuslice.sock"
OPTIONS = Options(pre_start_required=True)

# Without this, gRPC remembers a failed connection across channels, and backs off.
_CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
_RETRY_SECONDS = 0.02


class Kubelet:
    """Each call has its own connection, since kubelet may have restarted after the last."""

    def __init__(self, folder: Path) -> None:
        self.plugin_socket = folder / "device-plugins" / SOCKET_NAME
        self._registry = folder / "device-plugins/kubelet.sock"
        self._pod_resources = folder / "pod-resources/kubelet.sock"

    async def register(self) -> None:
        registration = Registration(
            version="v1beta1", socket_name=SOCKET_NAME, resource=native.GPU, options=OPTIONS
        )
        method = "/v1beta1.Registration/Register"
        Empty.FromString(await _call(self._registry, method, registration.SerializeToString()))

    async def list_pods(self) -> Listing:
        return {
            pod: {name: each.get(native.GPU, frozenset()) for name, each in containers.items()}
            for pod, containers in (await self.list_devices()).items()
        }

    async def list_devices(self) -> Devices:
        """Retries until cancelled: the API is rate limited, and starts late after a restart."""
        method = "/v1.PodResourcesLister/List"
        while True:
            try:
                reply = await _call(self._pod_resources, method, ListRequest().SerializeToString())
            except grpc.aio.AioRpcError:
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            return {
                f"{pod.namespace}/{pod.name}": {each.name: _ids(each) for each in pod.containers}
                for pod in ListResponse.FromString(reply).pods
            }


def _ids(container: Container) -> dict[str, frozenset[str]]:
    ids: dict[str, frozenset[str]] = {}
    for devices in container.devices:
        ids[devices.resource] = ids.get(devices.resource, frozenset()).union(devices.ids)
    return ids


async def _call(socket: Path, method: str, request: bytes) -> bytes:
    async with grpc.aio.insecure_channel(f"unix://{socket}", _CHANNEL_OPTIONS) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        return await call(request, timeout=5)
