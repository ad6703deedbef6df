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
from pathlib import Path
from typing import NoReturn

from gpuslice.agent import kubelet_policy, slots
from gpuslice.agent.guard import Guard
from gpuslice.agent.kubelet import Kubelet, Pinned
from gpuslice.agent.plugin import Device
from gpuslice.core.cards import Alignment, TopologyPolicy
from gpuslice.core.errors import InputError
from gpuslice.core.units import counted
from gpuslice.files import stored
from gpuslice.hardware import sysfs
from gpuslice.kube.annotations import STEER, STEERED, Steer, Steered, read_from_lease
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.objects import Lease
from gpuslice.kube.resources import exclusive_cpus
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


class Steering:
    def __init__(
        self,
        api: Api,
        lease_path: str,
        guard: Guard,
        kubelet: Kubelet,
        policy: TopologyPolicy | None,
        advertise: Callable[[Sequence[Device]], None],
        on_change: Callable[[], None],
    ) -> None:
        """With no `policy`, it is read from the running kubelet."""
        self._api = api
        self._lease_path = lease_path
        self._guard = guard
        self._kubelet = kubelet
        self._stated_policy = policy
        self._advertise = advertise
        self._on_change = on_change
        self._woken = asyncio.Event()
        self._read_policy: tuple[int, TopologyPolicy] | None = None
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
        """Where an aligning kubelet takes these slots to be."""
        numas = {self._announced.get(slot) for slot in given}
        return numas.pop() if len(numas) == 1 and self._guard.alignment else None

    async def run(self) -> NoReturn:
        while True:
            await woken(self._woken, _BUSY_LOOK_SECONDS if self._hold else _LOOK_SECONDS)
            await self.step()

    async def step(self) -> None:
        cards = self._guard.cards
        if self._announced.keys() != slots.as_they_are(cards).keys():
            self._announce(slots.without_topology(cards))  # which is safe until we know more
        try:
            async with asyncio.timeout(_STEP_SECONDS):
                policy = (
                    self._policy()
                    if any(c.numa is not None for c in cards)
                    else TopologyPolicy.NONE
                )
                if policy is TopologyPolicy.NONE:
                    self._set_alignment(None)
                    self._announce(slots.as_they_are(cards))
                else:
                    await self._align(policy)
        except (TimeoutError, OSError):
            log.debug("kubelet does not answer, so the slots stay as they are")
        except ApiError as error:
            log.warning("cannot answer the scheduler: %s", error)

    async def _align(self, policy: TopologyPolicy) -> None:
        # These two first: what kubelet then lists includes the CPUs of every pod admitted by now.
        self._release_if_done()
        admitted = [pod for pod in self._guard.pods.values() if pod.admitted]
        pinned, allocatable = await self._kubelet.pinned_by_pod(), await self._kubelet.allocatable()
        cards = self._guard.cards
        if any(p.full_name not in pinned and not p.metadata.deletion_timestamp for p in admitted):
            if self._hold is None:  # kubelet has restarted, and has yet to admit its pods again
                self._announce(slots.without_topology(cards))
            return
        free = allocatable.cpus.difference(*(pod.cpus for pod in pinned.values()))
        by_numa = sysfs.cpus_by_numa() if allocatable.cpus else {}
        alignment = Alignment(
            policy=policy,
            cpus={numa: len(cpus & allocatable.cpus) for numa, cpus in sorted(by_numa.items())},
            free_cpus={numa: len(cpus & free) for numa, cpus in sorted(by_numa.items())},
            counted=tuple(
                sorted(p.metadata.uid for p in admitted if by_numa and exclusive_cpus(p))
            ),
        )
        self._set_alignment(alignment)

        asked, hold = self._asked, self._hold
        if (
            asked
            and asked.ticket != self._answered
            and (hold is None or hold.answer.uid == asked.uid)
        ):
            await self._answer(self._decide(asked, alignment), pinned.values())
        else:
            self._announce_held(pinned.values())

    def _decide(self, asked: Steer, alignment: Alignment) -> Steered:
        numa, refusal = asked.numa, None
        if not (asked.cpus and alignment.cpus):
            # Any will do, so long as it has enough slots for all of the pod.
            if numa is None:
                numa = next(
                    (card.numa for card in self._guard.cards if card.numa is not None), None
                )
        elif numa is not None and (free := alignment.free_cpus.get(numa, 0)) < asked.cpus:
            if asked.insist:
                refusal = (
                    f"NUMA node {numa} has {counted(free, 'CPU')} free, and it needs {asked.cpus}"
                )
            numa = None
        return Steered(ticket=asked.ticket, uid=asked.uid, numa=numa, refusal=refusal)

    async def _answer(self, answer: Steered, pods: Collection[Pinned]) -> None:
        self._hold = None if answer.refusal else _Hold(answer, time.monotonic())
        self._announce_held(pods)
        while self._hold and (await self._kubelet.allocatable()).slots != self._announced:  # noqa: ASYNC110
            await asyncio.sleep(_CONFIRM_POLL_SECONDS)
        await self._api.patch(
            self._lease_path, {"metadata": {"annotations": {STEERED: stored.encode(answer)}}}
        )
        self._answered = answer.ticket
        if self._hold:
            self._hold.since = time.monotonic()

    def _release_if_done(self) -> None:
        if (hold := self._hold) is None:
            return
        pod, waited = self._guard.pods.get(hold.answer.uid), time.monotonic() - hold.since
        if pod is None:
            done = hold.arrived or waited > _BINDING_SECONDS
        else:
            hold.arrived = True
            done = pod.admitted or waited > _ADMISSION_SECONDS
        if done:
            self._hold = None

    def _announce_held(self, pods: Collection[Pinned]) -> None:
        cards = self._guard.cards
        if self._hold is None:
            self._announce(slots.at_rest(cards, pods))
        elif (numa := self._hold.answer.numa) is None:
            self._announce(slots.without_topology(cards))
        else:
            self._announce(slots.steered_to(numa, cards, pods))

    def _announce(self, announced: slots.Slots) -> None:
        self._announced = announced
        self._advertise([Device(slot, numa) for slot, numa in announced.items()])

    def _set_alignment(self, alignment: Alignment | None) -> None:
        if alignment != self._guard.alignment:
            self._guard.alignment = alignment
            self._on_change()

    def _policy(self) -> TopologyPolicy:
        if self._stated_policy is not None:
            return self._stated_policy
        pid = kubelet_policy.listener_pid(self._kubelet.registry)
        if self._read_policy is None or self._read_policy[0] != pid:
            try:
                policy = kubelet_policy.policy_of(Path(f"/proc/{pid}"))
                log.info("kubelet's topology manager policy is %s", policy)
            except InputError as error:
                policy = TopologyPolicy.BEST_EFFORT
                log.warning(
                    "kubelet's topology manager policy is taken as %s, since it cannot be read: "
                    "%s. See --topology-policy",
                    policy,
                    error,
                )
            self._read_policy = (pid, policy)
        return self._read_policy[1]
