"""`gpuslice jobs` and `gpuslice cancel`: the jobs of one machine."""

from typing import Annotated

import typer

from gpuslice.cli.options import Output, Simulate
from gpuslice.cli.origin import bookings_folder
from gpuslice.cli.output import Format, say

_RECENT = 20


def jobs(
    everything: Annotated[
        bool,
        typer.Option("--all", help=f"Show every finished job, not only the last {_RECENT}."),
    ] = False,
    output: Output = Format.TABLE,
    simulate: Simulate = None,
) -> None:
    """List this machine's running, waiting and finished jobs.

    JSON has every finished job that the history keeps.
    """
    from gpuslice.cli.render.job_tables import job_tables
    from gpuslice.cli.render.reports import as_json
    from gpuslice.local.jobs import list_jobs
    from gpuslice.local.store.state import State
    from gpuslice.local.survivors import leave_limit

    leave_limit(even_if_live=True)  # under a limit, the driver shows only that job's cards
    found = list_jobs(State(bookings_folder(simulate)))
    most_finished = None if everything else _RECENT
    print(as_json(found) if output is Format.JSON else job_tables(found, most_finished))


def cancel(
    names: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Ids, or names of your own jobs.")
    ],
    grace: Annotated[
        int,
        typer.Option(min=0, max=3600, metavar="SECONDS", help="From SIGTERM to SIGKILL."),
    ] = 10,
    simulate: Simulate = None,
) -> None:
    """End jobs of yours with all their processes, and wait until they are gone."""
    from gpuslice.local.cancel import cancel as cancel_runs
    from gpuslice.local.cancel import jobs_named
    from gpuslice.local.store.state import State

    state = State(bookings_folder(simulate))
    runs, over = jobs_named(state, names)
    for name in over:
        say(f"job {name} has finished already")
    left = cancel_runs(state, runs, grace)
    for run in runs:
        if run not in left:
            print(f"Cancelled job {run.id}.")
    for run in left:
        say(f"job {run.id} still has processes that SIGKILL has not ended, so it keeps its cards")
    raise typer.Exit(bool(left))
