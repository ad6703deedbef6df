"""`gpuslice top`: each card and tenant, live or printed once."""

import sys
from typing import Annotated

import typer

from gpuslice.cli.options import ClusterFiles, MinRuntime, Output, Preemption, Simulate
from gpuslice.cli.origin import (
    DEFAULT_SUGGEST_AFTER,
    AgentNamespace,
    SuggestAfter,
    ThisMachine,
    chosen_origin,
)
from gpuslice.cli.output import Format
from gpuslice.core.model.errors import InputError


def top(
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Only this namespace's pods."),
    ] = None,
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this node; may be repeated.")
    ] = None,
    oversized: Annotated[
        bool, typer.Option("--oversized", help="Only tenants that could be smaller.")
    ] = False,
    idle: Annotated[bool, typer.Option("--idle", help="Only tenants that are idle.")] = False,
    suggest_after: SuggestAfter = DEFAULT_SUGGEST_AFTER,
    once: Annotated[
        bool, typer.Option("--once", help="Print it and exit, as it does into a pipe.")
    ] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between two pictures.")
    ] = 2,
    cluster: ClusterFiles = None,
    local: ThisMachine = False,
    simulate: Simulate = None,
    agent_namespace: AgentNamespace = "gpuslice",
    preemption: Preemption = True,
    min_runtime: MinRuntime = 60,
    output: Output = Format.TABLE,
) -> None:
    """Watch each card and tenant: booked, used and peak memory and compute.

    It points out tenants whose peak stays far below their booking, and suggests a size. Printed
    once, it exits 1 if a card is oversold.
    """
    import asyncio

    from gpuslice.cli.render.reports import as_json
    from gpuslice.cli.render.top_report import page, text_width
    from gpuslice.core.queueing.rules import Rules
    from gpuslice.views.overview.build import Viewer
    from gpuslice.views.overview.report import Overview
    from gpuslice.views.overview.selection import Selection
    from gpuslice.views.overview.sources import open_source

    if not 0.2 <= interval <= 3600:
        raise InputError(f"--interval is {interval:g}; it must be from 0.2 to 3600 seconds")
    origin = chosen_origin(cluster, local, simulate, agent_namespace)
    selection = Selection(nodes=node or (), namespace=namespace, oversized=oversized, idle=idle)
    rules = Rules(preempts=preemption, least_runtime_seconds=min_runtime)
    live = not once and output is Format.TABLE and _has_screen()

    async def watch() -> Overview:
        async with open_source(origin) as source:
            viewer = Viewer(source, suggest_after, rules)

            async def view() -> Overview:
                return selection.of(await viewer.view())

            first = await view()
            if live:
                from gpuslice.cli.render.top_screen import show

                await show(first, view, interval)
            return first

    overview = asyncio.run(watch())
    if live:
        return
    if output is Format.JSON:
        print(as_json(overview))
    else:
        head, body = page(overview, text_width())
        print("\n".join(line.text for line in head + body).rstrip())
    if any(card.oversold for card in overview.cards):
        raise typer.Exit(1)


def _has_screen() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    try:
        from gpuslice.cli.render.top_screen import can_draw
    except ImportError:  # a Python built without curses
        return False
    return can_draw()
