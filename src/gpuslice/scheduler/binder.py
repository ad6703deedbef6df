"""What the scheduler writes to the API server: Bindings, NUMA steering requests and wake-ups."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, RETRY, STEER, Assignment, Steer
from gpuslice.kube.api import Api, ApiError, leases_path, pod_path
from gpuslice.kube.objects import Pod
from gpuslice.scheduler.replica.leadership import NOT_LEADING, Leadership

log = logging.getLogger(__name__)

_CONFLICT = 409


class Binder:
    def __init__(self, api: Api, namespace: str, leadership: Leadership | None = None) -> None:
        self._api = api
        self._leadership = leadership
        self._leases = leases_path(namespace)

    async def bind(self, pod: Pod, node: str, assignment: Assignment | None) -> None:
        """Binds the pod to `node` and records its assignment, in one atomic write."""
        metadata = {
            "name": pod.name,
            "uid": pod.metadata.uid,
            "annotations": {ASSIGNMENT: stored.encode(assignment)} if assignment else {},
        }
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        async with self._as_leader():
            await self._api.create(f"{pod_path(pod.namespace, pod.name)}/binding", binding)

    async def steer(self, node: str, steer: Steer) -> None:
        annotations = {STEER: stored.encode(steer)}
        async with self._as_leader():
            await self._api.patch(
                f"{self._leases}/{node}", {"metadata": {"annotations": annotations}}
            )

    @asynccontextmanager
    async def _as_leader(self) -> AsyncIterator[None]:
        """Lets a write go out only while we lead, and cuts it off when the Lease runs out."""
        leadership = self._leadership
        if leadership is not None and not leadership.leads():
            raise ApiError(NOT_LEADING, _CONFLICT)
        try:
            async with asyncio.timeout(leadership.seconds_left() if leadership else None):
                yield
        except TimeoutError:
            raise ApiError("the API server did not answer while the Lease held") from None

    async def nudge(self, pod: Pod) -> bool:
        """Touches the pod, so that kube-scheduler retries it. False if the write is due again."""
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
