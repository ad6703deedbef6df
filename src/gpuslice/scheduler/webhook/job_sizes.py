"""KAI's gang size for a Job, which is an annotation of the Job and not of its pods."""

import asyncio
import logging
import re

from msgspec import Struct

from gpuslice.dialects.gangs import KAI_JOB_SIZE, link_of
from gpuslice.kube.api import Api, ApiError, job_path
from gpuslice.kube.objects import Metadata, Owner, Pod

log = logging.getLogger(__name__)

_MOST_JOBS = 4096
_MOST_CALLS = 4  # anyone may call the webhook, and Bindings need the other connections
_TIMEOUT_SECONDS = 3
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_FORBIDDEN, _NOT_FOUND = 403, 404


class _Job(Struct):
    metadata: Metadata


class JobSizes:
    """Each Job is read once."""

    def __init__(self, api: Api | None = None) -> None:
        self._api = api
        self._sizes: dict[tuple[str, str, str], str | None] = {}
        self._calls = asyncio.Semaphore(_MOST_CALLS)

    def is_unread(self, pod: Pod) -> bool:
        job = _job_of(pod)
        return self._api is not None and job is not None and _key(pod, job) not in self._sizes

    def size_for(self, pod: Pod) -> str | None:
        return self._sizes.get(_key(pod, job)) if (job := _job_of(pod)) else None

    async def read(self, pod: Pod) -> None:
        """If the API server fails, the Job stays unread."""
        if self._api is None or (job := _job_of(pod)) is None:
            return
        size = None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS), self._calls:
                if not self.is_unread(pod):
                    return
                found = (await self._api.get(job_path(pod.namespace, job.name), _Job)).metadata
            if found.uid == job.uid and KAI_JOB_SIZE in found.annotations:
                size = found.annotations[KAI_JOB_SIZE][:40]
        except TimeoutError:
            return
        except ApiError as error:
            if error.status == _FORBIDDEN:
                log.warning("cannot read %s: %s", KAI_JOB_SIZE, error)
            elif error.status != _NOT_FOUND:
                return
        self._sizes[_key(pod, job)] = size
        if len(self._sizes) > _MOST_JOBS:
            del self._sizes[next(iter(self._sizes))]


def _job_of(pod: Pod) -> Owner | None:
    """The pod's Job, unless the pod says by itself which gang it is in."""
    job = pod.controller
    if job is None or job.kind != "Job" or link_of(pod):
        return None
    return job if all(map(_NAME.fullmatch, _key(pod, job))) else None


def _key(pod: Pod, job: Owner) -> tuple[str, str, str]:
    return pod.namespace, job.name, job.uid
