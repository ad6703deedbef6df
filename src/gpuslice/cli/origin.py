"""The flags that say what `top`, `explain` and `dashboard` look at."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.core.errors import InputError

if TYPE_CHECKING:
    from gpuslice.overview.sources import Origin

ThisMachine = Annotated[
    bool, typer.Option("--local", help="Look at this machine, even if there is a kubeconfig.")
]
AgentNamespace = Annotated[str, typer.Option(metavar="NAME", help="Where the agents run.")]
SuggestAfter = Annotated[
    int,
    typer.Option(
        min=0,
        metavar="SECONDS",
        help="How long a container must have been measured before a smaller size is suggested.",
    ),
]
DEFAULT_SUGGEST_AFTER = 600


def chosen_origin(
    files: list[Path] | None, local: bool, simulate: Path | None, agent_namespace: str
) -> "Origin":
    from gpuslice.cli.machine import bookings_folder
    from gpuslice.cli.snapshot import has_kubeconfig
    from gpuslice.overview.sources import Origin

    if files and (local or simulate):
        raise InputError(f"give --cluster or {'--simulate' if simulate else '--local'}, not both")
    on_machine = not files and (local or simulate is not None or not has_kubeconfig())
    return Origin(
        files=files or (),
        state_folder=bookings_folder(simulate) if on_machine else None,
        agent_namespace=agent_namespace,
    )
