"""The flags that say what a command looks at: files, a cluster, this machine or a simulated one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuslice.core.model.errors import InputError

if TYPE_CHECKING:
    from gpuslice.simulator.machine import SimulatedMachine
    from gpuslice.views.overview.sources import Origin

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
_SIMULATED_DEVICES = Path("/dev/shm/gpuslice-simulated")


def chosen_origin(
    files: list[Path] | None, local: bool, simulate: Path | None, agent_namespace: str
) -> "Origin":
    from gpuslice.cli.current_cluster import has_kubeconfig
    from gpuslice.views.overview.sources import Origin

    if files and (local or simulate):
        raise InputError(f"give --cluster or {'--simulate' if simulate else '--local'}, not both")
    on_machine = not files and (local or simulate is not None or not has_kubeconfig())
    return Origin(
        files=files or (),
        state_folder=bookings_folder(simulate) if on_machine else None,
        simulated=simulate,
        agent_namespace=agent_namespace,
    )


def bookings_folder(simulated: Path | None) -> Path:
    """The folder of this machine's bookings. Given a simulated machine, it also enters that."""
    from gpuslice.local.store.state import state_folder

    if simulated is None:
        return state_folder()
    machine = simulated_machine(simulated, None)
    machine.enter()
    return machine.folder


def simulated_machine(
    file: Path, name: str | None, driver: str | None = None
) -> "SimulatedMachine":
    from gpuslice.local.store.state import DEFAULT_FOLDER, state_folder
    from gpuslice.offline.saved.reading import read_cluster
    from gpuslice.simulator.machine import DRIVER, SimulatedMachine

    nodes = read_cluster([file]).nodes
    name = name or next(iter(nodes))
    if name not in nodes:
        raise InputError(f"{file}: has no node {name}; it has {', '.join(list(nodes)[:8])}")
    version = DRIVER if driver is None else driver
    parent = state_folder()
    # A service with a /var/tmp of its own has the same /dev as everyone else.
    devices = _SIMULATED_DEVICES if parent == DEFAULT_FOLDER else None
    return SimulatedMachine.create(parent, nodes[name], driver=version, devices=devices)
