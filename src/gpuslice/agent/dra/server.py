"""The socket on which kubelet finds the plugin, and calls it.

Each agent has a socket of a new name. kubelet then never takes it for the last agent's, whose
connection it is backing off from, and an agent that stops cannot remove its successor's.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from gpuslice.agent.dra.proto import dra_pb2 as messages
from gpuslice.agent.grants.guard import Refusal
from gpuslice.core.model.errors import InputError
from gpuslice.kube.claims import DRIVER

log = logging.getLogger(__name__)

REGISTRATION = "pluginregistration.Registration"
PLUGIN = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
_SOCKETS = "gpuslice-*.sock"


@dataclass
class Server:
    registry: Path
    on_prepare: Callable[[messages.Claim], Awaitable[list[messages.Device]]]
    on_unprepare: Callable[[messages.Claim], None]
    on_registration: Callable[[str], None]  # with kubelet's error, if it has refused us

    def __post_init__(self) -> None:
        self._socket: Path | None = None
        self._server: grpc.aio.Server | None = None

    @property
    def listens(self) -> bool:
        return self._socket is not None and self._socket.exists()

    async def listen(self) -> None:
        """Takes the place of any earlier agent, dead or alive."""
        await self.stop()
        for stale in self.registry.glob(_SOCKETS):
            stale.unlink(missing_ok=True)
        socket = self.registry / _SOCKETS.replace("*", secrets.token_hex(3))
        server = grpc.aio.server(handlers=self._handlers())
        try:
            server.add_insecure_port(f"unix://{socket}")
        except RuntimeError as error:
            raise OSError(f"no socket can be made in {self.registry}") from error
        self._socket, self._server = socket, server
        await server.start()

    async def stop(self) -> None:
        if self._server is not None and self._socket is not None:
            await self._server.stop(1)  # so that kubelet gets an answer that is on its way
            self._socket.unlink(missing_ok=True)
        self._socket = self._server = None

    def _handlers(self) -> list[grpc.GenericRpcHandler]:
        def unary(method: Any, request: Any) -> Any:
            return grpc.unary_unary_rpc_method_handler(
                method, request.FromString, lambda reply: reply.SerializeToString()
            )

        services = {
            REGISTRATION: {
                "GetInfo": unary(self._info, messages.Empty),
                "NotifyRegistrationStatus": unary(self._notify, messages.RegistrationStatus),
            },
            PLUGIN: {
                "NodePrepareResources": unary(self._prepare, messages.Claims),
                "NodeUnprepareResources": unary(self._unprepare, messages.Claims),
            },
        }
        return [grpc.method_handlers_generic_handler(*each) for each in services.items()]

    async def _info(self, _: messages.Empty, context: Any) -> messages.PluginInfo:
        # With no endpoint, kubelet calls the plugin on this same socket.
        return messages.PluginInfo(
            type="DRAPlugin", name=DRIVER, supported_versions=["v1.DRAPlugin"]
        )

    async def _notify(self, status: messages.RegistrationStatus, context: Any) -> messages.Empty:
        self.on_registration("" if status.registered else status.error or "it gave no reason")
        return messages.Empty()

    async def _prepare(self, request: messages.Claims, context: Any) -> messages.PrepareResponse:
        results = await asyncio.gather(*map(self._prepare_one, request.claims))
        uids = (claim.uid for claim in request.claims)
        return messages.PrepareResponse(claims=dict(zip(uids, results, strict=True)))

    async def _prepare_one(self, claim: messages.Claim) -> messages.Prepared:
        try:
            return messages.Prepared(devices=await self.on_prepare(claim))
        except (Refusal, InputError, OSError) as error:
            log.warning("claim %s/%s is not prepared: %s", claim.namespace, claim.name, error)
            return messages.Prepared(error=f"gpuslice: {error}")

    async def _unprepare(
        self, request: messages.Claims, context: Any
    ) -> messages.UnprepareResponse:
        for claim in request.claims:
            self.on_unprepare(claim)
        return messages.UnprepareResponse(
            claims={claim.uid: messages.Unprepared() for claim in request.claims}
        )
