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

_Claim = tuple[str, str]  # namespace and name


@dataclass
class _Plan:
    due: float
    pause: float = _LEAST_PAUSE_SECONDS
    # kubelet may have failed it unknown to us, so it is nudged even if its claim is prepared.
    owed: bool = False


@dataclass
class Nudges:
    api: Api
    guard: Guard
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self._registered = False
        self._plans: dict[str, _Plan] = {}
        self._terminating: set[str] = set()
        self._held: set[str] = set()
        self._recorded: set[str] = set()
        self._answers: dict[_Claim, bool] = {}  # whether the last call prepared it
        self._under_way: Counter[_Claim] = Counter()

    def see_registration(self, registered: bool) -> None:
        """Before it, a nudge would only make kubelet fail again and wait anew."""
        pods = self.guard.claim_pods.by_uid
        self._registered, self._answers = registered, {}
        self._plans = {uid: _Plan(self.clock(), owed=True) for uid in pods}
        self._terminating = {uid for uid, pod in pods.items() if pod.metadata.deletion_timestamp}

    @contextmanager
    def preparing(self, claim: _Claim) -> Iterator[None]:
        self._under_way[claim] += 1
        self._answers[claim] = False
        try:
            yield
            self._answers[claim] = True
        except BaseException:  # also when kubelet cancels the call
            for pod in self.guard.claim_pods.naming(*claim):
                plan = self._plans.setdefault(pod.metadata.uid, _Plan(math.inf))
                if plan.pause < _MOST_PAUSE_SECONDS:
                    plan.due = self.clock() + plan.pause
                plan.owed = True
            raise
        finally:
            self._under_way -= Counter([claim])

    def see_unprepared(self, claim: _Claim) -> None:
        self._answers.pop(claim, None)

    async def step(self) -> float:
        """Nudges the pods that are due. Returns the seconds until the next is."""
        if not self._registered:
            return math.inf
        now, pods = self.clock(), self.guard.claim_pods.by_uid
        self._plans = {uid: plan for uid, plan in self._plans.items() if uid in pods}
        for uid in pods.keys() - self._plans.keys():
            self._plans[uid] = _Plan(now + _NEW_POD_SECONDS if uid in self.guard.pods else math.inf)
        # Trying is of no use to a pod that waits for room, until it has that.
        held = {
            pod.metadata.uid
            for record in self.guard.records.values()
            if record.waiting
            for name in record.claims
            for pod in self.guard.claim_pods.naming(record.namespace, name)
        }
        for uid in (self._held - held) & pods.keys():
            self._plans[uid] = _Plan(now, owed=self._plans[uid].owed)
        if not self._recorded <= self.guard.records.keys():
            # A claim that has no record yet may have failed for want of the room that is free now.
            for claim in (each for each, is_prepared in self._answers.items() if not is_prepared):
                for pod in self.guard.claim_pods.naming(*claim):
                    self._plans[pod.metadata.uid] = _Plan(now)
        self._held, self._recorded = held, set(self.guard.records)
        waiting = [(pod, self._plans[uid]) for uid, pod in pods.items() if self._waits(pod)]
        await asyncio.gather(*(self._nudge(pod, plan) for pod, plan in waiting if plan.due <= now))
        return min((plan.due for _, plan in waiting), default=math.inf) - self.clock()

    def _waits(self, pod: Pod) -> bool:
        uid = pod.metadata.uid
        if pod.metadata.deletion_timestamp:
            return uid in self._terminating
        claims = [(pod.namespace, name) for name in pod.claim_names().values()]
        if pod.has_sandbox or uid in self._held or any(each in self._under_way for each in claims):
            return False
        answers = [self._answers[each] for each in claims if each in self._answers]
        return self._plans[uid].owed or not (answers and all(answers))

    async def _nudge(self, pod: Pod, plan: _Plan) -> None:
        uid, stamp = pod.metadata.uid, datetime.now(UTC).isoformat()
        # Beforehand, since kubelet may call, and fail again, before the API server has answered.
        plan.due = self.clock() + plan.pause if plan.pause < _MOST_PAUSE_SECONDS else math.inf
        plan.pause *= 2
        was_owed, plan.owed = plan.owed, False
        try:
            await self.api.annotate(pod_path(pod.namespace, pod.name), uid, {RETRY: stamp})
        except ApiError as error:
            plan.owed |= was_owed
            log.warning("cannot have kubelet try pod %s again: %s", pod.full_name, error)
        else:
            self._terminating.discard(uid)  # our Unprepare cannot fail
