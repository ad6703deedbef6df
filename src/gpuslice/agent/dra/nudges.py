"""Having kubelet try again for a pod that waits for us.

By itself it does so after 65 to 85 s, but within 2 s of a change to the pod's annotations.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from gpuslice.agent.grants.guard import Guard
from gpuslice.kube.annotations import RETRY
from gpuslice.kube.api import Api, ApiError, pod_path
from gpuslice.kube.objects import Pod

log = logging.getLogger(__name__)

# A new pod's volumes are mounted before kubelet asks, and most pods never need a nudge.
_NEW_POD_SECONDS = 10.0
_LEAST_PAUSE_SECONDS = 2.0
_MOST_PAUSE_SECONDS = 60.0  # after that, kubelet's own tries are as good


@dataclass
class _Plan:
    due: float
    pause: float = _LEAST_PAUSE_SECONDS


@dataclass
class Nudges:
    api: Api
    guard: Guard
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._registered = False
        self._plans: dict[str, _Plan] = {}
        self._from_before: set[str] = set()  # the pods that were here at the last registration
        self._terminating: set[str] = set()
        self._held: set[str] = set()
        self._prepared: set[str] = set()
        self._under_way: Counter[str] = Counter()

    def see_registration(self, registered: bool) -> None:
        """Before it, a nudge would only make kubelet fail again and wait anew."""
        pods = self._pods()
        self._registered = registered
        self._plans, self._prepared = {}, set()
        self._from_before = set(pods)
        self._terminating = {uid for uid, pod in pods.items() if pod.metadata.deletion_timestamp}

    @contextmanager
    def preparing(self, claim: str) -> Iterator[None]:
        self._under_way[claim] += 1
        try:
            yield
            self._prepared.add(claim)
        except BaseException:  # also when kubelet cancels the call
            for uid, pod in self._pods().items():
                if claim in _claims(pod) and (plan := self._plans.get(uid)) and plan.due < math.inf:
                    plan.due = min(plan.due, self.clock() + plan.pause)
                elif claim in _claims(pod):
                    self._plans.setdefault(uid, _Plan(self.clock() + _LEAST_PAUSE_SECONDS))
            raise
        finally:
            self._under_way -= Counter([claim])

    def see_unprepared(self, claim: str) -> None:
        self._prepared.discard(claim)

    async def step(self) -> bool:
        """Nudges the pods that are due. Returns whether any may become so."""
        if not self._registered:
            return False
        now, pods = self.clock(), self._pods()
        self._terminating &= pods.keys()
        held = {uid for uid, record in self.guard.records.items() if record.waiting}
        plans = {}
        for uid, pod in pods.items():
            if uid in self._terminating or self._waits(pod):
                first = now if uid in self._from_before else now + _NEW_POD_SECONDS
                plans[uid] = self._plans.get(uid) or _Plan(first)
                if uid in self._held - held:
                    plans[uid] = _Plan(now)
        self._plans, self._held = plans, held
        due = [
            self._nudge(pods[uid], plan)
            for uid, plan in plans.items()
            if plan.due <= now and uid not in held - self._from_before
            if self._under_way.keys().isdisjoint(_claims(pods[uid]))
        ]
        await asyncio.gather(*due)
        return any(plan.due < math.inf for plan in plans.values())

    def _pods(self) -> dict[str, Pod]:
        return {uid: pod for uid, pod in self.guard.pods.items() if pod.spec.resource_claims}

    def _waits(self, pod: Pod) -> bool:
        is_prepared = not self._prepared.isdisjoint(_claims(pod))
        return not (pod.has_sandbox or is_prepared or pod.metadata.deletion_timestamp)

    async def _nudge(self, pod: Pod, plan: _Plan) -> None:
        uid, stamp = pod.metadata.uid, datetime.now(UTC).isoformat()
        try:
            await self.api.annotate(pod_path(pod.namespace, pod.name), uid, {RETRY: stamp})
        except ApiError as error:
            log.warning("cannot have kubelet try pod %s again: %s", pod.full_name, error)
        else:
            self._terminating.discard(uid)  # our Unprepare cannot fail
        plan.due = self.clock() + plan.pause if plan.pause < _MOST_PAUSE_SECONDS else math.inf
        plan.pause *= 2


def _claims(pod: Pod) -> list[str]:
    return [f"{pod.namespace}/{name}" for name in pod.claim_names().values()]
