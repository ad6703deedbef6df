"""Asking a node's agent to steer kubelet to a pod's NUMA node, before the pod is bound.

gpuslice/agent/device_plugin/numa_hints.py is the other side. It steers for one pod at a time.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import Numa, PodRequest
from gpuslice.core.placing.alignment import must_align, pinning
from gpuslice.kube.annotations import STEERED, Steer, Steered, read_from_lease
from gpuslice.kube.objects import Lease

# Well within kube-scheduler's timeout for a bind, and the life of our reservation.
PATIENCE_SECONDS = 15.0


class NotSteered(Exception):
    pass


def steer_for(node: NodeState, uid: str, pod: PodRequest, grants: Grants) -> Steer | None:
    """What to ask of the node's agent, or None if kubelet admits the pod with any slots."""
    if node.alignment is None:
        return None
    cpus = pod.cpu_wishes if pinning(node, pod) else ()
    numa_of = {state.card.uuid: state.card.numa for state in node.cards}
    # Without CPUs to align, one NUMA node must still have all the slots that the pod takes.
    if not cpus and len(grants) == 1 and None not in numa_of.values():
        return None
    numas = {numa_of.get(grant.uuid) for grant in grants} - {None}
    aligned = bool(cpus) and pod.numa is not Numa.NONE
    return Steer(
        ticket=secrets.token_hex(8),
        uid=uid,
        numa=numas.pop() if aligned and len(numas) == 1 else None,
        cpus=cpus,
        insist=aligned and must_align(node.alignment, pod),
    )


class Steerer:
    def __init__(
        self, ask: Callable[[str, Steer], Awaitable[None]], patience: float = PATIENCE_SECONDS
    ) -> None:
        self._ask = ask
        self._patience = patience
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._answers: dict[str, asyncio.Future[Steered]] = {}

    def see(self, lease: Lease) -> None:
        if self._answers and (answer := read_from_lease(lease, STEERED, Steered)):
            awaited = self._answers.get(answer.ticket)
            if awaited is not None and not awaited.done():
                awaited.set_result(answer)

    @asynccontextmanager
    async def steered(self, node: str, steer: Steer | None) -> AsyncIterator[None]:
        """Has the agent steer kubelet; bind inside the block. Raises NotSteered or ApiError."""
        async with AsyncExitStack() as stack:
            if steer is not None:
                try:
                    async with asyncio.timeout(self._patience):
                        await stack.enter_async_context(
                            self._turns.setdefault(node, asyncio.Lock())
                        )
                        answer = await self._answer_to(node, steer)
                except TimeoutError:
                    raise NotSteered(
                        f"the agent on {node} has not steered kubelet for it yet"
                    ) from None
                if answer.refusal is not None:
                    raise NotSteered(f"on {node}, {answer.refusal}")
            yield

    async def _answer_to(self, node: str, steer: Steer) -> Steered:
        answer = self._answers[steer.ticket] = asyncio.Future[Steered]()
        try:
            await self._ask(node, steer)
            return await answer
        finally:
            del self._answers[steer.ticket]
