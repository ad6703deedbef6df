"""Flags that the scheduler and the agent share."""

from typing import Annotated

import typer

from gpuslice.cli.options import (
    address,
)

Namespace = Annotated[str, typer.Option(help="Where the agents keep their Leases.")]
Policy = Annotated[str, typer.Option(help="The placement policy.")]
MetricsAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Serve /metrics, /healthz and /readyz here, with no authentication. Default: off.",
    ),
]


def monitoring_address(text: str | None) -> tuple[str, int] | None:
    return None if text is None else address("--metrics-address", text)
