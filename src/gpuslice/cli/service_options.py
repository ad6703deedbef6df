"""Flags that the scheduler and the agent share."""

from pathlib import Path
from typing import Annotated

import typer

from gpuslice.cli.options import (
    address,
)

Namespace = Annotated[str, typer.Option(help="Where the agents keep their Leases.")]
Policy = Annotated[str, typer.Option(help="The placement policy.")]
DevicePluginDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="GPUSLICE_DEVICE_PLUGIN_DIR",
        readable=False,  # it is root's alone
        help="Where kubelet registers device plugins. Default: device-plugins in --kubelet-dir "
        "if that is there, or else in /var/lib/kubelet.",
    ),
]
MetricsAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Serve /metrics, /healthz and /readyz here, with no authentication. Default: off.",
    ),
]


def monitoring_address(text: str | None) -> tuple[str, int] | None:
    return None if text is None else address("--metrics-address", text)
