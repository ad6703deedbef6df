"""Making kubelet take a pod's exclusive CPUs from the NUMA node of its cards.

kubelet knows nothing of card memory, and takes the lowest NUMA node with a free slot. So before the
scheduler binds such a pod it asks, on our Lease. We announce every free slot on the right NUMA
node, answer once kubelet has taken that in, and hold it until kubelet has admitted the pod.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn

from gpuslice.agent.device_plugin import slots
from gpuslice.agent.device_plugin.kubelet_view import Given, KubeletView
from gpuslice.agent.device_plugin.server import Device
from gpuslice.agent.grants.guard import Guard
from gpuslice.core.model.cards import Alignment
from gpuslice.core.placing.alignment import gets_cpus
from gpuslice.files import stored
from gpuslice.kube.annotations import STEER, STEERED, Steer, Steered, read_from_lease
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.objects import Lease
from gpuslice.kube.service import woken

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
_BUSY_LOOK_SECONDS = 0.2
_STEP_SECONDS = 3.0
_CONFIRM_POLL_SECONDS = 0.02
_BINDING_SECONDS = 5.0  # for the pod to reach this node
_ADMISSION_SECONDS = 30.0


@dataclass
class _Hold:
    answer: Steered
    since: float
    arrived: bool = False


@dataclass
class Steering:
    api: Api
    lease_path: str
    guard: Guard
    kubelet: KubeletView
    advertise: Callable[[Sequence[Device]], None]
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self._woken = asyncio.Event()
        self._announced: slots.Slots = {}
        self._asked: Steer | None = None
        self._answered: str | None = None
        self._hold: _Hold | None = None

    def wake(self) -> None:
        self._woken.set()

    def see_lease(self, lease: Lease) -> None:
        self._asked = read_from_lease(lease, STEER, Steer)
        if self._answered is None and (answer := read_from_lease(lease, STEERED, Steered)):
            self._answered = answer.ticket
            # We may have been restarted between that answer and the pod's admission.
            self._hold = None if answer.refusal else _Hold(answer, time.monotonic())
        self.wake()

    def numa_of(self, given: Collection[str]) -> int | None:
        """The NUMA node on which an aligning kubelet takes these slots to be, if there is one."""
        numas = {self._announced.get(slot) for slot in given}
        return numas.pop() if len(numas) == 1 and self.guard.alignment else None

    async def run(self) -> NoReturn:
        while True:
            await woken(self._woken, _BUSY_LOOK_SECONDS if self._hold else _LOOK_SECONDS)
            await self.step()

    async def step(self) -> None:
        present = slots.as_they_are(self.guard.cards, self.guard.records.values())
        if self._announced.keys() != present.keys():
            self._announce(slots.without_topology(present))  # which is safe until we know more
        self._release_if_done()
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                if (settings := self.kubelet.settings()) is None:
                    self._set_alignment(None)
                    self._announce(present)
                elif given := await self.kubelet.given(settings):
                    await self._align(present, given)
                elif self._hold is None:
                    self._announce(slots.without_topology(present))
        except (TimeoutError, OSError):
            log.debug("kubelet does not answer, so the slots stay as they are")
        except ApiError as error:
            log.warning("cannot answer the scheduler: %s", error)

    async def _align(self, present: slots.Slots, given: Given) -> None:
        self._set_alignment(given.alignment)
        asked, answer = self._asked, None
        is_new = asked is not None and asked.ticket != self._answered
        if asked and is_new and (self._hold is None or self._hold.answer.uid == asked.uid):
            answer = self._decide(asked, given.alignment)
            self._hold = None if answer.refusal else _Hold(answer, time.monotonic())
        if self._hold is None:
            self._announce(slots.at_rest(present, given.held))
        elif self._hold.answer.numa is None:
            self._announce(slots.without_topology(present))
        else:
            self._announce(slots.steered_to(self._hold.answer.numa, present, given.held))
        if answer is not None:
            await self._send(answer)

    def _decide(self, asked: Steer, alignment: Alignment) -> Steered:
        numa, refusal = asked.numa, None
        if not (asked.cpus and alignment.cpus):
            # Any will do, so long as it has enough slots for all of the pod.
            numa = next((card.numa for card in self.guard.cards if card.numa is not None), None)
        elif numa is None or not gets_cpus(alignment, asked.cpus, numa):
            if (asked.insist and numa is not None) or not gets_cpus(alignment, asked.cpus, None):
                refusal = "kubelet no longer has its CPUs free where they are needed"
            numa = None
        return Steered(ticket=asked.ticket, uid=asked.uid, numa=numa, refusal=refusal)

    async def _send(self, answer: Steered) -> None:
        while self._hold and not await self.kubelet.has_heard(self._announced):  # noqa: ASYNC110
            await asyncio.sleep(_CONFIRM_POLL_SECONDS)
        await self.api.patch(
            self.lease_path, {"metadata": {"annotations": {STEERED: stored.encode(answer)}}}
        )
        self._answered = answer.ticket
        if self._hold:
            self._hold.since = time.monotonic()

    def _release_if_done(self) -> None:
        if (hold := self._hold) is None:
            return
        pod, waited = self.guard.pods.get(hold.answer.uid), time.monotonic() - hold.since
        if pod is None:
            done = hold.arrived or waited > _BINDING_SECONDS
        else:
            hold.arrived = True
            done = pod.admitted or waited > _ADMISSION_SECONDS
        if done:
            self._hold = None

    def _announce(self, announced: slots.Slots) -> None:
        if announced != self._announced:
            self._announced = announced
            self.advertise([Device(slot, numa) for slot, numa in announced.items()])

    def _set_alignment(self, alignment: Alignment | None) -> None:
        if alignment != self.guard.alignment:
            self.guard.alignment = alignment
            self.on_change()
