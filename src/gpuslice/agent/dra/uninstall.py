"""Staying when no agent will follow, since a pod with a claim cannot end without the plugin."""

import asyncio
import enum
import itertools
import logging
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec import Struct, field

from gpuslice.agent.dra.server import Server
from gpuslice.kube.api import NODES, Api, ApiError
from gpuslice.kube.claims import DRIVER
from gpuslice.kube.objects import KubeNode, Metadata, Pod
from gpuslice.kube.selectors import unselected

log = logging.getLogger(__name__)

_ASK_SECONDS = 3.0
_POLL_SECONDS, _POLLS_PER_ASK = 0.5, 10
# The checkpoint is JSON in a string of JSON, and has each claim's state under its driver's name.
_OURS = re.compile(re.escape(f'"{DRIVER}').encode() + rb'\\?":')


def kubelet_needs_us(kubelet_dir: Path) -> bool:
    """By kubelet's own list of the claims that it will unprepare. Our login may be gone by now."""
    try:
        return bool(_OURS.search((kubelet_dir / "dra_manager_state").read_bytes()))
    except OSError:
        return False


class _DaemonSetSpec(Struct):
    template: Pod = field(default_factory=Pod)


class _DaemonSet(Struct):
    metadata: Metadata
    spec: _DaemonSetSpec = field(default_factory=_DaemonSetSpec)


class Successor(enum.Enum):
    COMING = enum.auto()
    UNINSTALLED = enum.auto()
    DESELECTED = enum.auto()  # the DaemonSet has left this node, and may come back


async def successor(api: Api, namespace: str, daemon_set: str, node: str) -> Successor | None:
    """None if the API server does not say."""
    path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{daemon_set}"
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            found = await api.get(path, _DaemonSet)
            if found.metadata.deletion_timestamp:
                return Successor.UNINSTALLED
            nodes, _ = await api.list(NODES, KubeNode, {"fieldSelector": f"metadata.name={node}"})
    except ApiError as error:
        return Successor.UNINSTALLED if error.status in (401, 403, 404) else None
    except TimeoutError:
        return None
    is_left = any(unselected(found.spec.template, node, each.metadata.labels) for each in nodes)
    return Successor.DESELECTED if is_left else Successor.COMING


async def see_pods_off(
    server: Server, kubelet_dir: Path, ask: Callable[[], Awaitable[Successor | None]]
) -> None:
    """Returns when the last pod with a claim has ended, or another agent can take our place."""
    # With no answer we go: staying would hold up a rollout, and leave the node unserved.
    if (first := await ask()) in (None, Successor.COMING):
        return
    log.info("no agent will replace this one; staying until the pods with claims have ended")
    answer: Successor | None = first
    for turn in itertools.count(1):
        if not (server.listens and kubelet_needs_us(kubelet_dir)) or answer is Successor.COMING:
            return
        await asyncio.sleep(_POLL_SECONDS)
        # A DaemonSet starts no pod on a node while its last one there terminates.
        if answer is not Successor.UNINSTALLED and turn % _POLLS_PER_ASK == 0:
            answer = await ask()
