"""After a restart, the policy learns the mix of requests again from the pods that are running."""

import random
from collections.abc import Iterable
from contextlib import suppress

from gpuslice.core.errors import InvalidRequest
from gpuslice.core.placer import Placer
from gpuslice.dialects.holdings import takes_slots
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.unbound import sized_request

SAMPLE_SIZE = 4000  # about as many as the policy remembers


class Sample:
    """A list comes sorted by namespace, so neither its start nor its end would be fair."""

    def __init__(self, size: int = SAMPLE_SIZE) -> None:
        self._size = size
        self._chance = random.Random(0)
        self._seen = 0
        self._pods: list[Pod] = []

    def offer(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if not pod.spec.node_name or pod.finished or not takes_slots(pod):
                continue
            self._seen += 1
            if len(self._pods) < self._size:
                self._pods.append(pod)
            elif (at := self._chance.randrange(self._seen)) < self._size:
                self._pods[at] = pod

    def teach(self, placer: Placer) -> None:
        self._chance.shuffle(self._pods)  # the policy forgets the earliest first
        for pod in self._pods:
            with suppress(InvalidRequest):
                placer.learn(sized_request(pod))
