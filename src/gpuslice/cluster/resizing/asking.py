"""Asking for another size as a pod's owner does, with no right but to read and patch the pod."""

import asyncio
from collections.abc import Mapping

from gpuslice.cluster.resizing.progress import progress
from gpuslice.cluster.resizing.rights import NotResizable, resizable, wish_in
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.resizes import Progress, Stage, reached, refused
from gpuslice.dialects.native import RESIZE_COMPUTE, RESIZE_MEMORY
from gpuslice.kube.annotations import ALLOW_GROWTH
from gpuslice.kube.api import NAMESPACES, Api, ApiError, pod_path
from gpuslice.kube.objects import Namespace, Pod

Changes = Mapping[str, str | None]  # of annotations

_POLL_SECONDS = 0.1


def changes_for(memory_mib: int | None, compute: int | None, resets: bool) -> Changes:
    changes: dict[str, str | None] = dict.fromkeys([RESIZE_MEMORY, RESIZE_COMPUTE] * resets)
    if memory_mib is not None:
        changes[RESIZE_MEMORY] = f"{memory_mib}Mi"
    if compute is not None:
        changes[RESIZE_COMPUTE] = str(compute)
    return changes


async def resize_pod(api: Api, pod: Pod, changes: Changes, patience: float) -> Progress:
    """Waits up to `patience` seconds for the size. A wish that is refused is not left on the pod.

    Raises InputError and ApiError.
    """
    path, uid, before = (
        pod_path(pod.namespace, pod.name),
        pod.metadata.uid,
        pod.metadata.annotations,
    )
    if changes:
        _check(pod, changes, await _namespace_labels(api, pod.namespace))
        await api.annotate(path, uid, changes)
    give_up_at = asyncio.get_running_loop().time() + patience
    while True:
        now = await api.get_pod(pod.namespace, pod.name)
        if now.metadata.uid != uid:
            raise InputError(f"pod {pod.full_name} has been replaced by another of its name")
        found = progress(now) or _as_it_started(now)
        if found.stage is Stage.REFUSED:
            if changes:
                await api.annotate(path, uid, {key: before.get(key) for key in changes})
            raise InputError(f"pod {pod.full_name} {found.message}")
        if found.stage is Stage.DONE or asyncio.get_running_loop().time() >= give_up_at:
            return found
        await asyncio.sleep(_POLL_SECONDS)


def _check(pod: Pod, changes: Changes, namespace_labels: Mapping[str, str]) -> None:
    wishes = {k: text for k, text in {**pod.metadata.annotations, **changes}.items() if text}
    try:
        found = resizable(pod, namespace_labels)
        why = found.why_not(wish_in(wishes, found.original))
    except NotResizable as error:
        why = str(error)
    if why:
        raise InputError(f"pod {pod.full_name} {refused(why).message}")


def _as_it_started(pod: Pod) -> Progress:
    try:
        size = resizable(pod, {}).limit
    except NotResizable as error:
        return refused(error)
    return reached(size, size, size)


async def _namespace_labels(api: Api, name: str) -> Mapping[str, str]:
    try:
        return (await api.get(f"{NAMESPACES}/{name}", Namespace)).metadata.labels
    except ApiError as error:
        if error.status != 403:
            raise
        return {ALLOW_GROWTH: "true"}  # the scheduler, which can read it, has the last word
