"""The `gpuslice` command."""

import io
import os
import sys
from typing import Annotated

import typer

from gpuslice import __version__
from gpuslice.cli.commands import (
    agent,
    audit,
    cordon,
    dashboard,
    defrag,
    doctor,
    explain,
    jobs,
    machine,
    plan,
    replay,
    report,
    resize,
    scheduler,
    show_gpus,
    top,
)
from gpuslice.cli.output import say
from gpuslice.core.model.errors import InputError

app = typer.Typer(
    help="Share NVIDIA GPUs between workloads, on one machine or on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"default_map": {"help": False}},  # or typer imports pydantic to check None
)
app.command(context_settings={"allow_interspersed_args": False})(machine.run)
app.command()(jobs.jobs)
app.command()(jobs.cancel)
app.command()(machine.usage)
app.command()(show_gpus.show_gpus)
app.command()(top.top)
app.command()(explain.explain)
app.command()(doctor.doctor)
app.command()(plan.plan)
app.command()(defrag.defrag)
app.command()(audit.audit)
app.command()(report.report)
app.command()(dashboard.dashboard)
app.command()(replay.replay)
app.command()(resize.resize)
app.command()(cordon.cordon)
app.command()(cordon.uncordon)
app.command()(machine.demo)
app.command()(machine.simulate)
app.command()(scheduler.scheduler)
app.command()(agent.agent)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gpuslice {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    try:
        if "GPUSLICE_LIMITS" in os.environ:
            from gpuslice.local.survivors import leave_limit

            leave_limit()
        app(prog_name="gpuslice")
    except InputError as error:
        say(str(error))
        sys.exit(2)
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str) else ""
        say(f"{place}{error.strerror or error}")
        sys.exit(2)
