"""Which cluster a report is about: the files given, else the kubeconfig's, else this machine."""

import os
from pathlib import Path

from gpuslice.core.errors import InputError
from gpuslice.offline.cluster import Cluster, from_objects, read_cluster


def take_snapshot(paths: list[Path]) -> Cluster:
    if paths:
        return read_cluster(paths)
    if (
        os.environ.get("KUBECONFIG")
        or os.environ.get("KUBERNETES_SERVICE_HOST")
        or Path("~/.kube/config").expanduser().exists()
    ):
        import asyncio

        return asyncio.run(_live_cluster())
    return _this_machine()


async def _live_cluster() -> Cluster:
    from gpuslice.kube.api import NODES, PODS, Api, ApiError
    from gpuslice.kube.objects import KubeNode, Pod

    api = Api.connect()
    try:
        nodes, _ = await api.list(NODES, KubeNode)
        pods, _ = await api.list(PODS, Pod)
    except ApiError as error:
        raise InputError(f"{error}. To work from a file, give --cluster FILE") from error
    finally:
        await api.close()
    return from_objects(nodes, pods)


def _this_machine() -> Cluster:
    from gpuslice.hardware import nvml
    from gpuslice.local.machine import survey
    from gpuslice.local.state import State, state_folder

    state = State(state_folder())
    try:
        with nvml.session(), state.locked():
            node, bookings = survey(state.runs())
    except InputError as error:
        raise InputError(f"{error}. To work from a file, give --cluster FILE") from error
    return Cluster({node.name: node}, bookings)
