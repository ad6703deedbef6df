"""A device plugin's gRPC server, which stays registered through kubelet's restarts."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc

from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.device_plugin.proto import device_plugin_pb2 as messages
from gpuslice.agent.grants.guard import Refusal
from gpuslice.core.model.errors import InputError
from gpuslice.kube.service import woken

T = TypeVar("T")

log = logging.getLogger(__name__)

_SOCKET_POLL_SECONDS = 0.1
_HEARD_POLL_SECONDS = 2.0  # kubelet stops listening to us before it restarts
_SILENCE_SECONDS = 5.0


class Device(NamedTuple):
    id: str
    numa: int | None
    healthy: bool = True


@dataclass
class Plugin:
    """The device plugin of one resource."""

    kubelet: Kubelet
    resource: str
    socket_name: str
    on_allocate: Callable[[frozenset[str]], Awaitable[messages.Handover]]
    on_pre_start: Callable[[frozenset[str]], Awaitable[None]] | None = None
    on_connected: Callable[[bool], None] = lambda _: None

    def __post_init__(self) -> None:
        self._socket = self.kubelet.plugin_folder / self.socket_name
        self._registration = messages.Registration(
            version="v1beta1",
            socket_name=self.socket_name,
            resource=self.resource,
            options=messages.Options(pre_start_required=self.on_pre_start is not None),
        )
        self._devices: Sequence[Device] = []
        self._devices_changed = asyncio.Event()
        self._listeners = 0
        self._listener_left = asyncio.Event()
        self._warn_at = 0.0

    def advertise(self, devices: Sequence[Device]) -> None:
        if devices != self._devices:
            self._devices = devices
            self._devices_changed.set()
            self._devices_changed = asyncio.Event()

    async def run(self) -> NoReturn:
        socket = self._socket
        if not socket.parent.is_dir():
            raise InputError(
                f"{socket.parent} does not exist; is kubelet here? See --device-plugin-dir"
            )
        while True:
            socket.unlink(missing_ok=True)
            server = grpc.aio.server(handlers=[self._handlers()])
            server.add_insecure_port(f"unix://{socket}")
            await server.start()
            try:
                await self._stay_registered()
            finally:
                await server.stop(None)

    async def _stay_registered(self) -> None:
        """Registers until a restarting kubelet deletes our socket, and then returns even in
        mid-call: kubelet would wait for that socket before it answered, and fail running pods."""
        async with asyncio.TaskGroup() as tasks:
            attempt = tasks.create_task(self._register())
            while self._socket.exists():
                if attempt.done() and not self._listeners:
                    attempt = tasks.create_task(self._register())
                pause = _HEARD_POLL_SECONDS if self._listeners else _SOCKET_POLL_SECONDS
                await woken(self._listener_left, pause)
            attempt.cancel()

    async def _register(self) -> None:
        try:
            await self.kubelet.register(self._registration)
        except grpc.aio.AioRpcError as error:
            if time.monotonic() >= self._warn_at:
                log.warning("cannot register with kubelet: %s", error.details())
                self._warn_at = time.monotonic() + _SILENCE_SECONDS
        else:
            log.info("registered %s with kubelet", self.resource)
            await asyncio.sleep(_SILENCE_SECONDS)

    def _handlers(self) -> grpc.GenericRpcHandler:
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, Any] = {
            name: kind(method, request.FromString, lambda reply: reply.SerializeToString())
            for name, kind, method, request in (
                ("GetDevicePluginOptions", unary, self._options, messages.Empty),
                ("ListAndWatch", stream, self._list_and_watch, messages.Empty),
                ("Allocate", unary, self._allocate, messages.AllocateRequest),
                ("PreStartContainer", unary, self._pre_start, messages.SlotIds),
            )
        }
        return grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)

    async def _options(self, _: messages.Empty, context: Any) -> messages.Options:
        return self._registration.options

    async def _list_and_watch(
        self, _: messages.Empty, context: Any
    ) -> AsyncIterator[messages.Slots]:
        self._listeners += 1
        self.on_connected(True)
        try:
            while True:
                changed = self._devices_changed
                yield messages.Slots(slots=map(_as_message, self._devices))
                await changed.wait()
        finally:
            self._listeners -= 1
            self._listener_left.set()
            self.on_connected(self._listeners > 0)

    async def _allocate(
        self, request: messages.AllocateRequest, context: Any
    ) -> messages.AllocateResponse:
        handovers = [
            await _answer(self.on_allocate(frozenset(container.ids)), context)
            for container in request.containers
        ]
        return messages.AllocateResponse(containers=handovers)

    async def _pre_start(self, request: messages.SlotIds, context: Any) -> messages.Empty:
        if self.on_pre_start is not None:
            await _answer(self.on_pre_start(frozenset(request.ids)), context)
        return messages.Empty()


def _as_message(device: Device) -> messages.Slot:
    """The device for kubelet, which takes NUMA node -1 for a real one, so unknown is left out."""
    nodes = [] if device.numa is None else [messages.NumaNode(id=device.numa)]
    return messages.Slot(
        id=device.id,
        health="Healthy" if device.healthy else "Unhealthy",
        topology=messages.Topology(nodes=nodes) if nodes else None,
    )


async def _answer(decision: Awaitable[T], context: Any) -> T:
    try:
        return await decision
    except (Refusal, InputError, OSError) as error:
        log.warning("refused: %s", error)
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"gpuslice: {error}")
        raise
