"""The agent's two answers to kubelet: what a container gets, and whether it may start now."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from gpuslice.agent.device_plugin import identity
from gpuslice.agent.device_plugin.identity import Listing, Owners, Slots, Turn
from gpuslice.agent.device_plugin.kubelet import Kubelet
from gpuslice.agent.device_plugin.proto.device_plugin_pb2 import (
    CdiDevice,
    DeviceNode,
    Handover,
    Mount,
)
from gpuslice.agent.grants.guard import Guard, Refusal
from gpuslice.agent.provision import Provision
from gpuslice.dialects.delivery import by_device_plugin
from gpuslice.dialects.pods import environment
from gpuslice.kube.api import PODS, Api, ApiError, pods_on
from gpuslice.kube.objects import Pod

# kubelet admits no other pod meanwhile, so the answer must come within 2 s.
_ALLOCATE_SECONDS, _SLACK_SECONDS = 1.8, 0.2
_AFTER_PAUSE_SECONDS, _MOST_PAUSES = 4.0, 3
_CONFIRM_SECONDS = 0.5
_PRE_START_SECONDS = 20.0
_POLL_SECONDS = 0.05


@dataclass
class Admission:
    api: Api
    guard: Guard
    provision: Provision
    kubelet: Kubelet
    numa_of: Callable[[Slots], int | None]

    def __post_init__(self) -> None:
        self._refused: set[str] = set()
        self._shadowed: set[str] = set()  # pods whose name kubelet may still list for another
        self._heard_at = -math.inf

    async def allocate(self, slots: Slots) -> Handover:
        numa = self.numa_of(slots)
        turn = await self.identify(len(slots))
        try:
            if numa is not None:
                self.guard.keep_near(turn.pod, numa)
            record = self.guard.record_for(turn.pod)
            given = {**turn.earlier, turn.container: slots}
            sharers = identity.holders_of(turn.listing, frozenset().union(*given.values()))
            self.guard.note_slots(record.uid, given, sharers)
        except (Refusal, OSError):
            # Before 1.34 kubelet goes on listing such a pod, which would confuse the next call.
            self._refused = {*self._refused, turn.pod.metadata.uid} & self.guard.pods.keys()
            raise
        self.provision.publisher.wake()
        grants = record.grants_of(turn.container)
        variables = environment(turn.pod, turn.container, grants, self.guard.cards)
        edits = self.provision.containers.describe(
            record, turn.container, variables, self.guard.cards
        )
        return Handover(
            env=edits.env,
            mounts=[Mount(**each._asdict()) for each in edits.mounts],
            devices=[
                DeviceNode(host_path=path, container_path=path, permissions="mrw")
                for path in edits.devices
            ],
            cdi_devices=[CdiDevice(name=name) for name in edits.cdi_devices],
        )

    async def pre_start(self, slots: Slots) -> None:
        try:
            async with asyncio.timeout(_PRE_START_SECONDS):
                listing = await self.kubelet.list_pods()
                owners = self.kubelet.slot_owners()
                found = identity.verify(listing, owners, self._pods(), self.guard.records, slots)
                for record in found:
                    await self.provision.provide(record)
        except TimeoutError:
            raise Refusal(
                "kubelet's pod-resources API, the API server or NVML did not answer"
            ) from None

    async def identify(self, slots: int) -> Turn:
        clock = asyncio.get_running_loop().time
        owners = self.kubelet.slot_owners()
        self._forget_wrong_answers(owners)
        for pauses in range(_MOST_PAUSES + 1):
            began, seconds = clock(), _AFTER_PAUSE_SECONDS if pauses else _ALLOCATE_SECONDS
            turns = await self._look_for_turn(slots, owners, seconds)
            if len(turns) == 1:
                return turns[0]
            await self.kubelet.wait_while_frozen()
            # If kubelet or we were paused, the time is lost already, and the pod need not be.
            was_paused = clock() - began > seconds + _SLACK_SECONDS
            if not was_paused and (pauses or self._heard_at >= began):
                break
        could_be = ", ".join(turn.pod.full_name for turn in turns) or "no pod that it knows"
        raise Refusal(
            f"the agent cannot tell which pod kubelet is admitting: it could be {could_be}"
        )

    def _forget_wrong_answers(self, owners: Owners) -> None:
        """Drops slots that went to another pod. Only in Allocate is the checkpoint complete."""
        guard = self.guard
        self._shadowed &= {uid for uid, pod in guard.pods.items() if not pod.admitted}
        for record in list(guard.records.values()):
            if record.uid in self._shadowed or identity.answered_for_another(record, owners):
                self._shadowed.add(record.uid)
                guard.keep_only(record, identity.confirmed_slots(record, owners))

    async def _look_for_turn(self, slots: int, owners: Owners, seconds: float) -> list[Turn]:
        """Polls kubelet until one container matches. If time runs out, its last list counts."""
        listing: Listing = {}
        caught_up = False
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    listing = await self.kubelet.list_pods()
                    self._heard_at = asyncio.get_running_loop().time()
                    await self._confirm(self._turns(listing, owners, slots))
                    if len(self._turns(listing, owners, slots)) == 1:
                        break
                    await asyncio.sleep(_POLL_SECONDS)  # our watch may be behind kubelet's
                    if not caught_up and not self._turns(listing, owners, slots):
                        caught_up = await self._catch_up()
        return self._turns(listing, owners, slots)

    def _pods(self) -> list[Pod]:
        """Without those that get their cards by claim, which kubelet lists with no slots too."""
        return [pod for pod in self.guard.pods.values() if by_device_plugin(pod)]

    def _turns(self, listing: Listing, owners: Owners, slots: int) -> list[Turn]:
        pods = (pod for pod in self._pods() if pod.metadata.uid not in self._refused)
        found = identity.turns(listing, owners, pods, self.guard.records, slots)
        return [turn for turn in found if turn.pod.metadata.uid not in self._shadowed] or found

    async def _confirm(self, turns: list[Turn]) -> None:
        """Forgets candidates that have ended or been replaced, since kubelet lists only names."""
        with suppress(TimeoutError, ApiError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                for known in (turn.pod for turn in turns):
                    current = await self.api.get_pod(known.namespace, known.name)
                    if current.metadata.uid != known.metadata.uid or current.finished:
                        self.guard.forget_pod(known)

    async def _catch_up(self) -> bool:
        """Lists the node's pods directly, in case the watch is broken. Returns whether it could."""
        with suppress(TimeoutError, ApiError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                pods, _ = await self.api.list(PODS, Pod, pods_on(self.guard.node))
                for pod in pods:
                    if pod.metadata.uid not in self.guard.pods:
                        self.guard.see_pod(pod)
                return True
        return False
