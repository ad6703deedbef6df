"""`gpuslice report`: who booked and used how much card-time, and what that costs."""

import math
import os
import time
from typing import Annotated, Literal

import typer

from gpuslice.cli.options import Simulate
from gpuslice.cli.origin import ThisMachine, bookings_folder
from gpuslice.cli.output import say
from gpuslice.core.model.errors import InputError


def report(
    since: Annotated[
        str,
        typer.Option(metavar="TIME", help="The start: a time ago like 12h or 7d, or a UTC date."),
    ] = "7d",
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The end, likewise. Default: now.")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="GROUP",
            help="namespace (the default), pod, model or label=KEY. On one machine: user (the "
            "default), job, name or model.",
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL=AMOUNT",
            help="The cost of a booked card-hour, like A100=2.50,T4=0.35; may be repeated.",
        ),
    ] = None,
    prometheus: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="GPUSLICE_PROMETHEUS",
            help="The Prometheus that scrapes the agents. GPUSLICE_PROMETHEUS_TOKEN may have a "
            "bearer token for it.",
        ),
    ] = None,
    output: Annotated[
        Literal["table", "json", "csv"], typer.Option("--output", "-o", help="How to print it.")
    ] = "table",
    local: ThisMachine = False,
    simulate: Simulate = None,
) -> None:
    """Add up the card-hours booked and used: by pods, or by this machine's jobs.

    A share counts as its part of the card's memory or compute, whichever is larger.
    """
    from gpuslice.cli.current_cluster import has_kubeconfig
    from gpuslice.cli.render.card_hours import as_csv, as_table
    from gpuslice.cli.render.reports import as_json
    from gpuslice.local.store.state import State, state_folder
    from gpuslice.views.report.build import build_report
    from gpuslice.views.report.machine import machine_report
    from gpuslice.views.report.period import period_of
    from gpuslice.views.report.prices import Prices
    from gpuslice.views.report.prometheus import prometheus_at

    prices = Prices(price or ())
    if local or simulate or not (prometheus or has_kubeconfig() or not state_folder().exists()):
        period = period_of(since, until, math.ceil(time.time()))  # with this second's jobs
        found = machine_report(State(bookings_folder(simulate)), period, by or "user", prices)
    else:
        period = period_of(since, until, int(time.time()))
        if not prometheus:
            raise InputError(
                "name the Prometheus that scrapes the agents, with --prometheus URL or "
                "GPUSLICE_PROMETHEUS, or give --local for this machine's jobs"
            )
        token = os.environ.get("GPUSLICE_PROMETHEUS_TOKEN", "").strip()
        with prometheus_at(prometheus, token) as source:
            found = build_report(source, period, by or "namespace", prices)
    if output == "csv":
        print(as_csv(found), end="")
        for note in found.notes:
            say(note)
    else:
        print(as_json(found) if output == "json" else as_table(found, bool(prices)))
