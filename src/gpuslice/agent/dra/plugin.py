"""The parts of the DRA plugin, and the order they start and stop in."""

import asyncio
import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.agent.container.claim_specs import ClaimSpecs
from gpuslice.agent.dra import support, uninstall
from gpuslice.agent.dra.holders import Holders
from gpuslice.agent.dra.nudges import Nudges
from gpuslice.agent.dra.prepare import Preparation
from gpuslice.agent.dra.proto.dra_pb2 import Claim, Device
from gpuslice.agent.dra.server import Server
from gpuslice.agent.dra.slices import Slices
from gpuslice.agent.dra.support import MET, Verdict
from gpuslice.agent.grants.guard import Refusal
from gpuslice.agent.provision import Provision
from gpuslice.core.model.cards import Card
from gpuslice.kube.api import Api
from gpuslice.kube.service import woken

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_CHECK_SECONDS = 120.0
_UNREGISTERED = Verdict(None, "kubelet has not registered the agent's DRA plugin")


@dataclass
class DraPlugin:
    api: Api
    provision: Provision
    host: NodeSettings
    wanted: bool | None = None  # the operator's word, in the place of a look at the runtime

    def __post_init__(self) -> None:
        self._guard = guard = self.provision.guard
        self._publisher = self.provision.publisher
        self._holders = holders = Holders(self.api, guard, self._publisher.wake)
        specs = ClaimSpecs(self.host.cdi_dirs[-1])
        self._preparation = Preparation(guard, holders, self.provision, specs)
        self._nudges = Nudges(self.api, guard, time.monotonic)
        self._slices = Slices(self.api, guard.node, lambda: self._publisher.node, self._offered)
        self._server = Server(
            self.host.kubelet_dir / "plugins_registry",
            self._prepare,
            self._unprepare,
            self._see_registration,
        )
        self._api = self._runtime = self._kubelet = _UNREGISTERED
        self._stopping = False
        self._changed = asyncio.Event()
        self._check_again = asyncio.Event()
        self._was_registered = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()
        self._slices.wake()

    async def recover(self) -> bool:
        return await self._holders.recover()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_restoring())
            await self._check()
            tasks.create_task(self._keep_checking())
            tasks.create_task(self._keep_listening())
            tasks.create_task(self._publish_slices())
            while True:
                await woken(self._changed, min(await self._nudges.step(), _CHECK_SECONDS))

    async def stay_if_uninstalled(self, namespace: str, daemon_set: str) -> None:
        """Call once `run` is cancelled. The socket outlives that, until `close`."""
        self._stopping, folder = True, self.host.kubelet_dir
        if self._server.listens and uninstall.kubelet_needs_us(folder):
            ask = partial(uninstall.successor, self.api, namespace, daemon_set, self._guard.node)
            await uninstall.see_pods_off(self._server, folder, ask)

    async def close(self) -> None:
        await self._server.stop()

    async def _publish_slices(self) -> NoReturn:
        await self._was_registered.wait()  # an older API server has no slices to watch
        await self._slices.run()

    def _offered(self) -> tuple[Card, ...]:
        return self._guard.cards if self._publisher.claims[0] else ()

    async def _keep_restoring(self) -> NoReturn:
        await self._preparation.restore(all_of_them=True)
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self._preparation.restore()

    async def _keep_checking(self) -> NoReturn:
        while True:
            seconds = _LOOK_SECONDS if self._api.met is None else _CHECK_SECONDS
            await woken(self._check_again, seconds)
            await self._check()

    async def _check(self) -> None:
        self._api = await support.of_api(self.api)
        if self.wanted is not None:
            self._runtime = MET
        elif self._api.met:
            self._runtime = await asyncio.to_thread(support.of_runtime, self.host)
        self._publish()

    async def _keep_listening(self) -> NoReturn:
        """Also without CDI, so that pods from before can end. An older kubelet is spared us."""
        while True:
            if self._api.met and not self._server.listens:
                self._see(_UNREGISTERED)
                try:
                    await self._server.listen()
                except OSError as error:
                    self._see(Verdict(False, f"{error}; see --kubelet-dir"))
                    await asyncio.sleep(_CHECK_SECONDS)
            await asyncio.sleep(_LOOK_SECONDS)

    def _see_registration(self, error: str) -> None:
        if not error:
            log.info("registered the DRA plugin with kubelet")
            self._was_registered.set()
            if not self._runtime.met:
                self._check_again.set()  # the runtime may have been restarted with kubelet
        self._see(Verdict(False, f"kubelet refuses the DRA plugin: {error}") if error else MET)

    def _see(self, kubelet: Verdict) -> None:
        self._kubelet = kubelet
        self._nudges.see_registration(bool(kubelet.met))
        self._slices.see_registration(bool(kubelet.met))
        self._publish()

    def _publish(self) -> None:
        verdicts = [self._api, self._runtime, self._kubelet]
        if self.wanted is False:
            verdicts.insert(0, Verdict(False, "the agent runs with --no-claims"))
        self._publisher.claims = support.combined(verdicts, self._publisher.claims[0])
        self._publisher.wake()
        self.wake()

    async def _prepare(self, claim: Claim) -> list[Device]:
        if self._stopping:
            raise Refusal("the agent is stopping, or gpuslice has been uninstalled")
        try:
            with self._nudges.preparing((claim.namespace, claim.name)):
                if self._runtime.met is False:
                    self._check_again.set()
                    raise Refusal(self._runtime.why_not)
                return await self._preparation.prepare(claim)
        finally:
            self.wake()

    def _unprepare(self, claim: Claim) -> None:
        """The guard frees the room, once the pod has ended and its processes have."""
        self._nudges.see_unprepared((claim.namespace, claim.name))
        try:
            self._guard.unprepare(claim.namespace, claim.name)
        except OSError as error:  # a full disk must keep no pod from ending
            log.warning("cannot record that claim %s has ended: %s", claim.name, error)
