"""Staying after an uninstall, since kubelet lets no pod with a claim end without its plugin."""

import asyncio
import logging
import re
from pathlib import Path

from gpuslice.agent.dra.server import Server
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.claims import DRIVER
from gpuslice.kube.objects import Namespace as AnyObject

log = logging.getLogger(__name__)

_ASK_SECONDS = 3.0
_POLL_SECONDS = 0.5
# The checkpoint is JSON in a string of JSON, and has each claim's state under its driver's name.
_OURS = re.compile(re.escape(f'"{DRIVER}').encode() + rb'\\?":')


def kubelet_needs_us(kubelet_dir: Path) -> bool:
    """By kubelet's own list of the claims that it will unprepare. Our login may be gone by now."""
    try:
        return bool(_OURS.search((kubelet_dir / "dra_manager_state").read_bytes()))
    except OSError:
        return False


async def is_uninstalled(api: Api, namespace: str, daemon_set: str) -> bool:
    """With no answer it is not: staying would hold up a rollout, and leave the node unserved."""
    path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{daemon_set}"
    try:
        async with asyncio.timeout(_ASK_SECONDS):
            return bool((await api.get(path, AnyObject)).metadata.deletion_timestamp)
    except ApiError as error:
        return error.status in (401, 403, 404)
    except TimeoutError:
        return False


async def see_pods_off(server: Server, kubelet_dir: Path) -> None:
    """Returns when the last pod with a claim has ended, or a newer agent has taken our place."""
    log.info("gpuslice is uninstalled; staying until the pods with claims have ended")
    while server.listens and kubelet_needs_us(kubelet_dir):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
