"""Commands for one machine."""

import os
import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from gpuslice.cli.options import Output, Simulate, size_mib
from gpuslice.cli.origin import bookings_folder, simulated_machine
from gpuslice.cli.output import Format, say, table
from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.requests import MOST_CARDS, Numa

_Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND...")]


def run(
    command: _Command,
    memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Memory on each card, like 8Gi, 2000Mi or 25%. Default: whole cards.",
        ),
    ] = None,
    compute: Annotated[
        int, typer.Option(min=0, max=100, help="Percent of each card's time, on average.")
    ] = 0,
    burst: Annotated[
        bool, typer.Option("--burst", help="Pass that share on time that others leave.")
    ] = False,
    gpus: Annotated[int, typer.Option(min=1, max=MOST_CARDS, help="How many cards.")] = 1,
    numa: Annotated[
        Numa,
        typer.Option(
            help="Take cards from one NUMA node, and keep the command on its CPUs and memory."
        ),
    ] = Numa.PREFER,
    wait: Annotated[bool, typer.Option("--wait", help="Queue for room. Users take turns.")] = False,
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What to call the job. All users see it.")
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="LENGTH",
            help="End the job after this long, like 30m or 2h. It may then start sooner.",
        ),
    ] = None,
    policy: Annotated[
        Literal["fastest", "best-fit", "least-waste", "first-fit", "spread"],
        typer.Option(help="How to choose among the cards that have room."),
    ] = "fastest",
    simulate: Simulate = None,
) -> None:
    """Book part of a card and run a command under that limit.

    Exits with the command's status, or 75 if there is no room.
    """
    from gpuslice.local.durations import seconds_of
    from gpuslice.local.run import CannotStart
    from gpuslice.local.run import run as run_command
    from gpuslice.local.store.records import MOST_NAME, Wish
    from gpuslice.local.store.state import State

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's loop stops only if we die of it
    if burst and not compute:
        raise InputError("--burst needs --compute beside it")
    if memory is None and compute:
        raise InputError("--compute needs --memory beside it")
    if name is not None and not 0 < len(name) <= MOST_NAME:
        raise InputError(f"--name has {len(name)} characters; give it from 1 to {MOST_NAME}")
    try:
        seconds = None if time is None else seconds_of(time)
    except InputError as error:
        raise InputError(f"--time: {error}") from error
    mib, percent = _size(memory)
    wish = Wish(
        cards=gpus,
        memory_mib=mib,
        memory_percent=percent,
        compute=compute,
        numa=numa,
        policy=policy,
        seconds=seconds,
    )
    folder = bookings_folder(simulate)
    for warning in wish.request("").warnings():
        say(f"warning: {warning}")
    try:
        run_command(command, wish, State(folder), name, wait, burst)
    except CannotStart as failure:
        say(str(failure))
        raise typer.Exit(failure.status) from None


def _size(memory: str | None) -> tuple[int | None, int | None]:
    """In MiB, or in percent of a card."""
    mib = percent = None
    if memory is not None and memory.endswith("%"):
        try:
            percent = units.whole_number(memory[:-1])
        except InputError as error:
            raise InputError(f"--memory: {error}") from error
    elif memory is not None:
        mib = size_mib("--memory", memory)
    if mib == 0 or not (percent is None or 1 <= percent <= 100):
        raise InputError(f"--memory is {memory}; it must be a size above 0, or from 1% to 100%")
    return mib, percent


def usage(
    output: Output = Format.TABLE,
    simulate: Simulate = None,
) -> None:
    """Show what each run holds, and the processes that hold memory under no limit."""
    from msgspec.structs import astuple

    from gpuslice.cli.render.reports import as_json
    from gpuslice.local.store.state import State
    from gpuslice.local.usage import machine_usage

    found = machine_usage(State(bookings_folder(simulate)))
    if output is Format.JSON:
        print(as_json(found))
        return
    header = ("RUN", "CARD", "LIMIT_MIB", "USED", "MANAGED", "COMPUTE", "SOURCE")
    print(table(header, [astuple(each) for each in found.runs]))
    if found.unlimited:
        rows = [astuple(each) for each in found.unlimited]
        print(
            "\nUnder no limit:", table(("CARD", "PID", "USER", "PROGRAM", "USED"), rows), sep="\n"
        )


def simulate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A cluster file or dump.")],
    command: _Command,
    node: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which node. Default: the first.")
    ] = None,
    cdi_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a CDI spec here, for containers to get the cards."),
    ] = None,
    driver: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="The driver to behave like. Default: 580.65.06."),
    ] = None,
) -> None:
    """Run a command on simulated cards, as the host sees them.

    Nothing is booked or limited. Use it to watch `run --simulate` from outside, or to start the
    agent on a node without GPUs.
    """
    from gpuslice.local.store.state import STATE_VARIABLE
    from gpuslice.simulator.cdi import write_cdi_spec

    machine = simulated_machine(file, node, driver)
    if cdi_dir is not None:
        write_cdi_spec(machine, cdi_dir)
    environment = {**machine.environment(os.environ), STATE_VARIABLE: str(machine.folder)}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        say(f"{command[0]}: cannot be run: {getattr(error, 'strerror', error)}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None


def demo() -> None:
    """Watch real processes share simulated cards. Needs no GPU."""
    from gpuslice.views.demo.tour import DemoFailed, tour

    try:
        tour()
    except DemoFailed as failure:
        say(f"the demo failed: {failure}")
        raise typer.Exit(1) from None
