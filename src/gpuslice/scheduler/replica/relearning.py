"""After a restart, the policy learns the mix of requests again from the pods that are running."""

from collections.abc import Iterable
from contextlib import suppress

from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.queued import sized_request
from gpuslice.core.least_waste.reservoir import Reservoir
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.core.placer import Placer
from gpuslice.kube.objects import Pod

SAMPLE_SIZE = 4000  # about as many as the policy remembers


class Sample:
    def __init__(self, size: int = SAMPLE_SIZE) -> None:
        self._pods = Reservoir[Pod](size)

    def offer(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            if pod.spec.node_name and not pod.finished and takes_slots(pod):
                self._pods.offer(pod)

    def teach(self, placer: Placer) -> None:
        for pod in self._pods.shuffled():  # the policy forgets the earliest first
            with suppress(InvalidRequest):
                placer.learn(sized_request(pod))
