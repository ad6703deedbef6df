"""What the scheduler writes to the API server: Bindings, steering and wake-ups."""

import logging
from datetime import UTC, datetime

from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, RETRY, STEER, Assignment, Steer
from gpuslice.kube.api import Api, ApiError, leases_path, pod_path
from gpuslice.kube.objects import Pod

log = logging.getLogger(__name__)


class Writes:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._leases = leases_path(namespace)

    async def bind(self, pod: Pod, node: str, assignment: Assignment | None) -> None:
        """The API server sets the node and the annotations in one write."""
        metadata = {
            "name": pod.name,
            "uid": pod.metadata.uid,
            "annotations": {ASSIGNMENT: stored.encode(assignment)} if assignment else {},
        }
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        await self._api.create(f"{pod_path(pod.namespace, pod.name)}/binding", binding)

    async def steer(self, node: str, steer: Steer) -> None:
        annotations = {STEER: stored.encode(steer)}
        await self._api.patch(f"{self._leases}/{node}", {"metadata": {"annotations": annotations}})

    async def nudge(self, pod: Pod) -> bool:
        """False if it should be tried again."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        try:
            await self._api.annotate(
                pod_path(pod.namespace, pod.name), pod.metadata.uid, {RETRY: now}
            )
        except ApiError as error:
            if error.status not in (404, 409):
                log.warning("cannot wake pod %s: %s", pod.full_name, error)
            return error.refused and error.status != 429
        return True
