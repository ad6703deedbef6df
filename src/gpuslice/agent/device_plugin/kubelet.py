"""Our calls to kubelet."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import grpc
from tenacity import retry, retry_if_exception_type, wait_exponential

from gpuslice.agent import kubelet_files
from gpuslice.agent.device_plugin.identity import Listing, Owners
from gpuslice.agent.device_plugin.proto import device_plugin_pb2 as messages
from gpuslice.agent.grants.foreign_pods import Devices
from gpuslice.core.model.errors import InputError
from gpuslice.dialects import native

# Without this, gRPC remembers a failed connection across channels, and backs off.
_CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.default_authority", "localhost")]
_CALL_SECONDS = 5.0
_RETRY_PAUSES = wait_exponential(0.02, max=0.16)  # seconds


@dataclass(frozen=True)
class Pinned:
    """Exclusive CPUs, and our slots with the NUMA node that kubelet has for each."""

    cpus: frozenset[int]
    slots: dict[str, int | None]


class Kubelet:
    """A client of kubelet's sockets. Each call connects anew, since kubelet may have restarted."""

    def __init__(self, folder: Path, plugin_folder: Path) -> None:
        self.plugin_folder = plugin_folder
        self.registry = self.plugin_folder / "kubelet.sock"
        self.cpu_state = folder / "cpu_manager_state"
        self._pod_resources = folder / "pod-resources/kubelet.sock"

    def check_root(self) -> None:
        """With a wrong root we would wait for its pod-resources API for ever."""
        if self.registry.exists() and not (folder := self._pod_resources.parent).is_dir():
            raise InputError(
                f"{folder} does not exist, so {folder.parent} is not kubelet's --root-dir; set "
                "that as the Helm value agent.kubeletDir (--kubelet-dir)"
            )

    async def register(self, registration: messages.Registration) -> None:
        method = "/v1beta1.Registration/Register"
        reply = await _call(self.registry, method, registration.SerializeToString())
        messages.Empty.FromString(reply)

    async def wait_while_frozen(self) -> None:
        """Waits until kubelet runs or is gone: a call to an unknown method then fails at once."""
        while True:
            try:
                await _call(self.registry, "/v1beta1.Registration/Unknown")
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    continue
            return

    async def list_pods(self) -> Listing:
        return {
            pod: {name: each.get(native.GPU, frozenset()) for name, each in containers.items()}
            for pod, containers in (await self.list_devices()).items()
        }

    def slot_owners(self) -> Owners:
        checkpoint = self.plugin_folder / "kubelet_internal_checkpoint"
        return kubelet_files.device_owners(checkpoint, native.GPU)

    async def list_devices(self) -> Devices:
        return {
            pod: {each.name: _ids(each) for each in containers}
            for pod, containers in (await self._containers()).items()
        }

    async def pinned_by_pod(self) -> dict[str, Pinned]:
        return {pod: _pinned(containers) for pod, containers in (await self._containers()).items()}

    async def allocatable(self) -> Pinned:
        """All the CPUs and slots that kubelet has to give, whether or not they are given."""
        reply = await self._ask("GetAllocatableResources")
        return _pinned([messages.AllocatableResponse.FromString(reply)])

    async def _containers(self) -> dict[str, list[messages.Container]]:
        pods = messages.ListResponse.FromString(await self._ask("List")).pods
        return {f"{pod.namespace}/{pod.name}": list(pod.containers) for pod in pods}

    @retry(retry=retry_if_exception_type(grpc.aio.AioRpcError), wait=_RETRY_PAUSES)
    async def _ask(self, name: str) -> bytes:
        """Calls the pod-resources API until it answers: it is rate limited, and starts late."""
        return await _call(self._pod_resources, f"/v1.PodResourcesLister/{name}")


def _ids(container: messages.Container) -> dict[str, frozenset[str]]:
    ids: dict[str, frozenset[str]] = {}
    for devices in container.devices:
        ids[devices.resource] = ids.get(devices.resource, frozenset()).union(devices.ids)
    return ids


def _pinned(holders: Iterable[messages.Container | messages.AllocatableResponse]) -> Pinned:
    cpus: set[int] = set()
    slots: dict[str, int | None] = {}
    for holder in holders:
        cpus.update(holder.cpu_ids)
        for devices in holder.devices:
            if devices.resource == native.GPU:
                numa = next((node.id for node in devices.topology.nodes), None)
                slots |= dict.fromkeys(devices.ids, numa)
    return Pinned(frozenset(cpus), slots)


async def _call(socket: Path, method: str, request: bytes = b"") -> bytes:
    async with grpc.aio.insecure_channel(f"unix://{socket}", _CHANNEL_OPTIONS) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
        return await call(request, timeout=_CALL_SECONDS)
