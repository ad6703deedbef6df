"""`gpuslice doctor`: checks of the cluster or this machine."""

import os
from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import Handover, HostRoot, KubeletTopology, Output, Simulate
from gpuslice.cli.origin import AgentNamespace, ThisMachine
from gpuslice.cli.output import Format
from gpuslice.cli.service_options import DevicePluginDir
from gpuslice.core.model.errors import InputError

_CDI_DIRS_VARIABLE = "GPUSLICE_CDI_DIRS"


def doctor(
    local: ThisMachine = False,
    simulate: Simulate = None,
    agent_namespace: AgentNamespace = "gpuslice",
    host_root: HostRoot = Path("/"),
    handover: Annotated[
        Handover, typer.Option(envvar="GPUSLICE_HANDOVER", help="As the agent's.")
    ] = "cdi",
    cdi_kind: Annotated[
        str, typer.Option(envvar="GPUSLICE_CDI_KIND", help="As the agent's.")
    ] = "nvidia.com/gpu",
    cdi_dir: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIR",
            help=f"As the agent's; may be repeated. Default: ${_CDI_DIRS_VARIABLE}, split at "
            "colons, or else /etc/cdi and /var/run/cdi.",
        ),
    ] = None,
    kubelet_dir: Annotated[
        str, typer.Option(metavar="DIR", envvar="GPUSLICE_KUBELET_DIR", help="As the agent's.")
    ] = "/var/lib/kubelet",
    device_plugin_dir: DevicePluginDir = None,
    topology_policy: Annotated[
        KubeletTopology,
        typer.Option(envvar="GPUSLICE_TOPOLOGY_POLICY", help="As the agent's."),
    ] = "auto",
    output: Output = Format.TABLE,
) -> None:
    """Check the cluster or this machine, and say how to fix what is wrong.

    It changes nothing. Exits 1 if it finds a problem. The host's root and the agent's settings
    apply only to this machine: in a cluster each agent reports on its own node.
    """
    import asyncio

    from gpuslice.agent.checks.findings import Status
    from gpuslice.cli.current_cluster import has_kubeconfig
    from gpuslice.cli.render.doctor_report import as_text
    from gpuslice.cli.render.reports import as_json

    if local or simulate or not has_kubeconfig():
        from gpuslice.agent.checks.runtime import DEFAULT_CDI_DIRS
        from gpuslice.agent.checks.settings import NodeSettings
        from gpuslice.cli.origin import bookings_folder
        from gpuslice.core.model.cards import TopologyPolicy
        from gpuslice.views.doctor.machine import examine_machine

        if not host_root.is_dir():
            raise InputError(f"--host-root: {host_root} is not a folder")
        if "/" not in cdi_kind:
            raise InputError(f"--cdi-kind is {cdi_kind!r}; write it like nvidia.com/gpu")
        listed = [each for each in os.environ.get(_CDI_DIRS_VARIABLE, "").split(":") if each]
        settings = NodeSettings(
            cdi_kind=cdi_kind if handover == "cdi" else None,
            by_devices=handover == "devices",
            cdi_dirs=tuple(Path(each).absolute() for each in cdi_dir or listed or DEFAULT_CDI_DIRS),
            kubelet_dir=Path(kubelet_dir).absolute(),
            device_plugin_dir=device_plugin_dir and device_plugin_dir.absolute(),
            host_root=host_root,
            topology_policy=None if topology_policy == "auto" else TopologyPolicy(topology_policy),
        )
        report = examine_machine(settings, bookings_folder(simulate))
    else:
        from gpuslice.views.doctor.cluster import examine_cluster

        report = asyncio.run(examine_cluster(agent_namespace))
    print(as_json(report) if output is Format.JSON else as_text(report))
    if report.count(Status.PROBLEM):
        raise typer.Exit(1)
