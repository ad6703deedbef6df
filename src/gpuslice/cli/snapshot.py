"""Which cluster a report is about: the files given, else the kubeconfig's, else this machine."""

import os
from pathlib import Path

from gpuslice.cli.output import say
from gpuslice.core.errors import InputError
from gpuslice.offline.cluster import Cluster, read_cluster


def take_snapshot(paths: list[Path], for_audit: bool = False) -> Cluster:
    if paths:
        return read_cluster(paths, for_audit)
    if (
        os.environ.get("KUBECONFIG")
        or os.environ.get("KUBERNETES_SERVICE_HOST")
        or Path("~/.kube/config").expanduser().exists()
    ):
        import asyncio

        return asyncio.run(_live_cluster(for_audit))
    return _this_machine()


async def _live_cluster(for_audit: bool) -> Cluster:
    from gpuslice.kube.api import NODES, PODS, QUOTAS, Api, ApiError
    from gpuslice.kube.objects import KubeNode, Pod, ResourceQuota

    cluster = Cluster(for_audit=for_audit)
    api = Api.connect()
    try:
        nodes, _ = await api.list(NODES, KubeNode)
        pods, _ = await api.list(PODS, Pod)
        if not for_audit:
            try:
                cluster.quotas.replace_all((await api.list(QUOTAS, ResourceQuota))[0])
            except ApiError as error:
                if error.status != 403:
                    raise
                say(f"quotas are not counted, since {error}")
    except ApiError as error:
        raise InputError(f"{error}. To work from a file, give --cluster FILE") from error
    finally:
        await api.close()
    for node in nodes:
        cluster.add_kube_node(node, "the cluster")
    for pod in pods:
        cluster.add_running_pod(pod, "the cluster")
    cluster.finish()
    return cluster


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
